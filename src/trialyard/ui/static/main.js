// Shows the screen that the address names.
import { changeSettings, go } from './address.js';
import { selectedKeys, comparePath } from './selection.js';
import { compareScreen } from './compare.js';
import { h, update } from './dom.js';
import { experimentScreen } from './experiment.js';
import { listScreen } from './list.js';

const SCREENS = [
    [/^\/$/, listScreen],
    [/^\/compare$/, compareScreen],
    [/^\/experiments\/([^/]+)(?:\/(trials)(?:\/([^/]+))?)?\/?$/, experimentScreen],
];
const [main, toList, toCompare] = ['main', 'to-list', 'to-compare'].map(id => document.getElementById(id));
let lifetime;

function showScreen() {
    lifetime?.abort();
    lifetime = new AbortController();
    document.querySelector('dialog')?.close();
    const [pattern, screen] = SCREENS.find(([pattern]) => pattern.test(location.pathname)) ?? [];
    toList.ariaCurrent = screen === listScreen ? 'page' : null;
    toCompare.ariaCurrent = screen === compareScreen ? 'page' : null;
    try {
        const parts = location.pathname.match(pattern).slice(1);
        screen(main, lifetime.signal, ...parts.map(part => part && decodeURIComponent(part)));
    } catch (error) {
        main.replaceChildren(h('p.notice.bad', 'There is no such page.'));
        if (screen && !(error instanceof URIError)) {
            throw error;
        }
    }
}

function showSelected() {
    toCompare.href = comparePath();
    update(toCompare, 'Compare', selectedKeys().length > 0 && h('span.badge', selectedKeys().length));
}

addEventListener('go', () => {
    showScreen();
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
});
addEventListener('popstate', showScreen);
addEventListener('selection', showSelected);

addEventListener('click', event => {
    document.querySelectorAll('.dropdown[open]').forEach(menu => (menu.open = menu.contains(event.target)));
    const link = event.target.closest('a[href]');
    const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
    if (link && isPlain && !link.target) {
        event.preventDefault();
        link.hash ? main.focus() : go(link.href);
    }
});

addEventListener('keydown', event => {
    const filter = document.querySelector('.filter');
    if (event.key === '/' && filter && !event.target.closest('input, textarea, select, dialog')) {
        event.preventDefault();
        filter.focus();
    } else if (event.key === 'Escape') {
        document.querySelector('.dropdown[open] summary')?.click();
    }
});

changeSettings({ token: '' }); // it is in a cookie now, and so stays out of bookmarks
showSelected();
showScreen();
