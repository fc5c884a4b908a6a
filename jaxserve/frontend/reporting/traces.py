"""Sends a span for each request to an OpenTelemetry collector, with vLLM's names. It needs the `otel` extra."""

import asyncio
import logging
import os
import time

from opentelemetry import context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jaxserve.errors import StartupError
from jaxserve.frontend.live import LiveRequest
from jaxserve.frontend.reporting.request_record import RequestRecord, Timings
from jaxserve.threads import on_daemon_thread
from jaxserve_client import __version__
from jaxserve_client.errors import JaxserveError

log = logging.getLogger("jaxserve")

_PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_SECONDS = 3


class Traces:
    """Makes each span when its request has ended. The SDK sends them in batches, from a thread of its own."""

    def __init__(self, endpoint: str) -> None:
        try:
            processor = BatchSpanProcessor(_make_exporter(endpoint))
        except ValueError as error:
            problem = f"traces cannot be sent: {error}"
            raise StartupError(problem, "check --otlp-traces-endpoint, and the OTEL_ variables") from None
        from_environment = OTELResourceDetector().detect().attributes
        resource = Resource.create({"service.name": "jaxserve", "service.version": __version__, **from_environment})
        # This provider is not made the global one, which belongs to the program that embeds a model.
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("jaxserve", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def add_span(self, record: RequestRecord, model: str | None) -> str | None:
        """Returns the id of the span's trace, or None if that is not sampled."""
        clock_offset = time.time_ns() - time.monotonic_ns()

        def wall_time(monotonic_seconds: float) -> int:
            return clock_offset + int(monotonic_seconds * 1e9)

        # Without a `traceparent`, the parent is the current span, which only the caller of an embedded model has.
        parent = self._propagator.extract(record.headers, context.get_current())
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=wall_time(record.start_time))
        if not span.is_recording():
            return None
        span.set_attribute("gen_ai.request.id", record.request_id)
        span.set_attribute("gen_ai.latency.e2e", record.seconds)
        span.set_attribute("jaxserve.call", record.call)
        span.set_attribute("jaxserve.status", record.status)
        if model:
            span.set_attribute("gen_ai.response.model", model)
        if record.live:
            _set_parameters(span, record.live)
            _set_usage(span, record)
            _set_latencies(span, record.timings())
            for event in record.live.recovery_events:
                attributes = {"jaxserve.replica": event.replica, "jaxserve.cause": event.cause}
                known = {name: value for name, value in attributes.items() if value is not None}
                span.add_event(event.name, known, wall_time(event.time))
        if record.error:
            _set_error(span, record)
        span.end(wall_time(record.start_time + record.seconds))
        return format_trace_id(span.get_span_context().trace_id)

    async def close(self) -> None:
        """Sends the spans that are left. The SDK alone would wait up to 30 s for a collector that is down."""
        try:
            await asyncio.wait_for(on_daemon_thread(self._provider.shutdown), _FLUSH_SECONDS)
        except TimeoutError:
            log.warning("the collector did not take the last spans in %d s, so they are lost", _FLUSH_SECONDS)


def _make_exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get(_PROTOCOL_VARIABLE) or "grpc"
    if protocol == "grpc":
        return GrpcExporter(endpoint, insecure=True)  # It still uses TLS for an https:// endpoint.
    if protocol != "http/protobuf":
        raise StartupError(f"{_PROTOCOL_VARIABLE} is {protocol!r}, which is not supported", "grpc or http/protobuf")
    if not endpoint.startswith(("http://", "https://")):
        problem = "with http/protobuf, --otlp-traces-endpoint must be an http:// or https:// URL"
        raise StartupError(problem, "the whole URL, as in http://localhost:4318/v1/traces")
    return HttpExporter(endpoint)


def _set_parameters(span: Span, request: LiveRequest) -> None:
    """Sets the values that the engine used, with every default filled in."""
    stream = request.stream
    params = stream.choices[0].engine_request()
    span.set_attribute("gen_ai.request.max_tokens", params.max_tokens)
    span.set_attribute("gen_ai.request.temperature", float(params.sampling.temperature))
    span.set_attribute("gen_ai.request.top_p", float(params.sampling.top_p))
    span.set_attribute("gen_ai.request.n", stream.n)


def _set_usage(span: Span, record: RequestRecord) -> None:
    tokens = record.token_counts()
    span.set_attribute("gen_ai.usage.prompt_tokens", tokens.prompt)
    span.set_attribute("gen_ai.usage.completion_tokens", tokens.completion)
    span.set_attribute("gen_ai.response.finish_reasons", record.finish_reasons)
    span.set_attribute("jaxserve.cached_tokens", tokens.cached)
    span.set_attribute("jaxserve.recoveries", record.num_recoveries)


def _set_latencies(span: Span, timings: Timings) -> None:
    first_step, first_token, last_token = timings
    if first_step is None:
        return
    span.set_attribute("gen_ai.latency.time_in_queue", first_step)
    if first_token is None or last_token is None:
        return
    span.set_attribute("gen_ai.latency.time_to_first_token", first_token)
    span.set_attribute("gen_ai.latency.time_in_model_prefill", first_token - first_step)
    span.set_attribute("gen_ai.latency.time_in_model_decode", last_token - first_token)
    span.set_attribute("gen_ai.latency.time_in_model_inference", last_token - first_step)


def _set_error(span: Span, record: RequestRecord) -> None:
    """Only the server's own failures get their message, since any other may quote the request."""
    error_name = type(record.error).__name__
    description = error_name
    if record.server_at_fault and isinstance(record.error, JaxserveError):
        description += f": {record.error}"
    span.set_attribute("error.type", error_name)
    span.set_status(StatusCode.ERROR, description)
