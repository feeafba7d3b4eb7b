// Times and sizes as `trialyard ls` and `results` write them.
const AGES = [['d', 86400], ['h', 3600], ['min', 60], ['s', 1]];
const SIZES = [['TB', 1e12], ['GB', 1e9], ['MB', 1e6], ['kB', 1e3], ['B', 1]];

const unitFor = (units, amount) => units.find(([, size]) => amount >= size) ?? units.at(-1);

export function duration(seconds) {
    if (seconds < 59.5) {
        return `${seconds.toFixed(seconds < 10 && !Number.isInteger(seconds) ? 1 : 0)} s`;
    }
    const whole = Math.round(seconds);
    const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
    return hours ? `${hours} h ${minutes} min` : `${minutes} min ${whole % 60} s`;
}

export function age(started) {
    const seconds = Math.max(0, Date.now() / 1000 - started);
    const [unit, size] = unitFor(AGES, seconds);
    return `${Math.floor(seconds / size)} ${unit}`;
}

export function size(bytes) {
    const [unit, one] = unitFor(SIZES, bytes);
    return `${(bytes / one).toFixed(one > 1 && bytes < 10 * one ? 1 : 0)} ${unit}`;
}

export const date = seconds =>
    new Date(seconds * 1000).toLocaleString([], { dateStyle: 'medium', timeStyle: 'short' });

// How far a search has come towards the nearer of its limits, if it has one.
export function shareDone({ ended, planned, seconds, timeLimit }) {
    const share = (done, limit) => (limit ? done / limit : 0);
    return planned || timeLimit ? Math.max(share(ended, planned), share(seconds, timeLimit)) : null;
}
