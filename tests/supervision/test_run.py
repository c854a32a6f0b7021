"""`shardfeed run` and `shardfeed.run`."""

import io
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import shardfeed
from harness import COMMAND, SETS, assert_swept, cli, family, python_command, wait_gone, wait_until

TIME = r"\d{4}-\d\d-\d\dT[\d:.]+Z"


def family_command(folder):
    return [sys.executable, str(SETS / "family.py"), str(folder)]


def test_output_is_labelled_and_arguments_and_input_are_passed_as_they_are():
    words = ["a b", "$HOME", "*", "; echo no", "--index", ""]
    script = "import sys; print(sys.argv[1:]); print(input(), end='', file=sys.stderr)"
    done = cli("run", "--index", 3, "--", *python_command(script, *words), input="typed\n")
    assert re.fullmatch(rf"{TIME} \[3\]<stdout>: {re.escape(str(words))}\n", done.stdout)
    assert re.fullmatch(rf"{TIME} \[3\]<stderr>: typed\n", done.stderr)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -SEGV $$"], 139),
        (["sh", "-c", "kill -9 $$"], 137),
        (["no-such-program"], 127),
        (["/etc/passwd"], 126),
    ],
)
def test_the_exit_status_is_kept(command, status):
    done, errors = cli("run", "--", *command), io.StringIO()
    assert done.returncode == shardfeed.run(command, stderr=errors) == status
    assert (
        ("cannot run" in done.stderr)
        == ("cannot run" in errors.getvalue())
        == (status in (126, 127))
    )


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_signals_are_forwarded_even_if_they_were_ignored(spawn, how):
    script = """
        import signal, sys, time
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        signal.signal(int(sys.argv[1]), lambda number, _: sys.exit(number + 40))
        print("ready", flush=True)
        time.sleep(300)
    """
    ignoring = ["sh", "-c", 'trap "" INT TERM; exec "$@"', "sh"]
    process = spawn([*ignoring, COMMAND, "run", "--", *python_command(script, int(how))])
    assert "ready" in process.stdout.readline()
    process.send_signal(how)
    assert process.wait(30) == how + 40


@pytest.mark.parametrize("victim", ["run", "parent", "keeper"])
def test_everything_ends_when_it_or_its_parent_is_killed(spawn, tmp_path, victim):
    command = [COMMAND, "run", "--grace", "4s", "--", *family_command(tmp_path)]
    parent = spawn(["sh", "-c", '"$@"; exit $?', "sh", *command])
    pids = family(tmp_path)
    keeper = psutil.Process(pids["child"]).parent()
    run = keeper.ppid()
    since = time.monotonic()
    os.kill({"run": run, "parent": parent.pid, "keeper": keeper.pid}[victim], signal.SIGKILL)
    assert_swept(tmp_path, [], 4, since)
    wait_gone([run, keeper.pid])


def test_what_the_command_leaves_behind_is_gone_when_it_returns(tmp_path):
    script = '"$@" & cd "$0"; until ls daemon stubborn child; do sleep 0.05; done'
    done = cli(
        "run", "--grace", "0.5", "--", "sh", "-c", script, tmp_path, *family_command(tmp_path)
    )
    assert done.returncode == 0
    assert not any(map(psutil.pid_exists, family(tmp_path).values()))


@pytest.mark.parametrize("step", ["os.fork() and os._exit(0)", "os.fork() or time.sleep(300)"])
def test_processes_that_fork_during_the_sweep_are_caught(step):
    # They all hold the pipe, so it closes only when the last is gone. The count is a safety net.
    reading, writing = os.pipe()
    script = f"""
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
            for _ in range(20_000 if "_exit" in {step!r} else 200):
                {step}
                time.sleep(0.02 if "_exit" not in {step!r} else 0)
            os.write({writing}, b"outlived the sweep")
    """
    done = cli("run", "--grace", "0.3", "--", *python_command(script), pass_fds=[writing])
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert (done.returncode, pipe.read()) == (0, b"")


def test_it_ends_when_its_output_is_closed(spawn):
    process = spawn([COMMAND, "run", "--", "yes"])
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 143


class OnlyWrite:
    def __init__(self):
        self.text = ""

    def write(self, text):
        self.text += text


def test_a_string_goes_to_the_shell_and_a_list_does_not():
    out, err = OnlyWrite(), io.BytesIO()
    env = {"WORD": "één"}
    assert shardfeed.run('echo "$WORD${HOME-}"; printf no >&2; exit 4', env, out, err) == 4
    assert (out.text, err.getvalue()) == ("één\n", b"no")
    assert shardfeed.run(["echo", "$WORD"], stdout=(out := OnlyWrite()), index=2) == 0
    assert re.fullmatch(rf"{TIME} \[2\]<stdout>: \$WORD\n", out.text)


def test_the_default_streams_are_those_of_the_moment(capsys):
    shardfeed.run(python_command("print('語' * 100_000)"))
    assert capsys.readouterr().out == "語" * 100_000 + "\n"


def test_setting_the_event_ends_the_tree(background, tmp_path):
    event = threading.Event()
    running = background(shardfeed.run, family_command(tmp_path), event=event)
    pids = family(tmp_path)
    event.set()
    assert running.result(60) == 0
    assert not any(map(psutil.pid_exists, pids.values()))


def test_a_stream_that_raises_ends_the_command():
    class Broken:
        def write(self, text):
            self.pid = int(text)
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        shardfeed.run("echo $$; exec sleep 300", stdout=(broken := Broken()))
    assert not psutil.pid_exists(broken.pid)


def test_ctrl_c_reaches_the_command_and_then_the_caller(spawn):
    script = """
        import shardfeed
        try:
            shardfeed.run("trap 'echo saved; exit' INT; echo ready; while :; do sleep 0.05; done")
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = spawn(
        python_command(script), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.read() == "saved\ninterrupted\n"


def test_killing_the_caller_ends_the_tree_though_its_fork_lives_on(spawn, tmp_path):
    script = """
        import os, sys, threading, shardfeed
        threading.Thread(target=shardfeed.run, args=[sys.argv[1:]]).start()
        input()
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)
    """
    process = spawn(python_command(script, *family_command(tmp_path)), stdin=subprocess.PIPE)
    family(tmp_path)
    print(file=process.stdin, flush=True)
    wait_until(process.stdout.readline)
    since = time.monotonic()
    process.kill()
    assert_swept(tmp_path, [], 5, since)
