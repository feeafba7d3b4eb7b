// NNI signals only a trial's shell, leaks its two log descriptors, truncates its logs on resume and
// forgets the signal that ended it. This replacement does none of that.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const { currentManager, nni, replace, wrap } = require('./tools');
const { TrialRun, searchEnvironment } = require('./trial_run');

const upstream = nni('common/trial_keeper/process');
const { TrialKeeper } = nni('common/trial_keeper/keeper');

class TrialProcess extends upstream.TrialProcess {
    onStart(callback) {
        this.announceStart = callback;
    }

    onStop(callback) {
        this.announceStop = callback;
    }

    async spawn(options) {
        const logs = ['trial.stdout', 'trial.stderr'].map(name =>
            path.join(options.outputDirectory, name)
        );
        logs.forEach(log => fs.closeSync(fs.openSync(log, 'a')));
        const { trialConcurrency } = currentManager().experimentProfile.params;
        const env = { ...searchEnvironment(trialConcurrency), ...this.buildEnv(options) };
        this.run = new TrialRun(options.command, { cwd: options.codeDirectory, env, logs });
        const threads = Number(env.OMP_NUM_THREADS);
        this.announceStart(Date.now());
        this.run.ended.then(outcome => this.announceStop(Date.now(), { outcome, threads }));
        return true;
    }

    kill() {
        return this.run.stop('SIGINT');
    }
}

replace(upstream, 'TrialProcess', TrialProcess);

// NNI keeps every ended trial's process and message queue for good.
wrap(TrialKeeper.prototype, 'start', function (start) {
    this.onTrialStop(id => {
        this.trials.delete(id);
        this.channels.outgoingQueues.delete(id);
    });
    return start();
});

// The first trial waits for a Python process that gathers versions, which nothing here reads.
replace(nni('common/trial_keeper/collect_platform_info'), 'collectPlatformInfo', async () => ({}));
