// NNI gives a trial the start and end of its last run. One that was cut off gets `seconds` too, as
// in results.history: the sum of its runs, of which one that was cut off ends at its last report.
'use strict';

const { nni, wrap } = require('./tools');

const store = nni('core/nniDataStore').NNIDataStore.prototype;
const RUNS = Symbol('runs'); // which JSON leaves out

wrap(store, 'getTrialJobsByReplayEvents', function (replay, events) {
    const trials = replay(events);
    for (const { trialJobId, event, timestamp, data } of events) {
        const trial = trials.get(trialJobId);
        if (trial) {
            const runs = (trial[RUNS] ??= { starts: new Set() });
            runs.isCutOff = Boolean(data && this.parseHyperParameter(data)?.ending?.interrupted);
            if (event === 'RUNNING') {
                runs.starts.add(timestamp);
            }
        }
    }
    return trials;
});

wrap(store, 'queryTrialJobs', async function (query, ...args) {
    const trials = await query(...args);
    for (const trial of trials) {
        const { starts, isCutOff } = trial[RUNS];
        if (starts.size > 1 || isCutOff || trial.status === 'WAITING') {
            const reports = (await this.getMetricData(trial.trialJobId)).map(row => row.timestamp);
            const end = trial.status === 'RUNNING' ? Date.now() : trial.endTime;
            const isOwnEnd = !isCutOff && trial.status !== 'WAITING';
            trial.seconds = secondsOf([...starts], reports, isOwnEnd ? end : undefined);
        }
    }
    return trials;
});

function secondsOf(starts, reports, lastEnd) {
    const spans = starts.map((start, run) => {
        const next = starts[run + 1] ?? Infinity;
        const lastReport = reports.findLast(time => start <= time && time < next) ?? start;
        return (next === Infinity ? lastEnd ?? lastReport : lastReport) - start;
    });
    return spans.reduce((sum, span) => sum + span, 0) / 1000;
}
