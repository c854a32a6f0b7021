"""`shardfeed profile`, against real servers that are being read."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import grpc
import pytest
from harness import COMMAND, SETS, cli, digests, held_worker, source, wait_until
from pictures import write_folder
from slow_lines import line

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def read(spawn):
    """Keeps a server's workers busy."""
    return lambda server: spawn([COMMAND, "read", server.address, "--batch-size", "20"])


@pytest.fixture
def start_profile(spawn):
    def start(server, seconds=300):
        command = [COMMAND, "profile", server.address, "--seconds", str(seconds)]
        return spawn(command, stderr=subprocess.PIPE)

    return start


def profile(server, *flags, seconds=1):
    result = cli("profile", server.address, "--seconds", seconds, *flags)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return result.stdout


def shares(text):
    """The percentage of each row, by its file and line or by its stage."""
    found = {}
    for share, place in re.findall(r"^ *([\d.]+)% +[\d.]+  (\(.*\)|\S+)", text, re.MULTILINE):
        found[place] = found.get(place, 0) + float(share)
    return found


def profile_until(server, condition, *flags):
    """On a crowded machine, a worker may get no CPU for much of one profile."""
    return wait_until(lambda: condition(text := profile(server, *flags)) and text, "the profile")


def blames(place, share=70):
    """Of the time without handing over, which grows with the machine's load."""

    def holds(text):
        found = shares(text)
        working = 100 - found.get("(taking work and handing batches over)", 0)
        return 100 * found.get(place, 0) > share * working

    return holds


def workers(server):
    return [worker["pid"] for worker in server.status()["datasets"][0]["workers"]]


def is_sampled(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        names = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/comm")]
        return "shardfeed-prof\n" in names


@pytest.mark.parametrize(
    "kind", ["loop", "sleep", "call that keeps the lock", "call that frees the lock", "operator"]
)
def test_a_planted_slow_line_is_named(serve, read, kind):
    server = serve("slow_lines:Planted", kind=kind)
    read(server)
    text = profile_until(server, blames(line(kind)))
    assert re.match(r"Planted: 2 workers for [\d.]+ s, busy \d+% of the time, on a CPU \d+%", text)


def test_time_in_a_library_counts_for_the_line_that_calls_it(serve, read):
    server = serve("slow_lines:Planted", kind="library")
    read(server)
    text = profile_until(server, blames(line("library")))
    assert re.search(rf"{line('library')} in work\n +[\d.]+% inside threading.py in wait\n", text)


def test_a_long_call_is_not_blamed_for_what_follows_it(serve, read):
    server = serve("slow_lines:Uneven", kind=None)
    read(server)
    first, second = blames(line("first half"), 44), blames(line("second half"), 44)
    profile_until(server, lambda text: first(text) and second(text))


def test_the_lanes_of_an_iterable_dataset_are_profiled(serve, read):
    server = serve("slow_lines:Lanes")
    assert "no trainer is reading it" in profile(server, seconds=0.1)
    read(server)
    profile_until(server, blames(line("sleep")))


def test_a_source_without_python_is_profiled_by_stage(start_server, spawn, tmp_path):
    write_folder(tmp_path / "photos")
    server = start_server(tmp_path / "photos", "--workers", 1, "--image", '{"size": 600}')
    again = 'while "$0" read "$1" --batch-size 2 --reconnect-timeout 1 >/dev/null; do :; done'
    spawn(["sh", "-c", again, COMMAND, server.address])
    profile_until(server, blames("(decoding and resizing images)", 50))


def test_idle_workers_are_called_so_and_give_no_graph(serve, tmp_path):
    result = cli("profile", serve("plain:ten").address, "--seconds", 0.2, "--svg", tmp_path / "svg")
    assert "busy 0% of the time" in result.stdout and "The workers were idle" in result.stdout
    assert result.returncode == 1 and "no worker was busy" in result.stderr
    assert not (tmp_path / "svg").exists()


def test_a_sample_that_began_earlier_shows_as_not_sampled(serve, read, tmp_path):
    server = serve("plain:Gated", "--workers", 1, folder=tmp_path, at=0)
    read(server)
    held_worker(tmp_path)
    text = profile(server)
    assert shares(text) == {"(not sampled)": 100} and "raise --seconds" in text


def test_names_stay_text_in_the_table_and_the_graph(serve, read, tmp_path):
    server = serve("slow_lines:Marked", kind=None)
    read(server)
    profile_until(server, lambda text: "<script>" in text)
    text = profile_until(server, lambda text: "<script>" in text, "--svg", tmp_path / "flames.svg")
    place = '/&"\\x1b[2J .py:' + line("sleep").rpartition(":")[2]
    assert f"{place} in <script>a;b</script>" in text

    graph = ElementTree.parse(tmp_path / "flames.svg")
    titles = [title.text for title in graph.iter(f"{SVG}title")]
    assert any(title.startswith(f"<script>a,b</script> ({place})") for title in titles)
    assert not any("a,b" in script.text for script in graph.iter(f"{SVG}script"))


def test_batches_are_the_same_under_profiling(serve, start_profile):
    server = serve("slow_lines:Sensitive", length=600)
    with server.connect(batch_size=10, shuffle=True) as loader:
        expected = digests(loader)
    start_profile(server)

    def compare():
        sampled = all(map(is_sampled, workers(server)))
        with server.connect(batch_size=10, shuffle=True) as loader:
            assert digests(loader) == expected
        return sampled

    wait_until(compare, "an epoch that is sampled from its start")
    assert server.status()["datasets"][0]["deaths"] == 0


def test_nothing_is_left_of_a_profile_whose_caller_is_killed(serve, start_profile):
    server = serve("slow_lines:Intervals", "--workers", 1, kind=None)
    [worker] = workers(server)

    def interval():
        with server.connect(batch_size=1) as loader:
            return next(iter(loader))[0]

    usual = interval()
    assert not is_sampled(worker)
    caller = start_profile(server)
    wait_until(lambda: interval() < usual and is_sampled(worker), "the sampler")
    caller.kill()
    wait_until(lambda: not is_sampled(worker), "the sampler's end")
    wait_until(lambda: interval() == usual, "the usual switch interval")


def test_profiles_overlap_up_to_a_limit(serve, read, start_profile):
    server = serve("slow_lines:Planted", kind="sleep")
    read(server)
    callers = [start_profile(server)]
    wait_until(lambda: all(map(is_sampled, workers(server))), "the samplers")
    profile_until(server, blames(line("sleep")))

    callers += [start_profile(server) for _ in range(16)]
    [refused] = wait_until(lambda: [it for it in callers if it.poll() is not None], "a refusal")
    assert "16 profiles already" in refused.stderr.read()
    callers.remove(refused)
    assert server.stop() == 0
    for caller in callers:
        assert caller.wait(60) == 1 and "cannot get a profile" in caller.stderr.read()


@pytest.mark.parametrize(("how", "words"), [("crash", "SIGSEGV"), ("deadlock", "was deadlocked")])
def test_a_death_under_profiling_has_its_own_stack(
    serve, read, start_profile, tmp_path, how, words
):
    server = serve("slow_lines:Ending", "--workers", 1, "--start", "fork", folder=tmp_path, how=how)
    [worker] = workers(server)
    read(server)
    caller = start_profile(server)
    wait_until(lambda: is_sampled(worker), "the sampler")
    (tmp_path / "end").touch()
    [death] = wait_until(lambda: server.status()["datasets"][0]["recent_deaths"], "the death")
    assert words in death["message"]
    number = line(how).rpartition(":")[2]
    assert death["stack"].startswith(f'File "{SETS}/slow_lines.py", line {number}, in __getitem__')
    wait_until(lambda: any(map(is_sampled, workers(server))), "the next worker's sampler")
    assert caller.poll() is None


def test_a_worker_that_is_killed_meanwhile_still_counts(serve, read, start_profile):
    server = serve("slow_lines:Planted", "--workers", 1, "--retries", 100, kind="sleep")
    read(server)

    def counts_both():
        [worker] = wait_until(lambda: workers(server))
        wait_until(lambda: not is_sampled(worker))
        caller = start_profile(server, seconds=3)
        wait_until(lambda: is_sampled(worker) or caller.poll() is not None)
        with suppress(subprocess.TimeoutExpired):
            caller.wait(1.5)
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: worker not in workers(server))
        text, errors = caller.communicate(timeout=60)
        assert caller.returncode == 0, errors
        # Neither of the two workers was there for this long.
        return any(float(it) > 2.2 for it in re.findall(rf"([\d.]+)  {line('sleep')} ", text))

    wait_until(counts_both, "a profile of both workers")


@pytest.mark.parametrize("action", ["FAIL", "KILL"])
def test_it_works_where_seccomp_blocks_tracing_and_scheduling(start_server, read, action):
    calls = "ptrace", "process_vm_readv", "perf_event_open", "sched_setattr"
    prefix = [sys.executable, SETS / "seccomp.py", action, ",".join(calls)]
    server = start_server(source("slow_lines:Lanes"), prefix=prefix)
    read(server)
    profile_until(server, blames(line("sleep")))
    assert server.status()["datasets"][0]["deaths"] == 0


def test_a_wrong_request_is_refused(start_server, tmp_path):
    (tmp_path / "token").write_text("a-token-for-profiles")
    token = "--token-file", tmp_path / "token"
    server = start_server(source("plain:ten"), f"broken={source('plain:absent')}", *token)
    for arguments, words in [
        (("ten",), "refuses this client"),
        (("ten", *token, "--seconds", 301), "0.1 to 300 seconds, not 301"),
        (("ten", *token, "--seconds", 0), "0.1 to 300 seconds, not 0"),
        (("other", *token), 'there is no dataset "other"'),
        (("broken", *token), "cannot be served"),
        (token, "name one of this server's datasets"),
    ]:
        result = cli("profile", server.address, *arguments)
        assert result.returncode == 1 and words in result.stderr
    assert profile(server, "ten", *token, seconds=0.1).startswith("ten: ")


def test_an_old_server_is_to_be_upgraded():
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            result = cli("profile", f"127.0.0.1:{port}")
        finally:
            server.stop(None).wait()
    assert result.returncode == 1 and "upgrade shardfeed on that server" in result.stderr
