"""What a server tells of itself: which model it has, and its metrics in Prometheus' format.

Every label's values come from the model or from a fixed list, so no request can add a series.
"""

import hashlib
import json
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trialyard.models.bundles.manifest import Manifest
from trialyard.models.bundles.model import Model
from trialyard.tables.explain.drift import DriftDetector
from trialyard.tables.schema import Schema

ROUTES = ("/predict", "/health", "/metrics")  # any other path counts as "other"
BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)  # seconds
WINDOW_ROWS = 1_000


def identity(model: Model, name: str) -> dict[str, str | None]:
    """Describe a model without any path. Its id is the same for every copy of its bundle."""
    manifest = Manifest.model_validate(model.manifest)
    checksums = json.dumps(manifest.files, sort_keys=True)
    return {
        "model": name,
        "model_id": hashlib.sha256(checksums.encode()).hexdigest()[:12],
        "task": manifest.task,
        "target": manifest.target,
    }


class Monitor:
    """Counts one server's requests and predictions, and follows the drift of a table's rows."""

    def __init__(self, model: Any, about: Mapping[str, str | None]) -> None:
        import prometheus_client as prometheus

        prometheus.disable_created_metrics()
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        info = prometheus.Info("trialyard_model", "The model that is served.", registry=registry)
        info.info({name: value or "" for name, value in about.items()})
        self._requests = prometheus.Counter(
            "trialyard_requests", "Finished requests.", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "trialyard_request_duration_seconds",
            "The time from a request's headers to the end of its answer.",
            ["route"],
            registry=registry,
            buckets=BUCKETS,
        )
        self._labels = [*map(str, model.classes)]
        self._predictions = prometheus.Counter(
            "trialyard_predictions",
            "Inputs that got a prediction.",
            ["class"] if self._labels else [],
            registry=registry,
        )
        # A series that starts at 0 lets `rate` see its first event.
        self._requests.labels("/predict", "200")
        self._seconds.labels("/predict")
        for label in self._labels:
            self._predictions.labels(label)
        if model.manifest["kind"] == "table" and model.schema.profile:
            drift: Any = RecentDrift(model.schema)
            model.drift_observer = drift.add
            registry.register(drift)

    def count_predictions(self, predictions: list[Any]) -> None:
        if not self._labels:
            self._predictions.inc(len(predictions))
            return
        for label, count in Counter(predictions).items():
            self._predictions.labels(str(label)).inc(count)

    def timed(self, app: ASGIApp) -> ASGIApp:
        """Wrap an application, so that its requests are counted and timed."""

        async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            started, status = time.perf_counter(), 500

            async def send_and_note(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, send_and_note)
            finally:
                route = scope["path"] if scope["path"] in ROUTES else "other"
                self._requests.labels(route, str(status)).inc()
                self._seconds.labels(route).observe(time.perf_counter() - started)

        return timed_app

    def exposition(self, accept: str) -> tuple[bytes, str]:
        """Return the metrics in the format that an Accept header asks for, and its media type."""
        from prometheus_client.exposition import choose_encoder

        encode, media_type = choose_encoder(accept)
        return encode(self._registry), media_type


class RecentDrift:
    """Compares the latest rows with training, across requests: one row alone shows no shift.

    It keeps only counts, in two parts. Once the newer has WINDOW_ROWS, it replaces the older.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema, self._lock = schema, threading.Lock()
        self._older, self._newer = self._empty(), self._empty()

    def add(self, request: DriftDetector) -> None:
        with self._lock:
            if self._newer.merge(request).rows >= WINDOW_ROWS:
                self._older, self._newer = self._newer, self._empty()

    def collect(self) -> Iterator[Any]:
        """Yield the gauges. Prometheus' registry calls this at each scrape."""
        from prometheus_client.core import GaugeMetricFamily as Gauge

        with self._lock:
            window = self._empty().merge(self._older).merge(self._newer)
        found = {(one.column, one.kind): one.count / one.rows for one in window.findings()}
        yield Gauge("trialyard_drift_window_rows", "The latest rows that are checked.", window.rows)
        drifted = {column for column, _ in found}
        yield Gauge("trialyard_drifted_columns", "Columns that have drifted.", len(drifted))
        shares = Gauge(
            "trialyard_drift_ratio",
            "The share of the latest rows that a drift is about, or 0 if chance explains them.",
            labels=["column", "kind"],
        )
        for column, kind in window.checks():
            shares.add_metric([column, kind.value], found.get((column, kind), 0))
        yield shares

    def _empty(self) -> DriftDetector:
        return DriftDetector(self._schema.columns, self._schema.profile)
