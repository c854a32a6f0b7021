"""Arrow Flight, from a server in another process."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from bench.consumer import Batch
from bench.feeds import Epochs, Opener, Side
from bench.workloads import Workload


@contextmanager
def flight_stream(workload: Workload, per: int = 2) -> Iterator[Opener]:
    """For a dataset of pairs of a tensor and a label, whose length the batch size divides."""
    dataset, context = workload.build(), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(dataset, per, theirs))
    server.start()
    theirs.close()
    try:
        from pyarrow import flight

        address, sample = ("127.0.0.1", ours.recv()), dataset[0][0].numpy()
        images = np.empty((workload.batch_size, *sample.shape), sample.dtype)
        labels = np.empty(workload.batch_size, np.int64)
        batch, rows = (
            [torch.from_numpy(images), torch.from_numpy(labels)],
            images.reshape(len(images), -1),
        )

        def read(client: Any) -> Iterator[Batch]:
            row = 0
            for message in client.do_get(flight.Ticket(b"")):
                labels[row : row + per] = np.frombuffer(message.app_metadata, np.int64)
                for column in message.data.columns:
                    rows[row] = column.to_numpy()
                    row += 1
                if row == len(rows):
                    yield batch
                    row = 0

        yield lambda: Epochs(partial(read, flight.connect(address)))
    finally:
        server.kill()
        server.join()


def _serve(dataset: Any, per: int, parent: Connection) -> None:
    from pyarrow import flight

    columns = [pa.array(dataset[index][0].numpy().reshape(-1)) for index in range(len(dataset))]
    labels = np.array([dataset[index][1] for index in range(len(dataset))], np.int64)
    schema = pa.schema([(str(place), columns[0].type) for place in range(per)])

    def messages() -> Iterator[tuple[Any, bytes]]:
        for keys in np.random.permutation(len(columns)).reshape(-1, per):
            yield (
                pa.record_batch([columns[key] for key in keys], schema=schema),
                labels[keys].tobytes(),
            )

    class Server(flight.FlightServerBase):  # type: ignore[misc]
        def do_get(self, context: Any, ticket: Any) -> Any:
            return flight.GeneratorStream(schema, messages())

    with Server("grpc://127.0.0.1:0") as server:
        parent.send(server.port)
        server.wait()


FLIGHT = Side("Arrow Flight, 1.2 MB messages", flight_stream)
