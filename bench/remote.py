"""The start and one shuffled epoch from a slow store, beside a download of its objects."""

import io
import os
import re
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import shardfeed

from bench import DATA, slow_s3
from bench.files import written
from bench.result import Result, Series, faster

REQUESTS, PART = 32, 8 << 20


@dataclass(frozen=True)
class Objects:
    title: str
    folder: Callable[[], Path]
    samples: int
    options: Mapping[str, Any]


def _small() -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        np.save(path, chance.random((4, 1016), np.float32))

    return written("small-objects", [f"{number:04}.npy" for number in range(2000)], write)


def _photos() -> Path:
    """Nothing decodes the photos here, so noise of their size does as well."""

    def write(path: Path, chance: np.random.Generator) -> None:
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
            for number in range(640):
                photo = chance.bytes(int(chance.integers(60_000, 140_000)))
                for field, data in ("cls", b"7"), ("jpg", photo):
                    member = tarfile.TarInfo(f"{path.stem}-{number:04}.{field}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))

    return written("photo-shards", [f"{number}.tar" for number in range(8)], write)


def _tokens() -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        chance.integers(0, 50257, 256 << 20, np.uint16).tofile(path)

    return written("token-object", ["tokens.bin"], write)


SMALL = Objects("2,000 objects of 16 KiB", _small, 8000, {"batch_size": 64})
PHOTOS = Objects("8 tar shards of 640 photos", _photos, 5120, {"batch_size": 64})
TOKENS = Objects(
    "512 MiB of tokens", _tokens, 1 << 18, {"batch_size": 256, "dtype": "uint16", "seq_len": 1024}
)


@dataclass(frozen=True)
class FromStore:
    objects: Objects
    target: float

    def measure(self, runs: int) -> Result:
        ours, peer = Series("start and one epoch", "s"), Series("download", "s")
        with slow_s3.serving(self.objects.folder()) as port:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
            for _ in range(runs):
                for series, side in (ours, self._read), (peer, _download):
                    with tempfile.TemporaryDirectory(dir=DATA) as folder:
                        start = time.perf_counter()
                        side(port, folder)
                        series.values.append(time.perf_counter() - start)
        subject = f"From S3, {self.objects.title}: the rate over a download's"
        return Result([ours, peer], [faster(subject, ours, peer, self.target)])

    def _read(self, _: int, cache: str) -> None:
        options = {"shuffle": True, "workers": 2, "cache_dir": cache, **self.objects.options}
        with shardfeed.load("s3://bucket/", **options) as loader:
            count = sum(len(it["jpg"] if isinstance(it, dict) else it) for it in loader)
        if count != self.objects.samples:
            raise RuntimeError(f"an epoch had {count} samples instead of {self.objects.samples}")


def _download(port: int, folder: str) -> None:
    """As `aws s3 cp` does it: a listing, and then parts of 8 MiB, written where they belong."""
    own = threading.local()

    def get(target: str, **headers: str) -> bytes:
        if not hasattr(own, "connection"):
            own.connection = HTTPConnection("127.0.0.1", port)
        own.connection.request("GET", f"/bucket{target}", headers=headers)
        return bytes(own.connection.getresponse().read())

    def fetch(key: str, start: int, end: int) -> None:
        with open(os.open(Path(folder, key), os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.seek(start)
            file.write(get(f"/{key}", Range=f"bytes={start}-{end - 1}"))

    with ThreadPoolExecutor(REQUESTS) as pool:
        tokens, parts = [""], []
        while tokens:
            page = get(f"?list-type=2&continuation-token={tokens[0]}").decode()
            for key, size in re.findall(r"<Key>(.*?)</Key><Size>(\d+)", page):
                for start in range(0, int(size), PART):
                    parts.append(pool.submit(fetch, key, start, min(start + PART, int(size))))
            tokens = re.findall(r"<NextContinuationToken>(.*?)<", page)
        for part in parts:
            part.result()
