// A space sent to a running search gets the same checks as one in a file.
'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');

async function checkedSearchSpace(config) {
    const checker = spawn(global.nni.args.pythonInterpreter, [
        '-P',
        '-m',
        'trialyard.config.edited_space',
    ]);
    let [output, problems] = ['', ''];
    checker.stdout.on('data', text => (output += text));
    checker.stderr.on('data', text => (problems += text));
    checker.stdin.end(JSON.stringify(config));
    const [code] = await once(checker, 'close');
    if (code !== 0) {
        throw new Error(problems.trim());
    }
    return JSON.parse(output.trim().split('\n').at(-1));
}

module.exports = { checkedSearchSpace };
