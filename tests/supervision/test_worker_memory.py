"""Workers that use too much memory."""

import json
import os
import signal

import pytest
import shardfeed
from harness import digests, held_worker, in_mount_namespace, read_until, source, wait_until


def test_running_out_of_memory_reads_differently_from_a_kill(cgroup, start_server):
    folder = cgroup("memory")
    (folder / "memory.limit_in_bytes").write_text(str(400 << 20))
    (folder / "memory.swappiness").write_text("0")
    enter = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', folder]
    args = json.dumps({"faults": {5: "hog"}})
    server = start_server(source("faulty:Faulty"), "--args", args, "--workers", 2, prefix=enter)
    loader = server.connect(batch_size=2)
    _, death = read_until(shardfeed.WorkerDied, loader)
    assert (death.sample, death.signal, death.out_of_memory) == (5, 9, True)
    assert "ran out of memory" in str(death)
    assert "400.0 MiB" in death.hint
    assert [earlier.out_of_memory for earlier in loader.failures] == [True, True]
    assert server.status()["buffer_limit_bytes"] == 100 << 20

    os.kill(wait_until(lambda: loader.workers)[0].pid, signal.SIGKILL)
    killed = wait_until(lambda: loader.failures[2:])[0]
    assert (killed.signal, killed.out_of_memory) == (9, False)
    assert "some process sent the signal" in killed.hint


@pytest.fixture
def under_version_2(start_server, tmp_path):
    """Serves a gated dataset with a folder of ours in place of the cgroup file system."""
    files = tmp_path / "cgroup"
    files.mkdir()

    def write(name, text):
        (files / "draft").write_text(text)
        (files / "draft").rename(files / name)

    def start(group):
        write("cgroup.controllers", "memory\n")
        write("memory.max", f"{32 << 20}\n")
        write("memory.events", "oom 4\noom_kill 4\n")
        write("memory.stat", "anon 0\nshmem 0\n")
        write("memory.oom.group", f"{group}\n")
        prefix = in_mount_namespace(f"mount --bind {files} /sys/fs/cgroup")
        args = json.dumps({"folder": str(tmp_path), "at": 0, "length": 1})
        server = start_server(source("plain:Gated"), "--args", args, "--workers", 1, prefix=prefix)
        return server.connect(), write

    return start


def test_a_kill_that_cgroup_version_2_counted_explains_one_death(
    under_version_2, background, tmp_path
):
    loader, write = under_version_2(group=0)
    reading = background(list, loader)
    worker = held_worker(tmp_path)
    write("memory.events", "oom 5\noom_kill 5\n")
    os.kill(worker, signal.SIGKILL)
    os.kill(held_worker(tmp_path), signal.SIGKILL)
    held_worker(tmp_path)
    (tmp_path / "open").touch()
    reading.result(60)
    assert [death.out_of_memory for death in loader.failures] == [True, False]


def test_a_worker_is_killed_before_the_kernel_would_kill_the_container(
    under_version_2, background, tmp_path
):
    loader, write = under_version_2(group=1)
    reading = background(list, loader)
    worker = held_worker(tmp_path)
    write("memory.stat", f"anon {20 << 20}\nfile 0\nshmem {11 << 20}\n")
    death = wait_until(lambda: loader.failures)[0]
    write("memory.stat", "anon 0\nshmem 0\n")
    (tmp_path / "open").touch()
    assert (death.pid, death.sample, death.out_of_memory) == (worker, 0, True)
    assert len(reading.result(60)) == 1


@pytest.mark.parametrize("dataset", ["growing:Leaky", "growing:ManyObjects"])
def test_a_growing_worker_is_recycled_and_nothing_is_lost(serve, dataset):
    server = serve(dataset, "--worker-memory", "24MiB", length=1000, delay=0.002)
    loader = server.connect(batch_size=4)
    before = set(loader.workers)
    assert digests(loader) == digests(serve("plain:Numbers", length=1000).connect(batch_size=4))
    assert before.isdisjoint(loader.workers)
    server.wait_logged("recycling worker")
    assert loader.failures == []


def test_shared_arrays_and_batch_buffers_do_not_count(serve):
    loader = serve("growing:SharedArray", "--worker-memory", "24MiB").connect(batch_size=25)
    before = loader.workers
    assert [int(batch.sum()) for batch in loader] == [50 << 20] * 4
    assert loader.workers == before


def test_a_limit_below_a_fresh_worker_is_an_error(serve):
    server = serve("plain:Numbers", "--worker-memory", "10KB")
    with pytest.raises(shardfeed.DatasetError, match=r"worker_memory is .* a fresh worker takes"):
        server.connect()


def test_a_limit_that_the_first_batch_passes_is_an_error_too(serve):
    loader = serve("growing:Leaky", "--worker-memory", "16MiB", length=10**5).connect(
        batch_size=100
    )
    with pytest.raises(shardfeed.DatasetError, match="after its first shard"):
        list(loader)
