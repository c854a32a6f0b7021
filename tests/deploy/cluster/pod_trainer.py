"""Reads the same epoch again and again, and prints a line of JSON for each pass."""

import hashlib
import json
import sys
import time

import shardfeed


def main(address, dataset):
    loader = shardfeed.connect(address, dataset, batch_size=8, shuffle=True, output="numpy")
    previous = None
    while True:
        loader.set_epoch(0)
        checksum, longest_wait = hashlib.sha256(), 0
        for batch in loader:
            # The wait between two passes counts too, but not that for the very first batch.
            now = time.monotonic()
            longest_wait = max(longest_wait, now - (previous or now))
            previous = now
            checksum.update(batch.tobytes())
        report = {"checksum": checksum.hexdigest()[:16], "longest_wait": longest_wait}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
