// NNI listens on every interface and serves anyone, though using its API equals running code.
// Listen on loopback and refuse foreign pages; beyond loopback, ask for a token.
'use strict';

const crypto = require('node:crypto');
const http = require('node:http');
const net = require('node:net');
const { nni, replace, wrap } = require('./tools');

const { RestServer } = nni('rest_server');
const host = process.env.TRIALYARD_HOST || '127.0.0.1';
const token = process.env.TRIALYARD_HOST ? process.env.TRIALYARD_TOKEN : undefined;
const workersDialIn = global.nni.args.mode !== 'local' && global.nni.args.action !== 'view';
const cookieName = `trialyard-token-${global.nni.args.port}`;

function parseUrl(text, base) {
    try {
        return new URL(text, base);
    } catch {
        return undefined;
    }
}

function isToken(text) {
    const digest = value => crypto.createHash('sha256').update(value).digest();
    return Boolean(text) && crypto.timingSafeEqual(digest(text), digest(token));
}

// Returns the status and text of the refusal, or nothing if the request may pass.
function refusal(request, response) {
    const { authorization, cookie, origin } = request.headers;
    const addressed = parseUrl(`http://${request.headers.host}`);
    if (origin !== undefined && (!addressed || parseUrl(origin)?.host !== addressed.host)) {
        return [403, 'Refused: the request comes from a page of another site.'];
    }
    if (workersDialIn) {
        return undefined;
    }
    if (token === undefined) {
        const local = ['localhost', '127.0.0.1', '[::1]'].includes(addressed?.hostname);
        return local ? undefined : [403, 'Refused: use localhost, or start with TRIALYARD_HOST.'];
    }
    // NNI passes some requests on to netron.app, which must not learn the token.
    delete request.headers.authorization;
    delete request.headers.cookie;
    delete request.headers.referer;
    const inCookie = cookie?.match(new RegExp(`(?:^|; )${cookieName}=([^;]*)`))?.[1];
    if (isToken(parseUrl(request.url, 'http://localhost')?.searchParams.get('token'))) {
        response?.setHeader('Set-Cookie', `${cookieName}=${token}; Path=/; HttpOnly; SameSite=Lax`);
    } else if (!isToken(inCookie) && !isToken(authorization?.replace(/^(token|bearer) /i, ''))) {
        return [401, 'A token is required. `nnictl webui url` prints the address with it.'];
    }
    return undefined;
}

function guard(server) {
    wrap(server, 'emit', function (emit, event, ...args) {
        const [request, reply] = args;
        const refused =
            (event === 'request' && refusal(request, reply)) ||
            (event === 'upgrade' && refusal(request));
        if (!refused) {
            return emit(event, ...args);
        }
        const [status, text] = refused;
        if (event === 'request') {
            reply.writeHead(status, { 'Content-Type': 'text/plain' }).end(`${text}\n`);
        } else {
            reply
                .on('error', () => {})
                .end(`HTTP/1.1 ${status} ${http.STATUS_CODES[status]}\r\n\r\n`);
        }
        return true;
    });
}

// Trials, the tuner and nnictl always dial localhost, whatever address the UI has.
function alsoListenOnLoopback(server, port) {
    if (!['0.0.0.0', '::', '127.0.0.1'].includes(server.address().address)) {
        net.createServer(socket => server.emit('connection', socket)).listen(port, '127.0.0.1');
    }
}

wrap(RestServer.prototype, 'start', function (start) {
    const listen = net.Server.prototype.listen;
    http.Server.prototype.listen = function (port) {
        guard(this);
        return workersDialIn
            ? listen.call(this, port)
            : listen.call(this, port, host, () => alsoListenOnLoopback(this, port));
    };
    try {
        return start();
    } finally {
        delete http.Server.prototype.listen;
    }
});

// NNI closes the port while trials still report, then waits 5 s for idle browsers.
// The port closes with the process instead.
replace(RestServer.prototype, 'shutdown', async () => {});

function withToken(url) {
    return token === undefined ? url : `${url}?token=${token}`;
}

// In the address, the token also reaches trials whose Python lacks trialyard.
wrap(
    nni('common/command_channel/http').HttpChannelServer.prototype,
    'getChannelUrl',
    (url, ...args) => withToken(url(...args))
);
