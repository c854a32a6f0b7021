"""Asks a server as an operator's tools do: on its admin port, and with a stock gRPC client."""

import http.client
import re
import subprocess
import tempfile
from contextlib import closing
from functools import cache

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessages
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_tools import protoc
from harness import ROOT, wait_until

ADMIN = ("--admin", "127.0.0.1:0")
DESCRIBE, READ, STATUS = (f"/shardfeed.v1.FeedService/{m}" for m in ("Describe", "Read", "Status"))


def admin_address(server):
    """From the log, which has it before any dataset is built."""
    return wait_until(lambda: re.findall(r"admin on ([\d.:]+)", server.log), "the admin port")[-1]


def get(server, path):
    """The status and the body of a page of the admin port."""
    with closing(http.client.HTTPConnection(admin_address(server), timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics(server):
    """Reads them once. Gives a function that sums those of a name which have the given labels."""
    status, page = get(server, "/metrics")
    assert status == 200

    def total(name, **labels):
        assert f"# TYPE shardfeed_{name} " in page
        samples = re.findall(rf"^shardfeed_{name}(\{{.*\}})? (\S+)$", page, re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for own, value in samples if all(one in own for one in wanted))

    return total


def metric(server, name, **labels):
    return metrics(server)(name, **labels)


def channel_to(server, tls_ca=None, tls_cert=None, tls_key=None):
    """With a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    if tls_ca is None:
        return grpc.insecure_channel(server.address, options)
    pems = [path and path.read_bytes() for path in (tls_ca, tls_key, tls_cert)]
    return grpc.secure_channel(server.address, grpc.ssl_channel_credentials(*pems), options)


def is_serving(channel, dataset=""):
    answer = HealthStub(channel).Check(HealthCheckRequest(service=dataset), timeout=60)
    return answer.status == HealthCheckResponse.SERVING


@cache
def _messages():
    with tempfile.NamedTemporaryFile() as file:
        flags = [f"-I{ROOT}/proto", "--include_imports", f"--descriptor_set_out={file.name}"]
        assert protoc.main(["protoc", *flags, "shardfeed/v1/service.proto"]) == 0
        return GetMessages(FileDescriptorSet.FromString(file.read()).file)


def read_request(**fields):
    return _messages()["shardfeed.v1.ReadRequest"](**fields).SerializeToString()


def call(channel, method, request=b"", **headers):
    """Of any kind of method, in bytes."""
    return channel.unary_stream(method)(request, metadata=[*headers.items()], timeout=120)


def outcome(responses):
    """The name of the status that refuses a call, or "OK" once it has given a response."""
    try:
        next(responses)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def in_namespaces(*flags):
    """A command prefix that passes these flags to `unshare`. Skips where it cannot."""
    prefix = ["unshare", "--map-root-user", *flags]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip(f"unshare {' '.join(flags)} is not allowed here")
    return prefix


def after_shell(script):
    """A command prefix that first runs `script` in the same process."""
    return ["sh", "-ec", f'{script}; exec "$@"', "sh"]
