"""An OpenTelemetry collector on loopback, which takes OTLP over gRPC and over HTTP and keeps the spans."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.servers import until


def attributes(message):
    return {each.key: _plain(each.value) for each in message.attributes}


def _plain(value):
    if value.HasField("array_value"):
        return [_plain(each) for each in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.resource = {}
        collector = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_endpoint = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def Export(self, request, context):
        for resource_spans in request.resource_spans:
            self.resource = attributes(resource_spans.resource)
            self.spans += [span for scope in resource_spans.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans_of(self, request_id):
        return [span for span in self.spans if attributes(span)["gen_ai.request.id"] == request_id]

    def span(self, request_id):
        """Waits for the one span of a request."""
        [span] = until(lambda: self.spans_of(request_id))
        return span

    def close(self):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()
