"""Loopback HTTP and S3 servers for tests."""

import contextlib
import html
import logging
import os
import re
import select
import socket
import ssl
import struct
import threading
import time
import urllib.parse
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock


@dataclass
class Request:
    method: str
    path: str  # Relative to the served directory, such as "train/000.tar".
    query: str
    headers: dict
    body: bytes = b""
    sent: int = 0


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class InjectedFault:
    kind: object
    at: int
    times: float
    path: str
    headers: dict


class HttpServer:
    """Serves a directory with ETags and ranges, and accepts PUT and DELETE.

        with HttpServer(directory) as server:
            server.fail("drop", at=5000)
            read(f"{server.url}/a.tar")
            assert server.sent["a.tar"] < 10_000

    The keywords are also attributes, and can be changed at any time. `redirect` is a URL to redirect all requests to.
    `tls`, an `ssl.SSLContext`, makes it an HTTPS server. `intercept` may be set to a function of a `Request` that
    returns a `Response`, a `Path` to serve, or None for the default. As a proxy, it tunnels to loopback ports only.
    """

    def __init__(self, directory, latency=0.0, ignore_range=False, send_length=True, redirect=None, tls=None):
        self.directory = Path(directory)
        self.latency, self.ignore_range, self.send_length, self.redirect = latency, ignore_range, send_length, redirect
        self.requests, self._tls = [], tls
        self.intercept = lambda request: None
        self.file_headers = {}  # Additional response headers, by file name.
        self._faults, self._lock, self._closing = [], threading.Lock(), threading.Event()

    def fail(self, kind, at=0, times=1, path=".tar", retry_after=None, headers=None):
        """Inject a fault into the next `times` (`math.inf` for all) requests for paths that end in `path`.

        `kind` is a status such as 429, "html" (a login page with status 200), or what happens to a body that reaches
        byte `at` of the file: "drop" (a reset), "short" (an orderly close) or "stall".
        """
        self._faults.append(InjectedFault(kind, at, times, path, {"Retry-After": retry_after, **(headers or {})}))

    @property
    def sent(self):
        """Payload bytes by path."""
        totals = Counter()
        for request in list(self.requests):
            totals[request.path] += request.sent
        return totals

    @property
    def pending_fault_count(self):
        return sum(fault.times for fault in self._faults)

    def reset(self):
        """Clear the request log and the injected faults."""
        self.requests, self._faults = [], []

    def _take_fault(self, path, body_range=None):
        with self._lock:
            for fault in self._faults:
                if fault.kind in ("drop", "short", "stall"):
                    applies = body_range is not None and fault.at in body_range
                else:
                    applies = body_range is None
                if applies and fault.times and path.endswith(fault.path):
                    fault.times -= 1
                    return fault

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def respond(self):
        owner = self.server.owner
        if owner._closing.is_set():  # A persistent connection must not outlive its server, whose port may be reused.
            self.close_connection = True
            return
        target = urllib.parse.urlsplit(self.path)
        request = Request(self.command, urllib.parse.unquote(target.path)[1:], target.query, dict(self.headers))
        owner.requests.append(request)
        request.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(owner.latency)
        intercepted = owner.intercept(request)
        file = intercepted if isinstance(intercepted, Path) else owner.directory / request.path
        fault = owner._take_fault(request.path)
        if isinstance(intercepted, Response):
            self.send_status(intercepted.status, {"Content-Length": len(intercepted.body), **intercepted.headers})
            if self.command != "HEAD":
                self.wfile.write(intercepted.body)
        elif fault and fault.kind == "html":
            self.send_page("<p>Please sign in.</p>")
        elif fault:
            self.send_status(fault.kind, {"Content-Length": 0, **fault.headers})
        elif owner.redirect:
            self.send_status(302, {"Content-Length": 0, "Location": owner.redirect + self.path})
        elif self.command == "PUT":
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(request.body)
            self.send_status(201, {"Content-Length": 0})
        elif not file.exists():
            self.send_status(404, {"Content-Length": 0})
        elif self.command == "DELETE":
            file.unlink()
            self.send_status(204, {})
        elif file.is_dir():
            names = ["../"] + [f"{child.name}/" if child.is_dir() else child.name for child in file.iterdir()]
            self.send_page("".join(f'<a href="{urllib.parse.quote(name)}">{html.escape(name)}</a>' for name in names))
        else:
            with file.open("rb") as opened_file:
                self.send_file(owner, request, opened_file)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_POST = respond

    def do_CONNECT(self):
        self.server.owner.requests.append(Request(self.command, self.path, "", dict(self.headers)))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as upstream:
            self.send_status(200, {})
            peers = {self.connection: upstream, upstream: self.connection}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    data = source.recv(1 << 16)
                    if not data:
                        return
                    peers[source].sendall(data)

    def send_status(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def send_page(self, body):
        data = f"<!DOCTYPE html><html><body>{body}</body></html>".encode()
        self.send_status(200, {"Content-Type": "text/html", "Content-Length": len(data)})
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_file(self, owner, request, file):
        stat = os.fstat(file.fileno())
        status, start, end = 200, 0, stat.st_size
        headers = {"ETag": f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"'}
        range_match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if range_match and owner.send_length and not owner.ignore_range:
            status, start, end = 206, int(range_match[1]), min(end, int(range_match[2] or end) + 1)
            if start >= end:
                return self.send_status(416, {"Content-Range": f"bytes */{stat.st_size}", "Content-Length": 0})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
        headers |= {"Content-Length": end - start} if owner.send_length else {"Connection": "close"}
        self.send_status(status, headers | owner.file_headers.get(request.path, {}))
        if self.command == "HEAD":
            return
        fault = owner._take_fault(request.path, range(start, end))
        end = fault.at if fault else end
        file.seek(start)
        while chunk := file.read(min(1 << 18, end - file.tell())):
            request.sent += len(chunk)  # Counted first, so that a client that has the bytes sees them in the log.
            self.wfile.write(chunk)
        if fault:
            self.close_connection = True
            if fault.kind == "stall":
                owner._closing.wait()
            elif fault.kind == "drop":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()


class S3Server:
    """moto's S3 with one empty bucket at `url`. `options` are the storage options, and `client` is a boto3 client."""

    def __init__(self, bucket="shards"):
        self.bucket, self.url = bucket, f"s3://{bucket}"

    def __enter__(self):
        import boto3
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
            )
            server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
            server.start()
            stack.callback(server.stop)
            self.endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            self.options = {"endpoint_url": self.endpoint, "key": "test-key", "secret": "test-secret"}
            self.client = boto3.client(
                "s3", endpoint_url=self.endpoint, aws_access_key_id="test-key", aws_secret_access_key="test-secret"
            )
            self.client.create_bucket(Bucket=self.bucket)
            stack.callback(self._delete_objects)
            self._stack = stack.pop_all()
        return self

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, directory, prefix="data"):
        """Copy a directory into the bucket, and return its URL."""
        for file in Path(directory).rglob("*"):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(directory)}", file.read_bytes())
        return f"{self.url}/{prefix}"

    def _delete_objects(self):
        """moto keeps its objects in the process, where the next server would find them."""
        from moto.s3.models import s3_backends

        s3_backends.reset()

    def __exit__(self, *_):
        self._stack.close()
