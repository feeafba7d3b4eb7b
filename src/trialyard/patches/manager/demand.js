// What the manager has asked of the tuner. NNI asks once per ended trial, and so loses a slot with
// every refusal. A refusal may be for good or only until more results are in, so this asks again
// after each piece of news.
'use strict';

const { nni } = require('./tools');

const commands = nni('core/commands');

class Demand {
    requested = 0; // trials asked for and not yet delivered
    news = 0; // counts the events that may change the tuner's mind
    askedAt = -1; // the news that the tuner had at the last request
    refusedAt = -1;
    settling = false;
    overForGood = false;

    constructor(tuner) {
        this.tuner = tuner;
    }

    // Whether the tuner has refused with everything known to it.
    get isRefused() {
        return this.overForGood || (!this.settling && this.refusedAt === this.news);
    }

    ask(wanted) {
        if (wanted > this.requested && !this.settling && !this.isRefused) {
            this.tuner.sendCommand(commands.REQUEST_TRIAL_JOBS, String(wanted - this.requested));
            this.requested = wanted;
            this.askedAt = this.news;
        }
    }

    onNews() {
        this.news += 1;
    }

    onDelivery() {
        this.requested = Math.max(0, this.requested - 1);
        this.overForGood = false;
    }

    // Other requests may still be on their way. The echo of a ping shows that all are answered.
    onRefusal() {
        if (!this.tuner.hasProcess) {
            this.overForGood = true; // an architecture search says so when its strategy has ended
        } else if (!this.settling) {
            this.settling = true;
            this.tuner.sendCommand(commands.PING, '');
        }
    }

    onEcho() {
        this.settling = false;
        this.requested = 0;
        this.refusedAt = this.askedAt;
    }
}

module.exports = { Demand };
