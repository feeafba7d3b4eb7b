// The four answers at the top of an experiment.
import { count, counted, textOf } from '/report/cells.js';
import { improvements } from '/report/charts.js';
import { trialPath } from './address.js';
import { bar, h, tile } from './dom.js';
import { duration, shareDone } from './format.js';

const FEWEST_TRIALS = 8; // to tell a trend
const RECENT_SHARE = 0.25;
const SMALLEST_GAIN = 0.01; // of the distance from the median score to the best

function bestTile(search) {
    const { best, summary } = search;
    if (!best) {
        const nearest = search.trials.find(trial => trial.succeeded);
        const link = nearest && h('a', { href: trialPath(summary.id, nearest.number) }, `trial ${nearest.number}`);
        const why = nearest ? ['No trial meets the limits. The nearest is ', link, '.'] : 'No trial has finished with a score.';
        return tile('best', 'Best score', '–', why);
    }
    const after = best.spans.length > 0 && `, after ${duration(best.spans.at(-1)[1])}`;
    const link = h('a', { href: trialPath(summary.id, best.number) }, `trial ${best.number}`);
    return tile('best', `Best ${search.scoreName ?? 'score'}`, textOf(best.score), link, after);
}

export function trialsTile({ trials, summary }) {
    const counts = [...Map.groupBy(trials, trial => trial.status)];
    const tally = counts.map(([status, some]) => `${count(some.length)}\u00a0${status}`);
    const queued = summary.queued.length ? [`${summary.queued.length} queued`] : [];
    const planned = summary.planned && h('small', ` of ${count(summary.planned)}`);
    return tile('count', summary.comparison ? 'Runs ended' : 'Trials ended', [count(summary.ended), planned], [...tally, ...queued].join(', '));
}

export function timeTile({ summary }) {
    const { status, left, seconds, timeLimit, concurrency } = summary;
    const limit = timeLimit ? ` of ${duration(timeLimit)}` : '';
    if (status !== 'running') {
        return tile('time', 'Search time', duration(seconds), timeLimit && `limit ${duration(timeLimit)}`);
    }
    const share = shareDone(summary);
    const details = [share !== null && bar(share), `${duration(seconds)}${limit} so far, ${concurrency} at once`];
    const unknown = share === null ? 'No limit' : 'Unknown';
    return tile('time', 'Time left', left == null ? unknown : [h('small', 'about '), duration(Math.max(1, left))], details);
}

// Whether the last quarter of the trials has brought more than a trifle.
function trend({ trials, best, summary }) {
    const when = trial => trial.spans.at(-1)?.[1] ?? trial.number;
    const timed = trials.filter(trial => trial.evaluated).map(trial => [when(trial), trial]);
    const ended = timed.sort((a, b) => a[0] - b[0]).map(([, trial]) => trial);
    if (!best || ended.length < FEWEST_TRIALS) {
        return ['Too early', `This needs ${FEWEST_TRIALS} trials with a score.`];
    }
    const recent = new Set(ended.slice(-Math.max(FEWEST_TRIALS / 2, Math.ceil(RECENT_SHARE * ended.length))));
    const last = `the last ${counted(recent.size, 'trial')}`;
    if (summary.objectiveData.goals > 1) {
        const fresh = [...recent].filter(trial => summary.objectiveData.front.includes(trial.id)).length;
        return [fresh ? 'Yes' : 'No', `${fresh || 'None'} of ${last} reached the front.`];
    }
    if (!recent.has(best)) {
        return ['No', `No better score in the last ${counted(ended.length - 1 - ended.indexOf(best), 'trial')}.`];
    }
    const before = improvements(trials, when).findLast(trial => !recent.has(trial));
    if (!before) {
        return ['Yes', `The first result came in ${last}.`];
    }
    const feasible = trials.filter(trial => trial.feasible);
    const [gain, lead] = [before, feasible[feasible.length >> 1]].map(one => Math.abs(best.score - one.score));
    const gained = `The best score gained ${Number(gain.toPrecision(2))} in ${last}.`;
    return [gain > SMALLEST_GAIN * lead ? 'Yes' : 'Barely', gained];
}

// Returns a function that gives the tiles. The trend needs a sort, so it waits for a new result.
export function tilesOf(search) {
    let version, verdict;
    return () => {
        if (version !== search.resultsVersion) {
            [version, verdict] = [search.resultsVersion, trend(search)];
        }
        return [bestTile(search), trialsTile(search), timeTile(search), tile('trend', 'Still improving?', ...verdict)];
    };
}
