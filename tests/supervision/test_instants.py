"""Nothing is left and nothing hangs, at whatever instant a process is killed or stopped."""

import subprocess
import sys

import pytest
from harness import SETS


@pytest.mark.parametrize(
    ("owner", "harm", "instants"),
    [
        ("load_a_name", "kill", 12),
        ("load_an_object", "kill", 50),
        ("short_epochs", "kill", 30),
        ("serve", "kill", 16),
        ("load_an_object", "kill_keeper", 10),
        ("load_an_object", "stop_keeper", 8),
        ("load_a_name", "stop_keeper", 4),
        ("serve", "stop_pool_then_kill", 6),
        ("serve", "kill_then_stop_pool", 3),
        ("serve", "kill_then_stop_exiting_keeper", 3),
    ],
)
def test_nothing_is_left_and_nothing_hangs(tmp_path, owner, harm, instants):
    command = [sys.executable, SETS / "instants.py", owner, harm, str(instants), tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert done.stdout == f"nothing was left at {instants} instants\n"
