// One experiment in the page's memory, kept up to date by the server's changes.
import { experimentPath } from './address.js';
import { ask } from './server.js';

const KEPT = 8; // experiments, so that going back to one costs nothing
const MOST_POINTS = 2000; // a curve that has grown beyond this is asked for anew, thinned
const COMPARED_TRIALS = 50; // to find the metric that is the score
const searches = new Map();

export function searchOf(id) {
    const search = searches.get(id) ?? new Search(id);
    searches.delete(id);
    searches.set(id, search);
    [...searches.keys()].slice(0, -KEPT).forEach(old => searches.delete(old));
    return search;
}

// As `trialyard results` lists them.
function byRank(a, b) {
    const order = (a.status === 'imported') - (b.status === 'imported');
    const at = a.rankKey.findIndex((part, index) => part !== b.rankKey[index]);
    const byNumber = Math.abs(a.number) - Math.abs(b.number);
    return order || (at < 0 ? byNumber : a.rankKey[at] < b.rankKey[at] ? -1 : 1);
}

class Search {
    version = 0; // grows when a trial or a column changes
    resultsVersion = 0; // the same, but not for a running trial's report
    #curves = new Map();
    #metricCurves = new Map();

    constructor(id) {
        this.id = id;
        this.path = experimentPath(id);
        this.#clear();
    }

    #clear() {
        this.summary = {};
        this.byId = new Map();
        this.listed = []; // by rank
        this.trials = []; // the same, without imported results
        this.#curves.clear();
        this.#metricCurves.clear();
    }

    get isReady() {
        return Boolean(this.summary.objectiveData);
    }

    get best() {
        return this.byId.get(this.summary.objectiveData.front[0]);
    }

    // The trial whose model is exported. Of a rerun it is the leader's typical run.
    get winner() {
        const { comparison } = this.summary;
        return comparison ? this.numbered(String(comparison.candidates[0].typical)) : this.best;
    }

    // A script may report its score under the metric's own name too, and store that name nowhere else.
    get scoreName() {
        const { columns, objectiveData } = this.summary;
        if (objectiveData.scoreName) {
            return objectiveData.scoreName;
        }
        const scored = this.trials.slice(0, COMPARED_TRIALS).filter(trial => trial.succeeded);
        const twins = columns.filter(({ kind }, at) => kind === 'metrics' && scored.every(one => one.cells[at] === one.score));
        return scored.length > 0 && twins.length === 1 ? twins[0].own : undefined;
    }

    // As the charts take it.
    get data() {
        const { columns, objectiveData, now } = this.summary;
        return { trials: this.trials, columns, objectiveData, now, scoreName: this.scoreName };
    }

    apply({ isWhole, summary = {}, trials }) {
        if (isWhole) {
            this.#clear();
        }
        Object.assign(this.summary, summary);
        if (trials) {
            const changed = Object.values(trials);
            changed.forEach(trial => this.byId.set(trial.id, trial));
            const kept = this.listed.filter(trial => this.byId.get(trial.id) === trial);
            this.listed = kept.concat(changed).sort(byRank);
            this.listed.forEach((trial, index) => (trial.rank = index + 1));
            this.trials = this.listed.filter(trial => trial.status !== 'imported');
        }
        const hasResult = trial => trial.status !== 'running' || trial.score !== undefined || trial.spans.length > 1;
        if (isWhole || summary.columns || summary.objectiveData || Object.values(trials ?? {}).some(hasResult)) {
            this.resultsVersion = ++this.version;
        } else if (trials) {
            this.version += 1;
        }
    }

    numbered(number) {
        return this.listed.find(trial => String(trial.number) === number);
    }

    // A running trial's row is sent only when it reports.
    secondsOf({ status, seconds, spans }) {
        const goesOn = status === 'running' && spans.length > 0;
        return goesOn ? seconds + Math.max(0, (this.summary.now ?? 0) - spans.at(-1)[1]) : seconds;
    }

    trialPath(trial) {
        return `${this.path}/trials/${encodeURIComponent(trial.id)}`;
    }

    // The [report, score] pairs of these trials, by id.
    async curves(trials) {
        const stale = trials.filter(trial => this.#curves.get(trial.id)?.trial !== trial);
        const kept = stale.map(trial => reusable(trial, this.#curves.get(trial.id)?.points ?? []));
        if (stale.length) {
            const body = Object.fromEntries(stale.map(({ id }, at) => [id, lastReport(kept[at])]));
            const added = await ask(`${this.path}/curves`, { body });
            stale.forEach((trial, at) =>
                this.#curves.set(trial.id, { trial, points: kept[at].concat(added[trial.id] ?? []) })
            );
        }
        return Object.fromEntries(trials.map(({ id }) => [id, this.#curves.get(id)?.points]));
    }

    // One trial's [report, value] pairs, by metric.
    async metricCurves(trial) {
        const known = this.#metricCurves.get(trial.id);
        if (known?.trial === trial) {
            return known.curves;
        }
        const skipped = lastReport(reusable(trial, known?.curves.get('default') ?? []));
        const curves = new Map(skipped ? known.curves : []);
        for (const [name, added] of await ask(`${this.trialPath(trial)}/curves?skipped=${skipped}`)) {
            curves.set(name, (curves.get(name) ?? []).concat(added));
        }
        this.#metricCurves.set(trial.id, { trial, curves });
        return curves;
    }
}

// A trial that runs again may replace what it reported before.
const reusable = (trial, points) => (trial.spans.length > 1 || points.length > MOST_POINTS ? [] : points);
const lastReport = points => points.at(-1)?.[0] ?? 0;
