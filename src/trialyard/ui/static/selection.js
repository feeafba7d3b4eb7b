// The trials that are chosen for comparison, as `EXPERIMENT/NUMBER`. They last as long as the tab.
import { withSettings } from './address.js';

export const keyOf = (search, trial) => `${search.id}/${trial.number}`;
export const selectedKeys = () => JSON.parse(sessionStorage.selected ?? '[]');
export const comparePath = () => withSettings('/compare', { trial: selectedKeys() });

export function setSelected(keys) {
    sessionStorage.selected = JSON.stringify([...new Set(keys)]);
    dispatchEvent(new Event('selection'));
}

export function setIsSelected(key, isSelected) {
    setSelected(isSelected ? [...selectedKeys(), key] : selectedKeys().filter(other => other !== key));
}
