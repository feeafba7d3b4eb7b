// NNI signals only a trial's shell, leaks its two log descriptors, truncates its logs on resume and
// forgets the signal that ended it. This replacement does none of that.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const launcher = require('./launcher');
const { ProcessGroup } = require('./process_group');
const { currentManager, nni, replace, wrap } = require('./tools');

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
        const [stdout, stderr] = ['trial.stdout', 'trial.stderr'].map(name =>
            fs.openSync(path.join(options.outputDirectory, name), 'a')
        );
        try {
            this.group = new ProcessGroup(['/bin/bash', '-c', options.command], {
                cwd: options.codeDirectory,
                env: { ...searchEnvironment(), ...this.buildEnv(options) },
                stdout,
                stderr,
            });
        } finally {
            fs.closeSync(stdout);
            fs.closeSync(stderr);
        }
        this.announceStart(Date.now());
        this.group.ended.then(outcome => this.announceStop(Date.now(), outcome));
        return true;
    }

    kill() {
        return this.group.stop('SIGINT');
    }
}

function searchEnvironment() {
    const { trialConcurrency } = currentManager().experimentProfile.params;
    // At torch's default every trial takes every core, and they spin against each other.
    const threads = Math.max(1, Math.floor(launcher.cores / trialConcurrency));
    return {
        OMP_NUM_THREADS: String(threads),
        TRIALYARD_MANAGER_PID: String(process.pid),
    };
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
