"""Serves a release's config file."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from certificates import Authority
from harness import Server

TOKEN = "a-released-token"


@contextmanager
def serving(release, data, folder):
    """Lays out what the file names in `folder`. Clients get their credentials from variables."""
    for name in "shardfeed.toml", "sets.py":
        shutil.copy(release / name, folder)
    (folder / "data").symlink_to(data)
    (folder / "token").write_text(TOKEN)
    (folder / "team-token").write_text("a-teams-token")
    authority = Authority(folder)
    authority.issue("server")
    client = authority.issue("client")
    variables = {"TOKEN": TOKEN, "TLS_CA": authority.pem, "TLS_CERT": client.cert}
    variables["TLS_KEY"] = client.key

    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    server = Server(["--config", folder / "shardfeed.toml"], folder / "log", path, listen=None)
    try:
        server.start()
        with mock.patch.dict(os.environ, {f"SHARDFEED_{k}": str(v) for k, v in variables.items()}):
            yield server
    finally:
        server.stop()


def served(server):
    """Each dataset's fingerprint and first epoch."""

    def plain(batch):
        if type(batch) is dict:
            return [[key, plain(column)] for key, column in batch.items()]
        return batch if type(batch) is list else batch.tolist()

    found = {}
    for name in sorted(dataset["name"] for dataset in server.status()["datasets"]):
        with server.connect(name, batch_size=3) as loader:
            fingerprint = loader.state_dict()["fingerprint"]
            found[name] = {"fingerprint": fingerprint, "batches": [*map(plain, loader)]}
    return found
