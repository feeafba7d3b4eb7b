// Builds elements. Text goes in as text, never as HTML.
const HANDLERS = ['onclick', 'onchange'];

const nodesOf = children =>
    children
        .flat(Infinity)
        .filter(child => child != null && child !== false && child !== '')
        .map(child => (child instanceof Node ? child : new Text(child)));

// `h('a.button', { href }, 'Open')`. The attributes may be left out.
export function h(selector, ...rest) {
    const [tag, ...classes] = selector.split('.');
    const element = document.createElement(tag);
    const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
    for (const [name, value] of Object.entries(attributes)) {
        if (name.startsWith('on')) {
            element[name] = value;
        } else if (value != null && value !== false) {
            element.setAttribute(name, value === true ? '' : value);
        }
    }
    element.classList.add(...classes);
    element.append(...nodesOf(rest));
    return element;
}

// As `replaceChildren`, but what is the same stays, and so keeps the focus and the selection.
export function update(parent, ...children) {
    const fresh = nodesOf(children);
    fresh.forEach((node, index) => {
        const old = parent.childNodes[index];
        if (!old) {
            parent.append(node);
        } else if (old.nodeName !== node.nodeName) {
            old.replaceWith(node);
        } else if (node instanceof Text) {
            if (old.data !== node.data) {
                old.data = node.data;
            }
        } else {
            adopt(old, node);
        }
    });
    while (parent.childNodes.length > fresh.length) {
        parent.lastChild.remove();
    }
}

function adopt(old, fresh) {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
        const value = fresh.getAttribute(name);
        if (name !== 'open' && value !== old.getAttribute(name)) {
            value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
        }
    }
    HANDLERS.forEach(name => (old[name] = fresh[name]));
    if (old.type === 'checkbox') {
        old.checked = fresh.checked;
    }
    update(old, ...fresh.childNodes);
}

export const button = (text, onclick, attributes) =>
    h('button', { type: 'button', onclick, ...attributes }, text);

export const checkbox = (label, checked, onchange) =>
    h('input', {
        type: 'checkbox',
        'aria-label': label,
        checked,
        onchange: event => onchange(event.target.checked),
    });

export const badge = status => h('span.badge', { 'data-status': status }, status);

export const bar = share =>
    h('span.bar', h('i', { style: `width: ${(100 * Math.min(1, share)).toFixed(1)}%` }));

export const card = (id, title, ...children) =>
    h('section.card', { id, 'aria-label': title }, h('h2', title), children);

// A card of one line, with its title at its start.
export const strip = (id, title, content) => h('section.card.wide.strip', { id }, h('h2', title), content);

export const swatch = color => h('i.swatch', { style: `background: ${color}` });

export const wide = element => (element.classList.add('wide'), element);

export const tile = (id, title, value, ...details) =>
    h('div.card.tile', { id }, h('dt', title), h('dd.value', value), h('dd', details));

// A header that sorts its column. `order` is 1 or -1 if the table is sorted by it.
export const sortHeader = (title, order, onclick, attributes) =>
    h(
        'th',
        { scope: 'col', 'aria-sort': order && (order > 0 ? 'ascending' : 'descending'), ...attributes },
        button(title, onclick, { title })
    );

export function toast(message, isError = false) {
    const dismiss = button('×', () => shown.remove(), { 'aria-label': 'Dismiss' });
    const shown = h(isError ? 'p.toast.bad' : 'p.toast', h('span', message), dismiss);
    document.getElementById('toasts').append(shown);
    setTimeout(() => shown.remove(), isError ? 30_000 : 8000);
    return shown;
}

// A page served over plain HTTP has no clipboard; the text is then left selected.
export function command(text) {
    const copy = async ({ target }) => {
        getSelection().selectAllChildren(target.previousSibling);
        try {
            await navigator.clipboard.writeText(text);
            toast('Copied the command.');
        } catch {
            toast('The command is selected; press Ctrl-C to copy it.');
        }
    };
    return h('div.command', h('pre', text), button('Copy', copy));
}
