// The table of trials. It holds one page at a time, so that thousands of trials sort at once.
import { compareCells, count, textOf, valueOf } from './cells.js';

const PAGE_SIZE = 100;
const STATUS_COLUMN = 3;
const byId = id => document.getElementById(id);
const { names, rows } = JSON.parse(byId('data').textContent).table;
const view = { column: 0, sign: 1, first: 0, rows };

function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children); // as text, never as HTML
    return made;
}

function cellOf(value, column) {
    const label = element('span', {}, textOf(value));
    if (column === STATUS_COLUMN) {
        label.className = 'status';
        label.dataset.status = value;
    }
    return element('td', { title: valueOf(value) ?? '' }, label);
}

// The rows come in the order of their rank, which is that of the first column.
const ranks = new Map(rows.map((row, rank) => [row, rank]));
const keyOf = row => (view.column ? row[view.column] : ranks.get(row));
const compare = (left, right) => compareCells(keyOf(left), keyOf(right), view.sign);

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
    const [from, to, all] = [first + 1, first + page.length, view.rows.length].map(count);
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
