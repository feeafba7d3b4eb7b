// One trial.
import { count, textOf, valueOf } from '/report/cells.js';
import { overlay } from '/report/charts.js';
import { color } from '/report/plot.js';
import { queueTrial, stopTrial } from './actions.js';
import { trialPath } from './address.js';
import { fileLink, readingOf } from './best.js';
import { candidateLink, candidateOf } from './candidate.js';
import { setIsSelected, selectedKeys, keyOf } from './selection.js';
import { columnsOf } from './columns.js';
import { badge, bar, button, card, command, h, tile, update, wide } from './dom.js';
import { duration, size } from './format.js';
import { ChartGrid } from './live_chart.js';
import { Log } from './log.js';
import { ask, onFinalResult, ignoreRequestError } from './server.js';
import { percent } from './status.js';
import { rankBadge } from './table.js';

const FILES_EVERY = 5; // polls, while the trial runs

const metricTitle = name => (name === 'default' ? 'score' : name);
// The score comes first, and under its own name if it has one.
const chartNames = (names, scoreName) => [
    ...new Set(names.map(name => (name === 'default' && names.includes(scoreName) ? scoreName : name))),
];
export const exactly = cell => (Array.isArray(cell) ? textOf(cell) : String(valueOf(cell)));

export function trialView(search, signal, number) {
    const first = search.numbered(number);
    const [head, tiles, error] = [h('div.heading.wide'), h('dl.tiles.wide'), h('div.wide')];
    const [parameters, metrics, files, repeat, noCurves] = [h('div'), h('div'), h('div'), h('div'), h('p.hint')];
    const reading = h('div');
    const log = new Log(search.trialPath(first));
    let curves = new Map();
    const figure = name => overlay([{ name: '', color: color('blue'), points: curves.get(name) ?? [] }]);
    const charts = new ChartGrid({ figure, signal }, metricTitle);
    const element = h(
        'div.grid',
        head,
        tiles,
        error,
        card('parameters', 'Parameters', parameters),
        card('metrics', 'Result', metrics, reading),
        wide(card('curves', 'Learning curves', noCurves, charts.element)),
        wide(card('log', 'Log', log.element)),
        card('files', 'Files', files),
        card('repeat', 'Repeat it', repeat)
    );

    let loaded;
    let polls = 0;
    async function load(trial) {
        const [details, found] = await Promise.all([ask(search.trialPath(trial)), search.metricCurves(trial)]);
        [loaded, curves] = [trial, found];
        charts.refresh(chartNames([...curves.keys()], search.scoreName));
        update(noCurves, !curves.size && 'It has reported no intermediate result.');
        log.suggest(details.files, trial.status === 'failed');
        update(error, errorOf(trial, details));
        update(reading, details.scoreReading.length > 0 && readingOf(details.scoreReading));
        update(files, filesOf(search.trialPath(trial), details));
        update(repeat, details.command ? command(details.command) : h('p.hint', 'It has no command.'));
    }

    function show() {
        const trial = search.byId.get(first.id);
        const columns = columnsOf(search);
        update(head, heading(search, trial, show));
        update(tiles, tilesOf(search, trial));
        update(parameters, valuesOf(search, trial, columns, 'parameters') ?? h('p.hint', 'It has none.'));
        update(metrics, valuesOf(search, trial, columns, 'metrics') ?? h('p.hint', 'It has no result.'));
        const isRunning = trial.status === 'running';
        if (isRunning || trial !== loaded) {
            log.refresh();
        }
        if (trial !== loaded || (isRunning && ++polls % FILES_EVERY === 0)) {
            load(trial).catch(ignoreRequestError);
        }
    }
    onFinalResult(() => Promise.all([load(search.byId.get(first.id)), log.refresh()]), signal);
    return { element, show };
}

function heading(search, trial, show) {
    const { hasManager, takesChanges, isNas, comparison } = search.summary;
    const candidate = candidateOf(search, trial);
    const neighbour = (text, number) =>
        search.numbered(String(number)) && h('a.button', { href: trialPath(search.id, number) }, text);
    const key = keyOf(search, trial);
    const isSelected = selectedKeys().includes(key);
    const canStop = hasManager && ['running', 'paused', 'waiting'].includes(trial.status);
    return [
        h('h2', `${comparison ? 'Run' : 'Trial'} ${trial.number}`, candidate && [' of ', candidateLink(comparison, candidate)], badge(trial.status), rankBadge(search, trial)),
        h(
            'span.buttons',
            button(isSelected ? 'Remove from comparison' : 'Add to comparison', () => (setIsSelected(key, !isSelected), show())),
            takesChanges && !isNas && !comparison && button('Queue an edited copy', () => queueTrial(search, trial)),
            canStop && button('Stop the trial', () => stopTrial(search, trial), { class: 'warning' }),
            neighbour('‹ Previous', trial.number - 1),
            neighbour('Next ›', trial.number + 1)
        ),
    ];
}

function tilesOf(search, trial) {
    const [seconds, { best }] = [search.secondsOf(trial), search];
    const score = trial.score ?? trial.latest;
    const beside = trial.score === undefined ? score != null && 'so far' : best && best !== trial && `the best is ${textOf(best.score)}`;
    const runs = [trial.spans.length > 1 && `in ${trial.spans.length} parts`, trial.place].filter(Boolean).join(', ');
    const candidate = candidateOf(search, trial);
    const rank = candidate
        ? tile('rank', `Mean of ${candidate.name}`, textOf(candidate.mean) || '–', candidate.verdict)
        : tile('rank', 'Rank', [count(trial.rank), h('small', ` of ${count(search.listed.length)}`)], trial.broken && `breaks ${trial.broken.join(' and ')}`);
    return [
        tile('score', search.scoreName ?? 'Score', score == null ? '–' : textOf(score), beside),
        rank,
        tile('seconds', 'Time', seconds === undefined ? '–' : duration(seconds), runs),
        trial.progress === undefined ? tile('id', 'Id', trial.id) : tile('share', 'Progress', percent(trial.progress), bar(trial.progress), `id ${trial.id}`),
    ];
}

function valuesOf(search, trial, columns, kind) {
    const having = columns.filter(column => column.kind === kind && column.cell(trial) != null);
    const pairs = having.map(({ own, cell }) => [own, exactly(cell(trial))]);
    if (kind === 'metrics' && trial.score !== undefined && !having.some(({ own }) => own === search.scoreName)) {
        pairs.unshift(['score', trial.score]);
    }
    const valueNamed = new Map(pairs);
    const rangeOf = name => {
        const parent = valueNamed.get(name.split('.').slice(0, -1).join('.'));
        const named = search.summary.ranges.filter(([other]) => other === name);
        return (named.find(([, , option]) => option === parent) ?? named[0])?.[1];
    };
    const row = ([name, value]) =>
        h('tr', h('th', { scope: 'row' }, name), h('td', h('b', value)), kind === 'parameters' && h('td.hint', rangeOf(name)));
    return pairs.length ? h('table.pairs', pairs.map(row)) : null;
}

function errorOf({ error, status }, { message }) {
    if (!error) {
        return message && status !== 'succeeded' && h('p.notice', message);
    }
    return h('div.notice.bad', { id: 'error' }, h('b', error), message && h('pre', message));
}

function filesOf(path, { files, folder }) {
    const row = ([name, bytes]) => h('tr', h('td', fileLink(path, name)), h('td.end.hint', size(bytes)));
    const table = h('div.tall', h('table.pairs', files.map(row)));
    return files.length ? [table, h('p.hint', `In ${folder}`)] : h('p.hint', 'It has no files on this machine.');
}
