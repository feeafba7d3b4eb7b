// Talks to the server, and shows when it cannot.
import { h, update } from './dom.js';

const POLL_SECONDS = 1;
const HIDDEN_POLL_SECONDS = 5; // or as seldom as the browser likes
const ANSWER_SECONDS = 20; // for a poll; an action may take longer
let endsWithSearch = false;
let isFinal = false; // the page has the result of that search

class RefusedError extends Error {}
class UnreachableError extends Error {}

// Returns the response. A `body` makes it a POST.
export async function send(path, { body, method = body ? 'POST' : 'GET', signal } = {}) {
    const headers = { 'Content-Type': 'application/json' };
    const request = { method, headers, signal, body: body && JSON.stringify(body) };
    const response = await fetch(`/api${path}`, request).catch(() => {
        throw new UnreachableError('The dashboard does not answer.');
    });
    if (response.ok) {
        return response;
    }
    if (response.status === 401 || response.status === 403) {
        throw new UnreachableError(await response.text(), { cause: 'access' });
    }
    const { error } = await response.json().catch(() => ({}));
    throw new RefusedError(error ?? `The dashboard failed with status ${response.status}.`);
}

export async function ask(path, options) {
    return (await send(path, options)).json().catch(() => {
        throw new UnreachableError('The dashboard does not answer.');
    });
}

// For what is asked again anyway. The next poll tells of a lost connection.
export function ignoreRequestError(error) {
    if (!(error instanceof RefusedError || error instanceof UnreachableError)) {
        throw error;
    }
}

function showConnection(error) {
    const banner = document.getElementById('connection');
    const again = h('code', `trialyard ui --port ${location.port}`);
    const ended = ['This dashboard ended with its search. ', again, ' brings the page back.'];
    const missed = ['This page is out of date: the dashboard does not answer. If its search has ended, ', again, ' shows the result.'];
    const lost = 'The connection is lost, so this page may be out of date. Trying again…';
    banner.hidden = !error;
    update(banner, error && (error.cause ? error.message : isFinal ? ended : endsWithSearch ? missed : lost));
    document.body.classList.toggle('unreachable', Boolean(error));
    document.body.classList.toggle('outdated', Boolean(error) && !isFinal);
}

// Until the time has passed and the page is in sight, or until `pollNow`. A hidden page goes on
// asking a dashboard that ends with its search, or it would miss the result.
function pause(seconds, signal) {
    return new Promise(resolve => {
        const over = new AbortController();
        const end = () => {
            over.abort();
            clearTimeout(timer);
            resolve();
        };
        const wait = document.hidden ? Math.max(seconds, HIDDEN_POLL_SECONDS) : seconds;
        const timer = setTimeout(() => (endsWithSearch || !document.hidden) && end(), 1000 * wait);
        const options = { signal: over.signal };
        signal.addEventListener('abort', end, options);
        addEventListener('poll', end, options);
        document.addEventListener('visibilitychange', () => document.hidden || end(), options);
    });
}

export const pollNow = () => dispatchEvent(new Event('poll'));

// Before the dashboard ends, the page's parts fetch what they would otherwise ask for once in sight.
export function onFinalResult(fetchRest, signal) {
    addEventListener('final', ({ detail: fetching }) => fetching.push(fetchRest()), { signal });
}

function fetchRemaining() {
    const fetching = [];
    dispatchEvent(new CustomEvent('final', { detail: fetching }));
    return Promise.allSettled(fetching);
}

// Keeps a `feed` up to date until `signal` aborts. It has a `path`, a `cursor` and `apply(changes)`.
// `show` gets called after each answer, with the server's message if that was a refusal.
export async function follow(feed, show, signal, seconds = () => POLL_SECONDS) {
    // A dashboard that ends with its search waits until each page has left.
    const page = Math.random().toString(36).slice(2);
    let hasLeft = false;
    const leave = () => {
        hasLeft = true;
        navigator.sendBeacon(`/api/experiments?page=${page}`);
    };
    signal.addEventListener('abort', leave);
    addEventListener('pagehide', leave, { signal });
    while (!signal.aborted) {
        try {
            const limit = AbortSignal.timeout(1000 * ANSWER_SECONDS);
            const query = `cursor=${feed.cursor ?? ''}&page=${page}&hidden=${document.hidden}`;
            const changes = await ask(`${feed.path}?${query}`, { signal: limit });
            ({ endsWithSearch, isFinal } = changes);
            if (signal.aborted) {
                return leave();
            }
            showConnection(null);
            feed.cursor = changes.cursor;
            feed.apply(changes);
            show();
            if (isFinal && !hasLeft) {
                await fetchRemaining();
                leave();
            }
        } catch (error) {
            if (error instanceof UnreachableError) {
                showConnection(error);
            } else if (error instanceof RefusedError) {
                showConnection(null);
                signal.aborted || show(error.message);
                hasLeft || leave(); // there is no result to wait for
            } else {
                reportError(error);
            }
        }
        await pause(seconds(), signal);
    }
}
