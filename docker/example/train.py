"""Reads one rank's part of an epoch, and prints its checksum in place of training on it."""

import hashlib
import sys

import shardfeed


def main(address: str) -> None:
    # The token, the rank and the world size come from the environment.
    loader = shardfeed.connect(address, "spirals", batch_size=16, shuffle=True, output="numpy")
    checksum, samples = hashlib.sha256(), 0
    for step, (points, labels) in enumerate(loader, start=1):
        checksum.update(points.tobytes() + labels.tobytes())
        samples += len(labels)
        if step % 10 == 0:
            print(f"step {step} of {len(loader)}", flush=True)
    print(f"{samples} samples, checksum {checksum.hexdigest()[:16]}")


if __name__ == "__main__":
    main(sys.argv[1])
