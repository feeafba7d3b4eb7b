// An experiment's past, read from its database for a resume.
'use strict';

const { Reports } = require('./metrics');

const ENDED = ['SUCCEEDED', 'FAILED', 'USER_CANCELED', 'SYS_CANCELED', 'EARLY_STOPPED'];

async function readTrials(dataStore) {
    const trials = new Map();
    for (const row of await dataStore.db.queryTrialJobEvent()) {
        const id = row.trialJobId;
        if (id && !trials.has(id) && row.data) {
            const form = {
                id,
                sequenceId: row.sequenceId,
                hyperParameters: { value: row.data, index: 0 },
            };
            trials.set(id, {
                form,
                record: JSON.parse(row.data),
                reports: new Reports(),
                since: row.timestamp,
            });
        }
        const trial = trials.get(id);
        if (trial && row.event !== 'ADD_HYPERPARAMETER') {
            trial.status = row.event === 'USER_TO_CANCEL' ? 'USER_CANCELED' : row.event;
            trial.message = row.message;
            trial.form.envId = row.envId ?? trial.form.envId;
        }
    }

    for (const row of await dataStore.db.queryMetricData()) {
        const trial = trials.get(row.trialJobId);
        if (trial && row.data) {
            trial.reports.add({ ...row, value: JSON.parse(row.data) });
            trial.ranWith ??= findRecord(trials, trial, row);
        }
    }
    return [...trials.values()];
}

// A kill from outside, as in a shutdown, says nothing about the trial's parameters.
function wasCutOff({ status, message }) {
    const killed = status === 'FAILED' && /^.*illed by SIG(KILL|TERM|HUP)/.test(message);
    return killed || !ENDED.includes(status);
}

// Stock NNI let trials swap parameters, but a metric names the ones that produced it. Stock NNI
// also reused ids after a resume, so take the last one issued before the metric.
function findRecord(trials, trial, metric) {
    const matches = ({ record }) => String(record.parameter_id) === String(metric.parameterId);
    const owner = matches(trial)
        ? trial
        : [...trials.values()].findLast(other => matches(other) && other.since <= metric.timestamp);
    return (owner ?? trial).record;
}

// The scores that a tuner learns from, in the form of `nnictl experiment import`.
function scores(trials) {
    return trials
        .filter(
            ({ status, reports }) => reports.final ?? (status === 'EARLY_STOPPED' && reports.last)
        )
        .map(({ form, ranWith, reports }) => ({
            parameter: ranWith.parameters,
            value: reports.last,
            trialJobId: form.id,
        }));
}

// Every trial so far, for the dispatcher to go on from.
function recap(trials) {
    return trials.map(({ form, record, reports, status }) => ({
        ...record,
        parameter_source: 'resumed',
        trial_job_id: form.id,
        event: ENDED.includes(status) ? status : null,
        curve: [...reports.curve],
        final: reports.final ?? null,
    }));
}

module.exports = { ENDED, readTrials, recap, scores, wasCutOff };
