// Dragging along an axis of the parallel coordinates writes a term of the table's filter.
import { extent } from '/report/axes.js';
import { textOf } from '/report/cells.js';
import { setting } from './address.js';
import { h, update } from './dom.js';
import { termsOf, withTerm } from './filter.js';

const REACH = 28; // pixels from an axis
const SHORTEST_DRAG = 4;
const MARGIN = 0.02; // around what a brush holds

export class Brushes {
    #layer = h('div.brushes');
    #figure;

    constructor(chart, search, setFilter) {
        Object.assign(this, { chart, search, setFilter });
        chart.frame.append(this.#layer);
        chart.frame.addEventListener('pointerdown', event => this.#drag(event), { capture: true });
    }

    show(figure = this.#figure) {
        this.#figure = figure;
        const terms = termsOf(setting('q'));
        const marks = (figure.axes ?? []).map((axis, x) => {
            const tests = terms.filter(term => term.test && term.name === axis.name);
            const cells = tests.length ? this.search.trials.filter(one => one.evaluated).map(axis.cell) : [];
            const held = cells.filter(cell => tests.every(({ test }) => test(cell))).map(axis.position);
            const [low, high] = extent(held.filter(Number.isFinite));
            return low <= high && this.#mark(x, low - MARGIN, high + MARGIN);
        });
        update(this.#layer, marks);
    }

    #mark(x, low, high) {
        const { xaxis, yaxis, margin } = this.#figure.layout;
        const share = ([from, to], value) => (value - from) / (to - from);
        const left = `calc(${margin.l}px + (100% - ${margin.l + margin.r}px) * ${share(xaxis.range, x)})`;
        const [bottom, top] = [low, high].map(y => 100 * share(yaxis.range, y));
        return h('i', { style: `left: ${left}; bottom: ${bottom}%; height: ${top - bottom}%` });
    }

    #drag(down) {
        if (!this.#figure?.axes || down.button !== 0) {
            return;
        }
        const { axes, layout } = this.#figure;
        const box = this.chart.frame.getBoundingClientRect();
        const along = ([from, to], share) => from + share * (to - from);
        const width = box.width - layout.margin.l - layout.margin.r;
        const across = along(layout.xaxis.range, (down.clientX - box.left - layout.margin.l) / width);
        const x = Math.round(across);
        if (!axes[x] || (Math.abs(across - x) * width) / (axes.length - 1) > REACH) {
            return;
        }
        const heightOf = event => along(layout.yaxis.range, (box.bottom - event.clientY) / box.height);
        const range = event => extent([heightOf(down), heightOf(event)]);
        const over = new AbortController();
        const on = (name, listener) => addEventListener(name, listener, { signal: over.signal, capture: true });
        const draft = this.#layer.parentElement.appendChild(h('div.brushes'));
        const end = () => (over.abort(), draft.remove());
        on('pointermove', event => update(draft, this.#mark(x, ...range(event))));
        on('pointercancel', end);
        on('pointerup', event => {
            end();
            this.hasJustDragged = Math.abs(event.clientY - down.clientY) >= SHORTEST_DRAG;
            if (this.hasJustDragged) {
                const values = valuesWithin(axes[x], ...range(event));
                this.setFilter(withTerm(setting('q'), axes[x].name, values));
            }
        });
    }
}

function valuesWithin({ options, valueAt, absentAt }, low, high) {
    const values = absentAt !== null && low <= absentAt && absentAt <= high ? ['absent'] : [];
    if (options) {
        const held = options.filter(([place]) => low <= place && place <= high);
        return [...values, ...held.map(([, cell]) => textOf(cell))];
    }
    if (high < 0 || low > 1) {
        return values;
    }
    const ends = [Math.max(low, -MARGIN), Math.min(high, 1 + MARGIN)].map(valueAt);
    const closeness = Math.log10(Math.max(...ends.map(Math.abs)) / (ends[1] - ends[0]));
    const digits = Math.min(17, 3 + Math.max(0, Math.ceil(closeness)));
    return [...values, ends.map(end => Number(end.toPrecision(digits))).join('..')];
}
