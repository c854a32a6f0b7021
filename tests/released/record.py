"""Writes the fixtures that a release's folder lacks. See README.md."""

import io
import json
import lzma
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from harness import ROOT, Server
from released import config, protocol
from released.fixtures import module, unpack_data
from released.states import unbroken
from released.surface import surface
from stock import output


def as_json(value, margin=""):
    """With each short value on one line."""
    text, inner = json.dumps(value), f"{margin}  "
    if len(text) <= 80 or not isinstance(value, dict | list):
        return text
    if isinstance(value, dict):
        parts = [f"{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items()]
    else:
        parts = [as_json(item, inner) for item in value]
    body = ",\n".join(inner + part for part in parts)
    return f"{text[0]}\n{body}\n{margin}{text[-1]}"


def data_archive(release, folder):
    module(release, "files").write(folder)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = zipfile.ZipInfo(str(path.relative_to(folder)))
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_LZMA)
    return file.getvalue()


def checkpoint(state):
    torch.save(state, file := io.BytesIO())
    return lzma.compress(file.getvalue())


def image(folder):
    """With no comments, and without the workers' channel, which is private."""
    flags = ["--path", "shardfeed/v1", "--exclude-source-info", "--output", folder / "image.binpb"]
    output(protocol.buf("build", *flags, cwd=ROOT / "proto"))
    return (folder / "image.binpb").read_bytes()


def batch(release, folder):
    cases = f"python:released.{release.name}.cases"
    arguments = [f"{cases}:numbers", "--collate", f"{cases}:every_kind", "--workers=1"]
    server = Server(arguments, folder / "log", {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/support"})
    try:
        return protocol.first_batch(release, server.start(), 1).SerializeToString()
    finally:
        server.stop()


def served(release, data, folder):
    with config.serving(release, data, folder) as server:
        return config.served(server)


def record(release, scratch):
    def write(name, content):
        (release / name).parent.mkdir(exist_ok=True)
        with (release / name).open("xb") as file:
            file.write(content if isinstance(content, bytes) else f"{content}\n".encode())
        print("wrote", name)

    def add(name, make):
        if not (release / name).exists():
            write(name, make(Path(tempfile.mkdtemp(dir=scratch))))

    add("data.zip", lambda folder: data_archive(release, folder))
    cases, data = module(release, "cases"), unpack_data(release, scratch / "data")
    for name, case in cases.LOADER_STATES.items():
        if not (release / f"states/loader-{name}.json").exists():
            state, following = unbroken(case, data)
            write(f"states/loader-{name}.json", as_json({"state": state, "following": following}))
    for name, case in cases.DATALOADER_STATES.items():
        if not (release / f"states/dataloader-{name}.json").exists():
            state, following = unbroken(case, data)
            write(f"states/dataloader-{name}.pt.xz", checkpoint(state))
            write(f"states/dataloader-{name}.json", as_json({"following": following}))
    add("orders.json", lambda _: as_json({name: see(data) for name, see in cases.ORDERS.items()}))
    add("served.json", lambda folder: as_json(served(release, data, folder)))
    add("protocol.binpb", image)
    add("batch.binpb", lambda folder: batch(release, folder))
    add("surface.txt", lambda folder: "\n".join(sorted(surface(folder))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(__file__).parent / sys.argv[1], Path(scratch))
