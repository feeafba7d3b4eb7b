// A filter is a text such as `lr<0.01 optimizer=adam,sgd width=32..128 status!=failed memory`.
// A trial must meet every term. A bare word may stand in any column.
import { textOf, valueOf } from '/report/cells.js';

const WORD = String.raw`"(?:[^"\\]|\\.)*"|[^\s"<>=!,]+`;
const VALUES = `(?:${WORD})(?:,(?:${WORD}))*`;
const TERM = new RegExp(String.raw`(${WORD})(?:\s*(<=|>=|!=|==?|<|>)\s*(${VALUES})?)?`, 'g');
const ORDERS = {
    '<': (a, b) => a < b,
    '<=': (a, b) => a <= b,
    '>': (a, b) => a > b,
    '>=': (a, b) => a >= b,
};

const quoted = text => (/^[^\s"<>=!,]+$/.test(text) ? text : JSON.stringify(text));

function unquoted(word) {
    try {
        return word.startsWith('"') ? JSON.parse(word) : word;
    } catch {
        return word.slice(1, -1);
    }
}

// Each has its `text` and `name`. One with an operator has `values` too, and `test(cell)`.
export function termsOf(filter) {
    return [...filter.matchAll(TERM)].map(([text, name, operator, list = '']) => {
        const values = (list.match(new RegExp(WORD, 'g')) ?? []).map(unquoted);
        return { text, name: unquoted(name), operator, values, test: operator && tester(operator, values) };
    });
}

function tester(operator, values) {
    if (!values.length) {
        return () => true; // it is still being typed
    }
    if (operator in ORDERS) {
        return cell => typeof valueOf(cell) === 'number' && ORDERS[operator](valueOf(cell), +values[0]);
    }
    const tests = values.map(equals);
    return cell => tests.some(test => test(cell)) !== (operator === '!=');
}

function equals(value) {
    const ends = value.split('..').map(end => (end.trim() ? Number(end) : NaN));
    const [low, high] = ends.length > 2 ? [] : [ends[0], ends.at(-1)];
    return cell => {
        const isWithin = typeof valueOf(cell) === 'number' && low <= valueOf(cell) && valueOf(cell) <= high;
        return isWithin || (cell == null ? 'absent' : textOf(cell)) === value;
    };
}

// The filter with other terms on a column. With no `values` it has none on it.
export function withTerm(filter, name, values) {
    const others = termsOf(filter).filter(term => !term.operator || term.name !== name);
    const own = values.length ? [`${quoted(name)}=${values.map(quoted).join(',')}`] : [];
    return [...others.map(term => term.text), ...own].join(' ');
}

// Returns the `trials` that pass, and the `unknown` names of columns.
export function filtered(trials, filter, columns) {
    const unknown = [];
    for (const { name, test } of termsOf(filter)) {
        const column = columns.find(one => one.name === name);
        if (!test) {
            const has = cell => textOf(cell).toLowerCase().includes(name.toLowerCase());
            trials = trials.filter(trial => columns.some(one => has(one.cell(trial))));
        } else if (column) {
            trials = trials.filter(trial => test(column.cell(trial)));
        } else {
            unknown.push(name);
        }
    }
    return { trials, unknown };
}
