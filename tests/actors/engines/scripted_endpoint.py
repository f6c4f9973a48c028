"""A chat-completions server on 127.0.0.1 whose responses a test chooses."""

import contextlib
import http.server
import json
import threading
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ReceivedRequest:
    path: str
    headers: Any
    body: dict


@dataclass(frozen=True)
class Response:
    body: Any
    status: int = 200
    headers: dict = field(default_factory=dict)


def build_completion(content, finish_reason="stop", **message_fields):
    return Response({"choices": [{"finish_reason": finish_reason, "message": {"content": content, **message_fields}}]})


def build_error(status, message, retry_after="0.001"):
    return Response({"error": {"message": message}}, status, {"Retry-After": retry_after})


@contextlib.contextmanager
def serve_endpoint(respond):
    """Yield the base URL and the list of requests received. `respond` maps a `ReceivedRequest` to a `Response`."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request := ReceivedRequest(self.path, self.headers, body))
            response = respond(request)
            payload = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
            self.send_response(response.status)
            for name, value in {"Content-Length": str(len(payload)), **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(payload)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
