"""What a server holds for queues and iterations that nobody reads."""

import itertools

import pytest
import shardfeed
from harness import descendants, flat, indices, wait_until


def test_abandoned_queues_give_up_their_workers_and_batches_and_lose_nothing(serve):
    lanes = serve("streams:splitting", "--lanes", 4, length=400, width=1 << 12)
    indexed = serve("plain:Numbers", length=400, width=1 << 15)
    lanes.connect().close()
    wait_until(lambda: len(descendants(lanes.pid)) == 2, "only the keeper and the template")
    taken = {}
    for server, name in itertools.product([lanes, indexed], "abc"):
        with server.connect(batch_size=4, queue=name) as loader:
            taken[server, name] = list(itertools.islice(loader, 5))
    assert len(descendants(lanes.pid)) == 2 + 3 * 4

    wait_until(lambda: len(descendants(lanes.pid)) == 2, "the lanes' workers to go")
    for server in [lanes, indexed]:
        wait_until(lambda server=server: server.status()["buffer_bytes"] == 0, "the batches to go")
        rest = list(server.connect(batch_size=4, queue="b"))
        assert sorted(flat(indices(taken[server, "b"] + rest))) == list(range(400))


def test_lane_workers_are_bounded_and_idle_readers_make_room(serve):
    server = serve("streams:Stream", "--lanes", 1, "--buffer", "8MiB", length=None, width=1 << 14)
    queues = [iter(server.connect(queue=str(number))) for number in range(64)]
    for batches in queues:
        next(batches)
    # It waits for the first of them to have been idle for a while.
    assert indices([next(iter(server.connect(queue="one more")))]) == [[0]]
    assert len(server.status()["datasets"][0]["trainers"]) == 64
    assert indices([next(queues[0])]) == [[1]]


def test_a_read_beyond_the_bound_is_told_why(serve):
    server = serve(
        "streams:splitting", "--lanes", 33, "--buffer", "8MiB", length=1 << 40, width=1 << 14
    )
    busy = [iter(server.connect(queue=name)) for name in "ab"]
    for batches in busy * 2:
        next(batches)
    with pytest.raises(shardfeed.Unavailable, match="using all of its 66 lane workers"):
        next(iter(server.connect(seed=1, reconnect_timeout=0)))
