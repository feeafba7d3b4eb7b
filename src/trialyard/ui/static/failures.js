// The trials that have failed, grouped by their cause.
import { counted } from '/report/cells.js';
import { trialPath, withSettings } from './address.js';
import { h } from './dom.js';
import { withTerm } from './filter.js';

const MOST_CAUSES = 20;
const MOST_LINKS = 30;

export function failuresOf(search) {
    const failed = search.trials.filter(trial => trial.cause).sort((a, b) => a.number - b.number);
    const groups = [...Map.groupBy(failed, trial => trial.cause)].sort((a, b) => b[1].length - a[1].length);
    const link = ({ number }) => [h('a', { href: trialPath(search.id, number) }, number), ' '];
    const shown = groups.slice(0, MOST_CAUSES).map(([cause, trials], index) => {
        const href = withSettings(`${search.path}/trials`, { q: withTerm('', 'cause', [cause]) });
        return h(
            'details.cause',
            { open: index === 0 },
            h('summary', h('b', counted(trials.length, 'trial')), h('code', trials[0].error.slice(0, 300))),
            h('p', h('a.button.small', { href }, 'Show them in the table'), trials.slice(0, MOST_LINKS).map(link))
        );
    });
    const rarer = groups.length - MOST_CAUSES;
    const rest = rarer > 0 && h('p.hint', `The table has ${counted(rarer, 'rarer cause')} too.`);
    return groups.length ? [shown, rest] : h('p.hint', 'No trial has failed.');
}
