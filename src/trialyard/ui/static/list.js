// All experiments.
import { compareCells, count, counted, textOf } from '/report/cells.js';
import { deleteExperiment } from './actions.js';
import { changeSettings, experimentPath, setting, sortBy, sorting, withSettings } from './address.js';
import { badge, bar, button, checkbox, command, h, sortHeader, update } from './dom.js';
import { age, date, shareDone, size } from './format.js';
import { follow } from './server.js';
import { absent } from './table.js';

const START = `trialyard sweep --maximize val_acc -- python train.py --lr 'loguniform(1e-5,1e-1)'`;
const TRY = 'trialyard tune wine --budget 30s -o model';

// Each has a title, what it sorts by, and what it shows.
const COLUMNS = {
    name: ['Name', one => one.name, nameOf],
    status: ['Status', one => one.status, one => badge(one.status)],
    progress: ['Progress', one => one.ended, progressOf],
    best: ['Best score', one => one.best, one => textOf(one.best)],
    age: ['Age', one => one.started && -one.started, one => h('span', { title: date(one.started) }, age(one.started))],
    disk: ['Disk', one => one.bytes, one => size(one.bytes)],
};

function nameOf({ id, name }) {
    return [h('a.name', { href: experimentPath(id) }, name), name !== id && h('span.hint', id)];
}

function progressOf(one) {
    const share = one.status === 'done' ? 1 : shareDone(one);
    const text = one.planned ? `${count(one.ended)} of ${count(one.planned)}` : counted(one.ended, 'trial');
    return h('span.progress', { 'data-status': one.status }, bar(share ?? 0), text);
}

export class Experiments {
    path = '/experiments';
    #byId = new Map();

    get all() {
        return [...this.#byId.values()].filter(Boolean);
    }

    // The server reads a long list in several turns.
    get seconds() {
        return this.all.every(one => one.status) ? 1.5 : 0.05;
    }

    apply({ isWhole, experiments = {} }) {
        this.#byId = new Map([...(isWhole ? [] : this.#byId), ...Object.entries(experiments)]);
    }
}

export function listScreen(main, signal) {
    document.title = 'Experiments · trialyard';
    const [experiments, marked] = [new Experiments(), new Set()];
    const oninput = ({ target }) => (changeSettings({ q: target.value }), show());
    const words = { placeholder: 'Search by name, id or status', 'aria-label': 'Search the experiments' };
    const input = h('input.filter', { type: 'search', value: setting('q'), oninput, ...words });
    const [summary, buttons, table, empty] = [h('p.hint', 'Loading…'), h('span.buttons'), h('table.experiments'), h('div')];
    const list = h('section.card', { hidden: true }, h('div.controls', input, buttons), h('div.scroll', table));
    main.replaceChildren(h('div.heading', h('div', h('h1', 'Experiments'), summary)), list, empty);

    function row(one) {
        const toggle = isOn => (isOn ? marked.add(one.id) : marked.delete(one.id), show());
        const remove = { class: 'small', 'aria-label': `Delete ${one.name}` };
        return h(
            'tr',
            h('td', one.ended !== undefined && checkbox(`Compare ${one.name}`, marked.has(one.id), toggle)),
            Object.entries(COLUMNS).map(([name, [, value, shown]]) =>
                h('td', { 'data-column': name }, value(one) == null ? absent() : shown(one))
            ),
            h('td.end', one.isInUse === false && button('Delete', () => deleteExperiment(one), remove))
        );
    }

    function show(refusal) {
        const { all } = experiments;
        const [sorted, sign] = sorting('age');
        const [, value] = Object.hasOwn(COLUMNS, sorted) ? COLUMNS[sorted] : COLUMNS.age;
        const wanted = setting('q').toLowerCase().split(/\s+/);
        const matches = one => wanted.every(word => `${one.name} ${one.id} ${one.status}`.toLowerCase().includes(word));
        const shown = all.filter(matches).sort((a, b) => compareCells(value(a), value(b), sign));
        const headers = Object.entries(COLUMNS).map(([name, [title]]) =>
            sortHeader(title, name === sorted && sign, () => (sortBy(name, [sorted, sign]), show()))
        );
        const none = !shown.length && h('tr', h('td.hint', { colspan: 8 }, 'No experiment matches.'));
        update(table, h('thead', h('tr', h('td'), headers, h('td'))), h('tbody', shown.map(row), none));

        const ids = all.map(one => one.id).filter(id => marked.has(id));
        const href = withSettings('/compare', { experiment: ids });
        update(buttons, ids.length > 0 && h('a.button.primary', { href }, `Compare ${ids.length}`));
        const running = all.filter(one => one.status === 'running').length;
        const bytes = all.reduce((sum, one) => sum + (one.bytes ?? 0), 0);
        update(summary, refusal ?? (all.length > 0 && `${count(all.length)} in all, ${running} running, ${size(bytes)} on disk`));
        list.hidden = !all.length;
        update(empty, !all.length && !refusal && welcome());
    }
    follow(experiments, show, signal, () => experiments.seconds);
}

const welcome = () =>
    h(
        'section.card.welcome',
        h('h2', 'There is no experiment yet'),
        h('p', 'Start one in a terminal, and it shows up here. This tunes a script of yours, unedited:'),
        command(START),
        h('p', 'Or try it on a table that is installed already:'),
        command(TRY)
    );
