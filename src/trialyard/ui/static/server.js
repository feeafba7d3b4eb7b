// Talks to the server, and shows when it cannot.
import { h, update } from './dom.js';

const POLL_SECONDS = 1;
const ANSWER_SECONDS = 20; // for a poll; an action may take longer
let endsWithSearch = false;

class Refusal extends Error {}
class Unreachable extends Error {}

// Returns the response. A `body` makes it a POST.
export async function send(path, { body, method = body ? 'POST' : 'GET', signal } = {}) {
    const headers = { 'Content-Type': 'application/json' };
    const request = { method, headers, signal, body: body && JSON.stringify(body) };
    const response = await fetch(`/api${path}`, request).catch(() => {
        throw new Unreachable('The dashboard does not answer.');
    });
    if (response.ok) {
        return response;
    }
    if (response.status === 401 || response.status === 403) {
        throw new Unreachable(await response.text(), { cause: 'access' });
    }
    const { error } = await response.json().catch(() => ({}));
    throw new Refusal(error ?? `The dashboard failed with status ${response.status}.`);
}

export async function ask(path, options) {
    return (await send(path, options)).json().catch(() => {
        throw new Unreachable('The dashboard does not answer.');
    });
}

// For what is asked again anyway. The next poll tells of a lost connection.
export function ignoreTrouble(error) {
    if (!(error instanceof Refusal || error instanceof Unreachable)) {
        throw error;
    }
}

function showConnection(trouble) {
    const banner = document.getElementById('connection');
    const again = h('code', `trialyard ui --port ${location.port}`);
    const ended = ['This dashboard ended with its search. ', again, ' brings the page back.'];
    const lost = 'The connection is lost, so this page may be out of date. Trying again…';
    banner.hidden = !trouble;
    update(banner, trouble && (trouble.cause ? trouble.message : endsWithSearch ? ended : lost));
}

// Until the time has passed and the page is in sight, or until `pollNow`.
function pause(seconds, signal) {
    return new Promise(resolve => {
        const over = new AbortController();
        const end = () => {
            over.abort();
            clearTimeout(timer);
            resolve();
        };
        const timer = setTimeout(() => document.hidden || end(), 1000 * seconds);
        const options = { signal: over.signal };
        signal.addEventListener('abort', end, options);
        addEventListener('poll', end, options);
        document.addEventListener('visibilitychange', () => document.hidden || end(), options);
    });
}

export const pollNow = () => dispatchEvent(new Event('poll'));

// Keeps a `feed` up to date until `signal` aborts. It has a `path`, a `cursor` and `apply(changes)`.
// `show` gets called after each answer, with the server's message if that was a refusal.
export async function follow(feed, show, signal, seconds = () => POLL_SECONDS) {
    while (!signal.aborted) {
        try {
            const limit = AbortSignal.timeout(1000 * ANSWER_SECONDS);
            const changes = await ask(`${feed.path}?cursor=${feed.cursor ?? ''}`, { signal: limit });
            if (signal.aborted) {
                return;
            }
            endsWithSearch = changes.endsWithSearch;
            showConnection(null);
            feed.cursor = changes.cursor;
            feed.apply(changes);
            show();
        } catch (error) {
            if (error instanceof Unreachable) {
                showConnection(error);
            } else if (error instanceof Refusal) {
                showConnection(null);
                signal.aborted || show(error.message);
            } else {
                reportError(error);
            }
        }
        await pause(seconds(), signal);
    }
}
