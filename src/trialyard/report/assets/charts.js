// The charts, all as SVG: Plotly's own parallel coordinates need WebGL, which a reader may lack.
const data = JSON.parse(document.getElementById('data').textContent);
const [BLUE, ORANGE, GREY, GRID] = ['#2457c5', '#e8590c', '#9aa5b4', '#edf0f4'];
const SHADES = ['#16398a', '#3f72dc', '#86a9ee', '#b7cbf3', '#d3dcec']; // from best to worst

// Plotly reads tags in a label.
function label(text, most) {
    const short = text.length > most ? `${text.slice(0, most - 1)}…` : text;
    return short.replaceAll('&', '&amp;').replaceAll('<', '&lt;').replaceAll('>', '&gt;');
}

function axis(text, options) {
    const title = { text, standoff: 8 };
    return { title, gridcolor: GRID, zeroline: false, automargin: true, ...options };
}

function draw(name, traces, layout) {
    const common = {
        font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: '#5b6776' },
        margin: { l: 10, r: 10, t: 30, b: 10 },
        legend: { orientation: 'h', x: 0, y: 1, yanchor: 'bottom', traceorder: 'reversed' },
        hovermode: 'closest',
        dragmode: matchMedia('(pointer: coarse)').matches ? false : 'zoom', // a finger scrolls
    };
    const config = { displayModeBar: false, responsive: true };
    return Plotly.newPlot(`${name}-chart`, traces, { ...common, ...layout }, config);
}

// Points are [x, y, trial number].
function trace(name, points, style) {
    const [x, y, customdata] = [0, 1, 2].map(index => points.map(point => point[index]));
    const hovertemplate = 'trial %{customdata}: %{y:.6~g}<extra></extra>';
    return { name, x, y, customdata, hovertemplate, ...style };
}

// Many lines draw faster as one trace with gaps.
const joined = lines => lines.flatMap(line => [...line, [null, null, null]]);
const scoreAxis = log => axis('score', log ? { type: 'log', exponentformat: 'power' } : {});

function progress({ finished, unfinished, others, best, end, unit, log }) {
    const size = finished.length + unfinished.length > 500 ? 3 : 7;
    const dots = color => ({ mode: 'markers', marker: { color, size, opacity: 0.65 } });
    const steps = best.length ? [...best, [end, ...best.at(-1).slice(1)]] : [];
    const traces = [
        trace(others, unfinished, dots(GREY)),
        trace('finished', finished, dots(BLUE)),
        trace('best so far', steps, { mode: 'lines', line: { color: ORANGE, shape: 'hv' } }),
    ];
    return draw('progress', traces, {
        xaxis: axis(unit, { rangemode: 'tozero' }),
        yaxis: scoreAxis(log),
    });
}

function front({ front, finished, beyond, x, y, log, limits, isLine }) {
    const hovertemplate = 'trial %{customdata}: %{x:.6~g}, %{y:.6~g}<extra></extra>';
    const dots = (color, size) => ({ mode: 'markers', marker: { color, size }, hovertemplate });
    const joins = isLine ? { mode: 'lines+markers', line: { color: ORANGE, width: 1 } } : {};
    const traces = [
        trace('breaks a limit', beyond, dots(GREY, 6)),
        trace('finished', finished, dots(BLUE, 6)),
        trace(front.length > 1 ? 'front' : 'best', front, { ...dots(ORANGE, 10), ...joins }),
    ];
    const line = { color: GREY, dash: 'dash', width: 1 };
    return draw('front', traces, {
        xaxis: axis(label(x, 60), log ? { type: 'log', exponentformat: 'power' } : {}),
        yaxis: axis(label(y, 40)),
        shapes: limits.map(at => ({ type: 'line', x0: at, x1: at, yref: 'paper', y0: 0, y1: 1, line })),
    });
}

function curves({ finished, unfinished, best, shown, log }) {
    const opacity = shown > 60 ? 0.3 : 0.5;
    const style = (lines, color, width) => ({
        mode: width > 1 || lines.some(line => line.length === 1) ? 'lines+markers' : 'lines',
        line: { color, width },
        marker: { size: width + 2 },
    });
    const traces = [
        trace('unfinished', joined(unfinished), { ...style(unfinished, GREY, 1), opacity: 0.7 }),
        trace('finished', joined(finished), { ...style(finished, BLUE, 1), opacity }),
        trace('best trial', joined(best), style(best, ORANGE, 2.5)),
    ];
    const isShort = traces.every(({ x }) => x.every(step => step <= 10));
    return draw('curves', traces, {
        xaxis: axis('report', isShort ? { dtick: 1 } : {}),
        yaxis: scoreAxis(log),
    });
}

// A nested name's parent stands above it, since the end is what tells axes apart.
function title(name) {
    const [parent, own] = name.match(/^(?:(.+)\.)?(.*)$/s).slice(1);
    return `${parent ? `${label(parent, 13)}<br>` : ''}<b>${label(own, 13)}</b>`;
}

function parallel({ axes, lines, numbers }) {
    const paths = lines.map((line, row) => line.map((y, x) => [x, y, numbers[row]]));
    const draws = (some, color, width) =>
        trace('', joined(some), {
            mode: 'lines',
            line: { color, width },
            opacity: width > 1.5 ? 1 : 0.7,
            hovertemplate: 'trial %{customdata}<extra></extra>',
        });
    const traces = SHADES.map((color, shade) => {
        const some = paths.filter((_, row) => Math.floor((row / paths.length) ** 0.7 * 5) === shade);
        return draws(some, color, paths.length > 60 ? 0.8 : 1.4);
    }).reverse();
    traces.push(draws(paths.slice(0, data.hasBest ? 1 : 0), ORANGE, 3));

    const note = (x, y, text, options) => ({ x, y, text, showarrow: false, ...options });
    const tick = { font: { size: 11, color: '#1b2430' }, bgcolor: 'rgba(255,255,255,0.85)' };
    const annotations = axes.flatMap(({ name, ticks }, x) => [
        note(x, 1.05, title(name), { font: { size: 11, color: '#1b2430' }, yanchor: 'bottom' }),
        ...ticks.map(([y, text]) => note(x, y, label(text, 13), tick)),
    ]);
    const shapes = axes.map((_, x) => ({
        type: 'line',
        ...{ x0: x, x1: x, y0: 0, y1: 1 },
        line: { color: GREY, width: 1 },
    }));
    const lowest = Math.min(0, ...lines.flat());
    const chart = document.getElementById('parallel-chart');
    chart.style.minWidth = `${axes.length * 100}px`;
    chart.parentElement.scrollLeft = chart.offsetWidth; // a phone starts at the score
    return draw('parallel', traces, {
        annotations,
        shapes,
        showlegend: false,
        margin: { l: 50, r: 50, t: 0, b: 0 },
        xaxis: { visible: false, fixedrange: true, range: [-0.02, axes.length - 0.98] },
        yaxis: { visible: false, fixedrange: true, range: [lowest - 0.06, 1.21] },
    });
}

function residuals({ predicted, residuals }) {
    const dots = {
        x: predicted,
        y: residuals,
        mode: 'markers',
        marker: { color: BLUE, size: predicted.length > 500 ? 4 : 7, opacity: 0.55 },
        hovertemplate: 'predicted %{x:.6~g}, off by %{y:.6~g}<extra></extra>',
    };
    return draw('residuals', [dots], {
        xaxis: axis('predicted'),
        yaxis: axis('actual minus predicted', { zeroline: true, zerolinecolor: ORANGE }),
    });
}

for (const [name, chart] of Object.entries({ progress, front, curves, parallel, residuals })) {
    if (data[name]) {
        chart(data[name]);
    }
}
