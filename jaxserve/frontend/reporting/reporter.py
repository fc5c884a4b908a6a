"""Reports each request once, when it ends: as a log line, as a span, and in the count of errors."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.reporting.logs import RequestLog
from jaxserve.frontend.reporting.request_record import RequestRecord
from jaxserve_client.errors import InternalError, JaxserveError
from jaxserve_client.wire_errors import STATUS_CODES

if TYPE_CHECKING:
    from jaxserve.frontend.reporting.traces import Traces


class RequestReporter:
    """Every API and `LLM` report through the front end's one reporter."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._log = RequestLog()
        self._traces: Traces | None = None
        if config.otlp_traces_endpoint:
            self._traces = _open_traces(config.otlp_traces_endpoint)

    @contextlib.contextmanager
    def reporting(self, record: RequestRecord) -> Iterator[RequestRecord]:
        """Reports the request when the block ends. An exception that leaves the block is the request's error."""
        status = "CANCELLED"
        try:
            yield record
            status = "OK"
        except JaxserveError as error:
            record.error = error
            status = STATUS_CODES[type(error)].name
            raise
        except Exception as error:
            record.error = error
            status = "UNKNOWN"
            raise
        finally:
            record.status = record.status or status
            self.report(record)

    def report(self, record: RequestRecord) -> None:
        """Reports a request that has ended, and that has its status."""
        record.seconds = time.monotonic() - record.start_time
        if isinstance(record.error, JaxserveError):
            self._metrics.on_error(type(record.error))
        elif record.server_at_fault:
            self._metrics.on_error(InternalError)

        model = None
        if record.live:
            model = record.live.stream.model_name or self._config.model_names[0]
        trace_id = None
        if self._traces and (record.is_inference or record.live):
            trace_id = self._traces.add_span(record, model)
        if not self._config.disable_log_requests:
            self._log.add(record, model, trace_id)
        # The API may hold the record for as long as its client leaves the status unread. These hold the whole reply.
        record.live = None
        record.error = None

    async def close(self) -> None:
        """Writes out what is pending. It is called once no request is left."""
        self._log.flush()
        if self._traces:
            await self._traces.close()


def _open_traces(endpoint: str) -> "Traces":
    try:
        from jaxserve.frontend.reporting.traces import Traces
    except ImportError:
        problem = "--otlp-traces-endpoint needs OpenTelemetry's SDK and exporters, which are not installed"
        fix = "the otel extra: in the clone, scripts/setup otel, or pip install '.[otel]'"
        raise StartupError(problem, fix) from None
    return Traces(endpoint)
