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
from pyarrow import flight

from bench.consumer import Batch
from bench.feeds import Epochs, Opener, Side
from bench.peers import RECYCLING
from bench.workloads import Workload

# In a message, each as a column that is a view of the dataset's memory. For `large` that is 1.2 MB.
SAMPLES = 2


@contextmanager
def flight_stream(workload: Workload) -> Iterator[Opener]:
    """For a shuffled dataset of pairs of a tensor and a label, whose length the batch size divides.

    Every batch is joined in the same memory. `RECYCLING` makes it half as fast again, and with
    that, larger gRPC frames and windows gain nothing.
    """
    dataset, context = workload.build(), multiprocessing.get_context("fork")
    sample = dataset[0][0].numpy()
    images = np.empty((workload.batch_size, *sample.shape), sample.dtype)
    labels = np.empty(workload.batch_size, np.int64)

    def read(client: Any) -> Iterator[Batch]:
        batch = [torch.from_numpy(images), torch.from_numpy(labels)]
        rows, row = images.reshape(len(images), -1), 0
        for message in client.do_get(flight.Ticket(b"")):
            labels[row : row + SAMPLES] = np.frombuffer(message.app_metadata, np.int64)
            for column in message.data.columns:
                rows[row] = np.frombuffer(column.buffers()[1], sample.dtype)
                row += 1
            if row == len(rows):
                yield batch
                row = 0

    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(dataset, theirs))
    server.start()
    theirs.close()
    try:
        address = "127.0.0.1", ours.recv()
        yield lambda: Epochs(partial(read, flight.connect(address)))
    finally:
        server.kill()
        server.join()


def _serve(dataset: Any, parent: Connection) -> None:
    columns = [pa.array(dataset[index][0].numpy().reshape(-1)) for index in range(len(dataset))]
    labels = np.array([dataset[index][1] for index in range(len(dataset))], np.int64)
    schema = pa.schema([(str(place), columns[0].type) for place in range(SAMPLES)])

    def epoch() -> Iterator[tuple[Any, bytes]]:
        for keys in np.random.permutation(len(columns)).reshape(-1, SAMPLES):
            message = pa.record_batch([columns[key] for key in keys], schema=schema)
            yield message, labels[keys].tobytes()

    class Server(flight.FlightServerBase):  # type: ignore[misc]
        def do_get(self, context: Any, ticket: Any) -> Any:
            return flight.GeneratorStream(schema, epoch())

    with Server("grpc://127.0.0.1:0") as server:
        parent.send(server.port)
        server.wait()


FLIGHT = Side("Arrow Flight, 1.2 MB messages", flight_stream, environment=RECYCLING)
