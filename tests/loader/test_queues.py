"""Shared queues: `queue=` on a server, and `DataQueue`."""

import itertools
import multiprocessing
import os
import queue
import signal
import subprocess

import faulty
import plain
import pytest
import shardfeed
from harness import descendants, flat, indices, python_command, wait_gone, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")
FORK = multiprocessing.get_context("fork")


@pytest.mark.parametrize("dataset", ["plain:Numbers", "streams:Stream"])
def test_consumers_of_one_name_share_each_epoch(serve, background, dataset):
    server = serve(dataset, length=300, width=1 << 15)
    consumers = [server.connect(batch_size=4, queue="jobs") for _ in range(3)]
    for _ in range(2):
        passes = [iter(consumer) for consumer in consumers]
        first = indices(map(next, passes))
        rest = [reading.result(60) for reading in [background(indices, own) for own in passes]]
        assert sorted(flat(first + flat(rest))) == list(range(300))
    assert indices(server.connect(batch_size=4, queue="jobs")) == []
    assert len(list(server.connect(batch_size=4, queue="other"))) == 75


def test_an_item_is_claimed_only_when_it_is_taken(serve):
    server = serve("plain:ten")
    idle, busy = server.connect(queue="q"), server.connect(queue="q")
    batches = iter(idle)
    assert indices([next(batches)]) == [[0]]
    with pytest.raises(shardfeed.Error, match="only between epochs"):
        idle.state_dict()
    assert flat(indices(busy)) == list(range(1, 10))
    assert list(batches) == []


def test_thousands_of_items_come_over_one_connection(serve):
    loader = serve("plain:Numbers", length=3000).connect(queue="q")
    assert flat(indices(loader)) == list(range(3000))


def test_a_queue_refuses_other_options_replicas_and_a_restart(serve):
    server = serve("plain:ten")
    batches = iter(server.connect(queue="q"))
    next(batches)
    with pytest.raises(ValueError, match="other consumers"):
        next(iter(server.connect(queue="q", batch_size=2)))
    with pytest.raises(ValueError, match="one address"):
        shardfeed.connect([server.address, server.address], queue="q")
    server.stop()
    server.start()
    with pytest.raises(shardfeed.Unavailable, match="restarted"):
        next(batches)


def test_every_waiting_consumer_hears_that_the_dataset_has_changed(serve, background, tmp_path):
    (tmp_path / "length").write_text("1000")
    server = serve("plain:sized_by", "--buffer", "16MiB", file=tmp_path / "length")
    passes = [iter(server.connect(queue="q")) for _ in range(3)]
    os.kill(template := server.template, signal.SIGSTOP)
    for pid in descendants(template):
        os.kill(pid, signal.SIGSTOP)
    readings = [background(next, own) for own in passes]
    wait_until(lambda: server.status()["datasets"][0]["trainers"])
    (tmp_path / "length").write_text("999")
    os.kill(template, signal.SIGKILL)
    assert {type(reading.exception(60)) for reading in readings} == {shardfeed.StateMismatch}


def frames():
    import pandas

    return [
        pandas.DataFrame({"id": number, "text": ["é"] * (1 + 37 * number)}) for number in range(100)
    ]


def consume(items, results, barrier):
    taken = [items.get()]
    barrier.wait(60)
    results.put([(int(frame["id"][0]), frame.shape) for frame in [*taken, *items]])


@pytest.mark.parametrize(("workers", "method"), [(0, "fork"), (2, "fork"), (2, "spawn")])
def test_three_processes_get_each_frame_exactly_once(workers, method):
    context = multiprocessing.get_context(method)
    results, barrier = context.SimpleQueue(), context.Barrier(3)
    with shardfeed.DataQueue(frames(), producer_num_workers=workers) as items:
        consumers = [
            context.Process(target=consume, args=(items, results, barrier)) for _ in range(3)
        ]
        for consumer in consumers:
            consumer.start()
        for consumer in consumers:
            consumer.join(120)
        assert [consumer.exitcode for consumer in consumers] == [0] * 3
        assert items.done()
    assert sorted(flat(results.get() for _ in range(3))) == [
        (n, (1 + 37 * n, 2)) for n in range(100)
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("repeat", [1, -1])
def test_an_owner_that_raises_exits_promptly_and_leaves_nothing(repeat, workers):
    make, data, left = shardfeed.DataQueue, frames(), FORK.SimpleQueue()

    def own():
        with make(data, repeat, producer_num_workers=workers) as items:
            items.get()
            left.put(descendants(os.getpid()))
            raise ValueError("the owner gives up")

    owner = FORK.Process(target=own)
    owner.start()
    pids = left.get()
    owner.join(10)
    assert owner.exitcode == 1
    assert len(pids) == (workers and workers + 2)
    wait_gone(pids, timeout=4)


def test_each_queue_draws_its_own_order_from_torch_and_repeats_as_asked():
    import torch

    def read(**options):
        with shardfeed.DataQueue(range(20), **options) as items:
            return list(itertools.islice(items, 100))

    torch.manual_seed(1)
    first, second = read(repeat=2), read(repeat=2)
    torch.manual_seed(1)
    assert read(repeat=2, producer_num_workers=2) == first != second
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20))
    assert first[:20] != first[20:]
    assert read(repeat=-1, shuffle=False) == [*range(20)] * 5
    assert read(repeat=0) == []


@pytest.mark.parametrize(("workers", "size"), [(0, 3), (2, 1), (2, 5)])
def test_no_more_is_made_ahead_than_the_size_allows(tmp_path, workers, size):
    log = tmp_path / "loaded"
    log.touch()
    options = {"producer_num_workers": workers, "queue_maxsize": size}
    with shardfeed.DataQueue(plain.Counted(log), -1, **options) as items:
        for taken in range(30):
            wait_until(lambda taken=taken: len(log.read_text().split()) >= taken + size)
            assert len(log.read_text().split()) == taken + size
            items.get()


def test_put_and_mark_as_done_work_from_another_process():
    items = shardfeed.DataQueue([], queue_maxsize=2)
    with pytest.raises(ValueError, match="activate"):
        iter(items)
    with pytest.raises(queue.Empty):
        items.get(block=False)

    def produce():
        items.put({"a": 1})
        items.put(None)
        with pytest.raises(queue.Full):
            items.put(3, timeout=0.01)
        items.mark_as_done()

    assert not items.done()
    producer = FORK.Process(target=produce)
    producer.start()
    producer.join(60)
    assert (producer.exitcode, items.done(), list(items)) == (0, True, [{"a": 1}, None])
    with pytest.raises(StopIteration):
        items.get()
    items.cleanup()


def test_a_worker_is_replaced_and_a_sample_that_always_crashes_reaches_the_consumers():
    dataset = faulty.Faulty({30: "segv"})
    with shardfeed.DataQueue(dataset, shuffle=False, producer_num_workers=2) as items:
        got = [items.get()["index"] for _ in range(10)]
        os.kill(items._store._source.workers[0].pid, signal.SIGKILL)
        with pytest.raises(shardfeed.WorkerDied, match="sample 30 "):
            got.extend(item["index"] for item in items)
    assert got == list(range(30))


def test_a_shortage_of_descriptors_in_the_owner_does_not_end_the_queue(spawn):
    script = """
        import os, pickle, resource, shardfeed, sys, time
        from shardfeed._local_socket import Link
        with shardfeed.DataQueue(range(50)) as items:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            for _ in range(2):
                if (child := os.fork()) == 0:
                    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                    Link.to(items._address)
                    os._exit(0)
                os.waitpid(child, 0)
            time.sleep(0.3)  # The length of the shortage.
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            print(len(list(pickle.loads(pickle.dumps(items)))))
    """
    assert spawn(python_command(script)).stdout.read() == "50\n"


def test_a_waiting_consumer_learns_that_the_owner_was_killed(spawn):
    script = """
        import os, shardfeed
        items = shardfeed.DataQueue([])
        if os.fork() == 0:
            print(items.done(), flush=True)
            try:
                items.get()
            except shardfeed.Unavailable as error:
                print(error, flush=True)
            os._exit(0)
        input()
    """
    owner = spawn(python_command(script), stdin=subprocess.PIPE)
    assert owner.stdout.readline() == "False\n"
    owner.kill()
    assert f"pid {owner.pid}, has gone" in owner.stdout.read()
