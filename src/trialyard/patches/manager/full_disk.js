// On a full disk NNI's manager dies of its own log, or shows SQLite's error with no advice.
'use strict';

const { wrap } = require('./tools');

const FULL = ['SQLITE_FULL', 'ENOSPC', 'EDQUOT'];
const { logStream } = global.nni;

wrap(logStream, 'flush', flush => flush().catch(() => (logStream.flushing = false)));
wrap(logStream, 'writeLineSync', (write, line) => {
    try {
        write(line);
    } catch {
        // the line is lost, and the search reports the cause
    }
});

// What to tell the user of an error that ends the search.
function explainFailure(error) {
    const { code, message } = error.cause ?? error;
    if (!FULL.includes(code) && !String(code).startsWith('SQLITE_')) {
        return error.message;
    }
    const { args, paths } = global.nni;
    const [cause, remedy] = FULL.includes(code)
        ? ['the disk is full', 'Free some space']
        : [message, 'Mend that'];
    return (
        `Cannot store results in ${paths.experimentRoot}: ${cause}.\n` +
        `${remedy}, and resume the stopped search with:\n  trialyard resume ${args.experimentId}`
    );
}

module.exports = { explainFailure };
