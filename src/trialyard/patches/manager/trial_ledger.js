// The trials in flight: stores what each reports and how it ends, and passes both to the tuner.
// NNI drops a trial's first metrics, stores every final result, and gives no reason for an ending.
'use strict';

const { setAwakeTimeout } = require('./clock');
const { verdictOn, wasLost } = require('./endings');
const launcher = require('./launcher');
const { Reports } = require('./metrics');
const { nni } = require('./tools');

const commands = nni('core/commands');

const FIRST_FEW = 3;

class TrialLedger {
    open = new Map();
    failures = 0;
    lastFailure = '';
    anySuccess = false;
    anyAsked = false;
    neverAsked = 0;
    interrupting = false;

    constructor(manager) {
        this.manager = manager;
    }

    async submit(form, reports = new Reports(), attempts = 1) {
        const detail = await this.manager.trainingService.submitTrialJob(form);
        const { parameter_id: parameterId } = JSON.parse(form.hyperParameters.value);
        this.open.set(detail.id, { detail, parameterId, reports, attempts, seen: 'WAITING' });
        this.storeEvent('WAITING', detail, form.hyperParameters.value);
    }

    storeEvent(status, detail, parameters) {
        this.manager.watch(
            this.manager.dataStore.storeTrialJobEvent(status, detail.id, parameters, detail)
        );
    }

    // NNI takes an event's data for parameters, but ignores those whose index it has seen.
    storeEnding(status, detail, ending = {}) {
        const { parameter_index } = JSON.parse(detail.form.hyperParameters.value);
        this.storeEvent(status, detail, JSON.stringify({ parameter_index, ending }));
    }

    report(id, text) {
        const trial = this.open.get(id);
        // The channel says who is reporting, even if the trial never asked for its parameters.
        const metric = { ...JSON.parse(text), trial_job_id: id, parameter_id: trial.parameterId };
        if (metric.restarts) {
            trial.reports.restart();
        }
        trial.progress = metric.progress;
        if (metric.type === 'FINAL' && metric.progress === 1 && trial.stoppedAs === 'EARLY_STOPPED') {
            // The stop came after its last step.
            Object.assign(trial, { stoppedAs: 'SUCCEEDED', stopReason: undefined, timedOut: false });
        }
        const replaces = trial.reports.departsFromEarlierRun(metric);
        // An interrupted trial's final result would be that of a half-trained model.
        if (!(this.interrupting && metric.type === 'FINAL') && trial.reports.add(metric)) {
            const { dataStore, dispatcher } = this.manager;
            if (metric.type !== 'FINAL' && metric.progress !== undefined) {
                this.manager.watch(dataStore.db.storeProgress(id, metric.sequence, metric.progress));
            }
            this.manager.watch(dataStore.storeMetricData(id, JSON.stringify(metric)));
            if (replaces) {
                this.manager.watch(dataStore.db.dropReplacedPoints(id, metric.sequence));
                metric.replaces_rest = true;
            }
            if (trial.parameterId === null) {
                metric.parameters = JSON.parse(trial.detail.form.hyperParameters.value).parameters;
            }
            dispatcher.sendCommand(commands.REPORT_METRIC_DATA, JSON.stringify(metric));
        }
    }

    hasFinal(id) {
        return this.open.get(id)?.reports.final !== undefined;
    }

    hasReachedItsEnd(id) {
        return this.hasFinal(id) || this.open.get(id)?.progress === 1;
    }

    async stop(id, reason, { early = true, timedOut = false } = {}) {
        const trial = this.open.get(id);
        if (trial && !trial.stoppedAs) {
            trial.stopReason = reason;
            trial.timedOut = timedOut && !this.hasFinal(id);
            const status = this.hasFinal(id) ? 'SUCCEEDED' : 'EARLY_STOPPED';
            trial.stoppedAs = early ? status : 'USER_CANCELED';
            await this.manager.trainingService.cancelTrialJob(id, early);
        }
    }

    // Store each change of status since the last call.
    async collect() {
        for (const [id, trial] of this.open) {
            const detail = { ...(await this.manager.trainingService.getTrialJob(id)) };
            const changed = detail.status !== trial.seen || detail.message !== trial.message;
            Object.assign(trial, { detail, seen: detail.status, message: detail.message });
            if (launcher.ended.includes(detail.status)) {
                if (!trial.hasRun && detail.startTime) {
                    this.storeEvent('RUNNING', detail);
                }
                if (this.deservesRetry(trial)) {
                    this.retry(id, trial);
                } else {
                    this.close(id, trial);
                }
            } else if (changed) {
                this.storeEvent(detail.status, detail);
                if (detail.status === 'RUNNING' && !trial.hasRun) {
                    trial.hasRun = true;
                    this.limitDuration(id, trial);
                }
            }
        }
    }

    limitDuration(id, trial) {
        const seconds = this.manager.maxTrialDuration;
        if (seconds < Infinity) {
            const reason = `Stopped at the time limit of ${seconds} s.`;
            const stop = () => this.manager.watch(this.stop(id, reason, { timedOut: true }));
            trial.timer = setAwakeTimeout(stop, seconds * 1000);
        }
    }

    deservesRetry({ detail, reports, stoppedAs, attempts }) {
        const isOver = stoppedAs || reports.final !== undefined || attempts > launcher.retries;
        return wasLost(detail) && !isOver && this.manager.isLive;
    }

    // The trial keeps its slot, and neither the budget nor the tuner hears of it.
    retry(id, trial) {
        const { detail, attempts } = trial;
        const cause = detail.ending.cause ?? detail.ending.signal;
        const message = `Attempt ${attempts} was lost (${cause}). It runs again.`;
        this.storeEnding('WAITING', { ...detail, message }, { ...detail.ending, attempts });
        clearInterval(trial.timer);
        trial.reports.restart();
        Object.assign(trial, { attempts: attempts + 1, seen: 'WAITING', hasRun: false });
        this.manager.trainingService.runAgain(id);
    }

    close(id, trial) {
        const { detail, attempts } = trial;
        const { status, message, wasStopped } = verdictOn(trial, this.manager.needsParameters);
        clearInterval(trial.timer);
        this.open.delete(id);
        const timedOut = Boolean(wasStopped && trial.timedOut);
        this.manager.trainingService.release?.(id, wasStopped && status !== 'SUCCEEDED' && !timedOut);
        this.storeEnding(status, { ...detail, message }, { ...detail.ending, attempts, timedOut });
        this.count(id, status, message);
        this.anyAsked ||= detail.hasAsked;
        this.neverAsked += detail.status === 'SUCCEEDED' && status === 'FAILED';
        this.manager.demand.onNews();
        const { value } = detail.form.hyperParameters;
        const end = { trial_job_id: id, event: status, hyper_params: value };
        this.manager.dispatcher.sendCommand(commands.TRIAL_END, JSON.stringify(end));
    }

    // Whether the first few trials show that the script does not ask for its parameters.
    get ignoresParameters() {
        return this.neverAsked >= FIRST_FEW && !this.anyAsked;
    }

    count(id, status, message) {
        this.anySuccess ||= status === 'SUCCEEDED' || status === 'EARLY_STOPPED';
        if (status === 'FAILED') {
            this.failures += 1;
            this.lastFailure = `Trial ${id}: ${message ?? 'see its stderr.'}`;
        }
    }

    // End every process because the experiment stops.
    async interrupt() {
        this.interrupting = true;
        const service = this.manager.trainingService;
        await Promise.allSettled([...this.open.keys()].map(id => service.cancelTrialJob(id)));
        for (const [id, trial] of this.open) {
            clearInterval(trial.timer);
            if (trial.stoppedAs) {
                this.close(id, trial); // it was on its way out already
            } else {
                this.setAside(trial.detail, trial.reports);
            }
        }
        this.open.clear();
    }

    // A trial that was cut off runs again on resume, unless its result is already in.
    setAside(detail, reports) {
        const [status, message] =
            reports.final === undefined
                ? ['WAITING', 'Interrupted. It runs again when the experiment is resumed.']
                : ['SUCCEEDED', 'Interrupted after it had reported its final result.'];
        this.storeEnding(status, { ...detail, message, endTime: Date.now() }, { interrupted: true });
        return status;
    }
}

module.exports = { TrialLedger };
