// Parallel coordinates. Plotly's own need WebGL.
import { ABSENT, axisOf } from './axes.js';
import { MOST_LINES, needsLogScale, placeOfMetric } from './charts.js';
import { color, joined, label, sample, sampleNote, trace } from './plot.js';

const MOST_AXES = 10;
const SHADES = 5;

// A nested name's parent stands above it, since the end is what tells axes apart.
function axisTitle(name) {
    const [parent, own] = name.match(/^(?:(.+)\.)?(.*)$/s).slice(1);
    return `${parent ? `${label(parent, 13)}<br>` : ''}<b>${label(own, 13)}</b>`;
}

// Each parameter that varied, or by their `shares` the most important ones, then the objective's metrics.
function parallelAxes(search, evaluated) {
    const axisFor = (name, cell, log) => ({ ...axisOf(name, evaluated.map(cell), log), cell });
    const varied = search.columns.flatMap(({ kind, name, own, log }, place) => {
        const found = kind === 'parameters' && axisFor(name, trial => trial.cells[place], log);
        return found.varies ? [{ ...found, share: search.shares?.[own] ?? 0 }] : [];
    });
    const kept = varied.toSorted((a, b) => b.share - a.share).slice(0, MOST_AXES);
    const score = axisFor('score', trial => trial.score, needsLogScale(search));
    const places = search.objectiveData.metrics.slice(1).map(name => placeOfMetric(search.columns, name));
    const others = places.filter(at => at >= 0).map(at => axisFor(search.columns[at].name, trial => trial.cells[at]));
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
    const annotations = axes.flatMap(({ name, ticks }, x) => [
        text(x, 1.05, axisTitle(name), { yanchor: 'bottom' }),
        ...ticks.map(([y, tick]) => text(x, y, label(tick, 13), { bgcolor: color('veil') })),
    ]);
    const line = { color: color('grey'), width: 1 };
    const lowest = axes.some(one => one.hasAbsent) ? ABSENT : 0;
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
            yaxis: { visible: false, fixedrange: true, range: [lowest - 0.06, 1.21] },
        },
        note: `${sampleNote(shown.length, wanted.length)} ${leftOut}`.trim(),
    };
}
