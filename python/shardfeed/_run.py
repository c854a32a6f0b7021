"""`run`: any command under the keeper."""

import codecs
import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from shardfeed import _native
from shardfeed._arguments import integer
from shardfeed._command import relaunch


class _Writable(Protocol):
    def write(self, text: Any, /) -> object: ...


class _Event(Protocol):
    def is_set(self) -> bool: ...


def run(
    command: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None = None,
    stdout: _Writable | None = None,
    stderr: _Writable | None = None,
    index: int | None = None,
    event: _Event | None = None,
) -> int:
    """Runs a command, and returns its exit status, or 128 + N for signal N.

    Nothing that the command starts outlives it, or this process, even if that is killed.
    Ctrl-C is passed on, and raised once the command has ended.

    Args:
        command: A string for the shell, or a list of arguments, which no shell reads.
        env: The command's whole environment. By default, this process's.
        stdout: Any object with `write`. By default `sys.stdout`.
        stderr: The same. By default `sys.stderr`.
        index: If given, output comes in whole lines of the form `TIME [index]<stdout>: text`.
        event: When it is set, the command and all that it started get SIGTERM, and 5 s later
            SIGKILL.
    """
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else [*map(os.fsdecode, command)]
    if not words:
        raise ValueError("the command is empty")
    variables = list((os.environ if env is None else env).items())
    if any("\0" in text for text in [*words, *(name + value for name, value in variables)]):
        raise ValueError("the command or its environment holds a null character")
    if any("=" in name for name, _ in variables):
        raise ValueError("the name of an environment variable holds '='")
    streams = {
        1: _Stream(sys.stdout if stdout is None else stdout),
        2: _Stream(sys.stderr if stderr is None else stderr),
    }
    status = _native.run(
        words,
        variables,
        None if index is None else str(integer("index", index)),
        relaunch(),
        lambda number, data: streams[number].write(data),
        lambda: event is not None and event.is_set(),
    )
    for stream in streams.values():
        stream.write(b"", final=True)
    return status


class _Stream:
    def __init__(self, target: _Writable) -> None:
        self._target = target
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes, final: bool = False) -> None:
        binary = isinstance(self._target, io.RawIOBase | io.BufferedIOBase)
        if content := data if binary else self._decoder.decode(data, final):
            self._target.write(content)
            if flush := getattr(self._target, "flush", None):
                flush()
