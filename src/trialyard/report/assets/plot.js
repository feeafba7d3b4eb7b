// What all charts share. They are SVG, since a reader may lack WebGL.
//
// A chart is a function from data to a figure: Plotly's `traces` and `layout`, with a `note` if it
// leaves trials out. If there is nothing to draw, the figure has only `empty`, which says why.
import { counted, count } from './cells.js';

export const color = name =>
    getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads tags in a label.
export function label(text, most) {
    const short = text.length > most ? `${text.slice(0, most - 1)}…` : text;
    return short.replaceAll('&', '&amp;').replaceAll('<', '&lt;').replaceAll('>', '&gt;');
}

export function axis(text, options) {
    const title = { text, standoff: 8 };
    return { title, gridcolor: color('grid'), zeroline: false, automargin: true, ...options };
}

export const logScale = isLog => (isLog ? { type: 'log', exponentformat: 'power', minorloglabels: 'none' } : {});

export function plot(element, { traces, layout }) {
    const common = {
        font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: color('soft') },
        paper_bgcolor: 'transparent',
        plot_bgcolor: 'transparent',
        margin: { l: 10, r: 10, t: 30, b: 10 },
        legend: { orientation: 'h', x: 0, y: 1, yanchor: 'bottom', traceorder: 'reversed' },
        hovermode: 'closest',
        dragmode: matchMedia('(pointer: coarse)').matches ? false : 'zoom', // a finger scrolls
        uirevision: true, // new data leaves the zoom as it is
    };
    const config = { displayModeBar: false, responsive: true };
    return Plotly.react(element, traces, { ...common, ...layout }, config);
}

// Points are [x, y, trial number].
export function trace(name, points, style) {
    const [x, y, customdata] = [0, 1, 2].map(index => points.map(point => point[index]));
    const hovertemplate = 'trial %{customdata}: %{y:.6~g}<extra></extra>';
    return { name, x, y, customdata, hovertemplate, ...style };
}

// Many lines draw faster as one trace with gaps.
export const joined = lines => lines.flatMap(line => [...line, [null, null, null]]);

// At most `most` of the trials, in their order: the first ten, and others spread over the search.
// One more trial changes at most one of them, so a live chart stays still.
export function sample(trials, most) {
    if (trials.length <= most) {
        return trials;
    }
    const lots = trials.map(({ number }, at) => (at < 10 ? -1 : (Math.abs(number) * 0.618034) % 1));
    const highest = Float64Array.from(lots).sort()[most - 1];
    return trials.filter((_, at) => lots[at] <= highest).slice(0, most);
}

export const sampleNote = (shown, all) =>
    shown < all ? `Showing a sample of ${count(shown)} of ${counted(all, 'trial')}.` : '';
