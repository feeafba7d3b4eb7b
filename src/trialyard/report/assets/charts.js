// The charts of a search, for the report and the dashboard. `charts.py` describes their data: the
// `trials` in the order of their rank, their `columns`, and the search's `objectiveData`.
import { axisOf, extent, isMeasurable, spansMagnitudes } from './axes.js';
import { textOf } from './cells.js';
import { axis, color, distinctLabels, joined, label, logScale, sample, sampleNote, trace } from './plot.js';

// More would make a page slow, and no clearer.
const MOST_DOTS = 2000; // of each kind
const MOST_DOTS_IN_A_SLICE = 400;
export const MOST_LINES = 300;

const dots = (name, size, opacity = 0.65) => ({
    mode: 'markers',
    marker: { color: color(name), size, opacity },
});
const endOf = trial => trial.spans.at(-1)?.[1];
export const scoreTitle = search => label(search.scoreName ?? search.objectiveData.scoreName ?? 'score', 40);
const scoredOf = trials => trials.filter(trial => trial.score !== undefined);

const divergedOf = trials => trials.filter(trial => trial.status === 'diverged');

// Adds a band for the diverged trials beyond the bad end of the scores. `xOf` places one in it.
function withDiverged(figure, search, xOf) {
    const diverged = sample(divergedOf(search.trials), MOST_DOTS_IN_A_SLICE);
    if (!diverged.length) {
        return figure;
    }
    const isAbove = search.objectiveData.direction === 'minimize';
    const crosses = trace('diverged', diverged.map(trial => [xOf(trial), 0, trial.number]), {
        mode: 'markers',
        marker: { color: color('amber'), symbol: 'x', size: 7 },
        hovertemplate: 'trial %{customdata}: diverged<extra></extra>',
        showlegend: false,
        yaxis: 'y2',
    });
    const band = { range: [-1, 1], tickvals: [0], ticktext: ['diverged'], fixedrange: true, showgrid: false };
    const { xaxis, yaxis } = figure.layout;
    const layout = {
        ...figure.layout,
        xaxis: { ...xaxis, anchor: isAbove ? 'y' : 'y2' },
        yaxis: { ...yaxis, domain: isAbove ? [0, 0.88] : [0.12, 1] },
        yaxis2: axis('', { ...band, domain: isAbove ? [0.9, 1] : [0, 0.1] }),
    };
    return { ...figure, traces: [crosses, ...figure.traces], layout };
}

// It spreads the low scores and squeezes the high ones, so it suits only a loss.
export const needsLogScale = ({ trials, objectiveData }) =>
    objectiveData.direction === 'minimize' && spansMagnitudes(scoredOf(trials).map(trial => trial.score));

function timeUnit(longest) {
    return longest > 10800 ? [3600, 'hours'] : longest < 180 ? [1, 'seconds'] : [60, 'minutes'];
}

// The trials that were the best when they ended, in that order.
export function improvements(trials, when = endOf) {
    const found = [];
    for (const trial of trials) {
        if (trial.feasible && (!found.length || when(trial) < when(found.at(-1)))) {
            found.push(trial);
        }
    }
    return found.reverse();
}

// Search time, or where a search stored no times, the trial's number.
function timeAxis(trials) {
    if (!trials.every(trial => trial.spans.length)) {
        return { when: trial => trial.number, title: 'trial' };
    }
    const [size, unit] = timeUnit(extent(trials.map(endOf))[1]);
    return { when: trial => endOf(trial) / size, title: `${unit} of search` };
}

function bestSoFar(name, scored, when, line) {
    const steps = improvements(scored, when).map(one => [when(one), one.score, one.number]);
    const last = steps.length ? [[extent(scored.map(when))[1], ...steps.at(-1).slice(1)]] : [];
    return trace(name, [...steps, ...last], { mode: 'lines', line: { shape: 'hv', ...line } });
}

export function progress(search) {
    const scored = scoredOf(search.trials);
    if (!scored.length) {
        return { empty: 'No trial has a score.' };
    }
    const { when, title } = timeAxis([...scored, ...divergedOf(search.trials)]);
    const [finished, others] = [true, undefined].map(feasible =>
        sample(scored.filter(trial => trial.feasible === feasible), MOST_DOTS)
    );
    const points = trials => trials.map(trial => [when(trial), trial.score, trial.number]);
    const size = scored.length > 500 ? 3 : 7;
    const otherName = search.objectiveData.limits.length ? 'unfinished, or breaks a limit' : 'unfinished';
    const figure = {
        traces: [
            trace(otherName, points(others), dots('grey', size)),
            trace('finished', points(finished), dots('blue', size)),
            bestSoFar('best so far', scored, when, { color: color('orange') }),
        ],
        layout: {
            xaxis: axis(title, { rangemode: 'tozero' }),
            yaxis: axis(scoreTitle(search), logScale(needsLogScale(search))),
        },
        note: sampleNote(finished.length + others.length, scored.length),
    };
    return withDiverged(figure, search, when);
}

// Searches with one kind of score, by their best so far. Each has a `name`, a `color` and a `dash` too.
export function race(searches, scoreName) {
    const scored = searches.map(search => scoredOf(search.trials));
    if (!scored.flat().some(trial => trial.feasible)) {
        return { empty: 'No trial has a score.' };
    }
    const { when, title } = timeAxis(scored.flat());
    const names = distinctLabels(searches.map(search => search.name), 40);
    const traces = searches.map(({ color, dash }, index) => ({
        ...bestSoFar(names[index], scored[index], when, { color, dash }),
        mode: 'lines+markers',
        marker: { size: 5 },
    }));
    const isLog = searches.every(({ objectiveData }) => objectiveData.direction === 'minimize');
    return {
        traces: traces.reverse(),
        layout: {
            showlegend: true,
            xaxis: axis(title, { rangemode: 'tozero' }),
            yaxis: axis(`best ${label(scoreName, 40)}`, logScale(isLog && spansMagnitudes(traces.flatMap(t => t.y)))),
        },
    };
}

export const placeOfMetric = (columns, name) => columns.findIndex(({ kind, own }) => kind === 'metrics' && own === name);

// The score against another metric that the objective names.
export function front({ trials, columns, objectiveData }, other = objectiveData.metrics[1]) {
    const [score, place] = [objectiveData.metrics[0], placeOfMetric(columns, other)];
    const finished = trials.filter(trial => trial.succeeded && isMeasurable(trial.cells[place]));
    if (!finished.length) {
        return { empty: 'No trial has finished with both metrics.' };
    }
    const ids = new Set(objectiveData.front);
    const kindOf = trial => (ids.has(trial.id) ? 'front' : trial.feasible ? 'finished' : 'beyond');
    const points = kind =>
        sample(finished.filter(trial => kindOf(trial) === kind), MOST_DOTS)
            .map(trial => [trial.cells[place], trial.score, trial.number])
            .sort((a, b) => a[0] - b[0]);
    const hovertemplate = 'trial %{customdata}: %{x:.6~g}, %{y:.6~g}<extra></extra>';
    const style = (name, size) => ({ ...dots(name, size, 1), hovertemplate });
    const joins = { mode: 'lines+markers', line: { color: color('orange'), width: 1 } };
    const bounds = objectiveData.limits.filter(([metric]) => metric === other).map(([, bound]) => bound);
    const line = { color: color('grey'), dash: 'dash', width: 1 };
    const isLog = spansMagnitudes([...finished.map(trial => trial.cells[place]), ...bounds]);
    return {
        traces: [
            trace('breaks a limit', points('beyond'), style('grey', 6)),
            trace('finished', points('finished'), style('blue', 6)),
            trace(ids.size > 1 ? 'front' : 'best', points('front'), {
                ...style('orange', 10),
                ...(objectiveData.goals === 2 && other === objectiveData.metrics[1] && joins),
            }),
        ],
        layout: {
            xaxis: axis(label(other, 60), logScale(isLog)),
            yaxis: axis(label(score === 'default' ? 'score' : score, 40)),
            shapes: bounds.map(x => ({ type: 'line', x0: x, x1: x, yref: 'paper', y0: 0, y1: 1, line })),
        },
    };
}

export const reportAxis = traces =>
    axis('report', traces.every(({ x }) => x.every(step => step <= 10)) ? { dtick: 1 } : {});

// `curves` has the [report, score] pairs of some of the trials, by id. `withCurves` counts all.
export function curves(search) {
    const lines = { unfinished: [], finished: [], paused: [], running: [], best: [] };
    for (const { id, number, status, succeeded } of search.trials) {
        if (search.curves[id]?.some(([, score]) => score !== null)) {
            const others = status === 'running' || status === 'paused' ? status : succeeded ? 'finished' : 'unfinished';
            const line = search.curves[id].map(point => [...point, number]);
            lines[id === search.objectiveData.front[0] ? 'best' : others].push(line);
        }
    }
    const shown = Object.values(lines).flat().length;
    if (!shown) {
        return { empty: 'No trial reported an intermediate result.' };
    }
    const draws = (name, some, shade, width, opacity) =>
        trace(name, joined(some), {
            mode: width > 2 || some.some(line => line.length === 1) ? 'lines+markers' : 'lines',
            line: { color: color(shade), width },
            marker: { size: width + 2 },
            opacity,
        });
    const traces = [
        draws('unfinished', lines.unfinished, 'grey', 1, 0.7),
        draws('finished', lines.finished, 'blue', 1, shown > 60 ? 0.3 : 0.5),
        draws('paused', lines.paused, 'amber', 1.5, 1),
        draws('running', lines.running, 'green', 2, 1),
        draws('best trial', lines.best, 'orange', 2.5, 1),
    ];
    const isPositive = traces.every(({ y }) => y.every(score => score === null || score > 0));
    return {
        traces,
        layout: {
            showlegend: true,
            xaxis: reportAxis(traces),
            yaxis: axis(scoreTitle(search), logScale(isPositive && needsLogScale(search))),
        },
        note: sampleNote(shown, search.withCurves),
    };
}

// One metric of a few trials. Each line has a `name`, a `color`, perhaps a `dash`, and [report, value] `points`.
export function overlay(lines) {
    const names = distinctLabels(lines.map(line => line.name), 40);
    const traces = lines.map(({ color, dash, points }, index) =>
        trace(names[index], points, {
            mode: points.length > 60 ? 'lines' : 'lines+markers',
            line: { color, dash, width: 2 },
            hoverlabel: { namelength: -1 },
            marker: { size: 4 },
            hovertemplate: '%{y:.6~g}',
        })
    );
    const values = traces.flatMap(({ y }) => y).filter(value => value !== null);
    return {
        traces,
        layout: {
            showlegend: false,
            hovermode: 'x',
            margin: { l: 10, r: 10, t: 10, b: 10 },
            xaxis: reportAxis(traces),
            yaxis: axis('', logScale(spansMagnitudes(values))),
        },
    };
}

// The score against the parameter at `place`, which some scored trial has.
export function slice(search, place) {
    const { name, log } = search.columns[place];
    const having = search.trials.filter(trial => trial.cells[place] != null);
    const scored = scoredOf(having);
    const { position, ticks, options } = axisOf(name, [...scored, ...divergedOf(having)].map(trial => trial.cells[place]), log);
    const shown = sample(scored, MOST_DOTS_IN_A_SLICE);
    const gaps = options?.slice(1).map(([at], index) => at - options[index][0]);
    const spread = gaps ? 0.25 * extent([0.5, ...gaps])[0] : 0; // so that equal values all show
    const xOf = ({ cells, number }) => position(cells[place]) + spread * (((number * 0.754878) % 1) - 0.5);
    const draws = (trials, style) =>
        trace('', trials.map(trial => [xOf(trial), trial.score, trial.number]), {
            ...style,
            text: distinctLabels(trials.map(trial => textOf(trial.cells[place])), 40),
            hovertemplate: 'trial %{customdata}: %{y:.6~g} at %{text}<extra></extra>',
        });
    const size = shown.length > 200 ? 4 : 6;
    const figure = {
        traces: [
            draws(shown.filter(trial => !trial.feasible), dots('grey', size)),
            draws(shown.filter(trial => trial.feasible), dots('blue', size)),
            draws(shown.filter(trial => trial.id === search.objectiveData.front[0]), dots('orange', 10, 1)),
        ],
        layout: {
            showlegend: false,
            margin: { l: 10, r: 10, t: 6, b: 10 },
            xaxis: axis('', {
                range: [-0.08 - spread, 1.08 + spread],
                tickvals: ticks.map(([at]) => at),
                ticktext: distinctLabels(ticks.map(([, text]) => text), 12),
            }),
            yaxis: axis('', logScale(needsLogScale(search))),
        },
    };
    return withDiverged(figure, { ...search, trials: having }, xOf);
}

const RUN_COLORS = {
    succeeded: 'blue',
    'stopped early': 'grey',
    running: 'green',
    paused: 'shade-2',
    'timed out': 'orange',
    failed: 'red',
    diverged: 'amber',
};

// Each run of a trial lies in the first lane that was free. A running one lasts until `now`.
export function timeline({ trials, now, comparison }) {
    const runs = trials.flatMap(({ spans, status, number, place }) =>
        spans.map(([start, end], index) => {
            const goesOn = status === 'running' && index === spans.length - 1;
            return { start, end: goesOn ? Math.max(end, now) : end, status, number, place };
        })
    );
    if (!runs.length) {
        return { empty: 'No trial has run.' };
    }
    const shown = runs.sort((a, b) => a.start - b.start).slice(-MOST_LINES);
    const lanes = [];
    for (const run of shown) {
        const free = lanes.findIndex(busyUntil => busyUntil <= run.start);
        run.lane = free < 0 ? lanes.length : free;
        lanes[run.lane] = run.end;
    }
    const [size, unit] = timeUnit(extent(lanes)[1]);
    const traces = [...Map.groupBy(shown, run => run.status)].map(([status, some]) => ({
        type: 'bar',
        orientation: 'h',
        name: status,
        base: some.map(run => run.start / size),
        x: some.map(run => (run.end - run.start) / size),
        y: some.map(run => run.lane + 1),
        width: 0.7,
        customdata: some.map(run => run.number),
        marker: {
            color: color(RUN_COLORS[status] ?? 'soft'),
            line: { color: color('card'), width: shown.length > 100 * lanes.length ? 0.3 : 1 },
        },
        hovertext: some.map(run => (run.place ? `, ${label(run.place, 60)}` : '')),
        hovertemplate: `${comparison ? 'run' : 'trial'} %{customdata}: ${status}%{hovertext}<extra></extra>`,
    }));
    const steps = { dtick: Math.ceil(lanes.length / 8), showgrid: false };
    return {
        traces: traces.sort((a, b) => a.name.localeCompare(b.name)),
        layout: {
            barmode: 'overlay',
            showlegend: true,
            xaxis: axis(`${unit} of search`, shown.length < runs.length ? {} : { rangemode: 'tozero' }),
            yaxis: axis('worker', { ...steps, range: [lanes.length + 0.6, 0.4], fixedrange: true }),
        },
        note: shown.length < runs.length ? `Showing the last ${shown.length} runs.` : '',
    };
}
