"""Reads an epoch from a shardfeed server with stock grpcio. Run ./generate first.

`shardfeed.v1` is the generated stubs: the shardfeed package need not be installed.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import grpc
import numpy as np
from grpc_status import rpc_status
from payload import decode
from shardfeed.v1.failure_pb2 import WorkerDied
from shardfeed.v1.service_pb2 import Batch, ReadRequest, ReadResponse
from shardfeed.v1.service_pb2_grpc import FeedServiceStub


def read(channel: grpc.Channel, dataset: str, batch_size: int) -> Iterable[ReadResponse]:
    """Asks for one epoch, in the dataset's own order."""
    request = ReadRequest(dataset=dataset, batch_size=batch_size)
    responses: Iterable[ReadResponse] = FeedServiceStub(channel).Read(request)
    return responses


def batches(responses: Iterable[ReadResponse]) -> Iterator[Any]:
    """Joins the responses into batches. A read that fails raises `grpc.RpcError`."""
    head, payload = Batch(), bytearray()
    for response in responses:
        match response.WhichOneof("kind"):
            case "batch":
                # This drops an unfinished batch, which the server has taken back to send again.
                head, payload = response.batch, bytearray(response.batch.data)
            case "chunk":
                payload += response.chunk
            case "end":
                return
            case _:
                continue
        # A batch whose samples were all skipped has no payload.
        if head.samples and len(payload) == head.size:
            yield decode(payload, head.layout_offset)
    raise EOFError("the stream was cut short")


def death_in(error: grpc.RpcError) -> WorkerDied | None:
    """The death that ended a read, if that is what did."""
    status, death = rpc_status.from_call(error), WorkerDied()
    if status is not None and any(detail.Unpack(death) for detail in status.details):
        return death
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the batches of one epoch.")
    parser.add_argument("address")
    parser.add_argument("dataset")
    parser.add_argument("batch_size", type=int)
    options = parser.parse_args()

    np.set_printoptions(override_repr=lambda array: f"{array.dtype}{list(array.shape)}")
    with grpc.insecure_channel(options.address) as channel:
        try:
            for batch in batches(read(channel, options.dataset, options.batch_size)):
                print(batch)
        except grpc.RpcError as error:
            if death := death_in(error):
                sys.exit(f"{death.message}\n{death.stack}".strip())
            sys.exit(f"{error.code().name}: {error.details()}")


if __name__ == "__main__":
    main()
