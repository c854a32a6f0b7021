"""The tf.data service. Run as a module, this is its dispatcher and worker."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.child import require_confinement


@contextmanager
def service() -> Iterator[str]:
    """In another process, since a worker in the consumer's own would bypass gRPC."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout is not None
            # The two imports overlap.
            tensorflow()
            if not (target := server.stdout.readline().strip()):
                raise RuntimeError("the tf.data service did not start")
            yield target
        finally:
            server.kill()


def tensorflow() -> Any:
    require_confinement()
    import tensorflow

    return tensorflow


def _serve() -> None:
    api = tensorflow().data.experimental.service
    dispatcher = api.DispatchServer()
    config = api.WorkerConfig(dispatcher.target.removeprefix("grpc://"), heartbeat_interval_ms=100)
    worker = api.WorkerServer(config)
    print(dispatcher.target, flush=True)
    # It ends with its parent.
    sys.stdin.read()
    worker.stop()


if __name__ == "__main__":
    _serve()
