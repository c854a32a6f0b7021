"""Iterable datasets, served and embedded."""

import itertools
import os
import signal
import time

import pytest
import shardfeed
import streams
from harness import digests, flat, held_worker, indices, read_until, wait_until


@pytest.fixture(params=["served", "load", "DataLoader"])
def open_stream(request, serve):
    """Opens a dataset of sets/streams.py in batches of 4, in one lane."""

    def open_(name, **args):
        if request.param == "served":
            return serve(f"streams:{name}", "--lanes", 1, **args).connect(batch_size=4)
        dataset = getattr(streams, name)(**args)
        if request.param == "load":
            return shardfeed.load(dataset, batch_size=4, lanes=1, output="numpy")
        import torch

        seeded = torch.Generator().manual_seed(0)
        return shardfeed.DataLoader(dataset, batch_size=4, num_workers=1, generator=seeded)

    return open_


def read_through_a_kill(loader, folder, background):
    reading = background(list, loader)
    os.kill(held_worker(folder), signal.SIGKILL)
    # A death that has ended the pass is no longer listed as survived.
    wait_until(lambda: loader.failures or reading.done())
    (folder / "open").touch()
    return reading.result(60)


@pytest.mark.parametrize(("name", "first_again"), [("Stream", 0), ("Stateful", 12)])
def test_a_lost_lane_is_replayed_or_restored(open_stream, background, tmp_path, name, first_again):
    log = tmp_path / "loaded"
    loader = open_stream(name, folder=tmp_path, at=14, log=log, width=1 << 17)
    got = read_through_a_kill(loader, tmp_path, background)
    assert list(map(int, log.read_text().split())) == [*range(14), *range(first_again, 23)]
    assert flat(indices(got)) == list(range(23))
    assert digests(got) == digests(open_stream(name, width=1 << 17))
    assert [(death.sample, death.signal) for death in loader.failures] == [(14, 9)]


def test_a_dataset_that_does_not_repeat_itself_is_found_out(open_stream, background, tmp_path):
    loader = open_stream("Changing", folder=tmp_path, at=14)
    with pytest.raises(shardfeed.WorkerDied, match=r"(?s)SIGKILL.*gave other items"):
        read_through_a_kill(loader, tmp_path, background)


def test_an_item_that_always_crashes_is_reported_after_the_earlier_batches(open_stream):
    got, death = read_until(shardfeed.WorkerDied, open_stream("Crashing"))
    assert got == [10, 11, 12, 13]
    assert (death.sample, death.signal_name, death.attempts) == (4, "SIGABRT", 3)
    assert "item 4 of its lane" in str(death)
    assert "skip" not in death.hint


def test_an_exception_comes_after_the_earlier_batches(open_stream):
    got, error = read_until((shardfeed.SampleError, ValueError), open_stream("Raising"))
    assert got == list(range(8))
    assert "a bad record" in str(error)
    assert "sample 9" in str(error)


def test_an_endless_stream_is_made_only_so_far_ahead(open_stream, tmp_path):
    loader = open_stream("Stream", length=None, log=tmp_path / "loaded", width=1 << 17)
    assert flat(indices(itertools.islice(batches := iter(loader), 50))) == list(range(200))
    assert len((tmp_path / "loaded").read_text().split()) < 200 + 200
    assert next(batches)["index"][0] == 200


def test_a_dataset_that_does_not_split_itself_gets_one_lane(serve):
    server = serve("streams:Stream")
    loader = server.connect(batch_size=5)
    epochs = [list(loader), list(loader)]
    assert [flat(indices(epoch)) for epoch in epochs] == [list(range(23))] * 2
    assert digests(epochs[0]) != digests(epochs[1])
    assert server.status()["datasets"][0]["lanes"] == 1
    assert loader.samples is None
    with pytest.raises(TypeError, match="not known"):
        len(loader)
    with pytest.raises(ValueError, match="shuffle"):
        server.connect(shuffle=True)
    with pytest.raises(shardfeed.DatasetError, match=r"lanes is 2.*get_worker_info"):
        serve("streams:Stream", "--lanes", 2).connect()


def lane_order(length, lanes, size, whole_only=False):
    """The batches of `Splitting`, worked out by hand."""
    own = [range(lane, length, lanes) for lane in range(lanes)]
    batches = [list(items[at : at + size]) for at in range(0, length, size) for items in own]
    return [batch for batch in batches if len(batch) >= (size if whole_only else 1)]


def test_lanes_are_taken_in_turn_and_dealt_to_the_ranks(serve):
    server = serve("streams:splitting", length=45)
    assert server.status()["datasets"][0]["lanes"] == 8
    order = lane_order(45, 8, 2)
    assert indices(server.connect(batch_size=2)) == order
    whole = lane_order(45, 8, 2, whole_only=True)

    expected = {"uneven": order, "pad": order + order[:1], "drop": whole[:20]}
    for tail, batches in expected.items():
        options = {"batch_size": 2, "world_size": 5, "tail": tail}
        for rank in range(5):
            assert indices(server.connect(rank=rank, **options)) == batches[rank::5]
        embedded = shardfeed.load(streams.splitting(length=45), rank=4, **options)
        assert indices(embedded) == batches[4::5]
    with pytest.raises(ValueError, match='tail="drop"'):
        next(iter(server.connect(rank=0, world_size=2)))


def test_the_ranks_share_one_iteration(serve, tmp_path):
    server = serve("streams:Stream", "--lanes", 1, length=40, log=tmp_path / "loaded")
    ranks = [server.connect(rank=rank, world_size=4, tail="drop") for rank in (0, 1, 2, 3, 3)]
    steps = [flat(indices(step)) for step in zip(*ranks, strict=True)]
    assert steps == [[at, at + 1, at + 2, at + 3, at + 3] for at in range(0, 40, 4)]
    assert len((tmp_path / "loaded").read_text().split()) == 40


def test_a_rank_that_falls_far_behind_still_gets_its_batches(serve):
    server = serve("streams:Stream", "--buffer", "8MiB", length=200, width=1 << 17)
    options = {"world_size": 2, "tail": "uneven"}
    late = iter(server.connect(rank=1, **options))
    first = next(late)
    assert flat(indices(server.connect(rank=0, **options))) == list(range(0, 200, 2))
    assert flat(indices([first, *late])) == list(range(1, 200, 2))


def test_a_resume_and_a_restart_change_nothing(serve):
    server = serve("streams:Stream", length=300, width=1 << 16)
    loader = server.connect(batch_size=4)
    unbroken = digests(loader) + digests(loader)
    loader.set_epoch(0)
    batches = iter(loader)
    got = digests(itertools.islice(batches, 7))
    state = loader.state_dict()
    server.stop(signal.SIGKILL)
    server.start()
    assert got + digests(batches) == unbroken[:75]

    resumed = server.connect(batch_size=4)
    resumed.load_state_dict(state)
    assert digests(resumed) + digests(resumed) == unbroken[7:]
    resumed.load_state_dict(loader.state_dict())
    assert digests(resumed) == unbroken[75:]
    with pytest.raises(shardfeed.StateMismatch, match="batches of 4"):
        server.connect(batch_size=5).load_state_dict(state)


def test_a_killed_template_takes_no_item_with_it(serve, background, tmp_path):
    server = serve("streams:Stream", "--lanes", 1, folder=tmp_path, at=14)
    reading = background(indices, server.connect(batch_size=4))
    held_worker(tmp_path)
    os.kill(server.template, signal.SIGKILL)
    held_worker(tmp_path)
    (tmp_path / "open").touch()
    assert flat(reading.result(60)) == list(range(23))


def test_a_lane_that_cannot_start_fails_while_another_does_well(tmp_path):
    options = {"args": {"lock": tmp_path / "lock"}, "start": "spawn", "workers": 1, "lanes": 1}
    with shardfeed.load(streams.Exclusive, output="numpy", **options) as loader:
        batches = iter(loader)
        # The other worker counts as doing well once it has lived for 2 s.
        settled = time.monotonic() + 2.5
        wait_until(lambda: next(batches) and time.monotonic() > settled)
        with pytest.raises(shardfeed.DatasetError, match="BlockingIOError"):
            next(iter(loader))
        assert next(batches)["index"][0] > 0


def test_the_workers_of_an_abandoned_pass_end():
    with shardfeed.load(streams.Stream(length=None), output="numpy") as loader:
        batches = iter(loader)
        next(batches)
        assert len(loader.workers) == 1
        del batches
        wait_until(lambda: not loader.workers)
        assert loader.failures == []


@pytest.mark.parametrize("how", ["served", "factory", "object", "DataLoader"])
def test_a_plain_class_with_threads_and_a_wrong_length_is_read_whole(serve, how):
    loader = {
        "served": lambda: serve("streams:Prefetching").connect(batch_size=None),
        "factory": lambda: shardfeed.load(streams.Prefetching, batch_size=None),
        "object": lambda: shardfeed.load(streams.Prefetching(), batch_size=None),
        "DataLoader": lambda: shardfeed.DataLoader(streams.Prefetching(), None, num_workers=2),
    }[how]()
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[[n, n]] * 4 for n in range(7)]
