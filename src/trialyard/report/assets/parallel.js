// Parallel coordinates. Plotly's own need WebGL.
import { ABSENT, axisOf, extent, isMeasurable } from './axes.js';
import { MOST_LINES, needsLogScale, placeOfMetric } from './charts.js';
import { color, distinctLabels, joined, sample, sampleNote, trace } from './plot.js';

const MOST_AXES = 10;
const LONGEST_LABEL = 13;
const SHADES = 5;

// A nested name's parent stands above it, since the end is what tells axes apart.
function axisTitles(names) {
    const parts = names.map(name => name.match(/^(?:(.+)\.)?(.*)$/s).slice(1));
    const [parents, owns] = [0, 1].map(at => distinctLabels(parts.map(part => part[at] ?? ''), LONGEST_LABEL));
    return owns.map((own, x) => `${parents[x] && `${parents[x]}<br>`}<b>${own}</b>`);
}

// Each parameter that varied, or by their `shares` the most important ones, then the objective's metrics.
function parallelAxes(search, evaluated) {
    const { metrics, lowerIsBetter } = search.objectiveData;
    const axisFor = (name, cell, log, absence) => ({ ...axisOf(name, evaluated.map(cell), log, absence), cell });
    const varied = search.columns.flatMap(({ kind, name, own, log }, place) => {
        const found = kind === 'parameters' && axisFor(name, trial => trial.cells[place], log);
        return found.varies ? [{ ...found, share: search.shares?.[own] ?? 0 }] : [];
    });
    const kept = varied.toSorted((a, b) => b.share - a.share).slice(0, MOST_AXES);

    // A trial without a goal's value lies beyond the worst of those that have one.
    const badEnd = index => (lowerIsBetter[index] ? 1 - ABSENT : ABSENT);
    const allDiverged = evaluated.every(trial => trial.score !== undefined || trial.status === 'diverged');
    const score = axisFor('score', trial => trial.score, needsLogScale(search), [badEnd(0), allDiverged ? 'diverged' : 'no score']);
    const others = metrics.flatMap((name, index) => {
        const at = index ? placeOfMetric(search.columns, name) : -1;
        const cell = trial => (isMeasurable(trial.cells[at]) ? trial.cells[at] : null);
        return at < 0 ? [] : [axisFor(search.columns[at].name, cell, null, [badEnd(index), 'none'])];
    });
    return { axes: [...varied.filter(one => kept.includes(one)), ...others, score], varied: varied.length };
}

// If only some trials are `chosen`, the others are faint. The figure also has its `axes`.
export function parallel(search, chosen = null) {
    const evaluated = search.trials.filter(trial => trial.evaluated);
    const { axes, varied } = parallelAxes(search, evaluated);
    if (!varied) {
        return { empty: 'This needs scored trials that differ in their parameters.' };
    }
    const wanted = chosen ? evaluated.filter(trial => chosen.has(trial)) : evaluated;
    const shown = sample(wanted, MOST_LINES);
    const faint = chosen ? sample(evaluated, MOST_LINES).filter(trial => !chosen.has(trial)) : [];
    const path = trial => axes.map((one, x) => [x, one.position(one.cell(trial)), trial.number]);
    const draws = (trials, shade, width) =>
        trace('', joined(trials.map(path)), {
            mode: 'lines',
            line: { color: color(shade), width },
            opacity: width > 1.5 ? 1 : 0.7,
            hovertemplate: 'trial %{customdata}<extra></extra>',
        });
    const shadeOf = row => Math.floor((row / shown.length) ** 0.7 * SHADES);
    const traces = Array.from({ length: SHADES }, (_, shade) => {
        const some = shown.filter((_, row) => shadeOf(row) === shade);
        return draws(some, `shade-${shade}`, shown.length > 60 ? 0.8 : 1.4);
    });
    traces.push({ ...draws(faint, 'grid', 1), hovertemplate: null, hoverinfo: 'skip' });
    traces.unshift(draws(shown.filter(trial => trial.id === search.objectiveData.front[0]), 'orange', 3));

    const font = { size: 11, color: color('ink') };
    const text = (x, y, text, options) => ({ x, y, text, font, showarrow: false, ...options });
    const [lowest, highest] = extent([0, 1, ...axes.map(one => one.absentAt ?? 0)]);
    const titles = axisTitles(axes.map(one => one.name));
    const annotations = axes.flatMap(({ ticks }, x) => {
        const labels = distinctLabels(ticks.map(([, tick]) => tick), LONGEST_LABEL);
        const marks = ticks.map(([y], index) => text(x, y, labels[index], { bgcolor: color('veil') }));
        return [text(x, highest + 0.05, titles[x], { yanchor: 'bottom' }), ...marks];
    });
    const line = { color: color('grey'), width: 1 };
    const leftOut = varied > MOST_AXES ? `It has ${MOST_AXES} of ${varied} parameters.` : '';
    return {
        axes,
        traces: traces.reverse(),
        layout: {
            annotations,
            shapes: axes.map((_, x) => ({ type: 'line', x0: x, x1: x, y0: 0, y1: 1, line })),
            showlegend: false,
            margin: { l: 50, r: 50, t: 0, b: 0 },
            xaxis: { visible: false, fixedrange: true, range: [-0.02, axes.length - 0.98] },
            yaxis: { visible: false, fixedrange: true, range: [lowest - 0.06, highest + 0.21] },
        },
        note: `${sampleNote(shown.length, wanted.length)} ${leftOut}`.trim(),
    };
}
