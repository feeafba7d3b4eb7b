// Replaces the main loop of NNI's manager, which polls, loses count of the trials that it has asked
// for, and never ends a search that has run dry or only fails. This one acts on events.
'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const history = require('./history');
const { nni, replace } = require('./tools');
const { TrialLedger } = require('./trial_ledger');
const { TunerLink } = require('./tuner_link');

const upstream = nni('core/nnimanager');
const commands = nni('core/commands');
const { toCudaVisibleDevices } = nni('common/experimentConfig');
const { IocShim } = nni('common/ioc_shim');
const { TensorboardManager } = nni('common/tensorboardManager');
const { getLogDir, getMsgDispatcherCommand } = nni('common/utils');

const FAILURE_LIMIT = 10;
const SEARCHING = ['RUNNING', 'NO_MORE_TRIAL', 'TUNER_NO_MORE_TRIAL'];

class Manager extends upstream.NNIManager {
    ledger = new TrialLedger(this);
    interrupted = []; // trials of an earlier run that start again
    catchUp = []; // commands that tell a resumed tuner of the past
    tunerReady = false;
    requested = 0; // trials asked of the tuner and not yet delivered
    tunerDry = false;
    probe = undefined; // 'sent' or 'answered': the last question to a dry tuner
    round = Promise.resolve();
    roundDue = false;

    async setupTuner(command, _cwd, mode, checkpointFolder) {
        const { args, rest } = global.nni;
        this.dispatcher = new TunerLink()
            .on('command', (type, content) => this.watch(this.onTunerCommand(type, content)))
            .on('failure', error => this.fail(error));
        this.sendInitTunerCommands();
        if (!args.tunerCommandChannel) {
            this.dispatcher.spawn(command, getLogDir(), {
                OMP_NUM_THREADS: '1',
                ...process.env,
                TRIALYARD_OPTIMIZE_MODE: ['tuner', 'assessor']
                    .map(role => this.config[role]?.classArgs?.optimize_mode)
                    .find(mode => mode === 'maximize' || mode === 'minimize'),
                SDK_PROCESS: 'dispatcher',
                NNI_MODE: mode,
                NNI_CHECKPOINT_DIRECTORY: checkpointFolder,
                NNI_LOG_DIRECTORY: getLogDir(),
                NNI_LOG_LEVEL: args.logLevel,
                NNI_TUNER_COMMAND_CHANNEL: rest.getFullUrl('ws', 'localhost', 'tuner'),
                CUDA_VISIBLE_DEVICES: toCudaVisibleDevices(this.config.tunerGpuIndices),
            });
        }
    }

    async resumeExperiment(readonly) {
        if (readonly) {
            return super.resumeExperiment(true);
        }
        const profile = await this.dataStore.getExperimentProfile(global.nni.args.experimentId);
        this.experimentProfile = profile;
        this.config = profile.params;
        this.trainingService ??= await this.initTrainingService(this.config);

        const trials = await history.readTrials(this.dataStore);
        for (const trial of trials.filter(history.wasCutOff)) {
            trial.status = this.ledger.setAside(
                { id: trial.form.id, form: trial.form },
                trial.reports
            );
        }
        this.interrupted = trials.filter(({ status }) => status === 'WAITING');
        this.ledger.anySuccess = trials.some(({ status }) => status === 'SUCCEEDED');
        this.currSubmittedTrialNum = trials.length;
        profile.nextSequenceId = trials.reduce(
            (next, { form }) => Math.max(next, form.sequenceId + 1),
            0
        );
        delete profile.endTime;

        const imported = (await this.dataStore.getImportedData()).flatMap(text => JSON.parse(text));
        this.catchUp = [
            [commands.ADD_CUSTOMIZED_TRIAL_JOB, history.recap(trials)],
            [commands.IMPORT_DATA, [...history.scores(trials), ...imported]],
        ].filter(([, data]) => data.length > 0);

        const command = getMsgDispatcherCommand(this.config);
        await this.setupTuner(command, undefined, 'resume', await this.createCheckpointDir());
        this.setStatus('RUNNING');
        this.watch(this.run());
    }

    async run() {
        const service = this.trainingService;
        service.addTrialJobMetricListener(metric => this.watch(this.onTrialJobMetrics(metric)));
        if (service.onChange) {
            service.onChange(() => this.wake());
        } else {
            setInterval(() => this.wake(), this.pollInterval * 1000); // NNI's cluster platforms
        }
        setInterval(() => this.tick(), 1000);
        await service.run();
    }

    tick() {
        if (SEARCHING.includes(this.status.status)) {
            const seconds = ++this.experimentProfile.execDuration;
            if (seconds % 10 === 0) {
                this.watch(this.storeExperimentProfile());
            }
            if (seconds > this.maxDuration) {
                this.wake();
            }
        }
    }

    watch(promise) {
        promise.catch(error => this.fail(error));
    }

    // Trials in flight may still finish and be stored; no new one starts.
    fail(error) {
        if (this.isLive) {
            this.log.error(error.message);
            this.status.errors.push(error.message);
            this.setEndtime();
            this.setStatus('ERROR');
        }
    }

    get isLive() {
        return !['ERROR', 'STOPPING', 'STOPPED', 'VIEWED'].includes(this.status.status);
    }

    // Have one more round run, after the one in progress.
    wake() {
        if (!this.roundDue && !this.ledger.interrupting) {
            this.roundDue = true;
            this.round = this.round.then(() => this.runRound()).catch(error => this.fail(error));
        }
        return this.round;
    }

    async runRound() {
        this.roundDue = false;
        await this.ledger.collect();
        if (this.isLive && this.tunerReady) {
            await this.startTrials();
            await this.updateStatus();
        }
    }

    get budget() {
        const timeIsUp = this.experimentProfile.execDuration > this.maxDuration;
        const hopeless = this.ledger.failures >= FAILURE_LIMIT && !this.ledger.anySuccess;
        return timeIsUp || hopeless ? 0 : this.maxTrialNum - this.currSubmittedTrialNum;
    }

    get freeSlots() {
        return this.experimentProfile.params.trialConcurrency - this.ledger.open.size;
    }

    async startTrials() {
        while (this.freeSlots > 0 && this.interrupted.length > 0) {
            const { form, reports } = this.interrupted.shift();
            await this.ledger.submit(form, reports);
        }
        while (this.freeSlots > 0 && this.budget > 0 && this.waitingTrials.length > 0) {
            this.currSubmittedTrialNum += 1;
            this.probe = undefined;
            await this.ledger.submit(this.waitingTrials.shift());
        }
        this.request(
            Math.min(this.freeSlots, this.budget) - this.waitingTrials.length - this.requested
        );
    }

    request(count) {
        if (count > 0) {
            this.requested += count;
            this.requestTrialJobs(count);
        }
    }

    async updateStatus() {
        const idle = this.ledger.open.size === 0;
        // A tuner may run dry only until more results are in. So ask once more, and have it echo a
        // ping to show that it has dealt with everything.
        if (idle && this.tunerDry && this.budget > 0 && !this.probe && this.dispatcher.hasProcess) {
            this.probe = 'sent';
            this.request(1);
            this.dispatcher.sendCommand(commands.PING, '');
        }
        const dryForGood =
            this.tunerDry && (this.probe === 'answered' || !this.dispatcher.hasProcess);
        if (idle && (this.budget <= 0 || dryForGood)) {
            return this.finish();
        }
        delete this.experimentProfile.endTime;
        const searching = this.tunerDry ? 'TUNER_NO_MORE_TRIAL' : 'RUNNING';
        return this.isLive && this.setStatus(this.budget <= 0 ? 'NO_MORE_TRIAL' : searching);
    }

    async finish() {
        if (this.status.status === 'DONE') {
            return;
        }
        this.setEndtime();
        await this.storeExperimentProfile(); // and with it, every result before it
        const { anySuccess, failures, lastFailure } = this.ledger;
        if (failures > 0 && !anySuccess) {
            this.fail(new Error(`No trial succeeded and ${failures} failed. ${lastFailure}`));
        } else if (this.isLive) {
            this.setStatus('DONE');
        }
    }

    async onTunerCommand(type, content) {
        switch (type) {
            case commands.INITIALIZED:
                for (const [command, data] of this.dispatcher.hasProcess
                    ? this.catchUp.splice(0)
                    : []) {
                    this.dispatcher.sendCommand(command, JSON.stringify(data));
                }
                this.tunerReady = true;
                break;
            case commands.NEW_TRIAL_JOB:
                this.requested = Math.max(0, this.requested - 1);
                this.tunerDry = false;
                this.waitingTrials.push({
                    sequenceId: this.experimentProfile.nextSequenceId++,
                    hyperParameters: { value: content, index: 0 },
                    placementConstraint: JSON.parse(content).placement_constraint ?? {
                        type: 'None',
                        gpus: [],
                    },
                });
                break;
            case commands.NO_MORE_TRIAL_JOBS:
                this.tunerDry = true;
                break;
            case commands.PING:
                this.probe &&= 'answered';
                break;
            case commands.KILL_TRIAL_JOB:
                // A verdict on the last epoch must not cost a trial its reported result.
                if (!this.ledger.hasFinal(JSON.parse(content))) {
                    await this.ledger.stop(JSON.parse(content), 'Stopped early by the assessor.');
                }
                break;
            default:
                await super.onTunerCommand(type, content);
        }
        this.wake();
    }

    async onTrialJobMetrics({ id, data }) {
        if (!this.ledger.open.has(id)) {
            await this.round; // a cluster platform may still be submitting it
        }
        try {
            this.ledger.report(id, data);
        } catch {
            this.log.warning(
                'Ignored a malformed metric, or one of a trial that has ended:',
                id,
                data
            );
        }
    }

    async updateExperimentProfile(profile, type) {
        if (type === 'SEARCH_SPACE' && this.dispatcher?.hasProcess) {
            await vetSearchSpace({ ...this.config, searchSpace: profile.params.searchSpace });
            Object.assign(this, { requested: 0, tunerDry: false, probe: undefined });
        }
        await super.updateExperimentProfile(profile, type);
        await this.wake();
    }

    async addCustomizedTrialJob(parameters) {
        const sequenceId = await super.addCustomizedTrialJob(parameters);
        await this.wake();
        return sequenceId;
    }

    // NNI relabels a trial as canceled even if it had already ended.
    async cancelTrialJobByUser(id) {
        if (!this.ledger.open.has(id)) {
            throw new Error(`Trial ${id} is not running.`);
        }
        await this.ledger.stop(id, 'Canceled by the user.', false);
        await this.wake();
    }

    async stopExperiment() {
        if (this.experimentProfile) {
            this.setStatus('STOPPING');
        }
        if (this.dispatcher) {
            await this.wake();
            await this.ledger.interrupt();
            await Promise.all([this.dispatcher.stop(), this.trainingService.cleanUp()]);
            if (this.experimentProfile.endTime === undefined) {
                this.setEndtime();
            }
            await this.storeExperimentProfile();
        }
        await IocShim.get(TensorboardManager).stop();
        await this.dataStore.close();
        if (this.experimentProfile) {
            this.setStatus('STOPPED');
        }
    }
}

// A space typed into the web UI gets the same checks as one in a file.
async function vetSearchSpace(config) {
    const checker = spawn(global.nni.args.pythonInterpreter, [
        '-P',
        '-m',
        'trialyard.config.edited_space',
    ]);
    let problems = '';
    checker.stderr.on('data', text => (problems += text));
    checker.stdin.end(JSON.stringify(config));
    const [code] = await once(checker, 'close');
    if (code !== 0) {
        throw new Error(problems.trim());
    }
}

replace(upstream, 'NNIManager', Manager);
