"""OpenTelemetry spans, by the HTTP and GenAI conventions. They hold no prompt and no answer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPMethod

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context, use_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from wasmllm.inference import GenerateRequest
from wasmllm.listening import Visit
from wasmllm.telemetry.observed import CallRecord

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")
_LARGEST = (1 << 63) - 1


class Tracing:
    """The exporter, the sampler and the resource take OpenTelemetry's own variables."""

    def __init__(self) -> None:
        resource = Resource.create()
        if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
            name = os.environ.get("OTEL_SERVICE_NAME", "wasmllm")
            resource = resource.merge(Resource({"service.name": name}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("wasmllm")
        self._propagator = TraceContextTextMapPropagator()
        self._latest_call: ContextVar[Context | None] = ContextVar("latest_call", default=None)

    def close(self) -> None:
        self._provider.shutdown()

    def headers(self) -> dict[str, str]:
        """By which a remote server continues the trace of the call that this thread is making."""
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, self._latest_call.get())
        return carrier

    @contextmanager
    def watch_request(self, visit: Visit) -> Iterator[None]:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in visit.headers}
        is_known = visit.method in HTTPMethod.__members__
        span = self._tracer.start_span(
            f"{visit.method if is_known else 'HTTP'} {visit.route}",
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {
                "http.request.method": visit.method if is_known else "_OTHER",
                "http.route": visit.route,
                "wasmllm.tenant": visit.app,
            },
        )
        with _current(span):
            yield
            span.set_attribute("wasmllm.outcome", visit.outcome)
            if visit.status is not None:
                span.set_attribute("http.response.status_code", visit.status)
                if visit.status >= 500:
                    _fail(span, str(visit.status))

    @contextmanager
    def watch_guest(self, name: str) -> Iterator[None]:
        with _current(self._tracer.start_span(f"guest {name}")):
            yield

    @contextmanager
    def watch_call(self, record: CallRecord) -> Iterator[None]:
        """The span is never made current: a guest may have several calls open, in any order."""
        span = self._tracer.start_span(
            f"{record.operation} {record.model}",
            kind=SpanKind.CLIENT,
            attributes={
                "gen_ai.operation.name": record.operation,
                "gen_ai.provider.name": "wasmllm",
                "gen_ai.request.model": record.model,
                "wasmllm.tenant": record.request.tenant,
            },
        )
        self._latest_call.set(set_span_in_context(span))
        try:
            yield
        finally:
            _describe(span, record)
            span.end()


@contextmanager
def _current(span: Span) -> Iterator[None]:
    """An exception's message may hold a guest's text, so only its type is kept."""
    with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except Exception as error:
            _fail(span, type(error).__name__)
            raise


def _describe(span: Span, record: CallRecord) -> None:
    span.set_attribute("gen_ai.usage.input_tokens", record.usage.prompt_tokens)
    if record.error:
        _fail(span, record.error.value)
    if not isinstance(record.request, GenerateRequest):
        return
    span.set_attribute("gen_ai.usage.output_tokens", record.usage.generated_tokens)
    for name in (*_SAMPLING, "seed"):
        value = getattr(record.request.options, name)
        if value is not None and abs(value) <= _LARGEST:
            span.set_attribute(f"gen_ai.request.{name}", value)
    if record.finish_reason is not None:
        span.set_attribute("gen_ai.response.finish_reasons", [record.finish_reason.value])
    if record.first_token_seconds is not None:
        span.set_attribute("gen_ai.response.time_to_first_chunk", record.first_token_seconds)


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
