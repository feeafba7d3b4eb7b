// The table of an experiment's trials. It holds one page at a time, so thousands sort at once.
import { compareCells, count, textOf, valueOf } from '/report/cells.js';
import { download, stopTrial } from './actions.js';
import { changeSettings, recallSettings, rememberSettings, setting, settings, sortBy, sorting, trialPath } from './address.js';
import { candidateLink, candidateOf } from './candidate.js';
import { setIsSelected, selectedKeys, comparePath, keyOf, setSelected } from './selection.js';
import { columnsOf } from './columns.js';
import { badge, button, checkbox, h, sortHeader, update } from './dom.js';
import { STANDINGS, filtered, termsOf, withTerm } from './filter.js';
import { statusOf } from './status.js';

const KINDS = { trial: 'Trial', parameters: 'Parameters', metrics: 'Metrics' };
const REMEMBERED = ['q', 'sort', 'order', 'show', 'hide'];

export class TrialTable {
    #input = h('input.filter', {
        type: 'search',
        placeholder: 'Filter, such as score>0.9 status=failed',
        title: 'Terms: NAME=A,B  NAME=LOW..HIGH  NAME<X  NAME!=A  front  breaks a limit  or any word',
        autocapitalize: 'none',
        'aria-label': 'Filter the trials',
        spellcheck: 'false',
        oninput: () => this.setFilter(this.#input.value),
    });
    #statuses = h('select', {
        'aria-label': 'Status',
        onchange: ({ target }) =>
            this.setFilter(withTerm(setting('q'), 'status', target.value ? [target.value] : [])),
    });
    #chooser = h('div.menu');
    #buttons = h('span.buttons');
    #problem = h('p.hint.bad', { role: 'status' });
    #table = h('table.trials');
    #pager = h('div.pager');
    #selection = {};

    constructor(search, pageSize, onFilter = () => {}) {
        Object.assign(this, { search, pageSize, onFilter });
        recallSettings(search.id);
        this.#input.value = setting('q');
        const chooser = h('details.dropdown', h('summary', 'Columns'), this.#chooser);
        this.element = h(
            'div',
            h('div.controls', this.#input, this.#statuses, chooser, this.#buttons),
            this.#problem,
            h('div.scroll', { tabindex: 0, role: 'region', 'aria-label': 'The trials' }, this.#table),
            this.#pager
        );
    }

    setFilter(filter) {
        if (this.#input.value !== filter) {
            this.#input.value = filter;
        }
        changeSettings({ q: filter, page: '' });
        this.show();
        this.onFilter();
    }

    // The `columns`, and the `trials` that pass the filter, in the table's order.
    get selection() {
        const [name, sign] = sorting('rank');
        const stamp = [this.search.version, setting('q'), name, sign].join();
        if (stamp !== this.#selection.stamp) {
            const columns = columnsOf(this.search);
            const { trials, refusals, notes } = filtered(this.search.listed, setting('q'), columns);
            const { cell } = columns.find(column => column.name === name) ?? columns[0];
            const sorted = trials.toSorted((a, b) => compareCells(cell(a), cell(b), sign));
            const { tags } = columns.find(column => column.name === 'status');
            const tagged = new Set(this.search.listed.flatMap(tags));
            const hasFront = this.search.summary.objectiveData.front.length > 1;
            const standings = STANDINGS.slice(hasFront ? 1 : 2).filter(word => tagged.has(word));
            const statuses = [...new Set(this.search.listed.map(trial => trial.status)), ...standings];
            this.#selection = { stamp, columns, problems: [...refusals, ...notes], statuses, trials: sorted };
        }
        return this.#selection;
    }

    show() {
        const { columns, trials, problems } = this.selection;
        rememberSettings(this.search.id, REMEMBERED);
        const pages = Math.ceil(trials.length / this.pageSize);
        const page = Math.max(1, Math.min(parseInt(setting('page')) || 1, pages));
        const first = (page - 1) * this.pageSize;
        const rows = trials.slice(first, first + this.pageSize);
        const shown = columns.filter(column => column.kind !== 'filter' && isShown(column));
        const marked = selectedKeys();
        update(
            this.#table,
            h('thead', h('tr', h('td'), shown.map(column => this.#header(column)), h('td'))),
            h('tbody', rows.map(trial => this.#row(trial, shown, marked)))
        );
        this.#showControls(marked);
        update(this.#problem, problems.join(' '));
        const turn = (text, to) =>
            button(text, () => this.#change({ page: to > 1 ? to : '' }), { disabled: to < 1 || to > pages });
        const all = this.search.listed.length;
        const range = `${count(first + 1)} to ${count(first + rows.length)} of ${count(trials.length)}`;
        const among = trials.length < all ? `, filtered from ${count(all)}` : '';
        update(
            this.#pager,
            h('span.hint', rows.length ? range + among : all ? 'No trial passes the filter.' : 'No trials yet.'),
            pages > 1 && [turn('Previous', page - 1), turn('Next', page + 1)]
        );
    }

    #change(values) {
        changeSettings(values);
        this.show();
    }

    #showControls(marked) {
        const { columns, trials, statuses } = this.selection;
        const status = termsOf(setting('q')).find(term => term.name.toLowerCase() === 'status' && term.operator === '=');
        const options = statuses.map(one => h('option', { value: one }, one));
        update(this.#statuses, h('option', { value: '' }, 'Any status'), options);
        this.#statuses.value = statuses.find(one => one === status?.values.join().toLowerCase()) ?? '';

        const toggle = column => isOn => {
            const others = key => settings(key).filter(name => name !== column.name);
            const lists = { show: others('show'), hide: others('hide') };
            lists[isOn ? 'show' : 'hide'].push(isOn === column.isShown ? '' : column.name);
            this.#change(lists);
        };
        const choice = column => h('label', checkbox(column.title, isShown(column), toggle(column)), column.title);
        const groups = Object.entries(KINDS).map(([kind, title]) => {
            const some = columns.filter(column => column.kind === kind);
            return some.length > 0 && h('fieldset', h('legend', title), some.map(choice));
        });
        update(this.#chooser, groups);

        const csv = () => download(this.search, 'csv', trials.map(trial => trial.id));
        const clear = () => (setSelected([]), this.show());
        update(
            this.#buttons,
            button('CSV', csv, { title: 'Download these trials, with every column' }),
            marked.length > 0 && [
                h('a.button.primary', { href: comparePath() }, `Compare ${marked.length}`),
                button('Unselect', clear),
            ]
        );
    }

    #header({ name, title, kind }) {
        const [sorted, sign] = sorting('rank');
        const sort = () => (sortBy(name, [sorted, sign]), this.show());
        return sortHeader(title, name === sorted && sign, sort, { class: kind });
    }

    #row(trial, columns, marked) {
        const { search } = this;
        const key = keyOf(search, trial);
        const toggle = isOn => (setIsSelected(key, isOn), this.show());
        const canStop = search.summary.hasManager && ['running', 'paused', 'waiting'].includes(trial.status);
        const stop = { class: 'small', 'aria-label': `Stop trial ${trial.number}` };
        return h(
            'tr',
            h('td', checkbox(`Compare trial ${trial.number}`, marked.includes(key), toggle)),
            columns.map(column => this.#cell(trial, column)),
            h('td.end', canStop && button('Stop', () => stopTrial(search, trial), stop))
        );
    }

    #cell(trial, { name, cell, text = textOf }) {
        const [value, { search }] = [cell(trial), this];
        const td = (...content) => h('td', { 'data-column': name, title: valueOf(value) }, content);
        if (name === 'trial') {
            return td(h('a', { href: trialPath(search.id, trial.number) }, value));
        }
        if (name === 'score') {
            const latest = trial.latest != null && h('i.hint', `${textOf(trial.latest)} so far`);
            return td(value === undefined ? latest || absent() : textOf(value), rankBadge(search, trial));
        }
        if (value == null) {
            return td(name !== 'error' && absent());
        }
        if (name === 'candidate') {
            return td(candidateLink(search.summary.comparison, candidateOf(search, trial)));
        }
        return td(name === 'status' ? statusOf(trial) : text(value));
    }
}

const isShown = ({ name, isShown }) =>
    settings('show').includes(name) || (isShown && !settings('hide').includes(name));

export const absent = () => h('span.absent', { 'aria-label': 'absent' }, '–');

export function rankBadge(search, trial) {
    const place = search.summary.objectiveData.front.indexOf(trial.id);
    const word = place < 0 ? trial.succeeded && !trial.feasible && 'breaks a limit' : place ? 'front' : 'best';
    return word && badge(word);
}
