// A rerun at a glance. It compares candidates by their means, and no single run is the best.
import { candidateCurves, candidateStyle, means } from '/report/candidates.js';
import { textOf } from '/report/cells.js';
import { timeline } from '/report/charts.js';
import { activity } from './activity.js';
import { go, trialPath } from './address.js';
import { bestTrial } from './best.js';
import { candidateLink } from './candidate.js';
import { card, h, swatch, tile, update, wide } from './dom.js';
import { failuresOf } from './failures.js';
import { LiveChart } from './live_chart.js';
import { timeTile, trialsTile } from './tiles.js';

const HEADERS = ['Candidate', 'Mean', '95% interval', 'Verdict', 'Seeds', 'In the search', 'Parameters'];

export function rerunView(search, signal) {
    const onTrial = number => go(trialPath(search.id, number));
    const chart = (label, figure) => new LiveChart({ label, figure, signal, onTrial });
    const data = () => ({ ...search.data, comparison: search.summary.comparison });
    const curves = async () => candidateCurves({ ...data(), curves: await search.curves(search.trials) });
    const charts = {
        means: chart("Each candidate's runs, their mean and its interval", () => means(data())),
        curves: chart("The runs' intermediate results", curves),
        timeline: chart('When each worker ran which run', () => timeline(data())),
    };
    const [tiles, sentences, table, failures] = [h('dl.tiles.wide'), h('div'), h('table.candidates'), h('div')];
    const [best, unfinished] = [bestTrial(search, signal), activity(search)];
    const hint = h('p.hint', 'Each dot is a run. A bar is the 95% interval of the mean.');
    const element = h(
        'div.grid',
        tiles,
        wide(card('candidates', 'Candidates', sentences, h('div.scroll', { tabindex: 0 }, table))),
        best.element,
        unfinished.elements,
        card('means', 'Scores on fresh seeds', charts.means.element, hint),
        card('curves', 'Learning curves', charts.curves.element),
        wide(card('timeline', 'Workers', charts.timeline.element)),
        wide(card('failures', 'Failures by cause', failures))
    );

    let version;
    function show() {
        const { comparison } = search.summary;
        update(tiles, leaderTile(search), trialsTile(search), timeTile(search), verdictTile(comparison));
        update(sentences, comparison.sentences.map(sentence => h('p.verdict', sentence)));
        const headers = HEADERS.map(title => h('th', { scope: 'col' }, title));
        update(table, h('thead', h('tr', headers)), h('tbody', comparison.candidates.map(one => rowOf(comparison, one))));
        best.show();
        unfinished.show();
        if (version !== search.version) {
            version = search.version;
            update(failures, failuresOf(search));
            Object.values(charts).forEach(one => one.refresh());
        }
    }
    return { element, show };
}

function leaderTile(search) {
    const { comparison } = search.summary;
    const [leader] = comparison.candidates;
    if (leader.mean === null) {
        return tile('best', 'Best mean', '–', 'No run has finished with a score.');
    }
    const interval = leader.bounds && `, 95% interval ${leader.interval}`;
    const title = `Best mean ${search.scoreName ?? 'score'}`;
    return tile('best', title, textOf(leader.mean), candidateLink(comparison, leader), interval);
}

function verdictTile({ candidates: [leader, ...others] }) {
    const named = verdict => others.filter(one => one.verdict === verdict).map(one => one.name).join(' and ');
    const answer = (...words) => tile('verdict', 'More than luck?', ...words);
    if (!others.length) {
        return answer('–', 'There is only one candidate.');
    }
    if (named('may be as good')) {
        return answer('Unclear', `It may be luck against ${named('may be as good')}.`);
    }
    const isOpen = leader.mean === null || named('not judged') || others.some(one => one.seeds === '0 of 0');
    return isOpen ? answer('Not judged', 'The seeds so far cannot tell.') : answer('Yes', `No other is as good as ${leader.name}.`);
}

function rowOf(comparison, candidate) {
    const { mean, interval, verdict, seeds, searchScore, parameters } = candidate;
    const cells = [h('b', textOf(mean) || '–'), interval, verdict, seeds, textOf(searchScore) || '–', parameters];
    const name = [swatch(candidateStyle(comparison, candidate).color), candidateLink(comparison, candidate)];
    return h('tr', h('th', { scope: 'row' }, name), cells.map((cell, at) => h('td', { 'data-title': HEADERS[at + 1] }, cell)));
}
