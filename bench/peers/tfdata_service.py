"""The tf.data service. Run as a module, this is its dispatcher and worker."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.child import require_confinement


@contextmanager
def service(workers: int) -> Iterator[str]:
    """In another process, since a worker in the consumer's own would bypass gRPC."""
    command = [sys.executable, "-m", __name__, str(workers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as one:
        try:
            assert one.stdout is not None
            # The two imports overlap.
            tensorflow()
            if not (target := one.stdout.readline().strip()):
                raise RuntimeError("the tf.data service did not start")
            yield target
        finally:
            one.kill()


def tensorflow() -> Any:
    require_confinement()
    import tensorflow

    return tensorflow


def _serve() -> None:
    api = tensorflow().data.experimental.service
    dispatcher = api.DispatchServer()
    config = api.WorkerConfig(dispatcher.target.removeprefix("grpc://"), heartbeat_interval_ms=100)
    workers = [api.WorkerServer(config) for _ in range(int(sys.argv[1]))]
    print(dispatcher.target, flush=True)
    sys.stdin.read()
    for worker in workers:
        worker.stop()


if __name__ == "__main__":
    _serve()
