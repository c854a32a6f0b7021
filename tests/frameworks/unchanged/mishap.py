"""For training scripts that know nothing of shardfeed."""

import hashlib
import os
from contextlib import suppress

import psutil


def kill_a_worker():
    """One of this process's own, and only if the test asks for that."""
    if os.environ.pop("KILL_A_WORKER", None):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.name() == "pt_data_worker":
                    child.kill()
                    # A short pass could otherwise end before the death is known.
                    return child.wait(60)
        raise AssertionError("there is no worker")


def print_weights(model):
    weights = b"".join(it.numpy().tobytes() for it in model.state_dict().values())
    print(f"weights {hashlib.sha256(weights).hexdigest()}\n", end="", flush=True)
