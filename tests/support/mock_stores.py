"""Stores on loopback that count requests and fail on request.

They follow the documentation of S3's ListObjectsV2, Google's XML API and Azure's List Blobs. They
check no signature.
"""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import s3

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@dataclass
class Request:
    method: str
    target: str
    # None for a listing.
    key: str | None
    query: dict
    headers: dict
    fault: str | None = None
    sent: int = 0


class Mock(ThreadingHTTPServer):
    """One bucket, with listings and ranged, conditional reads.

    `fault(request)` may name one of these for a request:

    - "silent": no answer comes
    - "reset": the connection is closed with no answer
    - "busy": the service's answer to too many requests
    - "denied": 403
    - "expired": 400, with the session token in the body, as from Amazon S3
    - "stall": half of the body comes, and then nothing
    - "cut": half of the body comes, and the connection is closed
    - "slow": the body takes three seconds
    """

    request_queue_size = 512
    busy = 503, "SlowDown"
    # What comes before a key in the path of a request.
    root = f"/{s3.BUCKET}"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.address = f"http://127.0.0.1:{self.port}"
        self.objects, self.requests = {}, []
        # By path, functions that answer a request for credentials.
        self.issuers = {}
        self.page_size, self.latency = 1000, 0
        self.in_flight = self.most_in_flight = 0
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

    def downloaded(self):
        return sum(request.sent for request in self.requests if request.key)

    def page(self, query, token, most):
        """Keys with their sizes and ETags, and the next token. The second page is empty."""
        number, after = json.loads(base64.b64decode(query[token])) if token in query else (0, "")
        keys = sorted(
            k for k in self.objects if k.startswith(query.get("prefix", "")) and k > after
        )
        page = keys[: 0 if number == 1 else min(self.page_size, int(query.get(most, 5000)))]
        assert "delimiter" not in query, "the mock lists only to any depth"
        following = json.dumps([number + 1, page[-1] if page else after]).encode()
        listed = [(escape(key), len(self.objects[key][0]), self.objects[key][1]) for key in page]
        return listed, base64.b64encode(following).decode() if len(keys) > len(page) else ""

    def listing(self, query):
        assert query["list-type"] == "2"
        page, token = self.page(query, "continuation-token", "max-keys")
        parts = [
            f"<Contents><Key>{key}</Key><Size>{size}</Size><ETag>{tag}</ETag>"
            "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, size, tag in page
        ]
        parts.append(f"<IsTruncated>{json.dumps(bool(token))}</IsTruncated>")
        if token:
            parts.append(f"<NextContinuationToken>{token}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"


class S3(Mock):
    url = f"s3://{s3.BUCKET}"

    @property
    def settings(self):
        return s3.settings(self.port)


class Google(Mock):
    url, busy = f"gs://{s3.BUCKET}", (429, "TooManyRequests")

    @property
    def settings(self):
        return {"STORAGE_EMULATOR_HOST": self.address, "GOOGLE_BEARER_TOKEN": s3.SECRET}


class Azure(Mock):
    url, busy, root = f"az://{s3.BUCKET}", (503, "ServerBusy"), f"/account/{s3.BUCKET}"

    @property
    def settings(self):
        key = base64.b64encode(s3.SECRET.encode()).decode()
        text = f"AccountName=account;AccountKey={key};BlobEndpoint={self.address}/account;"
        return {"AZURE_STORAGE_CONNECTION_STRING": text}

    def listing(self, query):
        assert (query["restype"], query["comp"]) == ("container", "list")
        page, marker = self.page(query, "marker", "maxresults")
        blobs = "".join(
            f"<Blob><Name>{key}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>{tag[1:-1]}</Etag><Content-Length>{size}</Content-Length>"
            "<Content-Type>application/octet-stream</Content-Type><BlobType>BlockBlob</BlobType>"
            "</Properties></Blob>"
            for key, size, tag in page
        )
        return (
            '\ufeff<?xml version="1.0" encoding="utf-8"?><EnumerationResults>'
            f"<Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker></EnumerationResults>"
        )


class Web(Mock):
    busy = 503, "Unavailable"

    @property
    def url(self):
        return self.address + self.root

    @property
    def settings(self):
        return {}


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
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        query.update(parse_qsl(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()))
        key = path.removeprefix(store.root)[1:]
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.record = Request(self.command, self.path, key or None, query, headers)
        if path in store.issuers:
            status, answer = store.issuers[path](self.record)
            return self._answer(status, json.dumps(answer).encode())
        with store.lock:
            self.record.fault = fault = store.fault(self.record)
            store.requests.append(self.record)
            store.in_flight += 1
            store.most_in_flight = max(store.most_in_flight, store.in_flight)
        time.sleep(store.latency)
        with store.lock:
            store.in_flight -= 1

        if fault in ("silent", "reset"):
            self._hang_up(wait=fault == "silent")
        elif fault == "busy":
            self._error(*store.busy, "Please reduce your request rate.")
        elif fault == "denied":
            self._error(403, "AccessDenied", "Access denied.")
        elif fault == "expired":
            token = escape(headers["x-amz-security-token"])
            extra = f"<Token-0>{token}</Token-0>"
            self._error(400, "ExpiredToken", "The provided token has expired.", extra)
        elif not f"{path}/".startswith(f"{store.root}/"):
            self._error(404, "NoSuchBucket", "The specified bucket does not exist.")
        elif not key:
            self._answer(200, store.listing(query).encode())
        elif key not in store.objects:
            self._error(404, "NoSuchKey", "The specified key does not exist.")
        else:
            self._read(*store.objects[key])

    do_HEAD = do_POST = do_GET

    def _read(self, data, tag):
        headers = {"ETag": tag, "Last-Modified": DATE}
        if self.headers.get("If-Match", tag).strip('"') != tag.strip('"'):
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
        self._answer(206, memoryview(data)[wanted], headers)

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
        fault = self.record.fault
        self.record.sent = len(body) // 2 if fault in ("stall", "cut") else len(body)
        steps = 30 if fault == "slow" else 1
        for step in range(steps):
            time.sleep(0.1 if fault == "slow" else 0)
            start, end = (self.record.sent * part // steps for part in (step, step + 1))
            self.wfile.write(body[start:end])
        if fault in ("stall", "cut"):
            self._hang_up(wait=fault == "stall")

    def _hang_up(self, wait):
        if wait:
            self.server.closing.wait()
        self.close_connection = True
