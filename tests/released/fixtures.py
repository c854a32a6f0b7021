"""Finds the releases' folders, and reads what they hold."""

import importlib
import io
import json
import lzma
import zipfile
from pathlib import Path

import torch

RELEASES = sorted(Path(__file__).parent.glob("v*_*"))


def module(release, name):
    return importlib.import_module(f"released.{release.name}.{name}")


def unpack_data(release, folder):
    with zipfile.ZipFile(release / "data.zip") as archive:
        archive.extractall(folder)
    return folder


def read_json(path):
    return json.loads(path.read_text())


def read_checkpoint(path):
    return torch.load(io.BytesIO(lzma.decompress(path.read_bytes())), weights_only=True)
