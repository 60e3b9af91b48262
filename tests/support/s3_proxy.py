"""A loopback proxy for the test S3 server, which rejects methods or interrupts a download."""

import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

_CHUNK_BYTES = 100_000


class _Handler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command in proxy.rejected_methods:
            self.send_response(403)
            self.end_headers()
            self.wfile.write(b"<Error><Code>AccessDenied</Code></Error>")
            return
        proxy.ranges += self.headers.get_all("Range", [])
        with closing(HTTPConnection(proxy.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        if proxy.disconnect_after_seconds and self.path.endswith(".npy"):
            self.send_slow_prefix(content)
        else:
            self.wfile.write(content)

    def send_slow_prefix(self, content):
        proxy = self.server
        seconds = proxy.disconnect_after_seconds
        proxy.disconnect_after_seconds = 0
        proxy.sent_byte_count = seconds * _CHUNK_BYTES
        for start in range(0, proxy.sent_byte_count, _CHUNK_BYTES):
            self.wfile.write(content[start : start + _CHUNK_BYTES])
            time.sleep(1)

    do_GET = do_PUT = do_POST = do_DELETE = forward_request


@contextmanager
def run_s3_proxy(upstream_endpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.upstream = upstream_endpoint.removeprefix("http://")
        proxy.endpoint = f"http://127.0.0.1:{proxy.server_port}"
        proxy.rejected_methods = set()
        proxy.ranges = []
        proxy.disconnect_after_seconds = 0
        Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
