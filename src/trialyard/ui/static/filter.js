// A filter is a text such as `lr<0.01 optimizer=adam,sgd width=32..128 status!=failed memory`.
// A trial must meet every term. A bare word may stand in any column.
// Names and values may be written as the table shows them. A term that is unclear is refused.
import { textOf, valueOf } from '/report/cells.js';

export const STANDINGS = ['best', 'front', 'breaks a limit']; // which Status and Score take as values too
const SYNONYMS = new Map([
    ['early_stopped', 'stopped early'],
    ...['user_canceled', 'sys_canceled', 'cancelled'].map(word => [word, 'canceled']),
    ['none', 'null'],
    ['–', 'absent'],
]);
const OPERATORS = new Map(
    Object.entries({ '=': ['=='], '!=': ['<>', '≠'], '<': [], '>': [], '<=': ['=<', '≤'], '>=': ['=>', '≥'] }).flatMap(
        ([operator, others]) => [operator, ...others].map(typed => [typed, operator])
    )
);
const ORDERS = { '<': [-1], '<=': [-1, 0], '>': [1], '>=': [0, 1] };
const SECONDS = { s: 1, m: 60, min: 60, h: 3600, d: 86400 };

const SIGNS = '<>=!≤≥≠';
const LETTER = String.raw`[^\s",“${SIGNS}]`;
const QUOTED = String.raw`"(?:[^"\\]|\\.)*"|“[^”]*”`;
// What the table shows with spaces in it: lists, tuples, some statuses, and times.
const SPACED = [
    String.raw`\[(?:[^[\]]|\[[^[\]]*\])*\]`,
    String.raw`\((?:[^()]|\([^()]*\))*\)`,
    'stopped early|timed out|breaks a limit',
    String.raw`\d+(?:\.\d+)? (?:h|min|s)(?: \d+ (?:min|s))?`,
].join('|');
const WORD = String.raw`(?:${QUOTED}|(?:${SPACED})(?![^\s,])|${LETTER}+(?!${LETTER}))`;
const VALUES = String.raw`${WORD}(?:\s*,\s*${WORD}(?!\s*[${SIGNS}]))*`;
const COMPARISON = String.raw`\s*([${SIGNS}]+)\s*(${VALUES})?`;
const TERM = new RegExp(String.raw`(?=[^\s,])(?:(${WORD})(?:${COMPARISON})?)?((?:${COMPARISON}|[^\s,]+)*)`, 'gi');
const NUMBER = /^[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?$/i;
const PART_OF_TIME = /(\d+(?:\.\d+)?) ?(min|[smhd]) ?/gi;

class UnclearError extends Error {}

const quoted = text => (new RegExp(`^${LETTER}+$`).test(text) && !/^[[(]/.test(text) ? text : JSON.stringify(text));
const isQuoted = word => /^["“]/.test(word);
const folded = text => SYNONYMS.get(text.toLowerCase()) ?? text.toLowerCase();
const shownText = (cell, column) => (cell == null ? 'absent' : (column.text ?? textOf)(cell));

function unquoted(word) {
    try {
        return isQuoted(word) ? JSON.parse(word) : word;
    } catch {
        return word.slice(1, -1);
    }
}

// Each has its `text` and `name`. One with an operator has `values` too, and `test(cell)`.
export function termsOf(filter) {
    return [...filter.matchAll(TERM)].map(([text, name = '', typed, list = '', rest]) => {
        const words = list.match(new RegExp(WORD, 'gi')) ?? [];
        const operator = OPERATORS.get(typed) ?? typed;
        const term = { text, name: unquoted(name), operator, list, words, values: words.map(unquoted), rest };
        const attempt = () => tester(term, {}, new Set(term.values));
        return { ...term, test: operator && orElse(attempt, () => () => true) };
    });
}

function orElse(attempt, onUnclear) {
    try {
        return attempt();
    } catch (error) {
        if (error instanceof UnclearError) {
            return onUnclear(error.message);
        }
        throw error;
    }
}

// NaN for anything else. A column of times also takes `90s` or `2 min 5 s`.
function numberIn(text, column) {
    if (!column.isTime || text.replace(PART_OF_TIME, '') || !text) {
        return NUMBER.test(text) ? Number(text) : NaN;
    }
    return [...text.matchAll(PART_OF_TIME)].reduce((sum, [, count, unit]) => sum + count * SECONDS[unit.toLowerCase()], 0);
}

// -1, 0 or 1, or NaN if the cell has no number. A cell equals the rounded number that it shows.
function order(cell, bound, column) {
    const value = valueOf(cell);
    if (typeof value !== 'number') {
        return NaN;
    }
    return value === bound || numberIn(shownText(cell, column), column) === bound ? 0 : Math.sign(value - bound);
}

// `texts` are those that the column shows.
function tester({ name, operator, list, words, values, rest }, column, texts) {
    if (rest || !OPERATORS.has(operator)) {
        throw new UnclearError('Write a term as in lr<0.1, lr=0.01..0.1 or status!=failed.');
    }
    if (!values.length) {
        throw new UnclearError('It needs a value.');
    }
    const isWhole = text => /^[-+]?\d+(\.\.\d+)?$/.test(text);
    const hasFractions = () => [...texts].some(text => numberIn(text, column) % 1);
    const isNoList = () => operator in ORDERS || (hasFractions() && !values.every(value => occurs(value, column, texts)));
    if (/\d, ?\d/.test(list) && words.every(isWhole) && (/,0\d/.test(list) || isNoList())) {
        throw new UnclearError('Write a number with a point, and no comma.');
    }
    if (operator in ORDERS) {
        const bound = values.length === 1 ? numberIn(values[0], column) : NaN;
        if (Number.isNaN(bound)) {
            throw new UnclearError(`${name} can be compared only with one number.`);
        }
        return cell => ORDERS[operator].includes(order(cell, bound, column));
    }
    const tests = words.map(word => equals(word, column, texts));
    return (cell, tags = []) => [cell, ...tags].some(one => tests.some(test => test(one))) !== (operator === '!=');
}

const occurs = (value, column, texts) =>
    [...texts].some(text => folded(text) === folded(value) || numberIn(text, column) === numberIn(value, column));

function equals(word, column, texts) {
    const value = unquoted(word);
    const literal = JSON.stringify(value); // the table shows the text "1" with its quotes
    if (isQuoted(word) && texts.has(literal)) {
        return cell => shownText(cell, column) === literal;
    }
    const ends = value.split('..');
    const [low, high] = [[ends[0], -Infinity], [ends.at(-1), Infinity]].map(([end, open]) =>
        end || !ends.some(Boolean) ? numberIn(end, column) : open
    );
    if (ends.length === 2 && low > high) {
        throw new UnclearError('A range starts with its lower end.');
    }
    const isWithin = cell => ends.length <= 2 && order(cell, low, column) >= 0 && order(cell, high, column) <= 0;
    const spell = texts.has(value) ? String : folded;
    return cell => isWithin(cell) || spell(shownText(cell, column)) === spell(value);
}

// The filter with other terms on a column. With no `values` it has none on it.
export function withTerm(filter, name, values) {
    const isOwn = term => (term.operator ? [term.name, term.name.toLowerCase()].includes(name) : name === 'status' && isStanding(term));
    const own = values.length ? [`${quoted(name)}=${values.map(quoted).join(',')}`] : [];
    return [...termsOf(filter).filter(term => !isOwn(term)).map(term => term.text), ...own].join(' ');
}

const isStanding = term => !term.operator && !term.rest && STANDINGS.includes(folded(term.name));

function columnNamed(name, columns) {
    const exact = columns.find(one => one.name === name) ?? columns.find(one => one.title === name);
    const alike = columns.filter(one => [one.name, one.title].some(other => other?.toLowerCase() === name.toLowerCase()));
    if (!exact && alike.length !== 1) {
        throw new UnclearError(alike.length ? `Several columns are named like ${name}.` : `No column is named ${name}.`);
    }
    return exact ?? alike[0];
}

// Returns the test of a trial. `note` gets a remark on a value that may be misspelt.
function testOf(term, trials, columns, note) {
    if (isStanding(term)) {
        return trial => columnNamed('status', columns).tags(trial).includes(folded(term.name));
    }
    if (!term.operator && !term.rest) {
        const spellings = [term.name.toLowerCase(), folded(term.name)];
        const has = (cell, column) => cell != null && spellings.some(word => shownText(cell, column).toLowerCase().includes(word));
        return trial => columns.some(column => column.kind !== 'filter' && has(column.cell(trial), column));
    }
    const column = term.rest ? {} : columnNamed(term.name, columns);
    const cells = term.rest ? [] : trials.flatMap(trial => [column.cell(trial), ...(column.tags?.(trial) ?? [])]);
    const texts = new Set(cells.map(cell => shownText(cell, column)));
    const test = tester(term, column, texts);
    if (term.operator in ORDERS && cells.some(cell => cell != null) && !cells.some(cell => typeof valueOf(cell) === 'number')) {
        throw new UnclearError(`${term.name} holds no numbers.`);
    }
    if (term.operator === '!=' || term.words.length > 1) {
        const lacking = term.words.filter(word => !cells.some(equals(word, column, texts)));
        lacking.forEach(word => note(`No trial has ${term.name}=${word}.`));
    }
    return trial => test(column.cell(trial), column.tags?.(trial));
}

// Returns the `trials` that pass, the `refusals` of terms that are left out, and `notes`.
export function filtered(all, filter, columns) {
    const [refusals, notes] = [[], []];
    const terms = termsOf(filter).filter(({ text }) => !/^(and|&&?)$/i.test(text));
    if (terms.some(({ text }) => /^(or|not|\|\|?)$/i.test(text))) {
        const advice = 'Write status=failed,canceled for either value, status!=failed for any other, and text in quotes.';
        return { trials: all, refusals: [`The filter is ignored, since it knows no "or" and no "not". ${advice}`], notes };
    }
    let trials = all;
    for (const term of terms) {
        orElse(
            () => (trials = trials.filter(testOf(term, all, columns, note => notes.push(note)))),
            reason => refusals.push(`${term.text.trim()} is ignored. ${reason}`)
        );
    }
    return { trials, refusals, notes };
}
