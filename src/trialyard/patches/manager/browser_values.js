// What the web UI sends back has been through the browser's JavaScript, which turns 1.0 into 1 and
// rounds large integers. browser_values.py restores it.
'use strict';

const { askPython } = require('./python');
const { currentManager } = require('./tools');

const isFromBrowser = request => 'origin' in request.headers;
const restored = question => askPython('trialyard.patches.browser_values', question);
const currentSpace = () => currentManager().experimentProfile.params.searchSpace;

function before(method, route, prepare) {
    global.nni.rest.getExpressRouter()[method](`/api/v1/nni/${route}`, (request, response, next) => {
        prepare(request).then(
            () => next(),
            error => response.status(500).send({ error: error.message })
        );
    });
}

before('post', 'trial-jobs', async request => {
    const trials = isFromBrowser(request) ? await currentManager().listTrialJobs() : [];
    const originals = trials.map(trial => JSON.parse(trial.hyperParameters[0]).parameters);
    request.body = await restored({ value: request.body, originals, space: currentSpace() });
});

before('put', 'experiment', async request => {
    if (request.query.update_type === 'SEARCH_SPACE' && isFromBrowser(request)) {
        const { params } = request.body;
        const question = { value: params.searchSpace, originals: [currentSpace()], space: null };
        params.searchSpace = await restored(question);
    }
});
