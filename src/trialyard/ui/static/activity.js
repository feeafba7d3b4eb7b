// The trials that have not ended. The table lists them after all that have, and so seldom on its first page.
import { textOf } from '/report/cells.js';
import { withdrawTrial } from './actions.js';
import { trialPath, withSettings } from './address.js';
import { bar, button, h, strip, update } from './dom.js';
import { duration } from './format.js';
import { percent } from './status.js';

const MOST_SHOWN = 8; // of each kind

// Returns the `elements`, a strip for each kind, and the function to `show` them.
export function activity(search) {
    const kinds = [
        ['running', 'Running now', () => chips(search, 'running')],
        ['paused', 'Paused', () => chips(search, 'paused')],
        ['waiting', 'Waiting', () => chips(search, 'waiting')],
        ['queued', 'Queued', () => search.summary.queued.map(one => queuedChip(search, one))],
    ];
    const elements = kinds.map(([id, title]) => strip(id, title, h('div.values.passing')));
    elements.forEach(element => (element.hidden = true));
    function show() {
        kinds.forEach(([id, , content], at) => {
            const [element, found] = [elements[at], content()];
            // One that has appeared stays, so that the page is still while trials come and go.
            const stays = id === 'running' || (id !== 'queued' && !element.hidden);
            element.hidden = !found.length && !(stays && search.summary.status === 'running');
            update(element.lastChild, found.length ? found : h('div', h('span', 'no trial')));
        });
    }
    return { elements, show };
}

function chips(search, status) {
    // Every trial waits for a moment as it starts, and gives no reason for that.
    const isOfKind = trial => trial.status === status && (status !== 'waiting' || trial.waitsFor);
    const trials = search.trials.filter(isOfKind).sort((a, b) => a.number - b.number);
    const href = withSettings(`${search.path}/trials`, { q: `status=${status}` });
    const more = trials.length > MOST_SHOWN ? [h('a', { href }, `and ${trials.length - MOST_SHOWN} more`)] : [];
    return [...trials.slice(0, MOST_SHOWN).map(trial => chip(search, trial)), ...more];
}

function chip(search, trial) {
    const { number, latest, reports, progress, place, waitsFor } = trial;
    const link = h('a', { href: trialPath(search.id, number) }, `${search.summary.comparison ? 'run' : 'trial'} ${number}`);
    if (waitsFor) {
        return h('div', link, h('span', waitsFor));
    }
    const far = progress === undefined ? reports > 0 && `at report ${reports}` : `at ${percent(progress)}`;
    const facts = [far, duration(Math.round(search.secondsOf(trial) ?? 0)), place];
    const score = latest != null && h('b', textOf(latest));
    return h('div', link, score, progress !== undefined && bar(progress), h('span', facts.filter(Boolean).join(', ')));
}

function queuedChip(search, { number, parameters }) {
    const words = { class: 'small', 'aria-label': `Withdraw trial ${number}` };
    const withdraw = search.summary.takesChanges && button('Withdraw', () => withdrawTrial(search, number), words);
    return h('div', h('b', `trial ${number}`), withdraw, h('span', parameters));
}
