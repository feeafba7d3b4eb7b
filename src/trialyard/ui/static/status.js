// A trial's state in a few words.
import { badge, h } from './dom.js';

export const percent = share => `${Math.round(100 * Math.max(0, share))}%`;

// Its badge, with how far it has come or why it waits.
export function statusOf({ status, progress, waitsFor }) {
    const detail = waitsFor ?? (progress !== undefined && `at ${percent(progress)}`);
    return [badge(status), detail && h('span.hint.detail', { title: detail }, ` ${detail}`)];
}
