// NNI confirms a trial's metric before it is stored, so a crash loses what the trial believes safe.
// Here the answer waits for the commit. It also bypasses Express, which costs more than the commit.
'use strict';

const { json } = require('node:stream/consumers');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { currentManager, nni, wrap } = require('./tools');

const { HttpChannelServer } = nni('common/command_channel/http');
const { RestServer } = nni('rest_server');

const MAX_BYTES = 50 * 2 ** 20; // NNI's limit, whose refusal is left to it

const channels = new Map(); // by their path

wrap(HttpChannelServer.prototype, 'start', function (start) {
    const { args, rest } = global.nni;
    channels.set(`/${rest.urlJoin(args.urlPrefix, this.path)}`, this);
    return start();
});

async function takeCommand(channel, id, request) {
    const command = await json(request);
    if (!channel.serving) {
        return 410;
    }
    channel.emitter.emit('receive', id, command);
    if (command.type === 'metric') {
        await nextTurn(); // by when it is queued for the database
        await currentManager().dataStore.db.writer.idle;
    }
    return 200;
}

wrap(RestServer.prototype, 'start', function (start) {
    const started = start();
    const [express] = this.server.listeners('request');
    this.server.off('request', express).on('request', (request, response) => {
        const [, path, id] = request.url.match(/^([^?]*)\/(\w+)(?:\?|$)/) ?? [];
        const fits = Number(request.headers['content-length']) <= MAX_BYTES;
        if (request.method === 'PUT' && fits && channels.has(path)) {
            takeCommand(channels.get(path), id, request)
                .catch(() => 400)
                .then(status => response.writeHead(status, { 'Content-Length': 0 }).end());
        } else {
            express(request, response);
        }
    });
    return started;
});
