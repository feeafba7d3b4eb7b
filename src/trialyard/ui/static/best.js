// The best trial's parameters, the line that gave its score, and its files.
import { textOf } from '/report/cells.js';
import { trialPath, withSettings } from './address.js';
import { columnsOf } from './columns.js';
import { h, strip, update } from './dom.js';
import { size } from './format.js';
import { ask, ignoreRequestError, onFinalResult } from './server.js';

const MOST_FILES = 6;

export const fileLink = (path, name, text = name) =>
    h('a', { href: withSettings(`/api${path}/file`, { name }), target: '_blank' }, text);

// The second of its lines is the program's own, if it printed the score.
export const readingOf = lines =>
    h('div.reading', lines.map(line => (line.startsWith('  | ') ? h('code', line.slice(4)) : h('span', line))));

// Returns the `element`, and the function to `show` it.
export function bestTrial(search, signal) {
    const isRerun = Boolean(search.summary.comparison);
    const [parameters, reading, files] = [h('dl.values'), h('div'), h('div.values')];
    const rows = [
        strip('best-parameters', isRerun ? 'The leader' : 'Best parameters', parameters),
        strip('score-reading', 'Its score', reading),
        strip('best-files', isRerun ? 'Its typical run' : 'Its files', files),
    ];
    const element = h('div.card.wide.strips', { hidden: true }, rows);
    rows.forEach(row => row.classList.remove('card'));
    rows.slice(1).forEach(row => (row.hidden = true));

    let loaded;
    async function load(trial) {
        loaded = trial?.id;
        const details = trial && (await ask(search.trialPath(trial)).catch(ignoreRequestError));
        if (!details) {
            loaded = undefined;
        } else if (loaded === trial.id) {
            update(reading, readingOf(details.scoreReading));
            update(files, filesOf(search, trial, details.saved));
            [rows[1].hidden, rows[2].hidden] = [isRerun || !details.scoreReading.length, !isRerun && !details.saved.length];
        }
    }

    function show() {
        const trial = search.winner;
        const has = ({ kind, cell }) => kind === 'parameters' && trial && cell(trial) != null;
        const pair = ({ name, cell }) => h('div', h('dt', name), h('dd', textOf(cell(trial))));
        update(parameters, columnsOf(search).filter(has).map(pair));
        element.hidden = !parameters.hasChildNodes();
        if (trial?.id !== loaded) {
            load(trial);
        }
    }
    onFinalResult(() => load(search.winner), signal);
    return { element, show };
}

function filesOf(search, trial, saved) {
    const href = trialPath(search.id, trial.number);
    const chip = ([name, bytes]) =>
        h('div', fileLink(search.trialPath(trial), name, name.replace(/^[^/]+\//, '')), h('span', size(bytes)));
    return [
        search.summary.comparison && h('div', h('a', { href }, `run ${trial.number}`), h('span', 'is the nearest to its mean')),
        saved.slice(0, MOST_FILES).map(chip),
        saved.length > MOST_FILES && h('a', { href }, 'and more'),
    ];
}
