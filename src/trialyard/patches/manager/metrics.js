// Metrics as trials send them: JSON text, with Python's NaN and Infinity.
'use strict';

function isDiverged(text) {
    try {
        const metric = JSON.parse(text.replace(/-?Infinity|NaN/g, '1e999'));
        return (metric?.default ?? metric) === Infinity;
    } catch {
        return false;
    }
}

// What one trial has reported, over all its runs.
class Reports {
    constructor({ curve, final } = {}) {
        this.curve = new Map(curve); // sequence number -> text
        this.final = final ?? undefined;
        this.restart();
    }

    restart() {
        this.earlier = new Set(this.curve.keys()); // the points that this run has yet to repeat
    }

    // From the first point that a run reports differently, the earlier run's curve is not its own.
    departsFromEarlierRun({ type, sequence, value }) {
        return type !== 'FINAL' && this.earlier.has(sequence) && this.curve.get(sequence) !== value;
    }

    // Returns whether the metric is news. A resumed trial may repeat itself, and only the first
    // final result counts.
    add({ type, sequence, value }) {
        if (type === 'FINAL') {
            const first = this.final === undefined;
            this.final ??= value;
            return first;
        }
        if (this.departsFromEarlierRun({ type, sequence, value })) {
            this.curve = new Map([...this.curve].filter(([number]) => number < sequence));
            this.earlier.clear();
        }
        this.earlier.delete(sequence);
        const repeat = this.curve.get(sequence) === value;
        this.curve.set(sequence, value);
        return !repeat;
    }

    get last() {
        return this.final ?? [...this.curve.values()].at(-1);
    }
}

module.exports = { Reports, isDiverged };
