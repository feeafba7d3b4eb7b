// Repairs of what the web UI shows.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const launcher = require('./launcher');
const { isDiverged } = require('./metrics');
const { nni, nniRoot, wrap } = require('./tools');
const scripts = require('./web_ui_scripts');

const read = (...parts) => fs.readFileSync(path.join(...parts), 'utf8');

const router = global.nni.rest.getExpressRouter();

// The icon font comes from a CDN, so offline the buttons are blank. Plain symbols stand in.
const icons = `<style>${read(__dirname, 'icons.css')}</style>`;
const requirements = JSON.stringify(launcher.requirements).replaceAll('<', '\\u003c');
const helpers = `<script>${read(__dirname, 'web_ui_page.js')}</script>
    <script>trialyard.requirements = ${requirements};</script>`;
const page = read(nniRoot, 'static', 'index.html').replace('</head>', end => icons + helpers + end);
router.get(['/', '/index.html', '/oview', '/detail', '/experiment'], (request, response, next) => {
    // Without the slash after a URL prefix the page's relative links break; NNI redirects.
    const slashless = request.path === '/' && !request.originalUrl.split('?')[0].endsWith('/');
    return slashless ? next() : response.type('html').send(page);
});
for (const [name, text] of scripts) {
    router.get(`/static/js/${name}`, (_request, response) => response.type('js').send(text));
}

const store = nni('core/nniDataStore').NNIDataStore.prototype;

// The UI ranks an infinite score first. It does leave NaN out, so show every diverged score so.
wrap(store, 'getMetricData', async (query, ...args) =>
    (await query(...args)).map(row =>
        row.data?.includes('Infinity') && isDiverged(JSON.parse(row.data))
            ? { ...row, data: row.data.replace(/-?Infinity/g, 'NaN') }
            : row
    )
);

// The model viewer is a proxy to netron.app. Offline, its unhandled error kills the manager.
wrap(nni('node_modules/http-proxy'), 'createProxyServer', create =>
    create().on('error', (_error, _request, response) => {
        response.writeHead(502).end('The model viewer needs netron.app, which is out of reach.');
    })
);
