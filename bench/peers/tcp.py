"""A peer with no protocol and no collation: one TCP stream between two processes."""

import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from bench.consumer import Batch
from bench.feeds import Opener, Side
from bench.workloads import Workload


@contextmanager
def bare_stream(workload: Workload) -> Iterator[Opener]:
    """For a dataset of pairs of a tensor and a label, whose length the batch size divides."""
    dataset = workload.build()
    views = [dataset[index][0].numpy() for index in range(len(dataset))]
    labels = np.array([dataset[index][1] for index in range(len(dataset))], np.int64)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = socket.create_connection(listener.getsockname())
        theirs, _ = listener.accept()
    sender = multiprocessing.get_context("fork").Process(
        target=_send, args=(theirs, connection, views, labels, workload)
    )
    sender.start()
    theirs.close()
    try:
        yield lambda: _Receiver(connection, dataset, workload.batch_size)
    finally:
        connection.close()
        sender.join()


def _send(
    connection: socket.socket, far_end: socket.socket, views: Any, labels: Any, workload: Workload
) -> None:
    """Sends an epoch for each byte that it receives, straight from the dataset's memory."""
    far_end.close()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(ConnectionError):
        while connection.recv(1):
            order = np.random.permutation(len(views)) if workload.shuffle else np.arange(len(views))
            for indices in order.reshape(-1, workload.batch_size):
                for index in indices:
                    connection.sendall(views[index])
                connection.sendall(labels[indices].data)


class _Receiver:
    """Receives every batch into the same memory, for which NumPy asks for huge pages."""

    def __init__(self, connection: socket.socket, dataset: Any, batch_size: int) -> None:
        sample = dataset[0][0].numpy()
        self._connection = connection
        self._steps = len(dataset) // batch_size
        self._fields = (
            np.empty((batch_size, *sample.shape), sample.dtype),
            np.empty(batch_size, np.int64),
        )

    def __iter__(self) -> Iterator[Batch]:
        batch = [torch.from_numpy(field) for field in self._fields]
        self._connection.sendall(b"\0")
        for _ in range(self._steps):
            for field in self._fields:
                self._fill(field.data.cast("B"))
            yield batch

    def _fill(self, room: memoryview) -> None:
        while room:
            if not (count := self._connection.recv_into(room, 0, socket.MSG_WAITALL)):
                raise EOFError("the sender has gone")
            room = room[count:]


TCP = Side("One bare TCP stream", bare_stream)
