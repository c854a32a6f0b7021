"""Object stores on loopback: a real SeaweedFS, and a mock that fails on request."""

import hashlib
import json
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pyarrow.fs
import pytest
from harness import ROOT, wait_until

WEED = ROOT / ".venv" / "tools" / "bin" / "weed"
BUCKET, REGION = "data", "us-east-1"
KEY_ID, SECRET = "test-key-id", "test-secret-3f9a61c0"


def settings(port):
    """The variables that point a client at a store, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def reserved_port():
    """A port that refuses connections until a server binds it by number. No other is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Seaweed:
    """A client of a running SeaweedFS, for filling it."""

    def __init__(self, port):
        self.settings = settings(port)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            self._files = pyarrow.fs.S3FileSystem(
                access_key=KEY_ID,
                secret_key=SECRET,
                region=REGION,
                endpoint_override=self.settings["AWS_ENDPOINT_URL"],
                allow_bucket_creation=True,
                allow_delayed_open=True,
                background_writes=False,
            )

    def put(self, key, data):
        with self._files.open_output_stream(f"{BUCKET}/{key}", compression=None) as stream:
            stream.write(data)

    def takes_writes(self):
        with suppress(OSError):
            self._files.create_dir(BUCKET)
            # Large enough to need a volume server.
            self.put("ready", bytes(100_000))
            return True


@contextmanager
def seaweed(folder):
    """Runs SeaweedFS with its files in `folder`. Skips where it is not installed."""
    if not WEED.exists():
        pytest.skip("SeaweedFS is not installed; `tests/tools seaweedfs` does that with micromamba")
    keys = {"accessKey": KEY_ID, "secretKey": SECRET}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    log = folder / "weed.log"

    with ExitStack() as stack:
        parts = "master", "volume", "filer", "s3"
        names = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
        ports = {name: stack.enter_context(reserved_port()) for name in names}
        command = [
            *(WEED, "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
            *("-volume.max=32", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        output = stack.enter_context(log.open("wb"))
        # It would take further keys from AWS_* variables, and settings from the home folder.
        env = {"HOME": str(folder)}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        stack.enter_context(process)
        stack.callback(process.kill)

        def listens():
            assert process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        store = Seaweed(ports["s3.port"])
        wait_until(lambda: listens() and store.takes_writes(), f"SeaweedFS (see {log})")
        yield store


@dataclass
class Request:
    # None for a listing.
    key: str | None
    headers: dict
    fault: str | None = None
    sent: int = 0


class Mock(ThreadingHTTPServer):
    """One bucket, with listings and ranged, conditional reads. It checks no signature.

    `fault(request)` may name one of these for a request:

    - "silent": no answer comes
    - "reset": the connection is closed with no answer
    - "busy": 503
    - "expired": 400, with the session token in the body, as from Amazon S3
    - "stall": half of the body comes, and then nothing
    - "cut": half of the body comes, and the connection is closed
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.settings = settings(self.server_address[1])
        self.objects, self.requests = {}, []
        self.page_size = 1000
        self.fault = lambda request: None
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def put(self, key, data):
        self.objects[key] = data, f'"{hashlib.sha256(data).hexdigest()[:32]}"'

    def requests_for(self, key):
        return [request for request in self.requests if request.key == key]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.record = Request(key or None, headers)
        with store.lock:
            self.record.fault = fault = store.fault(self.record)
            store.requests.append(self.record)

        if fault in ("silent", "reset"):
            self._hang_up(wait=fault == "silent")
        elif fault == "busy":
            self._error(503, "SlowDown", "Please reduce your request rate.")
        elif fault == "expired":
            token = escape(headers["x-amz-security-token"])
            extra = f"<Token-0>{token}</Token-0>"
            self._error(400, "ExpiredToken", "The provided token has expired.", extra)
        elif bucket != BUCKET:
            self._error(404, "NoSuchBucket", "The specified bucket does not exist.")
        elif not key:
            self._list(dict(parse_qsl(url.query)))
        elif key not in store.objects:
            self._error(404, "NoSuchKey", "The specified key does not exist.")
        else:
            self._read(*store.objects[key])

    do_HEAD = do_GET

    def _list(self, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        objects, size = self.server.objects, self.server.page_size
        keys = sorted(key for key in objects if key.startswith(prefix) and key > after)
        assert "delimiter" not in query, "the mock lists only to any depth"
        parts = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key][0])}</Size>"
            f"<ETag>{objects[key][1]}</ETag>"
            "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            for key in keys[:size]
        ]
        parts.append(f"<IsTruncated>{json.dumps(len(keys) > size)}</IsTruncated>")
        if len(keys) > size:
            parts.append(f"<NextContinuationToken>{escape(keys[size - 1])}</NextContinuationToken>")
        self._answer(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    def _read(self, data, tag):
        headers = {"ETag": tag, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if self.headers.get("If-Match", tag) != tag:
            return self._error(412, "PreconditionFailed", "A precondition did not hold.")
        if "Range" not in self.headers:
            return self._answer(200, data, headers)
        first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"]).groups()
        wanted = (
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        )
        start, end, _ = wanted.indices(len(data))
        if start >= end:
            return self._error(416, "InvalidRange", "The requested range is not satisfiable.")
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        self._answer(206, data[wanted], headers)

    def _error(self, status, code, message, extra=""):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message>{extra}</Error>"
        self._answer(status, body.encode())

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        partly = self.record.fault in ("stall", "cut")
        self.record.sent = len(body) // 2 if partly else len(body)
        self.wfile.write(body[: self.record.sent])
        if partly:
            self._hang_up(wait=self.record.fault == "stall")

    def _hang_up(self, wait):
        if wait:
            self.server.closing.wait()
        self.close_connection = True
