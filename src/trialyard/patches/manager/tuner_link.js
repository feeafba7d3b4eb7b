// NNI gives the tuner 10 s to connect, never notices that its process has died, and hides the cause
// of its errors. This link waits while the process lives, and reports why it ended.
'use strict';

const { EventEmitter } = require('node:events');
const { setTimeout: delay } = require('node:timers/promises');
const { ProcessGroup } = require('./process_group');
const { nni } = require('./tools');

const commands = nni('core/commands');
const server = nni('core/tuner_command_channel').getTunerServer();

const ERROR_CHARACTERS = 2000;
const RECONNECT_MS = 5000;
const EXIT_MS = 30_000;

class TunerLink extends EventEmitter {
    outbox = []; // commands that wait for the connection
    closed = false;

    constructor() {
        super();
        server.onCommand((type, content) => this.emit('command', type, content));
        server.onError(error => this.fail(error.message));
        server.connect.promise.then(() => {
            server.channel.onLost(() => this.awaitReconnection());
            this.outbox.splice(0).forEach(command => this.send(command));
        });
    }

    // Architecture search has no such process: its strategy connects from the user's script.
    get hasProcess() {
        return this.group !== undefined;
    }

    spawn(command, cwd, env) {
        let errors = '';
        this.group = new ProcessGroup(command, { cwd, env, stdout: 'inherit', stderr: 'pipe' });
        this.group.leader.stderr.on('data', text => {
            process.stderr.write(text);
            errors = (errors + text).slice(-ERROR_CHARACTERS);
        });
        this.group.ended.then(async outcome => {
            await delay(200); // its own report and its last output may still be on their way
            this.fail(`its process ended (${outcome}).\n${errors}`.trim());
        });
    }

    async awaitReconnection() {
        await delay(RECONNECT_MS);
        if (!server.channel.connection) {
            this.fail('its connection was lost.');
        }
    }

    fail(cause) {
        if (!this.closed) {
            this.closed = true;
            this.emit('failure', new Error(`The tuner or assessor failed: ${cause}`));
        }
    }

    sendCommand(type, content) {
        this.send({ type, content });
    }

    send(command) {
        if (!server.channel) {
            this.outbox.push(command);
        } else if (!this.closed) {
            server.channel.send(command);
        }
    }

    async stop() {
        const listening = server.channel && !this.closed;
        this.closed = true;
        if (listening && this.hasProcess) {
            // NNI's way also hangs up, and a tuner in mid-answer then redials for half a minute.
            server.channel.send({ type: commands.TERMINATE, content: '' });
            await Promise.race([this.group.ended, delay(EXIT_MS)]);
            server.channel.close('stopped');
        } else if (server.channel) {
            server.sendCommand(commands.TERMINATE);
        }
        await this.group?.stop('SIGKILL');
    }
}

module.exports = { TunerLink };
