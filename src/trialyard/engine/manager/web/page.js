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

    // A value in the form that reruns a trial.
    asText: value => (typeof value === 'string' ? value : JSON.stringify(value)),

    // The parameters in that form, or nothing if one cannot be read. `refusal` then says why.
    readForm(original, space) {
        const parameters = {};
        for (const { name, value: text } of document.querySelectorAll('.hyper-box input')) {
            const [before, spec] = [original[name], space[name]];
            const options = [before, ...(spec?._type === 'choice' ? spec._value : [])];
            const same = options.filter(option => trialyard.asText(option) === text);
            const value = same.length ? same[0] : typeof before === 'string' ? text : trialyard.parsed(text);
            const kindOf = one => (Array.isArray(one) ? 'list' : typeof one);
            if (!same.length && before !== null && kindOf(value) !== kindOf(before)) {
                const kinds = { number: 'a number', boolean: 'true or false', list: 'a list in JSON' };
                trialyard.refusal = `${name} must be ${kinds[kindOf(before)] ?? 'an object in JSON'}, not ${text || 'empty'}.`;
                return null;
            }
            parameters[name] = value;
        }
        return parameters;
    },

    parsed(text) {
        try {
            return JSON.parse(text);
        } catch {
            return trialyard.typed(text);
        }
    },

    // The rule of core.space.contains, for the keys that both have.
    contains(spec, value) {
        const isGroup = one => one !== null && typeof one === 'object';
        if (spec?._type === 'choice') {
            return spec._value.some(option => trialyard.contains(option, value));
        }
        if (spec?._type) {
            const [low, high] = spec._value;
            const isBelow = spec._type === 'randint' ? value < high : value <= high;
            return typeof value === 'number' && (spec._type.includes('normal') || (low <= value && isBelow));
        }
        if (!isGroup(spec) || !isGroup(value)) {
            return spec === value;
        }
        const hasShape = !Array.isArray(spec) || spec.length === value.length;
        return hasShape && Object.keys(value).every(key => !(key in spec) || trialyard.contains(spec[key], value[key]));
    },

    noteRefusal: error => (trialyard.refusal = error.response?.data?.error ?? 'The manager does not answer.'),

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
