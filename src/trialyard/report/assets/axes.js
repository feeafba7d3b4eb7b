// A column's cells as positions from 0 to 1.
import { compareCells, textOf, valueOf } from './cells.js';

const MOST_OPTIONS = 9; // more numbers than these are a range
const TICK_GAP = 0.06; // that two labels need between them
export const ABSENT = -0.12; // where a trial lies that lacks the parameter, as under a nested choice

export const isMeasurable = value => typeof value === 'number' && Math.abs(value) < 1e300;

export function extent(numbers) {
    let [low, high] = [Infinity, -Infinity];
    for (const number of numbers) {
        low = Math.min(low, number);
        high = Math.max(high, number);
    }
    return [low, high];
}

export function spansMagnitudes(numbers) {
    const [low, high] = extent(numbers);
    return low > 0 && high / low >= 100;
}

// Returns `position(cell)` and the `ticks`, with the `options` of a choice or the `valueAt(position)`
// of a range. With no word on `log`, the values decide. `absence` is the tick of a missing cell.
export function axisOf(name, cells, log = null, absence = [ABSENT, 'absent']) {
    const distinct = new Map();
    let present = 0;
    for (const cell of cells) {
        if (cell != null) {
            distinct.set(keyOf(cell), cell);
            present += 1;
        }
    }
    const values = [...distinct.values()].map(valueOf);
    const isChoice = values.length < 2 || (values.length <= MOST_OPTIONS && values.length < present);
    const axis = areDistinctNumbers(values) && !isChoice ? rangeAxis(values, log) : choiceAxis([...distinct.values()], log);
    const hasAbsent = present < cells.length;
    return {
        ...axis,
        name,
        absentAt: hasAbsent ? absence[0] : null,
        varies: values.length + hasAbsent > 1,
        ticks: hasAbsent ? [...axis.ticks, absence] : axis.ticks,
        position: cell => (cell == null ? absence[0] : axis.position(cell)),
    };
}

const keyOf = cell => (Array.isArray(cell) ? cell[1] : cell);
const areDistinctNumbers = values => values.every(isMeasurable) && new Set(values).size === values.length; // 1, 1.0

// Numbers lie by their values, and any other options evenly beyond them.
function choiceAxis(cells, log) {
    cells.sort((a, b) => compareCells(a, b));
    const positions = cells.map((_, index) => (cells.length > 1 ? index / (cells.length - 1) : 0.5));
    const numbers = cells.map(valueOf).filter(value => typeof value === 'number');
    if (numbers.length > 2 && areDistinctNumbers(numbers)) {
        const others = cells.length - numbers.length;
        const share = others ? Math.min(positions[numbers.length - 1], 1 + ABSENT) : 1;
        optionPositions(numbers, log).forEach((position, index) => (positions[index] = share * position));
        for (let index = 1; index <= others; index++) {
            positions[numbers.length - 1 + index] = share + ((1 - share) * index) / others;
        }
    }
    const options = cells.map((cell, index) => [positions[index], cell]);
    const places = new Map(options.map(([place, cell]) => [keyOf(cell), place]));
    const ticks = [];
    for (const [place, cell] of options) {
        if (!ticks.length || place - ticks.at(-1)[0] >= TICK_GAP) {
            ticks.push([place, tickText(cell)]);
        }
    }
    return { options, ticks, position: cell => places.get(keyOf(cell)) };
}

// Of sorted numbers. A zero among magnitudes, as of a weight decay, lies a power of ten below them.
function optionPositions(numbers, log) {
    const rest = numbers.slice(1);
    const hasLoneZero = numbers[0] === 0 && log !== false && rest.length > 2 && spansMagnitudes(rest);
    const values = hasLoneZero ? [rest[0] / 10, ...rest] : numbers;
    return values.map(rangeAxis(values, log).position);
}

function rangeAxis(values, log) {
    const isLog = (log ?? spansMagnitudes(values)) && extent(values)[0] > 0;
    const [scale, unscale] = isLog ? [Math.log, Math.exp] : [Number, Number];
    const [low, high] = extent(values).map(scale);
    const valueAt = position => unscale(low + position * (high - low));
    const position = cell => (scale(valueOf(cell)) - low) / (high - low || 1);
    const marked = roundValues(...extent(values), isLog, values.every(Number.isInteger));
    return { valueAt, position, ticks: marked.map(one => [position(one), tickText(one)]) };
}

// About five between two numbers, with few digits each.
function roundValues(low, high, isLog, areWhole) {
    const from = (first, last, step) =>
        Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, at) => first + at * step);
    const within = values =>
        values.map(one => Number(one.toPrecision(12))).filter(one => low <= one && one <= high);
    if (isLog && high / low >= 10) {
        const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
        const powers = from(first, last, Math.ceil((last - first) / 6)).map(one => 10 ** one);
        return within(high / low > 500 ? powers : powers.flatMap(one => [one, 3 * one]));
    }
    const rough = Math.max((high - low) / 6, areWhole ? 1 : 0);
    const step = [1, 2, 5, 10].map(one => one * 10 ** Math.floor(Math.log10(rough))).find(one => one >= rough);
    const marked = step ? within(from(Math.floor(low / step) * step, high + step, step)) : [];
    return marked.length > 1 ? marked : [low, high];
}

function tickText(cell) {
    if (typeof cell !== 'number' || Number.isInteger(cell)) {
        return textOf(cell);
    }
    const short = Number(cell.toPrecision(6));
    return Math.abs(cell) < 1e-3 ? short.toExponential() : textOf(short);
}
