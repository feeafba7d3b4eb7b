// NNI's adapter hands parameters to whichever trial asks first, decides how a trial ended before it
// knows why, and spins while no GPU is free. This one keeps all that with each trial.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const { setTimeout: delay } = require('node:timers/promises');
const { describeExit, endingOf } = require('./endings');
const { leftoversEnded } = require('./process_group');
const { currentManager, nni, replace } = require('./tools');

const upstream = nni('training_service/v3/compat');
const { NNIError, NNIErrorNames } = nni('common/errors');
const { uniqueString } = nni('common/utils');

const RETRY_MS = 1000;
const ERROR_LINES = 8;
const ERROR_BYTES = 2000;

function localFolder(id) {
    return path.join(global.nni.paths.experimentRoot, 'environments', 'local-env', 'trials', id);
}

function lastErrorLines(id) {
    const file = path.join(localFolder(id), 'trial.stderr');
    if (!fs.existsSync(file)) {
        return '';
    }
    const descriptor = fs.openSync(file);
    const buffer = Buffer.alloc(ERROR_BYTES);
    const start = Math.max(0, fs.fstatSync(descriptor).size - ERROR_BYTES);
    const length = fs.readSync(descriptor, buffer, 0, ERROR_BYTES, start);
    fs.closeSync(descriptor);
    return buffer.toString('utf8', 0, length).trim().split('\n').slice(-ERROR_LINES).join('\n');
}

class TrialService extends upstream.V3asV1 {
    launches = Promise.resolve();

    onChange(listener) {
        this.emitter.on('change', listener);
    }

    async start() {
        await this.v3.init();
        this.v3.onRequestParameter(async (id, command) => {
            const trial = this.trialJobs[id];
            if (trial) {
                trial.hasAsked ||= !command?.isPrefetch; // as Ray's relay does for every script
                await this.v3.sendParameter(id, trial.form.hyperParameters.value);
            }
        });
        this.v3.onMetric(async (id, data) => {
            if (!this.trialJobs[id]?.isPausing) {
                this.emitter.emit('metric', { id, data });
            }
        });
        this.v3.trialKeeper?.onReceiveCommand('lost_run', (id, { cause, endsSearch }) => {
            if (endsSearch) {
                currentManager().fail(new Error(endsSearch));
            }
            if (!this.trialJobs[id]?.isPausing) {
                this.update(id, { cause });
            }
        });
        this.v3.onTrialStart(async (id, startTime) => {
            this.update(id, { status: 'RUNNING', startTime, message: undefined });
        });
        this.v3.onTrialEnd(async (id, endTime, end) => {
            const { outcome, threads } = this.v3.trialKeeper ? end : { outcome: end }; // or remote
            const status =
                this.trialJobs[id]?.stoppedAs ?? (outcome === 0 ? 'SUCCEEDED' : 'FAILED');
            const exit = `${describeExit(outcome)}.\n${lastErrorLines(id)}`.trim();
            const cause = status === 'FAILED' ? this.trialJobs[id]?.cause : undefined;
            const ending = { cause, threads, ...endingOf(outcome) };
            this.update(id, { status, endTime, exit, ending });
        });
        this.v3.onEnvironmentUpdate(async environments => (this.environments = environments));
        this.environments = await this.v3.start();
        await this.v3.uploadDirectory('trial_code', this.config.trialCodeDirectory);
        this.startDeferred.resolve();
    }

    async run() {
        await this.start();
        return this.runDeferred.promise;
    }

    update(id, changes) {
        Object.assign(this.trialJobs[id] ?? {}, changes);
        this.emitter.emit('change');
    }

    // Returns before the trial starts, so the manager knows the trial when its first metric comes.
    async submitTrialJob(form) {
        let id = form.id;
        while (id === undefined || (id !== form.id && fs.existsSync(localFolder(id)))) {
            id = uniqueString(5);
        }
        const trial = { id, status: 'WAITING', submitTime: Date.now(), form, hasAsked: false };
        this.trialJobs[id] = trial;
        this.enqueue(trial);
        return trial;
    }

    // After a pause, in which the trouble may pass. What is left of the lost run ends meanwhile,
    // and is not listened to.
    runAgain(id) {
        const { submitTime, form, hasAsked, url, envId } = this.trialJobs[id];
        const trial = { id, status: 'WAITING', submitTime, form, hasAsked, url, envId };
        this.trialJobs[id] = Object.assign(trial, { isPausing: true });
        delay(RETRY_MS)
            .then(leftoversEnded)
            .then(() => this.enqueue(Object.assign(trial, { isPausing: false })));
    }

    enqueue(trial) {
        this.launches = this.launches
            .then(() => this.launch(trial))
            .catch(error => {
                this.update(trial.id, {
                    status: 'FAILED',
                    endTime: Date.now(),
                    exit: `${describeExit(error)}.`,
                    ending: endingOf(error),
                });
            });
    }

    async launch(trial) {
        await this.startDeferred.promise;
        const { id, form } = trial;
        let place = this.environments.find(environment => environment.id === form.envId);
        while (!trial.stoppedAs) {
            if (!place) {
                const next = this.schedule();
                place = this.environments.find(environment => environment.id === next);
            }
            if (place) {
                trial.envId = place.id;
                const remote = `~/nni-experiments/${global.nni.args.experimentId}/environments`;
                trial.url = place.host
                    ? `${place.host}:${remote}/${place.id}/trials/${id}`
                    : localFolder(id);
                const command = this.config.trialCommand;
                trial.creation = this.v3.createTrial(
                    place.id,
                    command,
                    'trial_code',
                    form.sequenceId,
                    id
                );
                if (await trial.creation) {
                    return;
                }
            }
            place = undefined;
            this.update(id, { message: 'Waiting for a free GPU or machine.' });
            await delay(RETRY_MS);
        }
    }

    async cancelTrialJob(id, isEarlyStopped) {
        const trial = this.trialJobs[id];
        if (!trial || trial.endTime || trial.stoppedAs) {
            return;
        }
        trial.stoppedAs = isEarlyStopped ? 'EARLY_STOPPED' : 'USER_CANCELED';
        if (!(await trial.creation)) {
            this.update(id, { status: trial.stoppedAs, endTime: Date.now() });
        } else if (!trial.endTime) {
            await this.v3.stopTrial(id);
        }
    }

    release(id, wasStopped) {
        delete this.trialJobs[id];
        // A stopped trial never resumes. The mark tells our checkpoints from a script's own.
        const checkpoints = path.join(localFolder(id), 'checkpoints');
        if (wasStopped && fs.existsSync(path.join(checkpoints, '.trialyard'))) {
            fs.rm(checkpoints, { recursive: true, force: true }, () => {});
        }
    }

    // NNI joins the id and the file name into a path unchecked.
    async getTrialFile(id, name) {
        const missing = new NNIError(NNIErrorNames.NOT_FOUND, 'This trial has no such file.');
        if (!/^\w+$/.test(id)) {
            throw missing;
        }
        const log = { stdout: 'trial.stdout', stderr: 'trial.stderr', 'trial.log': 'trial.log' }[
            name
        ];
        try {
            const folder = await fs.promises.realpath(await this.v3.downloadTrialDirectory(id));
            const file = await fs.promises.realpath(path.join(folder, log ?? name));
            if (file.startsWith(folder + path.sep)) {
                return await fs.promises.readFile(file, log ? 'utf8' : null);
            }
        } catch {
            // reported as missing, like a file outside the folder
        }
        throw missing;
    }

    // NNI names a folder that trials never write to.
    getTrialOutputLocalPath(id) {
        return this.v3.downloadTrialDirectory(id);
    }
}

replace(upstream, 'V3asV1', TrialService);

// NNI's passes on only the trial's id.
const local = nni('training_service/local_v3/local').LocalTrainingServiceV3.prototype;
replace(local, 'onRequestParameter', function (callback) {
    this.trialKeeper.onReceiveCommand('request_parameter', callback);
});
