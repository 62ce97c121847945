"""Prometheus metrics. Every label's values come from the operator or from a fixed list."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from wasmllm.inference import FinishReason, ModelStatus
from wasmllm.listening import Visit
from wasmllm.telemetry.observed import CallRecord

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_MODEL_GAUGES = {
    "memory_bytes": "Resident memory of the model's worker.",
    "running": "Requests that hold a place in the batch.",
    "queued": "Requests that wait for a place in the batch.",
    "batch_size": "Sequences in the latest step.",
    "kv_pages_used": "KV pages that requests hold.",
    "kv_pages_total": "KV pages in the budget.",
}
_MODEL_COUNTERS = {
    "cached_tokens": "Prompt tokens that the prefix cache answered.",
    "preemptions": "Requests that had to give up their KV pages.",
    "loads": "Times that the model was loaded.",
    "failures": "Failed loads, and workers that died.",
}
_TENANT_TOTALS = {
    "wasmllm_requests_in_flight": "in_flight",
    "wasmllm_requests_total": "requests",
    "wasmllm_errors_total": "errors",
    "wasmllm_prompt_tokens_total": "prompt_tokens",
    "wasmllm_generated_tokens_total": "generated_tokens",
}


class Metrics:
    def __init__(self, statuses: Callable[[], list[ModelStatus]]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Models(statuses))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "wasmllm", registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "wasmllm", registry=registry, buckets=_SECONDS)

        who = ("model", "tenant")
        self._in_flight = Gauge(
            "requests_in_flight", "Calls that have not ended.", who, "wasmllm", registry=registry
        )
        self._requests = counter("requests", "Calls that ended.", *who, "operation", "outcome")
        self._errors = counter("errors", "Calls that failed.", *who, "kind")
        self._prompt = counter("prompt_tokens", "Prompt tokens in callers' usage.", *who)
        self._generated = counter("generated_tokens", "Generated tokens in callers' usage.", *who)
        self._first_token = seconds("time_to_first_token_seconds", "Queueing included.", *who)
        self._duration = seconds("request_duration_seconds", "Whole calls.", *who, "operation")
        where = ("tenant", "route")
        self._visits = counter("http_requests", "HTTP requests.", *where, "status", "outcome")
        self._visit_duration = seconds("http_request_duration_seconds", "HTTP requests.", *where)
        self._runs = counter("cron_runs", "Runs of cron jobs.", "tenant", "component", "outcome")
        self._reloads = counter("reloads", "Attempts to reload the apps.", "outcome")

    def count_run(self, tenant: str, component: str, outcome: str) -> None:
        self._runs.labels(tenant, component, outcome).inc()

    def count_reload(self, outcome: str) -> None:
        self._reloads.labels(outcome).inc()

    @contextmanager
    def watch_call(self, record: CallRecord) -> Iterator[None]:
        who = (record.model, record.request.tenant)
        try:
            with self._in_flight.labels(*who).track_inprogress():
                yield
        finally:
            outcome = FinishReason.ERROR if record.error else record.finish_reason or "ok"
            self._prompt.labels(*who).inc(record.usage.prompt_tokens)
            self._generated.labels(*who).inc(record.usage.generated_tokens)
            self._duration.labels(*who, record.operation).observe(time.monotonic() - record.began)
            if record.first_token_seconds is not None:
                self._first_token.labels(*who).observe(record.first_token_seconds)
            if record.error:
                self._errors.labels(*who, record.error).inc()
            self._requests.labels(*who, record.operation, outcome).inc()

    @contextmanager
    def watch_request(self, visit: Visit) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            # By class, since a guest chooses the number.
            status = f"{min(visit.status // 100, 5)}xx" if visit.status else "none"
            self._visits.labels(visit.app, visit.route, status, visit.outcome).inc()
            self._visit_duration.labels(visit.app, visit.route).observe(time.monotonic() - began)

    def by_tenant(self) -> dict[str, dict[str, int]]:
        totals: dict[str, dict[str, int]]
        totals = defaultdict(lambda: dict.fromkeys(_TENANT_TOTALS.values(), 0))
        for metric in self.registry.restricted_registry(_TENANT_TOTALS).collect():
            for sample in metric.samples:
                totals[sample.labels["tenant"]][_TENANT_TOTALS[sample.name]] += int(sample.value)
        return dict(totals)


class _Models(Collector):
    """Asks at each scrape. Names that share a worker are counted once, under the first used."""

    def __init__(self, statuses: Callable[[], list[ModelStatus]]) -> None:
        self._statuses = statuses

    def collect(self) -> Iterator[Metric]:
        # A name whose directory has moved is left behind on its old worker's entry.
        statuses = {status.names[0]: status for status in self._statuses()}
        for family, fields in (
            (GaugeMetricFamily, _MODEL_GAUGES),
            (CounterMetricFamily, _MODEL_COUNTERS),
        ):
            for field, meaning in fields.items():
                metric = family(f"wasmllm_model_{field}", meaning, labels=["model"])
                for name, status in statuses.items():
                    metric.add_metric([name], getattr(status, field))
                yield metric
        state = GaugeMetricFamily("wasmllm_model_state", "Always 1.", labels=["model", "state"])
        for name, status in statuses.items():
            state.add_metric([name, status.state], 1)
        yield state
