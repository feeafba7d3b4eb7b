// The charts of a rerun. Its `comparison` has the candidates, and each run names its `candidate`.
import { needsLogScale, reportAxis, scoreTitle } from './charts.js';
import { axis, joined, logScale, seriesStyle, trace } from './plot.js';

const RUN_HOVER = 'run %{customdata}: %{y:.6~g}<extra></extra>';

// By its number and not its rank, so that its color stays while the ranking changes.
export function candidateStyle({ candidates }, { number }) {
    return seriesStyle(candidates.filter(other => other.number < number).length);
}

const runsOf = ({ trials }, { number }) => trials.filter(trial => trial.candidate === number);

// Each candidate's scores, beside their mean and its interval.
export function means(search) {
    const { candidates } = search.comparison;
    if (candidates[0].mean === null) {
        return { empty: 'No run has finished with a score.' };
    }
    const traces = candidates.flatMap((candidate, x) => {
        const { name, mean, bounds, interval } = candidate;
        const { color } = candidateStyle(search.comparison, candidate);
        const finished = runsOf(search, candidate).filter(run => run.succeeded);
        return [
            trace(name, finished.map(run => [x - 0.12, run.score, run.number]), {
                mode: 'markers',
                marker: { color, size: 7, opacity: 0.55 },
                hovertemplate: RUN_HOVER,
            }),
            trace(`mean of ${name}`, [[x + 0.06, mean, candidate.typical]], {
                mode: 'markers',
                marker: { color, size: 11, symbol: 'diamond' },
                error_y: { array: [bounds ? bounds[1] - mean : 0], visible: Boolean(bounds), color, width: 7 },
                hovertemplate: `mean %{y:.6~g}, interval ${interval}<extra></extra>`,
            }),
        ];
    });
    const ticks = { tickvals: candidates.map((_, x) => x), ticktext: candidates.map(one => one.name) };
    return {
        traces,
        layout: {
            showlegend: false,
            xaxis: axis('', { ...ticks, range: [-0.5, candidates.length - 0.5], showgrid: false }),
            yaxis: axis(scoreTitle(search)),
        },
    };
}

// The learning curves in their candidates' colors. No run stands out as the best.
export function candidateCurves(search) {
    const traces = search.comparison.candidates.map(candidate => {
        const runs = runsOf(search, candidate).filter(run => search.curves[run.id]?.length);
        const lines = runs.map(({ id, number }) => search.curves[id].map(point => [...point, number]));
        return trace(candidate.name, joined(lines), {
            mode: lines.some(line => line.length === 1) ? 'lines+markers' : 'lines',
            line: { ...candidateStyle(search.comparison, candidate), width: 1.3 },
            hovertemplate: RUN_HOVER,
        });
    });
    const scores = traces.flatMap(({ y }) => y).filter(score => score !== null);
    if (!scores.length) {
        return { empty: 'No run reported an intermediate result.' };
    }
    const isLog = scores.every(score => score > 0) && needsLogScale(search);
    return {
        traces: traces.reverse(),
        layout: { showlegend: true, xaxis: reportAxis(traces), yaxis: axis(scoreTitle(search), logScale(isLog)) },
    };
}
