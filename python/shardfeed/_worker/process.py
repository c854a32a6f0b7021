"""What `multiprocessing` does at the start and the end of a child, for our own processes.

Libraries rely on it: queues flush at the end, and locks and managers' proxies are told of a fork.
"""

import atexit
import itertools
import multiprocessing.context
import multiprocessing.process
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from shardfeed._recipe import Child

_process: Any = multiprocessing.process
_util: Any = multiprocessing.util


class _Daemon(multiprocessing.process.BaseProcess):
    """It says that it is one, as torch's workers do, but a sample may still start processes."""

    daemon = True


def part_from_trainer() -> None:
    signal.set_wakeup_fd(-1)
    # The trainer's may be a notebook's, or a test's.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    # A daemonic process may have no children, but a sample may.
    _process.current_process()._config.pop("daemon", None)


def after_fork() -> None:
    """The parent's exit steps stay the parent's."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for inherited in finalize._registry.values():
        inherited.atexit = False
    finalize._registered_with_atexit = False
    _process._children.clear()
    _util._finalizer_registry.clear()
    _util._exiting = False
    # The fork may have been made on one of these threads, which could not wait for itself.
    if executors := sys.modules.get("concurrent.futures.thread"):
        executors._threads_queues.clear()
    _util._run_after_forkers()


def become_child(index: int, parent_pid: int, like_torch: Child | None) -> None:
    """From now on `current_process` and `parent_process` answer as in a child."""
    current = _process.current_process()
    identity = (*current._identity, index + 1)
    child = like_torch or Child(f"Process-{':'.join(map(str, identity))}", identity, current.name)
    own: Any = (_Daemon if like_torch else _process.BaseProcess)(name=child.name)
    own._identity, own._parent_pid, own._parent_name = child.identity, parent_pid, child.parent
    if child.start_method is not None:
        vars(multiprocessing.context)["_force_start_method"](child.start_method)
    # A worker does not outlive its owner, so this pipe never has to close.
    sentinel, _ = os.pipe()
    _process._parent_process = _process._ParentProcess(child.parent, parent_pid, sentinel)
    _process._current_process, _process._process_counter = own, itertools.count(1)
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()


def run_exit_steps(first: list[Callable[[], None]], joins_threads: bool) -> None:
    """Child processes are not waited for, since they are ended with the worker."""
    threads = [vars(threading)["_shutdown"]] if joins_threads else []
    handlers = [atexit._run_exitfuncs, _util._exit_function]
    # In the order of this Python's own children.
    steps = threads + handlers if sys.version_info >= (3, 12, 4) else handlers + threads
    for step in (*first, _process._children.clear, *steps, _util._flush_std_streams):
        try:
            step()
        except BaseException:
            traceback.print_exc()
