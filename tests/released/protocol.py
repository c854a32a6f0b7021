"""Both ends of the protocol as a release knew them, made from its image."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessages
from probes import READ, call, channel_to
from stock import program, run


def buf(*arguments, **options):
    with tempfile.TemporaryDirectory() as home:
        return run(program("buf"), *arguments, env={"HOME": home}, **options)


@cache
def messages(release):
    """The classes, by their short names."""
    image = FileDescriptorSet.FromString((release / "protocol.binpb").read_bytes())
    return {name.rpartition(".")[2]: kind for name, kind in GetMessages(image.file).items()}


def first_batch(release, server, size):
    """The `Batch` message that a server sends to a client of that release."""
    own = messages(release)
    with channel_to(server) as channel:
        first, *_ = call(channel, READ, own["ReadRequest"](batch_size=size).SerializeToString())
    return own["ReadResponse"].FromString(first).batch


@contextmanager
def replaying(release, batch):
    """Gives the address of a server whose one dataset is this `Batch` message."""
    own = messages(release)
    dataset = {"name": "stored", "state": "DATASET_STATE_READY", "fingerprint": "stored"}
    description = own["DescribeResponse"](dataset={**dataset, "samples": batch.samples})
    responses = [own["ReadResponse"](batch=batch), own["ReadResponse"](end={"batches": 1})]
    methods = {
        "Describe": grpc.unary_unary_rpc_method_handler(lambda *_: description.SerializeToString()),
        "Read": grpc.unary_stream_rpc_method_handler(
            lambda *_: (response.SerializeToString() for response in responses)
        ),
    }
    service = grpc.method_handlers_generic_handler("shardfeed.v1.FeedService", methods)
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()
