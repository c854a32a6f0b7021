"""Starting a pool from a trainer that has busy threads, or that may not use pidfds."""

import io
import textwrap

import pytest
import shardfeed
from harness import source

MULTIPLYING = """
    import os, sys, threading, warnings
    os.environ["OPENBLAS_NUM_THREADS"] = "2"
    import numpy, plain, psutil, shardfeed
    from harness import wait_until
    warnings.simplefilter("ignore")

    def multiply():
        matrix = numpy.ones((600, 600))
        while True:
            matrix @ matrix
            busy.set()

    def start_multiplying():
        threading.Thread(target=multiply, daemon=True).start()
        busy.wait()

    busy = threading.Event()
"""


def beside_a_matmul(script, text, *arguments):
    # OpenBLAS's exit handler could block as its fork handler does.
    whole = textwrap.dedent(MULTIPLYING) + textwrap.dedent(text) + "os._exit(0)"
    return script(whole, *arguments).communicate(timeout=120)[0]


@pytest.mark.parametrize("given", ["sys.argv[1]", "plain.Numbers()"])
def test_a_template_is_replaced_while_a_thread_multiplies_matrices(script, given):
    text = f"""
        loader = shardfeed.load({given}, workers=1, batch_size=50, output="numpy")
        start_multiplying()
        for _ in range(6):
            (worker,) = wait_until(lambda: loader.workers)
            psutil.Process(worker.pid).parent().kill()
            wait_until(lambda: worker not in loader.workers)
            print(sum(len(batch["index"]) for batch in loader), end=" ")
    """
    assert beside_a_matmul(script, text, source("plain:Numbers")) == "100 " * 6


def test_run_starts_while_a_thread_multiplies_matrices(script):
    text = """
        start_multiplying()
        print({shardfeed.run("exit 3") for _ in range(20)})
    """
    assert beside_a_matmul(script, text) == "{3}\n"


def test_a_command_may_have_a_larger_environment_than_a_socket_holds():
    env, output = {f"V{number}": "x" * 100_000 for number in range(6)}, io.StringIO()
    assert shardfeed.run('echo "${#V0} ${#V5}"', env, output) == 0
    assert output.getvalue() == "100000 100000\n"


@pytest.mark.parametrize("call", ["pidfd_open", "pidfd_send_signal"])
@pytest.mark.parametrize("given", ["sys.argv[2]", "plain.ten"])
def test_a_blocked_system_call_is_named_and_nothing_is_started(script, call, given):
    text = f"""
        import sys, plain, psutil, seccomp, shardfeed
        seccomp.block(sys.argv[1])
        try:
            shardfeed.load({given}, output="numpy")
        except shardfeed.DatasetError as error:
            print(error)
        print(psutil.Process().children(recursive=True))
    """
    output, _ = script(text, call, source("plain:ten")).communicate(timeout=60)
    assert output.endswith("\n[]\n")
    assert f"the system call {call} failed" in output
