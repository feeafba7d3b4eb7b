// Draws the report's charts.
import { candidateCurves, means } from './candidates.js';
import { curves, front, progress } from './charts.js';
import { parallel } from './parallel.js';
import { axis, color, plot } from './plot.js';

const data = JSON.parse(document.getElementById('data').textContent);

const charts = data.search.comparison ? { means, curves: candidateCurves } : { progress, front, curves, parallel };
for (const [name, chart] of Object.entries(charts)) {
    const [element, hint] = ['chart', 'hint'].map(id => document.getElementById(`${name}-${id}`));
    const figure = element && chart(data.search);
    if (figure?.empty) {
        hint.textContent = figure.empty;
        element.remove();
    } else if (figure) {
        hint.append(` ${figure.note ?? ''}`);
        element.style.minWidth = `${(figure.axes?.length ?? 0) * 100}px`;
        element.parentElement.scrollLeft = element.offsetWidth; // a phone starts at the score
        plot(element, figure);
    }
}

function residuals({ predicted, residuals }) {
    const dots = {
        x: predicted,
        y: residuals,
        mode: 'markers',
        marker: { color: color('blue'), size: predicted.length > 500 ? 4 : 7, opacity: 0.55 },
        hovertemplate: 'predicted %{x:.6~g}, off by %{y:.6~g}<extra></extra>',
    };
    const zero = { zeroline: true, zerolinecolor: color('orange') };
    const layout = { xaxis: axis('predicted'), yaxis: axis('actual minus predicted', zero) };
    return { traces: [dots], layout };
}

if (data.residuals) {
    plot('residuals-chart', residuals(data.residuals));
}
