// Once a search is stopped, NNI no longer knows whether it was done or had failed.
// results/last_status.py reads this file.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const { nni, wrap } = require('./tools');

wrap(nni('core/nnimanager').NNIManager.prototype, 'setStatus', function (original, status) {
    if (['RUNNING', 'DONE', 'ERROR'].includes(status) && status !== this.status.status) {
        const file = path.join(global.nni.paths.experimentRoot, 'status.json');
        try {
            fs.writeFileSync(`${file}.tmp`, JSON.stringify({ version: 1, status }));
            fs.renameSync(`${file}.tmp`, file);
        } catch {
            // On a full disk the search has more to say than this.
        }
    }
    return original(status);
});
