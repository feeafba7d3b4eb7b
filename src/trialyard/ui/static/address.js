// The address holds all of a view's state, so that any view can be bookmarked.
export const experimentPath = id => `/experiments/${encodeURIComponent(id)}`;
export const trialPath = (id, number) => `${experimentPath(id)}/trials/${number}`;

export const setting = name => new URLSearchParams(location.search).get(name) ?? '';
export const settings = name => new URLSearchParams(location.search).getAll(name);

// A value is a text or a list of them. An empty one is left out.
export function withSettings(path, values, from = '') {
    const query = new URLSearchParams(from);
    for (const [name, value] of Object.entries(values)) {
        query.delete(name);
        [value].flat().forEach(one => one && query.append(name, one));
    }
    return query.size ? `${path}?${query}` : path;
}

export function changeSettings(values) {
    history.replaceState(null, '', withSettings(location.pathname, values, location.search));
    dispatchEvent(new Event('settings'));
}

// A view's settings last as long as the tab, so that a link without them comes back to the same view.
export function rememberSettings(view, names) {
    sessionStorage[`settings ${view}`] = JSON.stringify(Object.fromEntries(names.map(name => [name, settings(name)])));
}

export function recallSettings(view) {
    const kept = Object.entries(JSON.parse(sessionStorage[`settings ${view}`] ?? '{}'));
    const given = new URLSearchParams(location.search);
    const isOverruled = name => given.has(name) || (name === 'order' && given.has('sort'));
    changeSettings(Object.fromEntries(kept.filter(([name]) => !isOverruled(name))));
}

export function go(address) {
    history.pushState(null, '', address);
    dispatchEvent(new Event('go'));
}

// The column that a table is sorted by, and 1 or -1.
export const sorting = (name, sign = 1) =>
    setting('sort') ? [setting('sort'), setting('order') === 'down' ? -1 : 1] : [name, sign];

// The same column again turns the order round.
export function sortBy(name, [current, sign]) {
    changeSettings({ sort: name, order: name === current && sign > 0 ? 'down' : '', page: '' });
}
