// A timer that stands still while the machine, or this process, is suspended.
'use strict';

const STEP_MS = 250;

// Returns what clearInterval takes.
function setAwakeTimeout(callback, milliseconds) {
    let [left, last] = [milliseconds, performance.now()];
    const timer = setInterval(() => {
        const now = performance.now();
        left -= Math.min(now - last, 4 * STEP_MS); // a longer gap was a pause
        last = now;
        if (left <= 0) {
            clearInterval(timer);
            callback();
        }
    }, STEP_MS);
    return timer;
}

module.exports = { setAwakeTimeout };
