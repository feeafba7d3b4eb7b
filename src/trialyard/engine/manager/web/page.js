// Runs in the browser, for the replacements of app.py.
'use strict';

window.trialyard = {
    // The rule of results.records.outcome.
    status({ info: { status }, latestAccuracy: score }) {
        const wasScored = status === 'SUCCEEDED' || status === 'EARLY_STOPPED';
        return wasScored && typeof score === 'number' && !isFinite(score) ? 'DIVERGED' : status;
    },

    // The rule of core.requirement.
    meetsLimits: ({ acc: result }) =>
        trialyard.requirements.every(({ metric, comparison, bound }) => {
            const value = result?.[metric];
            const isWithin = comparison.startsWith('<') ? value < bound : value > bound;
            return isWithin || (comparison.endsWith('=') && value === bound);
        }),

    isNested: option => option?._name !== undefined,

    // A plain option among nested ones, as one with nothing in it.
    named: option => (trialyard.isNested(option) ? option : { _name: trialyard.shown(option) }),

    // A parameter's value as the table holds it.
    shown: value => (typeof value === 'number' ? value : String(value)),

    typeOf: ({ _value }) => (_value.some(one => typeof one === 'number') ? 'number' : 'string'),

    // What was typed into a filter: a number if it is one.
    typed(value) {
        const text = String(value).trim();
        return text !== '' && isFinite(text) ? Number(text) : text;
    },
};

document.addEventListener('DOMContentLoaded', () => {
    const link = document.createElement('a');
    Object.assign(link, { href: 'dashboard', textContent: "trialyard's dashboard" });
    link.className = 'trialyard-dashboard';
    document.body.append(link);
});
