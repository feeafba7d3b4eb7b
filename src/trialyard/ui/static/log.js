// A trial's log as it grows.
import { changeSettings, setting, withSettings } from './address.js';
import { button, h, update } from './dom.js';
import { ask, ignoreRequestError } from './server.js';

const LOGS = ['trial.stdout', 'trial.log', 'trial.stderr']; // NNI sends a script's prints to the second
const MOST_CHARACTERS = 300_000;

// As a terminal leaves it: without escape codes, and with only the last state of a progress bar.
const plain = text =>
    text
        .replace(/\x1b\[[0-9;?]*[A-Za-z]/g, '')
        .split('\n')
        .map(line => line.split('\r').findLast(Boolean) ?? '')
        .join('\n');

export class Log {
    #tabs = h('div.switch', { role: 'group', 'aria-label': 'Which log' });
    #note = h('span.hint');
    #output = h('pre.log', { tabindex: 0, 'aria-label': 'The log' });
    #state;
    element = h('div', h('div.controls', this.#tabs, this.#note), this.#output);

    constructor(path) {
        this.path = path;
        this.#open(LOGS.includes(setting('log')) ? setting('log') : LOGS[0]);
    }

    // Until the user chooses, it shows the first log that has something to say.
    suggest(files, hasFailed) {
        const sizes = new Map(files);
        const name = (hasFailed ? [LOGS.at(-1), ...LOGS] : LOGS).find(one => sizes.get(one));
        if (name && name !== this.#state.name && !setting('log')) {
            this.#open(name);
            this.refresh();
        }
    }

    #open(which) {
        this.#state = { name: which, text: '', end: 0 };
        const tab = name => {
            const open = () => (changeSettings({ log: name }), this.#open(name), this.refresh());
            return button(name, open, { 'aria-pressed': String(name === which) });
        };
        update(this.#tabs, LOGS.map(tab));
    }

    async refresh() {
        const [state, output] = [this.#state, this.#output];
        const { name, end: offset } = state;
        const added = await ask(withSettings(`${this.path}/log`, { name, offset })).catch(ignoreRequestError);
        if (!added || state !== this.#state || offset !== state.end || (state.isShown && added.end === offset)) {
            return;
        }
        const text = (added.start === offset ? state.text : '') + added.text;
        state.isCut ||= added.start > offset || text.length > MOST_CHARACTERS;
        Object.assign(state, { text: text.slice(-MOST_CHARACTERS), end: added.end });
        const follows = !state.isShown || output.scrollTop + output.clientHeight >= output.scrollHeight - 30;
        state.isShown = true;
        update(output, plain(state.text));
        const whole = h('a', { href: withSettings(`/api${this.path}/file`, { name }), target: '_blank' }, 'Open all of it');
        update(this.#note, state.isCut ? ['Only its end is shown. ', whole] : !state.text && 'It is empty.');
        if (follows) {
            output.scrollTop = output.scrollHeight;
        }
    }
}
