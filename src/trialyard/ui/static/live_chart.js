// A chart that follows its data. It is drawn only while in sight, and a slow one less often.
import { plot } from '/report/plot.js';
import { h, update } from './dom.js';
import { onFinalResult, ignoreRequestError } from './server.js';

const REST = 30; // times as long as the drawing took
const LONGEST_REST_MS = 10_000;
const RETRY_MS = 2000;
let loading;

// Plotly takes a while to load, so the rest of the page comes first.
function loadPlotly() {
    loading ??= new Promise(resolve => {
        const onerror = () => ((loading = null), resolve(false));
        const script = h('script', { src: '/plotly/plotly.min.js', onload: () => resolve(true), onerror });
        const load = () => setTimeout(() => document.head.append(script));
        document.hidden ? load() : requestAnimationFrame(load); // a hidden page has no frames
    });
    return loading;
}

export class LiveChart {
    #isStale = true;
    #isInSight = false;
    #isDrawing = false;
    #restUntil = 0;
    #timer;
    #drawn;
    #note = h('p.hint.note');

    // `figure` returns one, or a promise of one. `onTrial` gets the number of a clicked trial.
    constructor({ label, figure, signal, onTrial, onDrawn }) {
        Object.assign(this, { figure, signal, onTrial, onDrawn });
        this.canvas = h('div.chart', { role: 'img', 'aria-label': label });
        this.frame = h('div.frame', this.canvas);
        this.element = h('div.live', h('div.scroll', this.frame), this.#note);
        const sight = new IntersectionObserver(entries => {
            this.#isInSight = entries.at(-1).isIntersecting;
            this.#schedule();
        });
        sight.observe(this.element);
        onFinalResult(() => Promise.all([loadPlotly(), this.figure()]), signal);
        addEventListener('theme', () => this.redraw(), { signal });
        signal.addEventListener('abort', () => {
            sight.disconnect();
            window.Plotly?.purge(this.canvas);
        });
    }

    // Its data has changed.
    refresh() {
        this.#isStale = true;
        this.#schedule();
    }

    // The user has changed something, and waits.
    redraw() {
        this.#restUntil = 0;
        this.refresh();
    }

    #schedule() {
        clearTimeout(this.#timer);
        if (this.#isStale && this.#isInSight && !this.#isDrawing) {
            this.#timer = setTimeout(() => this.#draw(), this.#restUntil - performance.now());
        }
    }

    async #draw() {
        [this.#isStale, this.#isDrawing] = [false, true];
        try {
            if (!(await loadPlotly())) {
                return this.#retry();
            }
            let spent = -performance.now();
            const coming = this.signal.aborted || this.figure();
            spent += performance.now();
            const figure = await coming; // waiting for the server costs the page nothing
            if (!this.signal.aborted) {
                const isFirst = !this.canvas.data;
                const started = performance.now();
                await this.#show(figure);
                const rest = Math.min(REST * (spent + performance.now() - started), LONGEST_REST_MS);
                this.#restUntil = isFirst || this.#restUntil === 0 ? 1 : performance.now() + rest;
            }
        } catch (error) {
            ignoreRequestError(error);
            this.#retry();
        } finally {
            this.#isDrawing = false;
            this.#schedule();
        }
    }

    #retry() {
        [this.#isStale, this.#restUntil] = [true, performance.now() + RETRY_MS];
    }

    async #show(figure) {
        update(this.#note, figure.empty ?? figure.note);
        this.element.classList.toggle('empty', Boolean(figure.empty));
        const drawing = JSON.stringify([figure.traces, figure.layout]);
        if (!figure.empty && drawing !== this.#drawn) {
            const isFirst = !this.canvas.data;
            this.frame.style.minWidth = `${(figure.axes?.length ?? 0) * 83}px`; // all fit in 1,024
            this.#drawn = drawing;
            await plot(this.canvas, figure);
            if (isFirst) {
                this.frame.parentElement.scrollLeft = this.frame.offsetWidth; // a phone starts at the score
            }
            if (isFirst && this.onTrial) {
                this.canvas.on('plotly_click', ({ points }) => this.onTrial(points[0].customdata));
            }
        }
        this.onDrawn?.(figure);
    }
}

// A chart for each of a changing list of names, in their order however late one comes.
export class ChartGrid {
    element = h('div.multiples');
    #charts = new Map();

    // `options` are a LiveChart's, but `figure` gets the name.
    constructor(options, titleOf = name => name) {
        Object.assign(this, { options, titleOf });
    }

    refresh(names) {
        for (const name of names.filter(name => !this.#charts.has(name))) {
            const label = this.titleOf(name);
            const chart = new LiveChart({ ...this.options, label, figure: () => this.options.figure(name) });
            this.#charts.set(name, chart);
            const figure = h('figure', h('figcaption', { title: label }, label), chart.element);
            const next = names.slice(names.indexOf(name) + 1).find(later => this.#charts.has(later));
            this.element.insertBefore(figure, this.#charts.get(next)?.element.parentElement ?? null);
        }
        for (const [name, chart] of this.#charts) {
            chart.element.parentElement.hidden = !names.includes(name);
            names.includes(name) && chart.refresh();
        }
    }
}
