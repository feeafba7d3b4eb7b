// Replaces the main loop of NNI's manager, which polls, loses count of the trials that it has asked
// for, and never ends a search that has run dry or only fails. This one acts on events.
'use strict';

const { rm } = require('node:fs/promises');
const { Demand } = require('./demand');
const { NEVER_ASKED } = require('./endings');
const { explainFailure } = require('./full_disk');
const launcher = require('./launcher');
const { Reports } = require('./metrics');
const { askPython } = require('./python');
const { nni, replace, wrap } = require('./tools');
const { TrialLedger } = require('./trial_ledger');
const { TunerLink } = require('./tuner_link');

const upstream = nni('core/nnimanager');
const commands = nni('core/commands');
const { toCudaVisibleDevices } = nni('common/experimentConfig');
const { IocShim } = nni('common/ioc_shim');
const { TensorboardManager } = nni('common/tensorboardManager');
const { NNIDataStore } = nni('core/nniDataStore');
const { getLogDir, getMsgDispatcherCommand } = nni('common/utils');

const FAILURE_LIMIT = 10;
const SEARCHING = ['RUNNING', 'NO_MORE_TRIAL', 'TUNER_NO_MORE_TRIAL'];

class Manager extends upstream.NNIManager {
    ledger = new TrialLedger(this);
    interrupted = []; // trials of an earlier run that start again
    added = []; // forms of the trials that a user has added, until they start
    catchUp = []; // commands that tell a resumed tuner of the past
    needsParameters = launcher.needsParameters; // unless the space has one point
    failuresBefore = 0;
    tunerReady = false;
    round = Promise.resolve();
    roundDue = false;

    async setupTuner(command, _cwd, mode, checkpointFolder) {
        const { args, rest } = global.nni;
        this.dispatcher = new TunerLink()
            .on('command', (type, content) => this.watch(this.onTunerCommand(type, content)))
            .on('failure', error => this.fail(error));
        this.demand = new Demand(this.dispatcher);
        this.sendInitTunerCommands();
        if (!args.tunerCommandChannel) {
            this.dispatcher.spawn(command, getLogDir(), {
                OMP_NUM_THREADS: '1',
                ...process.env,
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
        const { settings, trials, added, recap, results } = launcher.past;
        delete launcher.past;
        for (const [key, value] of Object.entries(settings)) {
            profile.params[key] = value ?? undefined;
        }
        this.experimentProfile = profile;
        this.config = profile.params;
        this.trainingService ??= await this.initTrainingService(this.config);

        for (const { form, cutOff, attempts } of trials.filter(trial => trial.cutOff)) {
            form.envId = (await this.dataStore.getTrialJob(form.id)).envId;
            const reports = new Reports(cutOff);
            if (this.ledger.setAside({ id: form.id, form }, reports) === 'WAITING') {
                this.interrupted.push({ form, reports, attempts: attempts + 1 });
            }
        }
        trials.forEach(({ form, status, message }) => this.ledger.count(form.id, status, message));
        this.failuresBefore = this.ledger.failures; // the script may have been mended since
        this.currSubmittedTrialNum = trials.length;
        this.added = added;
        profile.nextSequenceId = [...trials.map(trial => trial.form), ...added].reduce(
            (next, form) => Math.max(next, form.sequenceId + 1),
            0
        );
        delete profile.endTime;
        await this.storeExperimentProfile();

        this.catchUp = [
            [commands.ADD_CUSTOMIZED_TRIAL_JOB, recap],
            [commands.IMPORT_DATA, results],
        ].filter(([, text]) => text && !global.nni.args.tunerCommandChannel);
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
            this.status.errors.push(explainFailure(error));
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
        const { anySuccess, failures } = this.ledger;
        const onlyFails = !anySuccess && failures - this.failuresBefore >= FAILURE_LIMIT;
        const isOver = timeIsUp || onlyFails || this.ledger.ignoresParameters;
        return isOver ? 0 : this.maxTrialNum - this.currSubmittedTrialNum;
    }

    get freeSlots() {
        return this.experimentProfile.params.trialConcurrency - this.ledger.open.size;
    }

    async startTrials() {
        while (this.freeSlots > 0 && this.interrupted.length > 0) {
            const { form, reports, attempts } = this.interrupted.shift();
            await this.ledger.submit(form, reports, attempts);
        }
        for (const queue of [this.added, this.waitingTrials]) {
            while (this.freeSlots > 0 && this.budget > 0 && queue.length > 0) {
                this.currSubmittedTrialNum += 1;
                await this.ledger.submit(queue.shift());
            }
        }
        this.demand.ask(Math.min(this.freeSlots, this.budget) - this.waitingTrials.length);
    }

    async updateStatus() {
        if (this.ledger.open.size === 0 && (this.budget <= 0 || this.demand.isRefused)) {
            return this.finish();
        }
        delete this.experimentProfile.endTime;
        const searching = this.demand.isRefused ? 'TUNER_NO_MORE_TRIAL' : 'RUNNING';
        return this.isLive && this.setStatus(this.budget <= 0 ? 'NO_MORE_TRIAL' : searching);
    }

    async finish() {
        if (this.status.status === 'DONE') {
            return;
        }
        this.setEndtime();
        await this.storeExperimentProfile(); // and with it, every result before it
        const { anySuccess, failures, lastFailure } = this.ledger;
        if (this.ledger.ignoresParameters) {
            this.fail(new Error(`Stopped after the first few trials. ${NEVER_ASKED}`));
        } else if (failures > 0 && !anySuccess) {
            this.fail(new Error(`No trial succeeded and ${failures} failed. ${lastFailure}`));
        } else if (this.currSubmittedTrialNum === 0 && this.demand.isRefused) {
            this.fail(new Error('The tuner offered no trial. Check its classArgs and the space.'));
        } else if (this.isLive) {
            this.setStatus('DONE');
        }
    }

    async onTunerCommand(type, content) {
        switch (type) {
            case commands.INITIALIZED:
                for (const [command, text] of this.catchUp.splice(0)) {
                    this.dispatcher.sendCommand(command, text);
                }
                this.tunerReady = true;
                break;
            case commands.NEW_TRIAL_JOB:
                this.demand.onDelivery();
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
                this.demand.onRefusal();
                break;
            case commands.PING:
                this.demand.onEcho();
                break;
            case commands.KILL_TRIAL_JOB:
                // A verdict on the last epoch must not cost a trial its reported result.
                if (!this.ledger.hasReachedItsEnd(JSON.parse(content))) {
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
            const edited = { ...this.config, searchSpace: profile.params.searchSpace };
            const checked = await askPython('trialyard.config.edited_space', edited);
            profile.params.searchSpace = checked.space;
            this.needsParameters = checked.needsParameters;
        }
        const stored = super.updateExperimentProfile(profile, type);
        this.demand?.onNews();
        await stored;
        await this.wake();
    }

    // NNI confirms a trial before it is stored, and even if the budget has no room for it.
    async addCustomizedTrialJob(parameters) {
        if (this.readonly) {
            return super.addCustomizedTrialJob(parameters);
        }
        if (this.currSubmittedTrialNum + this.added.length >= this.maxTrialNum) {
            throw new Error('reach maxTrialNum');
        }
        const value = JSON.stringify({ ...launcher.addedTrial, parameters: JSON.parse(parameters) });
        const sequenceId = this.experimentProfile.nextSequenceId++;
        const form = { sequenceId, hyperParameters: { value, index: 0 } };
        const stored = this.dataStore.storeTrialJobEvent('ADD_CUSTOMIZED', '', parameters, { form });
        this.added.push(form);
        await stored;
        await this.wake();
        return sequenceId;
    }

    // NNI relabels a trial as canceled even if it had already ended.
    async cancelTrialJobByUser(id) {
        if (!this.ledger.open.has(id)) {
            throw new Error(`Trial ${id} is not running.`);
        }
        await this.ledger.stop(id, 'Canceled by the user.', { early: false });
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
            await rm(launcher.workspaces, { recursive: true, force: true }).catch(() => {});
            if (this.experimentProfile.endTime === undefined) {
                this.setEndtime();
            }
            await this.storeExperimentProfile().catch(error => this.log.error(error.message));
        }
        await IocShim.get(TensorboardManager).stop();
        await this.dataStore.close();
        if (this.experimentProfile) {
            this.setStatus('STOPPED');
        }
    }
}

replace(upstream, 'NNIManager', Manager);

// NNI stored added trials without the index that its own Python client requires.
wrap(NNIDataStore.prototype, 'parseHyperParameter', function (parse, text) {
    const record = parse(text);
    return record && Object.assign(record, { parameter_index: record.parameter_index ?? 0 });
});
