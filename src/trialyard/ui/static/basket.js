// The trials that are chosen for comparison, as `EXPERIMENT/NUMBER`. They last as long as the tab.
import { withSettings } from './address.js';

export const keyOf = (search, trial) => `${search.id}/${trial.number}`;
export const chosen = () => JSON.parse(sessionStorage.chosen ?? '[]');
export const comparePath = () => withSettings('/compare', { trial: chosen() });

export function setChosen(keys) {
    sessionStorage.chosen = JSON.stringify([...new Set(keys)]);
    dispatchEvent(new Event('chosen'));
}

export function choose(key, isChosen) {
    setChosen(isChosen ? [...chosen(), key] : chosen().filter(other => other !== key));
}
