"""A queue's consumers die. That is logged and counted, and with `ack` nothing is lost."""

import itertools
import random
import signal
import textwrap

import pytest
import shardfeed
from harness import flat, indices, python_command, wait_until
from probes import ADMIN, metric

CONSUMER = """
    import os, sys, time, shardfeed

    address, ack, results, poison = sys.argv[1:]
    options = {"batch_size": 2, "queue": "q", "ack": ack == "True", "output": "numpy"}
    with shardfeed.connect(address, **options) as loader:
        for batch in loader:
            print(flush=True)
            time.sleep(0.02)
            if int(poison) in batch["index"]:
                os.abort()
            with open(results, "a") as file:
                file.write("".join(f"{index}\\n" for index in batch["index"]))
"""
QUEUE = {"batch_size": 2, "queue": "q", "ack": True}


@pytest.fixture
def consumer(spawn, tmp_path):
    def start(server, ack, poison=-1):
        return spawn(python_command(CONSUMER, server.address, ack, tmp_path / "results", poison))

    return start


def results(folder):
    return [*map(int, (folder / "results").read_text().split())]


@pytest.mark.parametrize("dataset", ["plain:Numbers", "streams:Stream"])
def test_consumers_that_are_killed_at_random_lose_no_batch(serve, consumer, tmp_path, dataset):
    server = serve(dataset, "--retries", 20, *ADMIN, length=600)
    consumers, chance = [consumer(server, True) for _ in range(3)], random.Random(0)
    for _ in range(12):
        victim = consumers.pop(chance.randrange(3))
        for _ in range(chance.randint(1, 3)):
            victim.stdout.readline()
        victim.kill()
        consumers.append(consumer(server, True))
    assert [one.wait(120) for one in consumers] == [0] * 3
    done = results(tmp_path)
    assert set(done) == set(range(600))
    redelivered = metric(server, "queue_redelivered_batches_total")
    assert 1 <= redelivered <= 12 and len(done) <= 600 + 2 * redelivered
    assert metric(server, "queue_lost_batches_total") == 0


def test_without_ack_a_lost_batch_is_logged_and_counted(serve, consumer, tmp_path):
    server = serve("plain:Numbers", *ADMIN, length=20)
    assert consumer(server, False, poison=7).wait(60) == -signal.SIGABRT
    assert consumer(server, False).wait(60) == 0
    assert results(tmp_path) == [*range(6), *range(8, 20)]
    server.wait_logged("without finishing batch 3 (samples 6, 7); it may be lost")
    assert metric(server, "queue_lost_batches_total") == 1


def test_a_batch_that_keeps_killing_consumers_is_an_error_once_the_rest_is_done(serve, consumer):
    server = serve("plain:Numbers", "--retries", 1, *ADMIN, length=20)
    for deaths in 1, 2:
        assert consumer(server, True, poison=1).wait(60) == -signal.SIGABRT
        wait_until(lambda deaths=deaths: server.log.count("without finishing") == deaths)
    got, error = [], r"done except for 1 of its batches, .*: batch 0 \(samples 0, 1\)"
    with pytest.raises(shardfeed.SampleError, match=error), pytest.warns(match="so it is given up"):
        got.extend(server.connect(**QUEUE))
    assert flat(indices(got)) == list(range(2, 20))
    with pytest.raises(shardfeed.SampleError, match=error):
        list(server.connect(**QUEUE))
    assert metric(server, "queue_lost_batches_total") == 1


def by_close(loader):
    loader.close()


def by_with(loader):
    with loader:
        pass


def by_exception_in_with(loader):
    with pytest.raises(KeyError), loader:
        raise KeyError


def by_close_in_finally(loader):
    with pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            loader.close()


@pytest.mark.parametrize(
    ("end", "confirms"),
    [
        (by_close, True),
        (by_with, True),
        (by_exception_in_with, False),
        (by_close_in_finally, False),
    ],
)
def test_only_a_clean_close_confirms_the_last_batch(serve, end, confirms):
    server = serve("plain:ten")
    loader = server.connect(**QUEUE)
    assert indices(itertools.islice(loader, 2)) == [[0, 1], [2, 3]]
    end(loader)
    assert sorted(flat(indices(server.connect(**QUEUE)))) == list(range(4 if confirms else 2, 10))


FAILING = """
    import atexit, sys, shardfeed

    loader = shardfeed.connect(sys.argv[1], batch_size=2, queue="q", ack=True, output="numpy")

    def work(batches, failing=None):
        for number, batch in enumerate(batches):
            if number == failing:
                raise MemoryError
            print(*batch["index"])
"""


@pytest.mark.parametrize(
    "program",
    [
        "atexit.register(loader.close); work(batches := iter(loader), 2)",
        "try: work(loader, 2)\nexcept MemoryError: pass\nfinally: loader.close()",
        "try: work(loader, 2)\nexcept MemoryError: work(loader)",
        "next(iter(loader)); work(loader)",
    ],
    ids=["close at exit", "close after the handler", "second loop", "look at the first batch"],
)
def test_a_batch_that_a_program_has_left_unfinished_comes_again(serve, spawn, program):
    server = serve("plain:ten")
    first = spawn(python_command(textwrap.dedent(FAILING) + program, server.address))
    done = [*map(int, first.communicate(timeout=60)[0].split())]
    assert done
    assert sorted(done + flat(indices(server.connect(**QUEUE)))) == list(range(10))


@pytest.mark.parametrize("ack", [True, False])
def test_consumers_whose_batches_hold_every_call_go_on(serve, ack):
    server = serve("plain:ten", "--max-calls", 2, *ADMIN)
    loaders = [server.connect(**QUEUE | {"ack": ack}) for _ in range(2)]
    passes = [*map(iter, loaders)]
    assert flat(indices(next(batches) for batches in passes * 2)) == list(range(8))
    assert metric(server, "queue_lost_batches_total") == 0


def test_the_queue_ends_only_when_every_batch_is_settled(serve, background):
    server = serve("plain:ten", *ADMIN)
    next(holding := iter(holder := server.connect(**QUEUE)))
    other = iter(server.connect(**QUEUE))
    assert flat(indices(itertools.islice(other, 4))) == list(range(2, 10))
    rest = background(list, other)
    wait_until(lambda: metric(server, "trainer_wait_seconds_total") > 1, "the other to wait")
    assert not rest.done()
    del holding, holder
    assert indices(rest.result(60)) == [[0, 1]]


def test_ack_needs_a_queue_whose_consumers_all_ask_for_it(serve):
    server = serve("plain:ten")
    with pytest.raises(ValueError, match="ack=True is for a queue"):
        server.connect(ack=True)
    next(iter(server.connect(**QUEUE)))
    with pytest.raises(ValueError, match=r"other consumers have another .* ack"):
        next(iter(server.connect(**QUEUE | {"ack": False})))
