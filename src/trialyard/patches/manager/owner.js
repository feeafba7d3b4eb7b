// NNI's manager outlives a launcher that is killed, even before any command can list it. This one
// stops with its launcher until the experiment has started, and for good in a foreground search.
'use strict';

const launcher = require('./launcher');
const { currentManager } = require('./tools');

const CHECK_MS = 500;

const timer = setInterval(() => {
    if (!launcher.isOwner && currentManager().experimentProfile) {
        clearInterval(timer);
    } else if (process.ppid !== launcher.pid) {
        clearInterval(timer);
        process.kill(process.pid, 'SIGTERM');
    }
}, CHECK_MS);
