// Asks a module of Python's, so that none of its rules is written again here.
'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');

// The module reads JSON, and prints JSON as its last line or fails with a message.
async function askPython(module, question) {
    const python = spawn(global.nni.args.pythonInterpreter, ['-P', '-m', module]);
    let [output, problems] = ['', ''];
    python.stdout.on('data', text => (output += text));
    python.stderr.on('data', text => (problems += text));
    python.stdin.on('error', () => {}).end(JSON.stringify(question));
    const [code] = await once(python, 'close');
    if (code !== 0) {
        throw new Error(problems.trim());
    }
    return JSON.parse(output.trim().split('\n').at(-1));
}

module.exports = { askPython };
