// NNI rewrites its list of experiments in place, so a crash at that moment empties the list.
'use strict';

const fs = require('node:fs');
const { wrap } = require('./tools');

wrap(fs, 'writeFileSync', (write, file, ...rest) => {
    if (file !== global.nni.paths.experimentsList) {
        return write(file, ...rest);
    }
    const draft = `${file}.${process.pid}.tmp`;
    write(draft, ...rest);
    return fs.renameSync(draft, file);
});
