// What launcher.py hands over in a file, so that no rule of Python's is written again here:
// see `_for_manager` there. On a resume it includes the experiment's `past` (resume.py).
'use strict';

const fs = require('node:fs');

const descriptor = Number(process.env.TRIALYARD_LAUNCHER_FD);
delete process.env.TRIALYARD_LAUNCHER_FD;
module.exports = JSON.parse(fs.readFileSync(descriptor, 'utf8'));
fs.closeSync(descriptor);
