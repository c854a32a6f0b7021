"""A lane's snapshot as plain data, from which any server or `load` can resume.

A loader's saved state holds these, so they are a stored format: a byte for the version, and then
deflated text of `plain.py`. One that cannot be read only costs a replay.
"""

import pickle
import zlib
from typing import Any

from shardfeed._worker import plain

_VERSION = b"\x01"

# All lanes' snapshots must fit in one request.
_REQUEST_BYTES = 56 << 10
# With no request to fit in, they are bounded for the saved state's sake.
_LOCAL_BYTES = 1 << 20
_INFLATED_BYTES = 64 << 20
# A larger snapshot is taken only every few batches, so that it costs each about this much.
_BYTES_PER_BATCH = 2 << 10


class Portable:
    """For one reading of a lane. `seeded` are the generators' states at its start."""

    def __init__(self, seeded: list[list[Any]], lanes: int, in_process: bool) -> None:
        self._seeded = seeded
        self._limit = _LOCAL_BYTES if in_process else _REQUEST_BYTES // lanes
        self._objects = in_process

    def pack(self, snapshot: dict[str, Any], batches: int) -> bytes | None:
        """None unless it is plain, small enough and due after this many batches."""
        # Most generators are never drawn from, and each takes kilobytes.
        changed = [
            {
                index: state
                for index, state in enumerate(now)
                if seeded[index : index + 1] != [state]
            }
            for now, seeded in zip(snapshot["generators"], self._seeded, strict=True)
        ]
        snapshot = {**snapshot, "generators": changed}
        size = len(pickle.dumps(snapshot))
        if size > 8 * self._limit or batches % (1 << (size // _BYTES_PER_BATCH).bit_length()):
            return None
        try:
            data = _VERSION + zlib.compress(plain.dumps(snapshot, self._objects).encode(), 1)
        except plain.NotPlain:
            return None
        return data if len(data) <= self._limit else None

    def unpack(self, data: bytes) -> dict[str, Any] | None:
        try:
            text = zlib.decompressobj().decompress(data[1:], _INFLATED_BYTES)
            snapshot: dict[str, Any] = plain.loads(text, self._objects)
            snapshot["generators"] = [
                [*(dict(enumerate(seeded)) | changed).values()]
                for changed, seeded in zip(snapshot["generators"], self._seeded, strict=True)
            ]
        except (zlib.error, plain.NotPlain, LookupError, TypeError, ValueError):
            return None
        return snapshot if data.startswith(_VERSION) and "dataset" in snapshot else None
