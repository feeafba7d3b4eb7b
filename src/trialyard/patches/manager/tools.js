// Reaching NNI's modules, and swapping their functions. A missing target fails loudly.
'use strict';

const path = require('node:path');

const nniRoot = path.dirname(process.argv[1]);

const modules = {}; // `require` resolves the path on each call

function nni(name) {
    return (modules[name] ??= require(path.join(nniRoot, name)));
}

function replace(owner, name, replacement) {
    if (typeof owner[name] !== 'function') {
        throw new Error(`trialyard cannot patch ${name}, which is missing. It needs nni==3.0.`);
    }
    owner[name] = replacement;
}

// Like `replace`, but the wrapper gets the original, already bound, as its first argument.
function wrap(owner, name, wrapper) {
    const original = owner[name];
    replace(owner, name, function (...args) {
        return wrapper.call(this, original.bind(this), ...args);
    });
}

function currentManager() {
    return nni('common/ioc_shim').IocShim.get(nni('common/manager').Manager);
}

module.exports = { currentManager, nni, nniRoot, replace, wrap };
