// The dialogs that change an experiment, and the downloads.
import { counted } from '/report/cells.js';
import { experimentPath, go, withSettings } from './address.js';
import { selectedKeys, setSelected } from './selection.js';
import { button, h, toast, update } from './dom.js';
import { ask, pollNow, send } from './server.js';

const FILES = { csv: 'trials.csv', report: 'report.html', model: 'model.zip' };

// `submit` gets the fields' values in their order. A refusal leaves the dialog open, and shows in it.
function dialog({ title, text, fields = [], verb, isDestructive, submit, then }) {
    const problem = h('p.notice.bad', { role: 'alert' });
    const confirm = h(isDestructive ? 'button.danger' : 'button.primary', verb);
    const cancel = button('Cancel', () => element.close(), { autofocus: isDestructive });
    const onsubmit = async event => {
        event.preventDefault();
        if (confirm.ariaBusy) {
            return;
        }
        confirm.ariaBusy = 'true';
        update(problem);
        try {
            const { message } = await submit(fields.map(field => field.control.value));
            element.close();
            toast(message);
            then?.();
        } catch (error) {
            element.open ? update(problem, error.message) : toast(error.message, true);
        }
        confirm.ariaBusy = null;
        pollNow();
    };
    const form = h('form', { onsubmit }, h('h2', title), h('p', text), fields, problem, h('footer', cancel, confirm));
    const element = h('dialog', { 'aria-label': title, onclose: () => element.remove() }, form);
    document.body.append(element);
    element.showModal();
}

const field = (name, control, hint) => {
    control.ariaLabel = name;
    return h('label.field', h('b', name), control, hint && h('span.hint', hint));
};
const input = (value, placeholder) => h('input', { value, placeholder, spellcheck: 'false' });
const area = text => h('textarea', { rows: Math.min(18, text.split('\n').length + 1), spellcheck: 'false' }, text);

export function stopTrial(search, trial) {
    dialog({
        title: `Stop trial ${trial.number}?`,
        text: 'It ends as canceled, and a resume does not run it again. The search goes on.',
        verb: 'Stop the trial',
        isDestructive: true,
        submit: () => ask(`${search.trialPath(trial)}/stop`, { method: 'POST' }),
    });
}

// It starts from the parameters of `trial`, if there is one.
export async function queueTrial(search, trial) {
    const form = withSettings(`${search.path}/form`, { trial: trial?.id });
    const parameters = await ask(form).catch(error => void toast(error.message, true));
    const fieldOf = ({ name, text, hint, options, isNested }) => {
        if (!options) {
            return field(name, isNested ? area(text) : input(text), hint);
        }
        const choices = options.map(([value, title]) => h('option', { value, selected: value === text }, title));
        return field(name, h('select', choices));
    };
    const named = values => Object.fromEntries(parameters.map(({ name }, at) => [name, values[at]]));
    if (parameters) {
        dialog({
            title: 'Queue a trial',
            text: `${trial ? `These are the parameters of trial ${trial.number}. ` : ''}It runs when a worker
                is free, before the tuner's next. If the trial limit has no room for it, that rises.`,
            fields: parameters.map(fieldOf),
            verb: 'Queue it',
            submit: values => ask(`${search.path}/queue`, { body: named(values) }),
        });
    }
}

export function changeLimits(search) {
    const { trialLimit, timeLimit, concurrency, ended } = search.summary;
    const [unit, size] = [['h', 3600], ['m', 60]].find(([, size]) => timeLimit % size === 0) ?? ['s', 1];
    dialog({
        title: 'Change the limits',
        text: 'They count from the start of the search. Trials that are running go on.',
        fields: [
            field('Trial limit', input(trialLimit, 'none'), `${counted(ended, 'trial')} ended so far`),
            field('Time limit', input(timeLimit && `${timeLimit / size}${unit}`, 'none'), 'such as 90s, 45m or 2h'),
            field('Trials at once', input(concurrency)),
        ],
        verb: 'Change them',
        submit: ([trials, time, jobs]) => ask(`${search.path}/limits`, { body: { trials, time, jobs } }),
    });
}

export function editSpace(search) {
    const text = area(search.summary.space);
    text.rows = Math.max(text.rows, 12);
    dialog({
        title: 'Edit the search space',
        text: 'New trials come from the new space. Earlier ones keep their results.',
        fields: [field('Search space', text, 'JSON, in the format of NNI')],
        verb: 'Use this space',
        submit: ([space]) => ask(`${search.path}/space`, { body: { space } }),
    });
}

export function stopSearch({ id, name }) {
    dialog({
        title: `Stop ${name ?? id}?`,
        text: 'Running trials are interrupted. The results are kept, and a resume goes on from them.',
        verb: 'Stop the search',
        isDestructive: true,
        submit: () => ask(`${experimentPath(id)}/stop`, { method: 'POST' }),
    });
}

export function resume(search) {
    const { status, concurrency } = search.summary;
    dialog({
        title: 'Resume the search',
        text: 'It runs in the background up to its limit, even if the dashboard ends.',
        fields: [
            field('More trials', input(status === 'stopped' ? '' : 10), 'With neither this nor more time, it goes on to its old limit.'),
            field('More time', input(''), 'such as 90s, 45m or 2h'),
            field('Trials at once', input(concurrency)),
        ],
        verb: 'Resume',
        submit: ([more, time, jobs]) => ask(`${search.path}/resume`, { body: { more, time, jobs } }),
    });
}

export function deleteExperiment({ id, name }) {
    dialog({
        title: `Delete ${name ?? id} for good?`,
        text: `This deletes experiment ${id}, with its trials' logs, checkpoints and models.`,
        verb: 'Delete it',
        isDestructive: true,
        submit: () => ask(experimentPath(id), { method: 'DELETE' }),
        then: () => {
            setSelected(selectedKeys().filter(key => !key.startsWith(`${id}/`)));
            location.pathname === '/' || go('/');
        },
    });
}

export async function download(search, kind, body) {
    const name = `${search.id}-${FILES[kind]}`;
    const waiting = toast(`Preparing ${name}…`);
    try {
        const response = await send(`${search.path}/${kind}`, { method: 'POST', body });
        const href = URL.createObjectURL(await response.blob());
        h('a', { href, download: name }).click();
        setTimeout(() => URL.revokeObjectURL(href), 60_000);
        toast(`Downloaded ${name}.`);
    } catch (error) {
        toast(`There is no ${FILES[kind]}: ${error.message}`, true);
    }
    waiting.remove();
}
