// An experiment at a glance.
import { counted } from '/report/cells.js';
import { MOST_LINES, curves, front, progress, slice, timeline } from '/report/charts.js';
import { parallel } from '/report/parallel.js';
import { sample } from '/report/plot.js';
import { editSpace } from './actions.js';
import { activity } from './activity.js';
import { go, setting, trialPath } from './address.js';
import { bestTrial } from './best.js';
import { Brushes } from './brush.js';
import { columnsOf } from './columns.js';
import { bar, button, card, h, update, wide } from './dom.js';
import { failuresOf } from './failures.js';
import { ChartGrid, LiveChart } from './live_chart.js';
import { ask, onFinalResult, ignoreRequestError } from './server.js';
import { percent } from './status.js';
import { TrialTable } from './table.js';
import { tilesOf } from './tiles.js';

const IMPORTANCE_EVERY_MS = 3000;
const TIMELINE_EVERY = 5; // seconds, while no trial ends

export function overview(search, signal) {
    const onTrial = number => go(trialPath(search.id, number));
    const chart = (label, figure, options) => new LiveChart({ label, figure, signal, onTrial, ...options });
    const table = new TrialTable(search, 10, () => (charts.parallel.redraw(), showClear()));
    const importance = new Importance(search, () => charts.parallel.refresh());
    onFinalResult(() => importance.load(), signal);
    const brushable = () => {
        const chosen = setting('q') ? new Set(table.selection.trials) : null;
        const figure = parallel({ ...search.data, shares: importance.found?.shares }, chosen);
        return { ...figure, layout: { ...figure.layout, dragmode: false } };
    };
    const charts = {
        progress: chart("Each trial's score, and the best so far", () => progress(search.data)),
        curves: chart("The trials' intermediate results", () => learningCurves(search)),
        timeline: chart('When each worker ran which trial', () => timeline(search.data)),
        parallel: chart("The trials' parameters and scores", brushable, {
            onDrawn: figure => brushes.show(figure),
            onTrial: number => brushes.hasJustDragged || onTrial(number),
        }),
    };
    const brushes = new Brushes(charts.parallel, search, filter => table.setFilter(filter));
    const placeOf = name => search.summary.columns.findIndex(column => column.name === name);
    const slices = new ChartGrid({ figure: name => slice(search.data, placeOf(name)), signal, onTrial });
    const fronts = new ChartGrid({ figure: name => front(search.data, name), signal, onTrial }, name => `Against ${name}`);
    const [tiles, best, unfinished] = [h('dl.tiles'), bestTrial(search, signal), activity(search)];
    const [failures, space, clear] = [h('div'), h('div'), h('span')];
    const showClear = () => update(clear, setting('q') && button('Clear the filter', () => table.setFilter('')));
    const currentTiles = tilesOf(search);

    const { metrics, goals } = search.summary.objectiveData;
    const frontTitle = goals > 1 ? 'Pareto front' : 'Score against its limit';
    const slicesCard = wide(card('slices', 'Score against each parameter', slices.element));
    const failuresCard = wide(card('failures', 'Failures by cause', failures));
    const dragHint = h('p.hint.beside', 'Drag along an axis to filter the table. Stronger lines rank higher.', clear);
    const element = h(
        'div.grid',
        wide(tiles),
        best.element,
        unfinished.elements,
        card('progress', 'Best score against time', charts.progress.element),
        card('curves', 'Learning curves', charts.curves.element),
        metrics.length > 1 && wide(card('front', frontTitle, fronts.element)),
        wide(card('parallel', 'Parallel coordinates', dragHint, charts.parallel.element, table.element)),
        card('importance', 'Parameter importance', importance.element),
        card('space', 'Search space', space),
        slicesCard,
        wide(card('timeline', 'Workers', charts.timeline.element)),
        failuresCard
    );

    let version, resultsVersion, period;
    function show() {
        update(tiles, currentTiles());
        update(space, spaceOf(search));
        best.show();
        unfinished.show();
        table.show();
        showClear();
        importance.refresh();
        if (resultsVersion !== search.resultsVersion) {
            const parameters = columnsOf(search).filter(column => column.kind === 'parameters');
            update(failures, failuresOf(search));
            const onlyFails = !search.best && search.trials.some(trial => trial.cause);
            failuresCard.classList.toggle('first', onlyFails);
            fronts.refresh(metrics.slice(1));
            Object.values(charts).forEach(one => one.refresh());
            const isScored = ({ cell }) => search.trials.some(trial => trial.score !== undefined && cell(trial) != null);
            const names = parameters.filter(isScored).map(column => column.name);
            slices.refresh(names);
            slicesCard.hidden = !names.length;
        }
        if (version !== search.version) {
            charts.curves.refresh();
        }
        const latestPeriod = Math.floor((search.summary.now ?? 0) / TIMELINE_EVERY);
        if (period !== latestPeriod) {
            charts.timeline.refresh();
        }
        [version, resultsVersion, period] = [search.version, search.resultsVersion, latestPeriod];
    }
    return { element, show };
}

async function learningCurves(search) {
    const { data } = search;
    const running = data.trials.filter(trial => trial.status === 'running');
    const wanted = [...new Set([...sample(data.trials, MOST_LINES), ...running])];
    const withCurves = wanted.length < data.trials.length ? data.trials.length : 0;
    return curves({ ...data, withCurves, curves: await search.curves(wanted) });
}

// The server fits a model for this, so the page asks only while it is in sight.
class Importance {
    element = h('div', h('p.hint', 'Weighing the parameters…'));
    #version;
    #askedAt = -Infinity;

    constructor(search, onChange) {
        Object.assign(this, { search, onChange });
        new IntersectionObserver(entries => {
            this.isInSight = entries.at(-1).isIntersecting;
            this.refresh();
        }).observe(this.element);
    }

    async refresh() {
        const isStale = this.search.resultsVersion !== this.#version || !this.found?.isCurrent;
        if (this.isInSight && isStale && performance.now() > this.#askedAt + IMPORTANCE_EVERY_MS) {
            await this.load();
        }
    }

    async load() {
        const { resultsVersion: version, path } = this.search;
        this.#askedAt = Infinity;
        const found = await ask(`${path}/importance`).catch(ignoreRequestError);
        this.#askedAt = performance.now();
        if (found) {
            [this.found, this.#version] = [found, version];
            update(this.element, bars(found));
            this.onChange();
        }
    }
}

function bars({ shares, among, trials, explained }) {
    if (!shares) {
        return h('p.hint', 'This needs at least four trials that differ in their parameters and scores.');
    }
    const title = name => h('span', name, Object.hasOwn(among, name) && h('small.hint', ` in ${counted(among[name], 'trial')}`));
    const ranked = Object.entries(shares).sort((a, b) => b[1] - a[1]);
    const caution = explained < 0.3 || trials < 20 ? ', so take this as a rough guess' : '';
    return [
        h('div.shares', ranked.map(([name, share]) => [title(name), bar(share), h('b', percent(share))])),
        h('p.hint', `Permutation importance in a random forest, fitted to ${counted(trials, 'trial')}. `,
            `It explains ${percent(explained)} of the ranks of trials that it has not seen${caution}.`,
            Object.keys(among).length > 0 && ' A parameter that only some trials have is judged among those.'),
    ];
}

function spaceOf(search) {
    const { ranges, takesChanges, isNas } = search.summary;
    const row = ([name, range, option]) =>
        h('tr', h('th', { scope: 'row' }, name, option && h('span.hint', option.startsWith('if ') ? ` ${option}` : ` of ${option}`)), h('td', range));
    return [
        ranges.length ? h('div.tall', h('table.pairs', ranges.map(row))) : h('p.hint', 'The experiment stores no space.'),
        takesChanges && !isNas && h('p', button('Edit the space', () => editSpace(search))),
    ];
}
