// Trials side by side, from any experiments, and experiments by their best score over time.
import { counted, textOf } from '/report/cells.js';
import { overlay, race } from '/report/charts.js';
import { seriesStyle } from '/report/plot.js';
import { changeSettings, experimentPath, go, setting, settings, trialPath, withSettings } from './address.js';
import { candidateOf } from './candidate.js';
import { setSelected } from './selection.js';
import { columnsOf } from './columns.js';
import { badge, button, card, checkbox, h, swatch, toast, update } from './dom.js';
import { duration } from './format.js';
import { Experiments } from './list.js';
import { ChartGrid } from './live_chart.js';
import { searchOf } from './search.js';
import { ask, onFinalResult, follow, ignoreRequestError } from './server.js';
import { statusOf } from './status.js';
import { absent, rankBadge } from './table.js';
import { exactly } from './trial.js';

const LONGEST_ERROR = 300; // characters

const removeButton = (name, remove) => button('×', remove, { class: 'small', 'aria-label': `Remove ${name}` });
const split = key => [key.slice(0, key.lastIndexOf('/')), key.slice(key.lastIndexOf('/') + 1)];

function change(values) {
    go(withSettings('/compare', values, location.search));
}

export function compareScreen(main, signal) {
    document.title = 'Compare · trialyard';
    const keys = [...new Set(settings('trial'))];
    const ids = [...new Set([...settings('experiment'), ...keys.map(key => split(key)[0])])];
    const [searches, refusals] = [new Map(ids.map(id => [id, searchOf(id)])), new Map()];
    const isUsable = search => search.isReady && !refusals.get(search.id);
    if (keys.length) {
        setSelected(keys);
    }

    let lines = [];
    // The experiments' colors follow the trials', so that none on the page means two things.
    const racers = [...searches.values()].map((search, at) => ({ search, ...seriesStyle(keys.length + at) }));
    // A rerun has no best score so far, since that would be its luckiest seed's.
    const racing = () => racers.filter(({ search }) => isUsable(search) && search.best);
    const raceTitles = () => scoreTitlesOf(racing().map(({ search }) => search));
    const raceOf = title => {
        const alike = racing().filter(({ search }) => raceTitles().get(search) === title);
        return race(alike.map(({ search, ...style }) => ({ ...search.data, ...style, name: titleOf(search, searches) })), title);
    };
    const races = new ChartGrid({ figure: raceOf, signal });
    const having = name => lines.filter(line => line.curves.has(name));
    const figure = name => overlay(having(name).map(line => ({ ...line, points: line.curves.get(name) })));
    const charts = new ChartGrid({ figure, signal });
    const [table, legend, raceTable, noCurves] = [h('table.compared'), h('p.legend'), h('table.pairs'), h('p.hint')];
    const onlyDifferences = checkbox('Only differences', Boolean(setting('differences')), isOn => {
        changeSettings({ differences: isOn ? '1' : '' });
        show();
    });
    const differences = h('p.hint.beside', 'Parameters that differ are marked.', h('label', onlyDifferences, 'Only differences'));
    const nothing = 'Add trials or experiments here, or tick them in their tables. They may come from different searches.';
    main.replaceChildren(
        h('div.heading', h('h1', 'Compare'), picker(keys, ids)),
        h(
            'div.stack',
            !ids.length && h('section.card.welcome', h('h2', 'Nothing is chosen yet'), h('p', nothing)),
            keys.length > 0 && [
                card('trials', 'Trials', differences, h('div.scroll', { tabindex: 0 }, table)),
                card('curves', 'Learning curves', legend, noCurves, charts.element),
            ],
            ids.length > 0 && card('race', 'Experiments by best score over time', races.element, raceTable)
        )
    );

    let stamp;
    async function show() {
        const scoreTitles = scoreTitlesOf(keys.map(key => searches.get(split(key)[0])).filter(isUsable));
        const compared = keys.map((key, at) => {
            const search = searches.get(split(key)[0]);
            const trial = isUsable(search) ? search.numbered(split(key)[1]) : undefined;
            const where = searches.size > 1 ? `${titleOf(search, searches)}, ` : '';
            const candidate = trial && candidateOf(search, trial);
            const own = candidate ? `run ${trial.number} of ${candidate.name}` : `trial ${split(key)[1]}`;
            return { key, search, trial, ...seriesStyle(at), name: where + own, scoreTitle: scoreTitles.get(search) };
        });
        update(table, comparison(compared, keys));
        update(raceTable, racers.map(({ search, color }) => raceRowOf(search, titleOf(search, searches), color, refusals.get(search.id), keys)));
        const now = [...searches.values()].map(search => search.version).join();
        if (now !== stamp) {
            stamp = now;
            races.refresh([...new Set(raceTitles().values())]);
            const found = compared.filter(one => one.trial);
            const load = async one => ({ ...one, curves: titled(await one.search.metricCurves(one.trial), one.scoreTitle) });
            const loaded = await Promise.all(found.map(load)).catch(error => ((stamp = null), ignoreRequestError(error)));
            if (loaded && now === stamp) {
                lines = loaded;
                const scores = lines.map(line => line.scoreTitle).filter(title => having(title).length);
                const names = [...new Set([...scores, ...lines.flatMap(line => [...line.curves.keys()])])];
                charts.refresh(names);
                update(legend, names.length > 0 && lines.map(line => h('span', swatch(line.color), line.name, flawOf(line.search, line.trial))));
                update(noCurves, !names.length && 'None of them has reported an intermediate result.');
            }
        }
    }
    onFinalResult(() => ((stamp = null), show()), signal);
    for (const search of searches.values()) {
        follow(search, refusal => (refusals.set(search.id, refusal), show()), signal);
    }
}

// The title of each search's score. Only scores with one title share an axis: those of one name, and
// unnamed ones with the others of their direction, unless these have several names.
function scoreTitlesOf(searches) {
    const byDirection = Map.groupBy(searches, search => search.summary.objectiveData.direction);
    return new Map(
        [...byDirection].flatMap(([direction, some]) => {
            const names = new Set(some.map(search => search.scoreName));
            const unnamed = byDirection.size > 1 ? `score (${direction === 'minimize' ? 'lower' : 'higher'} is better)` : 'score';
            const areAlike = names.has(undefined) && names.size <= 2;
            return some.map(search => [search, areAlike ? unnamed : (search.scoreName ?? unnamed)]);
        })
    );
}

// What makes a trial's curve no fair rival of the others.
function flawOf(search, trial) {
    return !trial.feasible && [' ', trial.succeeded ? rankBadge(search, trial) : badge(trial.status)];
}

const titled = (curves, scoreTitle) => new Map([...curves].map(([name, points]) => [name === 'default' ? scoreTitle : name, points]));

// Its id is added where its name is another's too.
function titleOf(search, searches) {
    const name = search.summary.name ?? search.id;
    const isShared = [...searches.values()].some(other => other !== search && other.summary.name === name);
    return isShared ? `${name} (${search.id})` : name;
}

function picker(keys, ids) {
    const select = h('select', { 'aria-label': 'Experiment' });
    const number = h('input.short', { 'aria-label': 'Trial number', placeholder: 'the best' });
    const experiments = new Experiments();
    ask(experiments.path).then(changes => {
        experiments.apply(changes);
        const usable = experiments.all.filter(one => one.status !== 'damaged').sort((a, b) => b.started - a.started);
        const text = ({ id, name }) => (name === id ? id : `${name} (${id})`);
        update(select, usable.map(one => h('option', { value: one.id, selected: one.id === ids.at(-1) }, text(one))));
    }, ignoreRequestError);

    async function addTrial(event) {
        event.preventDefault();
        const [search, typed] = [searchOf(select.value), number.value.trim()];
        try {
            search.apply(await ask(`${search.path}?cursor=${search.cursor ?? ''}`));
            const trial = typed ? search.numbered(typed) : search.isReady && search.winner;
            trial ? change({ trial: [...keys, `${search.id}/${trial.number}`] }) : toast(`It has no ${typed ? `trial ${typed}` : 'best trial'}.`, true);
        } catch (error) {
            toast(error.message, true);
        }
    }
    const addExperiment = () => change({ experiment: [...new Set([...settings('experiment'), select.value])] });
    const onsubmit = event => (select.value ? addTrial(event) : event.preventDefault());
    return h('form.buttons', { onsubmit }, select, button('Add experiment', addExperiment), number, h('button', 'Add trial'));
}

function comparison(compared, keys) {
    const header = ({ key, search, trial, color, name }) => {
        const others = keys.filter(other => other !== key);
        const remove = () => (setSelected(others), change({ trial: others }));
        const title = trial ? h('a', { href: trialPath(search.id, trial.number) }, name) : name;
        return h('th', { scope: 'col' }, h('div', swatch(color), title, removeButton(name, remove)));
    };
    const row = (title, cells, attributes = {}) =>
        h('tr', attributes, h('th', { scope: 'row' }, title), cells.map(cell => h('td', cell ?? absent())));
    const each = value => compared.map(one => (one.trial ? value(one) : undefined));
    const columns = each(({ search }) => columnsOf(search));

    function section(kind, title) {
        const names = new Set(columns.flatMap(some => (some ?? []).filter(one => one.kind === kind).map(one => one.own)));
        const rows = [...names].flatMap(name => {
            const cellAt = (one, at) => columns[at]?.find(column => column.kind === kind && column.own === name)?.cell(one.trial);
            const cells = compared.map(cellAt).map(cell => cell ?? null);
            const distinct = texts => new Set(texts.filter((_, at) => compared[at].trial)).size;
            const [exact, brief] = [exactly, textOf].map(text => cells.map(cell => (cell === null ? null : text(cell))));
            const differs = distinct(exact) > 1;
            const isShown = cells.some(cell => cell !== null) && (differs || !setting('differences'));
            const marks = { class: kind === 'parameters' && differs && 'differs' };
            return isShown ? [row(name, distinct(brief) < distinct(exact) ? exact : brief, marks)] : [];
        });
        return rows.length > 0 && [h('tr.section', h('th', { colspan: compared.length + 1 }, title)), rows];
    }
    const time = ({ search, trial }) => (trial.seconds === undefined ? null : duration(search.secondsOf(trial)));
    const ifAny = (title, cells, attributes) => cells.some(Boolean) && row(title, cells, attributes);
    const status = ({ search, trial }) =>
        trial ? [statusOf(trial), ' ', rankBadge(search, trial)] : badge(search.cursor ? 'not found' : 'unknown');
    const scoreTitles = new Set(compared.filter(one => one.trial).map(one => one.scoreTitle));
    const score = ({ trial, scoreTitle }) => {
        const kind = scoreTitles.size > 1 && h('div.hint', scoreTitle);
        return trial.score === undefined ? null : [h(trial.feasible ? 'b' : 'span', textOf(trial.score)), kind];
    };
    return [
        h('thead', h('tr', h('td'), compared.map(header))),
        h(
            'tbody',
            row('Status', compared.map(status)),
            ifAny('Breaks', each(({ trial }) => trial.broken?.join(' and ')), { class: 'problem' }),
            ifAny('Error', each(({ trial }) => trial.error?.slice(0, LONGEST_ERROR)), { class: 'problem' }),
            row('Score', each(score)),
            row('Time', each(time)),
            section('parameters', 'Parameters'),
            section('metrics', 'Metrics')
        ),
    ];
}

function raceRowOf(search, name, color, refusal, keys) {
    const { status, best, ended, objective, comparison, problem } = search.summary;
    const remove = () => {
        const trial = keys.filter(key => split(key)[0] !== search.id);
        setSelected(trial);
        change({ trial, experiment: settings('experiment').filter(id => id !== search.id) });
    };
    const trials = counted(ended ?? 0, 'trial');
    const scored = comparison ? `a rerun, with a best mean of ${textOf(best)}` : `best ${textOf(best)} of ${trials}`;
    const found = best == null ? `no best score in ${trials}` : scored;
    const facts = search.isReady && `${found}; ${objective}`;
    return h(
        'tr',
        h('th', { scope: 'row' }, swatch(color), h('a', { href: experimentPath(search.id) }, name)),
        h('td', status && !refusal && badge(status)),
        h('td', refusal ?? problem ?? facts),
        h('td.end', removeButton(name, remove))
    );
}
