// The frame of an experiment's views: its title, its actions and its tabs.
import { changeLimits, deleteExperiment, download, editSpace, queueTrial, resume, stopSearch } from './actions.js';
import { experimentPath, setting, withSettings } from './address.js';
import { badge, button, h, update } from './dom.js';
import { date } from './format.js';
import { overview } from './overview.js';
import { rerunView } from './rerun.js';
import { searchOf } from './search.js';
import { follow } from './server.js';
import { TrialTable } from './table.js';
import { trialView } from './trial.js';

const PAGE_SIZE = 50;

function trialsView(search) {
    const table = new TrialTable(search, PAGE_SIZE);
    return { element: h('section.card', { id: 'trials' }, table.element), show: () => table.show() };
}

export function experimentScreen(main, signal, id, tab, number) {
    const search = searchOf(id);
    const [head, tabs, notices] = [h('div.heading'), h('nav.tabs', { 'aria-label': 'Views' }), h('div')];
    const body = h('div', h('p.hint', 'Loading…'));
    main.replaceChildren(head, tabs, notices, body);
    let view, lifetime;
    signal.addEventListener('abort', () => lifetime?.abort());
    addEventListener('settings', () => view && update(tabs, tabsOf(search, tab, number)), { signal });

    function show(refusal) {
        const { summary } = search;
        const lacksTrial = number && search.isReady && !search.numbered(number);
        const problem = refusal ?? summary.problem ?? (lacksTrial ? `It has no trial ${number} so far.` : null);
        const name = summary.name ?? id;
        document.title = [number && `${summary.comparison ? 'Run' : 'Trial'} ${number}`, name, 'trialyard'].filter(Boolean).join(' · ');
        update(head, refusal ? h('h1', name) : heading(search));
        update(tabs, search.isReady && !refusal && tabsOf(search, tab, number));
        update(notices, problem ? h(summary.status === 'running' ? 'p.notice' : 'p.notice.bad', problem) : noticesOf(summary));
        if (problem) {
            lifetime?.abort();
            view = null;
            body.replaceChildren();
            return;
        }
        if (!view) {
            lifetime = new AbortController();
            view = (number ? trialView : tab ? trialsView : summary.comparison ? rerunView : overview)(search, lifetime.signal, number);
            body.replaceChildren(view.element);
        }
        view.show();
    }
    if (search.isReady) {
        show();
    }
    follow(search, show, signal);
}

function heading(search) {
    const { summary } = search;
    const { id, name, status, started, objective, resources, comparison, isNas, isInUse, hasManager, takesChanges } = summary;
    const facts = [name !== id && name && id, started && `started ${date(started)}`, objective, resources];
    const canResume = search.isReady && !isNas && status !== 'running';
    const buttons = [
        takesChanges && !isNas && [
            !comparison && button('Queue a trial', () => queueTrial(search, search.best)),
            button('Limits', () => changeLimits(search)),
            !comparison && button('Space', () => editSpace(search)),
        ],
        search.isReady && [
            button('↓ Report', () => download(search, 'report'), { 'aria-label': 'Download the report' }),
            search.winner && button('↓ Model', () => download(search, 'model'), { 'aria-label': 'Download the best model' }),
        ],
        hasManager && h('a.button', { href: `/api${search.path}/nni`, target: '_blank' }, "NNI's page ↗"),
        canResume && button('Resume', () => resume(search), { class: 'primary' }),
        hasManager && button('Stop', () => stopSearch(summary), { class: 'warning' }),
        !isInUse && button('Delete', () => deleteExperiment(summary), { class: 'warning' }),
    ];
    return [
        h('div', h('h1', name ?? id, badge(status)), h('p.hint', { title: summary.folder }, facts.filter(Boolean).join(' · '))),
        h('span.buttons', buttons),
    ];
}

function tabsOf({ path, summary }, tab, number) {
    const noun = summary.comparison ? 'Run' : 'Trial';
    const link = (title, href, isCurrent) => h('a', { href, 'aria-current': isCurrent && 'page' }, title);
    const filtered = href => withSettings(href, { q: setting('q') });
    return [
        link('Overview', filtered(path), !tab),
        link(`${noun}s`, filtered(`${path}/trials`), Boolean(tab) && !number),
        number && link(`${noun} ${number}`, location.pathname, true),
    ];
}

function noticesOf({ status, error, folder, notes, comparison, reruns }) {
    const logs = !error?.includes(folder) && `Its logs are in ${folder}.`;
    const failure = h('div.notice.bad', { id: 'failure' }, h('b', 'The search has failed. '), logs, error && h('pre', error));
    const linked = (sentence, id, words) => h('p.notice.related', sentence, ' ', h('a', { href: experimentPath(id) }, words));
    const origin = comparison?.search;
    return [
        status === 'failed' && failure,
        notes.map(note => h('p.notice', note)),
        reruns.map(({ id, finding }) => linked(finding, id, 'Open the rerun')),
        origin && linked(`These are the best trials of ${origin}, run again on the same fresh seeds.`, origin, 'Open the search'),
    ];
}
