// The columns of an experiment's trials. Each has a `name`, a `cell(trial)`, and perhaps `isShown`.
// One may have its own `text(cell)`, and `tags(trial)`, which a filter takes for further values.
import { duration } from './format.js';

const MOST_METRICS_SHOWN = 4; // at first

const own = (name, title, cell, isShown = true) => ({ name, title, kind: 'trial', cell, isShown });

export function columnsOf(search) {
    const [{ columns, objectiveData, comparison }, { scoreName }] = [search.summary, search];
    const stored = columns.map(({ kind, name, own }, place) => ({
        ...{ kind, name, own, place, title: name, isShown: true },
        cell: trial => trial.cells[place],
    }));
    const [parameters, metrics] = ['parameters', 'metrics'].map(kind =>
        stored.filter(column => column.kind === kind)
    );
    const isGoal = column => objectiveData.metrics.indexOf(column.own) > 0;
    const others = metrics.filter(column => !isGoal(column));
    others.forEach((column, index) => (column.isShown = index < MOST_METRICS_SHOWN && column.own !== scoreName));
    const front = new Set(objectiveData.front);
    const tags = trial =>
        [
            trial.id === objectiveData.front[0] && 'best',
            front.has(trial.id) && 'front',
            trial.succeeded && !trial.feasible && 'breaks a limit',
        ].filter(Boolean);
    return [
        own('rank', 'Rank', trial => trial.rank, !comparison),
        ...(comparison ? [own('candidate', 'Candidate', trial => trial.candidate)] : []),
        own('trial', comparison ? 'Run' : 'Trial', trial => trial.number),
        own('id', 'Id', trial => trial.id, false),
        { ...own('status', 'Status', trial => trial.status), tags },
        { ...own('score', 'Score', trial => trial.score), tags }, // which the table shows beside it
        ...metrics.filter(isGoal),
        { ...own('seconds', 'Time', trial => search.secondsOf(trial)), text: duration, isTime: true },
        ...(search.listed.some(trial => trial.place) ? [own('place', 'Ran on', trial => trial.place)] : []),
        ...parameters.sort(byFamily(parameters)),
        ...others,
        own('error', 'Error', trial => trial.error, search.listed.some(trial => trial.error)),
        { name: 'cause', kind: 'filter', cell: trial => trial.cause },
    ];
}

// A nested choice's parameters stand together, whenever each first appeared.
function byFamily(parameters) {
    const family = column => column.own.split('.')[0];
    const families = parameters.map(family);
    return (a, b) => families.indexOf(family(a)) - families.indexOf(family(b));
}
