"""Datasets that note what is done at the end of their processes."""

import atexit
import multiprocessing.util
import os
import tempfile
from pathlib import Path


def note(folder, step):
    with open(Path(folder, "steps"), "a") as file:
        print(os.getpid(), step, file=file)


def noted(folder):
    """Each step with the pids that have run it."""
    steps = {}
    for line in Path(folder, "steps").read_text().splitlines():
        pid, step = line.split()
        steps.setdefault(step, []).append(int(pid))
    return steps


def ask_for_exit_steps(folder, who):
    atexit.register(note, folder, f"{who}-atexit")
    multiprocessing.util.Finalize(None, note, (folder, f"{who}-finalizer"), exitpriority=0)


class Leaving:
    """It has exit steps and a temporary folder of its own, and so has each worker that reads it."""

    def __init__(self, folder):
        self.folder, self.scratch, self.own = folder, tempfile.TemporaryDirectory(dir=folder), None
        ask_for_exit_steps(folder, "maker")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.own is None:
            self.own = tempfile.TemporaryDirectory(dir=self.folder)
            ask_for_exit_steps(self.folder, "worker")
        assert os.path.isdir(self.scratch.name)
        return os.getpid()


class LeavingStream:
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        try:
            while True:
                yield os.getpid()
        finally:
            note(self.folder, "finally")
