// The table of trials. It holds one page at a time, so that thousands of trials sort at once.
const PAGE_SIZE = 100;
const STATUS_COLUMN = 3;
const byId = id => document.getElementById(id);
const { names, rows } = JSON.parse(byId('data').textContent).table;
const collator = new Intl.Collator('en', { numeric: true });
const view = { column: 0, sign: 1, first: 0, rows };

function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children); // as text, never as HTML
    return made;
}

// A cell is a value, or a number and its text.
const valueOf = cell => (Array.isArray(cell) ? cell[0] : cell);

function textOf(value) {
    if (Array.isArray(value)) {
        return value[1];
    }
    const isFraction = typeof value === 'number' && !Number.isInteger(value);
    return String(isFraction ? Number(value.toPrecision(6)) : (value ?? ''));
}

function cellOf(value, column) {
    const label = element('span', {}, textOf(value));
    if (column === STATUS_COLUMN) {
        label.className = 'status';
        label.dataset.status = value;
    }
    return element('td', { title: valueOf(value) ?? '' }, label);
}

// Blanks come last in either direction, and numbers before text.
function compare(left, right) {
    const [a, b] = [left[view.column], right[view.column]].map(valueOf);
    if (a === null || b === null) {
        return (a === null) - (b === null);
    }
    if (typeof a !== typeof b) {
        return view.sign * (typeof a === 'number' ? -1 : 1);
    }
    return view.sign * (typeof a === 'number' ? a - b : collator.compare(a, b));
}

function select() {
    const wanted = byId('filter').value.trim().toLowerCase();
    const matches = row => row.some(value => textOf(value).toLowerCase().includes(wanted));
    view.rows = (wanted ? rows.filter(matches) : [...rows]).sort(compare);
    headers.forEach((header, column) => {
        const order = view.sign > 0 ? 'ascending' : 'descending';
        header.ariaSort = column === view.column ? order : null;
    });
    show(0);
}

function show(first) {
    view.first = first;
    const page = view.rows.slice(first, first + PAGE_SIZE);
    const [from, to, all] = [first + 1, first + page.length, view.rows.length].map(count =>
        count.toLocaleString('en')
    );
    byId('table').tBodies[0].replaceChildren(
        ...page.map(row => element('tr', {}, ...row.map(cellOf)))
    );
    byId('table').parentElement.scrollTop = 0;
    byId('position').textContent = page.length ? `${from} to ${to} of ${all}` : 'No trials';
    byId('previous').disabled = first === 0;
    byId('next').disabled = first + PAGE_SIZE >= view.rows.length;
}

const headers = names.map((name, column) => {
    const onclick = () => {
        Object.assign(view, { column, sign: view.column === column ? -view.sign : 1 });
        select();
    };
    const header = element('th', { scope: 'col', onclick }, element('button', {}, name));
    // Sized for every row, so that no column moves from under the pointer when the table sorts.
    const longest = rows.reduce((most, row) => Math.max(most, textOf(row[column]).length), 0);
    header.style.width = header.style.minWidth = `${Math.min(longest, 40) + 3}ch`;
    return header;
});
byId('table').tHead.append(element('tr', {}, ...headers));
byId('filter').oninput = select;
byId('previous').onclick = () => show(view.first - PAGE_SIZE);
byId('next').onclick = () => show(view.first + PAGE_SIZE);
byId('previous').hidden = byId('next').hidden = rows.length <= PAGE_SIZE;
select();

// A page opened from a file may have no clipboard; the selection is then left for Ctrl-C.
byId('copy')?.addEventListener('click', async ({ target }) => {
    getSelection().selectAllChildren(byId('command'));
    try {
        await navigator.clipboard.writeText(byId('command').textContent);
        target.textContent = 'Copied';
    } catch {
        target.textContent = 'Selected';
    }
});
