"""A real S3 server on loopback: SeaweedFS, with and without TLS."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pyarrow.fs
import pytest
from certificates import Authority
from harness import ROOT, reserved_port, wait_until

WEED = ROOT / ".venv" / "tools" / "bin" / "weed"
BUCKET, REGION = "data", "us-east-1"
KEY_ID, SECRET = "test-key-id", "test-secret-3f9a61c0"


def settings(port):
    """The variables that point a client at a store, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Seaweed:
    """A client of a running SeaweedFS, for filling it."""

    url = f"s3://{BUCKET}"

    def __init__(self, port, tls_port, authority):
        self.settings = settings(tls_port) | {
            "AWS_ENDPOINT_URL": f"https://127.0.0.1:{tls_port}",
            "AWS_CA_BUNDLE": str(authority.pem),
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            self._files = pyarrow.fs.S3FileSystem(
                access_key=KEY_ID,
                secret_key=SECRET,
                region=REGION,
                endpoint_override=f"http://127.0.0.1:{port}",
                allow_bucket_creation=True,
                allow_delayed_open=True,
                background_writes=False,
            )

    def put(self, key, data):
        with self._files.open_output_stream(f"{BUCKET}/{key}", compression=None) as stream:
            stream.write(data)

    def takes_writes(self):
        with suppress(OSError):
            self._files.create_dir(BUCKET)
            # Large enough to need a volume server.
            self.put("ready", bytes(100_000))
            return True


@contextmanager
def seaweed(folder):
    """Runs SeaweedFS with its files in `folder`. Skips where it is not installed."""
    if not WEED.exists():
        pytest.skip("SeaweedFS is not installed; `tests/tools seaweedfs` does that with micromamba")
    keys = {"accessKey": KEY_ID, "secretKey": SECRET}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    log, authority = folder / "weed.log", Authority(folder)
    own = authority.issue("weed")

    with ExitStack() as stack:
        parts = "master", "volume", "filer", "s3"
        names = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
        ports = {name: stack.enter_context(reserved_port()) for name in [*names, "s3.port.https"]}
        command = [
            *(WEED, "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
            *("-volume.max=32", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"-s3.cert.file={own.cert}", f"-s3.key.file={own.key}"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        output = stack.enter_context(log.open("wb"))
        # It would take further keys from AWS_* variables, and settings from the home folder.
        env = {"HOME": str(folder)}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        stack.enter_context(process)
        stack.callback(process.kill)

        def listens():
            assert process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        store = Seaweed(ports["s3.port"], ports["s3.port.https"], authority)
        wait_until(lambda: listens() and store.takes_writes(), f"SeaweedFS (see {log})")
        yield store
