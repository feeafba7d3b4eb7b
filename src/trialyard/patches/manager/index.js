// Preloaded into NNI's manager with `node --require`. The patches apply once NNI has read its
// command line, because its modules need that when they load.
'use strict';

require('./exact_json');
const { nni, nniRoot, wrap } = require('./tools');

require('./trial_run').startServerAhead();
nni('node_modules/app-module-path').addPath(nniRoot);

wrap(nni('common/globals'), 'initGlobals', function (original) {
    original();
    for (const subject of [
        'access',
        'browser_values',
        'database',
        'experiment_list',
        'gpus',
        'owner',
        'room',
        'tensorboard',
        'trial_channel',
        'trial_process',
        'trial_service',
        'trial_times',
        'web_ui',
        'manager',
        'last_status',
    ]) {
        require(`./${subject}`);
    }
});
