// The charts of the exported model.
const read = id => JSON.parse(document.getElementById(id).textContent);
const { effects = [], calibration, trade_off: tradeOff } = read('insights');
const { residuals } = read('data');
const [BLUE, ORANGE, GREY, GRID] = ['#2457c5', '#e8590c', '#9aa5b4', '#edf0f4'];
const CLASS_COLORS = [BLUE, ORANGE, '#2b8a3e', '#9c36b5', '#c9a000', '#0c99ad', '#d6336c', '#795548', '#1b2430', '#82c91e'];
const SYMBOLS = [['circle', '●'], ['diamond', '◆'], ['square', '■']];
const DAY = 86_400_000;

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
        margin: { l: 10, r: 10, t: 10, b: 10 },
        legend: { orientation: 'h', x: 0, y: 1, yanchor: 'bottom' },
        hovermode: 'closest',
        dragmode: matchMedia('(pointer: coarse)').matches ? false : 'zoom', // a finger scrolls
    };
    const config = { displayModeBar: false, responsive: true };
    return Plotly.newPlot(`${name}-chart`, traces, { ...common, ...layout }, config);
}

const guide = (x0, y0, x1, y1, color = GREY) => ({
    ...{ type: 'line', x0, y0, x1, y1 },
    line: { color, dash: 'dash', width: 1 },
});

function styleOf(place) {
    const [symbol, sign] = SYMBOLS[Math.floor(place / CLASS_COLORS.length) % SYMBOLS.length];
    return { color: CLASS_COLORS[place % CLASS_COLORS.length], symbol, sign };
}

function legendEntry(name, place) {
    const { color, sign } = styleOf(place);
    const [entry, mark] = ['span', 'b'].map(tag => document.createElement(tag));
    mark.textContent = sign;
    mark.style.color = color;
    entry.append(mark, ` ${name}`);
    return entry;
}

// All effects share one scale and one colour for each class, so that they can be compared.
function drawEffects() {
    const all = effects.flatMap(effect => effect.curves);
    const classes = [...new Set(all.map(curve => curve.label))];
    const heights = all.flatMap(({ means, blank }) => (blank === null ? means : [...means, blank]));
    const [low, high] = [Math.min(...heights), Math.max(...heights)];
    const range = [low - (high - low) / 12, high + (high - low) / 12];
    const isChance = classes[0] !== null;
    const formats = isChance ? { tickformat: '.3~%', hoverformat: '.1%' } : { hoverformat: '.4~g' };
    if (classes.length > 1) {
        document.getElementById('legend').append(...classes.map(legendEntry));
    }
    effects.forEach(({ axis: kind, values, curves }, number) => {
        const { x, xaxis } = placed(kind, values);
        const traces = curves.flatMap(({ label: name, means, blank }) => {
            const { color, symbol } = styleOf(classes.indexOf(name));
            const marker = { color, symbol, size: kind === 'category' ? 10 : 6 };
            const shared = { name: label(name ?? '', 16), marker };
            const mode = kind === 'category' ? 'markers' : 'lines+markers';
            const apart = { x: ['blank'], y: [blank], xaxis: 'x2', mode: 'markers' };
            const curve = { ...shared, x, y: means, mode };
            return blank === null ? [curve] : [curve, { ...shared, ...apart }];
        });
        const hasBlank = curves[0].blank !== null;
        draw(`effect-${number}`, traces, {
            showlegend: false,
            hovermode: 'x unified',
            xaxis: axis('', { ...xaxis, domain: [0, hasBlank ? 0.84 : 1] }),
            ...(hasBlank && { xaxis2: axis('', { domain: [0.88, 1] }) }),
            yaxis: axis('', { range, ...formats }),
        });
    });
}

function placed(kind, values) {
    if (kind === 'date') {
        return { x: values.map(day => day * DAY), xaxis: { type: 'date' } };
    }
    if (typeof values[0] === 'number') {
        const isSkewed = values[0] > 0 && values.at(-1) > 30 * values[values.length >> 1];
        const ticks = values.length <= 4 ? { tickvals: values } : {};
        return { x: values, xaxis: { type: isSkewed ? 'log' : 'linear', ...ticks } };
    }
    // By place, since two long names may be the same once they are cut.
    const x = values.map((_, place) => place);
    const ticktext = values.map(text => label(text, 16) || '(blank)');
    return { x, xaxis: { tickvals: x, ticktext, range: [-0.5, x.length - 0.5] } };
}

function drawCalibration({ bins }) {
    const dots = {
        x: bins.map(bin => bin.predicted),
        y: bins.map(bin => bin.observed),
        customdata: bins.map(bin => bin.rows),
        error_y: {
            array: bins.map(bin => bin.high - bin.observed),
            arrayminus: bins.map(bin => bin.observed - bin.low),
            thickness: 1,
        },
        mode: 'lines+markers',
        marker: { color: BLUE, size: 7 },
        hovertemplate: '%{customdata:,} rows: predicted %{x:.1%}, observed %{y:.1%}<extra></extra>',
    };
    const top = Math.max(...bins.flatMap(bin => [bin.predicted, bin.high]));
    const scale = { range: [-0.03 * top, 1.03 * top], tickformat: '.3~%' };
    draw('calibration', [dots], {
        xaxis: axis('predicted probability', scale),
        yaxis: axis('observed', scale),
        shapes: [guide(0, 0, top, top)],
    });
}

function drawTradeOff({ thresholds, chosen, precision, recall, flagged }) {
    const line = (name, y, color) => ({ name, x: thresholds, y, mode: 'lines', line: { color } });
    const traces = [
        line('precision', precision, BLUE),
        line('recall', recall, ORANGE),
        line('rows flagged', flagged, GREY),
    ];
    const last = Math.max(chosen, thresholds[flagged.findLastIndex(share => share > 0)]);
    draw('threshold', traces, {
        hovermode: 'x unified',
        xaxis: axis('threshold', { range: [0, 1.03 * last] }),
        yaxis: axis('', { range: [-0.03, 1.03], tickformat: '.0%', hoverformat: '.1%' }),
        shapes: [guide(chosen, 0, chosen, 1, '#1b2430')],
    });
}

function drawFit({ predicted, residuals }) {
    const dots = {
        x: predicted,
        y: predicted.map((guess, row) => guess + residuals[row]),
        mode: 'markers',
        marker: { color: BLUE, size: predicted.length > 500 ? 4 : 7, opacity: 0.55 },
        hovertemplate: 'predicted %{x:.6~g}, actual %{y:.6~g}<extra></extra>',
    };
    const [low, high] = [Math.min(...predicted), Math.max(...predicted)];
    draw('fit', [dots], {
        xaxis: axis('predicted'),
        yaxis: axis('actual'),
        shapes: [guide(low, low, high, high, ORANGE)],
    });
}

drawEffects();
for (const [chart, content] of [[drawCalibration, calibration], [drawTradeOff, tradeOff], [drawFit, residuals]]) {
    if (content) {
        chart(content);
    }
}
