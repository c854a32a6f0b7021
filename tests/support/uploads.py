"""Puts test data into stores."""

import io

import numpy as np
import s3
from formats import values
from harness import cli


def npy(numbers):
    np.save(stream := io.BytesIO(), values(numbers))
    return stream.getvalue()


def put_parts(store, prefix, count, rows=10):
    """Returns the numbers of all the rows."""
    for part in range(count):
        store.put(f"{prefix}/part-{part:02}.npy", npy(range(part * rows, (part + 1) * rows)))
    return list(range(count * rows))


def upload(store, folder):
    for path in folder.iterdir():
        store.put(f"{folder.name}/{path.name}", path.read_bytes())
    return parts_url(store, folder.name, sorted(path.name for path in folder.iterdir()))


def refusal(source, *options):
    """What `inspect` says of a source that cannot be served."""
    done = cli("inspect", source, *options)
    assert done.returncode == 1, done.stdout + done.stderr
    assert s3.SECRET not in done.stdout + done.stderr
    return done.stdout + done.stderr


def has_one_of(text, *words):
    return any(word in str(text).lower() for word in words)


def parts_url(store, prefix, names):
    """A web server cannot be listed, so its files are named. A number stands for `put_parts`."""
    if not store.url.startswith("http"):
        return f"{store.url}/{prefix}"
    if isinstance(names, int):
        return f"{store.url}/{prefix}/part-{{00..{names - 1:02}}}.npy"
    return f"{store.url}/{prefix}/{{{','.join(names)}}}"
