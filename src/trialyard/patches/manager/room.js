// A trial that is added to a full search needs a higher limit. Raising that in a request of its own
// would let the tuner take the room first, so `?make_room=1` does both at once.
'use strict';

const { currentManager } = require('./tools');

global.nni.rest.getExpressRouter().post('/api/v1/nni/trial-jobs', (request, _response, next) => {
    const manager = currentManager();
    const needed = manager.currSubmittedTrialNum + manager.added.length + 1;
    if (request.query.make_room && manager.isLive && needed > manager.maxTrialNum) {
        manager.experimentProfile.params.maxTrialNumber = needed;
        manager.watch(manager.storeExperimentProfile());
    }
    next();
});
