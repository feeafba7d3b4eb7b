// What all charts share. They are SVG, since a reader may lack WebGL.
//
// A chart is a function from data to a figure: Plotly's `traces` and `layout`, with a `note` if it
// leaves trials out. If there is nothing to draw, the figure has only `empty`, which says why.
import { counted, count } from './cells.js';

export const color = name =>
    getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// They can be told apart in both themes.
const SERIES_COLORS = [
    ...['#3b7be8', '#ee7220', '#1fa774', '#d6508e', '#9368e0', '#c29a12', '#18a5c0', '#8a94a3'],
    ...['#d92b2b', '#86c21a', '#96603c', '#e03ee0', '#4b4bc8', '#f29e9e', '#3f7030', '#8fc4f5'],
];
const SERIES_DASHES = ['solid', 'dash', 'dot', 'dashdot'];
const SOLID_LINES = 8;
const GOLDEN_ANGLE = 137.508; // by which no two hues coincide

// The `color` and `dash` of one of several lines. Further colors are less distinct, so they get dashes.
export function seriesStyle(index) {
    const round = Math.floor(index / SOLID_LINES);
    const further = `hsl(${Math.round(index * GOLDEN_ANGLE) % 360}, 70%, ${index % 2 ? 38 : 58}%)`;
    return { color: SERIES_COLORS[index] ?? further, dash: SERIES_DASHES[round % SERIES_DASHES.length] };
}

const cutEnd = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const cutMiddle = (text, most) =>
    text.length > most ? `${text.slice(0, (most - 1) >> 1)}…${text.slice(-(most >> 1))}` : text;

// Plotly reads tags in a label.
export const label = (text, most) =>
    cutEnd(text, most).replaceAll('&', '&amp;').replaceAll('<', '&lt;').replaceAll('>', '&gt;');

// A label for each text, and different ones for different texts. They grow beyond `most` only for that.
export function distinctLabels(texts, most) {
    const distinct = [...new Set(texts)];
    const prefix = sharedPrefix(distinct.filter(text => text.length > most));
    const rest = text => (prefix && text.length > most ? `…${text.slice(prefix.length)}` : text);
    const cuts = [cutEnd, (text, room) => cutEnd(rest(text), room), cutMiddle, (text, room) => cutMiddle(rest(text), room)];
    for (let room = most; ; room = Math.ceil(1.3 * room)) {
        const cut = cuts.find(cut => new Set(distinct.map(text => cut(text, room))).size === distinct.length);
        if (cut) {
            return texts.map(text => label(cut(text, room), Infinity));
        }
    }
}

// It ends with a whole word, if it has several.
function sharedPrefix(texts) {
    const sorted = texts.toSorted();
    const [first = '', last = ''] = [sorted[0], sorted.at(-1)];
    let length = 0;
    while (length < first.length && first[length] === last[length]) {
        length += 1;
    }
    const shared = first.slice(0, length);
    return shared.match(/^.*[\s_./:,-]/s)?.[0] ?? shared;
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
