"""Large batches, small buffers, and trainers that stop reading."""

import json
import signal
import time

import psutil
from harness import digests, in_mount_namespace, python_command, source, wait_until


def assert_whole(batch):
    for index, row in zip(batch["index"], batch["data"], strict=True):
        assert row.min() == row.max() == index % 251


def test_batches_of_100_mb_need_no_dev_shm(start_server):
    prefix = in_mount_namespace("mount -t tmpfs -o ro,size=4k none /dev/shm")
    args = json.dumps({"length": 40, "width": 10**7})
    loader = start_server(source("plain:Numbers"), "--args", args, prefix=prefix).connect(
        batch_size=10
    )
    assert len([assert_whole(batch) for batch in loader]) == 4


def test_a_batch_over_2_gib_arrives(serve):
    server = serve("plain:Numbers", "--workers", 1, length=9, width=256 << 20)
    (batch,) = server.connect(batch_size=9)
    assert batch["data"].nbytes > 2**31
    assert_whole(batch)


def test_batches_larger_than_the_buffer_pass_for_every_trainer(serve, background):
    server = serve("plain:Numbers", "--buffer", "1MB", length=48, width=1 << 20)
    readings = [background(digests, server.connect(batch_size=size)) for size in (8, 8, 1)]
    results = [reading.result(120) for reading in readings]
    assert results[0] == results[1]
    assert [len(result) for result in results] == [6, 6, 48]


def test_a_stalled_trainer_gives_up_its_batch_and_gets_it_again(serve):
    # A batch is more than the connection's window holds, so the first trainer stalls in mid-batch.
    server = serve("plain:Numbers", "--buffer", "50MB", length=48, width=5 << 20)
    stalled = iter(server.connect(batch_size=8))
    got = digests([next(stalled)])
    wait_until(lambda: server.status()["datasets"][0]["trainers"][0]["batches_sent"] == 3)
    assert digests(server.connect(batch_size=8)) == got + digests(stalled)


def test_kept_batches_stay_right_and_can_be_written(serve):
    loader = serve("plain:Numbers", length=400, width=100_000).connect(batch_size=4)
    kept = []
    for step, batch in enumerate(loader):
        assert_whole(batch)
        assert batch["data"].ctypes.data % 64 == 0
        assert batch["index"].base is None
        if step % 10:
            batch["data"][:] = 255
        else:
            kept.append(batch)
    loader.close()
    assert len([assert_whole(batch) for batch in kept]) == 10


def test_a_paused_and_a_vanished_trainer_hold_up_nobody_and_memory_stays_flat(serve, spawn):
    server = serve("plain:Numbers", "--buffer", "32MiB", length=200, width=512 << 10)
    expected = digests(server.connect(batch_size=2))
    paused = iter(server.connect(batch_size=2))
    got = digests([next(paused)])
    script = """
        import shardfeed, sys, time
        batches = iter(shardfeed.connect(sys.argv[1], batch_size=2, output="numpy"))
        print(next(batches)["index"], flush=True)
        time.sleep(300)
    """
    vanishing = spawn(python_command(script, server.address))
    vanishing.stdout.readline()
    # Its socket stays open and it answers nothing, as when its machine loses power.
    vanishing.send_signal(signal.SIGSTOP)

    other, coordinator = server.connect(batch_size=2), psutil.Process(server.pid)
    sizes, minute = [], time.monotonic() + 60
    while time.monotonic() < minute:
        other.set_epoch(0)
        for step, batch in enumerate(other):
            assert digests([batch]) == [expected[step]]
            time.sleep(0.05)  # A training step.
        assert server.status()["buffer_bytes"] <= 32 << 20
        sizes.append(coordinator.memory_info().rss)

    assert max(sizes) - min(sizes) < 48 << 20
    wait_until(
        lambda: len(server.status()["datasets"][0]["trainers"]) == 1, "the vanished one to go"
    )
    assert got + digests(paused) == expected
    wait_until(lambda: server.status()["buffer_bytes"] == 0)
