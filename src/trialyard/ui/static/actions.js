// The dialogs that change an experiment, and the downloads.
import { counted } from '/report/cells.js';
import { experimentPath, go, withSettings } from './address.js';
import { selectedKeys, setSelected } from './selection.js';
import { button, h, toast, update } from './dom.js';
import { duration } from './format.js';
import { ask, ignoreRequestError, pollNow, send } from './server.js';

const PREVIEW_SECONDS = 2; // since others may change the limits while a dialog is open
const FILES = { csv: 'trials.csv', report: 'report.html', model: 'model.zip' };

const valuesOf = fields => fields.map(field => field.control.value);

// `submit` gets the fields' values in their order. A refusal leaves the dialog open, and shows in it.
function dialog({ title, text, fields = [], below, verb, isDestructive, submit, then }) {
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
            const { message } = await submit(valuesOf(fields));
            element.close();
            toast(message);
            then?.();
        } catch (error) {
            element.open ? update(problem, error.message) : toast(error.message, true);
            confirm.scrollIntoView({ block: 'nearest' });
        }
        confirm.ariaBusy = null;
        pollNow();
    };
    const form = h('form', { onsubmit }, h('h2', title), h('p', text), fields, below, problem, h('footer', cancel, confirm));
    const element = h('dialog', { 'aria-label': title, onclose: () => element.remove() }, form);
    document.body.append(element);
    element.showModal();
}

// A dialog that shows the limits as they are, and as its fields would leave them.
function limitsDialog({ path, bodyOf, ...options }) {
    const [table, notes] = [h('table.pairs.limits'), h('p.hint')];
    let [rows, asked] = [[], 0];
    async function preview() {
        const turn = ++asked;
        const plan = await ask(`${path}?preview=1`, { body: bodyOf(valuesOf(options.fields)) }).catch(ignoreRequestError);
        if (turn === asked) {
            rows = plan?.rows ?? rows.map(([title, before]) => [title, before, '?']);
            const row = ([title, before, after]) =>
                h('tr', h('th', { scope: 'row' }, title), h('td', before), h('td', after === before ? after : h('b', after)));
            update(table, h('tr', h('td'), ['Now', 'After'].map(when => h('th', { scope: 'col' }, when))), rows.map(row));
            update(notes, plan?.notes.join(' '));
        }
    }
    dialog({ ...options, below: [table, notes], submit: values => ask(path, { body: bodyOf(values) }) });
    options.fields.forEach(field => (field.oninput = preview));
    const timer = setInterval(() => (table.isConnected ? preview() : clearInterval(timer)), 1000 * PREVIEW_SECONDS);
    preview();
}

const field = (name, control, hint, warning) => {
    control.ariaLabel = name;
    const caution = warning && h('span.hint.bad', warning);
    const oninput = () => caution?.remove();
    return h('label.field', { oninput }, h('b', name), control, hint && h('span.hint', hint), caution);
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

export function withdrawTrial(search, number) {
    dialog({
        title: `Withdraw trial ${number}?`,
        text: "It leaves the queue, and the tuner's next trial takes its place.",
        verb: 'Withdraw it',
        isDestructive: true,
        submit: () => ask(`${search.path}/queue/${number}`, { method: 'DELETE' }),
    });
}

// It starts from the parameters of `trial`, if there is one.
export async function queueTrial(search, trial) {
    const path = withSettings(`${search.path}/form`, { trial: trial?.id });
    const form = await ask(path).catch(error => void toast(error.message, true));
    if (!form) {
        return;
    }
    const fieldOf = ({ name, text, hint, warning, options, isNested }) => {
        const choices = options?.map(([value, title]) => h('option', { value, selected: value === text }, title));
        return field(name, choices ? h('select', choices) : isNested ? area(text) : input(text), hint, warning);
    };
    const named = values => Object.fromEntries(form.fields.map(({ name }, at) => [name, values[at]]));
    dialog({
        title: 'Queue a trial',
        text: `${trial ? `These are the parameters of trial ${trial.number}. ` : ''}It gets the next free
            worker, even once the time is up. If the trial limit has no room for it, that rises.`,
        fields: form.fields.map(fieldOf),
        below: form.dropped.length > 0 && h('p.notice', `It will lack ${form.dropped.join(', ')}, which the space no longer has.`),
        verb: 'Queue it',
        submit: values => ask(`${search.path}/queue`, { body: named(values) }),
    });
}

// A form that edits settings also sends what it held when it was `opened`, so that only edits count.
export function changeLimits(search) {
    const { trialLimit, timeLimit, concurrency, queued, seconds } = search.summary;
    const [unit, size] = [['h', 3600], ['m', 60]].find(([, size]) => timeLimit % size === 0) ?? ['s', 1];
    const taken = `${counted(search.trials.length, 'trial')} started${queued.length ? ` and ${queued.length} queued` : ''} so far`;
    const fields = [
        field('Trial limit', input(trialLimit, 'none'), taken),
        field('Time limit', input(timeLimit && `${timeLimit / size}${unit}`, 'none'), `Such as 90s, 45m or 2h; ${duration(seconds)} used so far`),
        field('Trials at once', input(concurrency)),
    ];
    const opened = valuesOf(fields);
    limitsDialog({
        title: 'Change the limits',
        text: 'They count from the start of the search, and an empty one is lifted. Trials that are running go on.',
        fields,
        verb: 'Change them',
        path: `${search.path}/limits`,
        bodyOf: ([trials, time, jobs]) => ({ trials, time, jobs, opened }),
    });
}

export function editSpace(search) {
    const opened = search.summary.space;
    const text = area(opened);
    text.rows = Math.max(text.rows, 12);
    dialog({
        title: 'Edit the search space',
        text: 'New trials come from the new space. Earlier ones keep their results.',
        fields: [field('Search space', text, 'JSON, in the format of NNI')],
        verb: 'Use this space',
        submit: ([space]) => ask(`${search.path}/space`, { body: { space, opened } }),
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
    limitsDialog({
        title: 'Resume the search',
        text: 'It runs in the background, even if the dashboard ends. With nothing added, it goes on to its present limits.',
        fields: [
            field('More trials', input(status === 'done' ? 10 : '')),
            field('More time', input(''), 'Such as 90s, 45m or 2h'),
            field('Trials at once', input(concurrency)),
        ],
        verb: 'Resume',
        path: `${search.path}/resume`,
        bodyOf: ([more, time, jobs]) => ({ more, time, jobs: jobs === String(concurrency) ? '' : jobs }),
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
