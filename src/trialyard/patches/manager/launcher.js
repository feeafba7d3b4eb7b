// What launcher.py hands over on stdin, so that no rule of Python's is written again here:
// its `pid` and `isOwner`, `cores`, the statuses that mean `ended`, and on a resume, the
// experiment's `past` (resume.py).
'use strict';

module.exports = JSON.parse(require('node:fs').readFileSync(0, 'utf8'));
