"""Real servers on loopback, for the benchmark and the tests marked `servers`.

    with Nginx(directory, latency=0.03) as web:  # web.url
    with MinioS3() as s3:                        # s3.url, s3.options, s3.upload(directory)
        with s3.add_latency(0.03) as options: ...

nginx comes from Debian (`apt-get install nginx-light`, which brings the echo module that adds the latency). MinIO
is taken from PATH, or installed into .venv with micromamba. As a script, this serves a directory until Ctrl-C.
"""

import argparse
import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

_ECHO_MODULE = "/usr/lib/nginx/modules/ngx_http_echo_module.so"
_START_TIMEOUT_SECONDS = 90


def _find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class _Server:
    """A process with a temporary directory. Both are removed at the end of the `with` block."""

    def _start(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._stack:
            self._work_directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="streamshard-")))
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start_process(self, command: list[str], probe: Callable[[], object], stop_signal: signal.Signals) -> None:
        """Start `command`, and wait until `probe` stops raising. `stop_signal` is sent when the block ends."""
        log = self._work_directory / "output.log"
        with log.open("wb") as output:
            process = subprocess.Popen(command, cwd=self._work_directory, stdout=output, stderr=subprocess.STDOUT)
        self._stack.callback(process.wait)
        self._stack.callback(process.send_signal, stop_signal)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while True:
            try:
                probe()
                return
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-2000:]}") from error
                time.sleep(0.1)


class Nginx(_Server):
    """Serves `directory`, or proxies requests to the URL `upstream`, each after `latency` seconds."""

    def __init__(self, directory: str | Path | None = None, latency: float = 0.0, upstream: str | None = None) -> None:
        self._directory, self._latency, self._upstream = directory, latency, upstream

    def _start(self) -> None:
        program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
        if not program or not os.path.exists(_ECHO_MODULE):
            raise RuntimeError("nginx or its echo module is missing. Install them with: apt-get install nginx-light")
        (port,) = _find_free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        upstream = ""
        if self._upstream:
            upstream = f"upstream backend {{ server {self._upstream.removeprefix('http://')}; keepalive 256; }}"
            # The signature covers the Host header, so it is forwarded unchanged.
            content = """proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Host $http_host;
                proxy_set_header Connection ""; proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;"""
        else:
            (self._work_directory / "root").symlink_to(Path(self._directory or ".").resolve())
            content = "root root; autoindex on;"
        temporary_paths = " ".join(
            f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (self._work_directory / "nginx.conf").write_text(f"""
            load_module {_ECHO_MODULE};
            {f"user {getpass.getuser()};" if os.geteuid() == 0 else ""}
            daemon off; pid nginx.pid; error_log stderr; worker_processes 1; worker_rlimit_nofile 8192;
            events {{ worker_connections 4096; }}
            http {{
                access_log off; sendfile on; keepalive_requests 1000000; client_max_body_size 0;
                default_type application/octet-stream; {temporary_paths} {upstream}
                server {{
                    listen 127.0.0.1:{port} backlog=4096;
                    location = /.wait {{ internal; echo_sleep {self._latency}; echo -n ""; }}
                    location / {{ {"auth_request /.wait;" if self._latency else ""} {content} }}
                }}
            }}""")
        command = [program, "-p", str(self._work_directory), "-c", "nginx.conf", "-e", "stderr"]
        self._start_process(command, lambda: socket.create_connection(("127.0.0.1", port)).close(), signal.SIGTERM)


def _find_or_install_minio() -> str:
    prefix = Path(sys.prefix) / "minio"
    program = shutil.which("minio") or str(prefix / "bin" / "minio")
    if not os.path.exists(program):
        if not shutil.which("micromamba"):
            raise RuntimeError("MinIO is missing. Put its `minio` program on PATH, or install micromamba.")
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "minio-server"], check=True)
    return program


class MinioS3(_Server):
    """An S3 server that checks signatures, with one bucket at `url`. `client` is a boto3 client.

    It is MinIO, since SeaweedFS gzips what it stores, and then decompresses megabytes for each range.
    """

    bucket, url = "shards", "s3://shards"
    _KEY, _SECRET = "test-key", "test-secret"

    def _start(self) -> None:
        import boto3
        from botocore.config import Config

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        (port,) = _find_free_ports(1)
        self.endpoint = f"http://127.0.0.1:{port}"
        self.options: dict[str, Any] = {"endpoint_url": self.endpoint, "key": self._KEY, "secret": self._SECRET}
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=self._KEY,
            aws_secret_access_key=self._SECRET,
            config=Config(signature_version="s3v4"),
        )
        settings = {"ROOT_USER": self._KEY, "ROOT_PASSWORD": self._SECRET, "UPDATE": "off", "BROWSER": "off"}
        command = [
            "env",
            *(f"MINIO_{name}={value}" for name, value in settings.items()),
            _find_or_install_minio(),
            "server",
            "data",
        ]
        command += ["--quiet", "--certs-dir=certs", f"--address=127.0.0.1:{port}"]
        self._start_process(command, lambda: self._create_bucket(port), signal.SIGKILL)

    def _create_bucket(self, port: int) -> None:
        socket.create_connection(("127.0.0.1", port)).close()
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket=self.bucket)

    def upload(self, directory: str | Path, prefix: str = "data") -> str:
        """Copy `directory` into the bucket under `prefix`, and return its URL."""
        for file in Path(directory).rglob("*"):
            if file.is_file():
                self.client.upload_file(str(file), self.bucket, f"{prefix}/{file.relative_to(directory)}")
        return f"{self.url}/{prefix}"

    def get_storage_directory(self, prefix: str) -> Path:
        """Return the directory in which MinIO stores the objects under `prefix`."""
        return self._work_directory / "data" / self.bucket / prefix

    def presign_url(self, url: str) -> str:
        """Return a presigned HTTP URL for the S3 `url`, for curl and other clients that do not sign."""
        parameters = {"Bucket": self.bucket, "Key": url.removeprefix(self.url + "/")}
        return self.client.generate_presigned_url("get_object", parameters)

    @contextlib.contextmanager
    def add_latency(self, latency: float) -> Iterator[dict[str, Any]]:
        """Yield storage options for a proxy that adds `latency` seconds. It takes CPU too, so compare with 0."""
        with Nginx(latency=latency, upstream=self.endpoint) as proxy:
            yield self.options | {"endpoint_url": proxy.url}


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a directory over HTTP and S3 on loopback.")
    parser.add_argument("directory")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds to add to each request")
    args = parser.parse_args()
    with Nginx(args.directory, args.latency) as web, MinioS3() as s3, s3.add_latency(args.latency) as options:
        print(f"{web.url}/\n{s3.upload(args.directory)}/ with storage_options={options}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


if __name__ == "__main__":
    main()
