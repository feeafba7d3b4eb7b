// The cells of a table of trials. A cell is a value, a number with its text, or null if it is absent.
const collator = new Intl.Collator('en', { numeric: true });

export const valueOf = cell => (Array.isArray(cell) ? cell[0] : (cell ?? null));
export const count = number => number.toLocaleString('en');
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;

export function textOf(cell) {
    if (Array.isArray(cell)) {
        return cell[1];
    }
    if (typeof cell !== 'number' || Number.isInteger(cell)) {
        return String(cell ?? '');
    }
    const short = Number(cell.toPrecision(6));
    return Math.abs(short) < 1e-4 ? short.toExponential() : String(short); // where Python switches
}

// Blanks come last in either direction, and numbers before text.
export function compareCells(left, right, sign = 1) {
    const [a, b] = [valueOf(left), valueOf(right)];
    if (a === null || b === null) {
        return (a === null) - (b === null);
    }
    if (typeof a !== typeof b) {
        return sign * (typeof a === 'number' ? -1 : 1);
    }
    return sign * (typeof a === 'number' ? a - b : collator.compare(a, b));
}
