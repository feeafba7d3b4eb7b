// A rerun's candidate: a trial of the original search, which each of its runs repeats.
import { trialPath } from './address.js';
import { h } from './dom.js';

export const candidateOf = ({ summary }, run) => summary.comparison?.candidates.find(one => one.number === run.candidate);

// A link to the trial in its search, if the rerun has stored which that was.
export function candidateLink({ search }, { name, number }) {
    return search ? h('a', { href: trialPath(search, number) }, name) : name;
}
