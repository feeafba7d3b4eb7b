// JavaScript reads 1.0 as 1 and rounds integers beyond 2^53, so the manager changes every config,
// space and parameter that passes through it. Here JSON.parse leaves a note of each such number's
// text on the object or array that holds it, and JSON.stringify writes that text again. The numbers
// themselves stay plain ones. NNI's Node 18 has no JSON.rawJSON, and gives a reviver no source.
'use strict';

const { randomUUID } = require('node:crypto');

const { parse, stringify } = JSON;
const SUSPECT = /\.0+(?!\d)|\d[eE]|\d{16}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}([^"]*)"`, 'g');

function wouldChange(token) {
    const number = Number(token); // NaN for a string, with its quotes
    const isWhole = Number.isInteger(number) || Math.abs(number) === Infinity;
    return isWhole && (/[.eE]/.test(token) || !Number.isSafeInteger(number));
}

// `twin` is the same value, but has those numbers as strings.
function noteTexts(holder, twin) {
    const texts = [];
    for (const [key, value] of Object.entries(holder)) {
        if (typeof value === 'number' && typeof twin[key] === 'string') {
            texts.push([key, twin[key]]);
        } else if (typeof value === 'object' && value !== null) {
            noteTexts(value, twin[key]);
        }
    }
    if (texts.length > 0 && !('toJSON' in holder)) {
        Object.defineProperty(holder, 'toJSON', { value: () => marked(holder, texts) });
    }
}

function marked(holder, texts) {
    const copy = Array.isArray(holder) ? [...holder] : { ...holder };
    for (const [key, text] of texts) {
        if (Object.is(holder[key], Number(text))) {
            copy[key] = MARK + text;
        }
    }
    return copy;
}

JSON.parse = function (text, reviver) {
    const value = parse(text, reviver);
    if (!reviver && typeof value === 'object' && SUSPECT.test(text)) {
        const quoted = String(text).replace(STRING_OR_NUMBER, token =>
            wouldChange(token) ? `"${token}"` : token
        );
        noteTexts(value, parse(quoted));
    }
    return value;
};

JSON.stringify = (...args) => stringify(...args)?.replace(MARKED, '$1');
