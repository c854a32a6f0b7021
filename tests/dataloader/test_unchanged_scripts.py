"""Training scripts that do not import shardfeed, under `shardfeed run --patch`."""

import re
import subprocess
import sys

import pytest
from harness import COMMAND, ROOT, example_env
from models import SMOLLM2, downloaded
from stock import private_network

SCRIPTS = ROOT / "tests" / "frameworks" / "unchanged"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.fixture
def network():
    """torch's store listens on every interface, so there is to be only loopback."""
    with private_network() as made:
        yield made


@pytest.mark.parametrize(
    "name, ranks", [("accelerate", 2), ("transformers", 2), ("trl", 1), ("timm", 1)]
)
def test_it_survives_a_killed_worker_and_ends_with_the_same_weights(name, ranks, network, tmp_path):
    script = SCRIPTS / f"by_{name}.py"
    assert "shardfeed" not in script.read_text()
    arguments = [downloaded(SMOLLM2).parent] if name == "trl" else []
    command = [sys.executable, *(TORCHRUN if ranks > 1 else ()), script, *arguments]

    def run(*prefix, **variables):
        env = example_env() | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **variables}
        done = subprocess.run(
            [*network.prefix, *prefix, *command],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return re.findall(r"weights (\w{64})", done.stdout), done.stderr

    expected, _ = run()
    weights, log = run(COMMAND, "run", "--patch", "--", KILL_A_WORKER="1")
    assert weights == expected and len(weights) == ranks
    assert len(re.findall(r"RuntimeWarning: worker \d .* was killed by SIGKILL", log)) == ranks
