"""The epoch rules and saved states."""

import json
import multiprocessing
import pickle
import warnings

import pytest
import shardfeed
from harness import digests, flat, indices, wait_until

SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 7}


@pytest.fixture
def server(serve):
    return serve("plain:Numbers", length=21)


@pytest.fixture
def epochs(server):
    loader = server.connect(**SHUFFLED)
    return [indices(loader) for _ in range(4)]


def test_each_full_pass_is_the_next_epoch(server, epochs):
    assert len({str(epoch) for epoch in epochs}) == 4
    loader = server.connect(**SHUFFLED)
    batches = iter(loader)
    assert indices(next(batches) for _ in range(6)) == epochs[0]
    assert indices(loader) == epochs[1]
    loader.sampler.set_epoch(3)
    assert indices(loader) == epochs[3]


def test_iter_changes_nothing_until_the_first_next(server, epochs):
    loader = server.connect(**SHUFFLED)
    state, first, second = loader.state_dict(), iter(loader), iter(loader)
    assert loader.state_dict() == state
    loader.set_epoch(2)
    assert [indices(second), indices(first)] == epochs[2:]


def test_a_peek_or_a_break_loses_nothing_and_warns_once(server, epochs):
    loader = server.connect(**SHUFFLED)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert indices([next(iter(loader))]) == epochs[0][:1]
        for step, _ in enumerate(loader):
            if step == 2:
                break
        assert [indices(loader), indices(loader)] == epochs[:2]
    assert ["repeats its batches" in str(warning.message) for warning in warned] == [True]
    assert warned[0].filename == __file__


@pytest.mark.filterwarnings("ignore:the last pass stopped")
def test_a_peek_inside_a_pass_does_not_disturb_it(server, epochs):
    loader, got = server.connect(**SHUFFLED), []
    for batch in loader:
        got += indices([batch])
        if len(got) == 3:
            next(iter(loader))
    assert [got, indices(loader)] == epochs[:2]


def test_two_loaders_on_one_dataset_are_independent(server, epochs):
    first, second = server.connect(**SHUFFLED), server.connect(**SHUFFLED)
    second.set_epoch(1)
    pairs = [indices(pair) for pair in zip(first, second, strict=True)]
    assert [list(own) for own in zip(*pairs, strict=True)] == epochs[:2]


def test_a_step_can_be_set(server, epochs):
    loader = server.connect(**SHUFFLED)
    loader.set_epoch(1, 4)
    assert loader.state_dict()["position"] == 16
    loader.set_epoch(1)
    assert (len(loader), indices(loader), indices(loader)) == (6, epochs[1][4:], epochs[2])
    loader.set_epoch(0, 6)
    assert (indices(loader), indices(loader)) == ([], epochs[1])
    loader.set_epoch(0, 7)
    with pytest.raises(ValueError, match="an epoch has 6"):
        next(iter(loader))


def test_a_state_from_an_epochs_end_follows_the_loop(server, epochs):
    loader = server.connect(**SHUFFLED)
    list(loader)
    state = loader.state_dict()
    for asked, expected in [(None, epochs[1:3]), (0, [[], epochs[1]]), (1, epochs[1:3])]:
        loader.load_state_dict(state)
        if asked is not None:
            loader.set_epoch(asked)
        assert [indices(loader), indices(loader)] == expected


def read_together(loaders):
    """Yields each step's indices over all ranks."""
    for batches in zip(*loaders, strict=True):
        yield flat(indices(batches))


def test_resuming_from_any_step_gives_the_same_global_order(serve, server, epochs):
    other = serve("plain:Numbers", "--workers", 3, length=21)
    ranks = [server.connect(**SHUFFLED, rank=rank, world_size=2) for rank in range(2)]
    saved, seen = [(ranks[0].state_dict(), 0)], 0
    for _ in range(2):
        for step in read_together(ranks):
            seen += len(step)
            assert ranks[0].state_dict() == ranks[1].state_dict()
            saved.append((json.loads(json.dumps(ranks[0].state_dict())), seen))
    unbroken = flat(flat(epochs))

    for world_size, batch_size in [(1, 5), (2, 4), (3, 2)]:
        options = {**SHUFFLED, "batch_size": batch_size, "world_size": world_size}
        resumed = [other.connect(**options, rank=rank) for rank in range(world_size)]
        for state, seen in saved:
            for loader in resumed:
                loader.load_state_dict(state)
            got = flat(read_together(resumed)) + flat(read_together(resumed))
            assert got == unbroken[seen : (seen // 21 + 2) * 21]


def test_prefetched_batches_are_not_consumed_and_a_resume_replays_nothing(serve, tmp_path):
    log = tmp_path / "loaded"
    server = serve("plain:Counted", log=log, length=40)
    loader = server.connect(batch_size=4)
    batches = iter(loader)
    next(batches), next(batches)
    wait_until(lambda: len(log.read_text().split()) == 40)
    # The first pass ends here, or the second could share its last batches.
    state, rest = loader.state_dict(), digests(batches)
    log.write_text("")
    resumed = server.connect(batch_size=4)
    resumed.load_state_dict(state)
    assert digests(resumed) == rest
    assert sorted(map(int, log.read_text().split())) == list(range(8, 40))


def test_a_state_that_does_not_fit_is_refused(serve, server):
    loader = server.connect(**SHUFFLED)
    state = loader.state_dict()
    others = {
        "21 samples, but this loader has 22": serve("plain:Numbers", length=22).connect(**SHUFFLED),
        "another version": serve("plain:Numbers", "--version", "b", length=21).connect(**SHUFFLED),
        "args": serve("plain:Numbers", length=21, width=9).connect(**SHUFFLED),
        "seed=7, but this loader has seed=8": server.connect(shuffle=True, seed=8),
        "shuffle=True": server.connect(seed=7),
    }
    for text, other in others.items():
        with pytest.raises(shardfeed.StateMismatch, match=text):
            other.load_state_dict(state)
    for broken, text in [
        ({**state, "version": 3}, "upgrade"),
        ({**state, "position": 22}, "position 22"),
        ({**state, "epoch": -1}, "not a shardfeed"),
        ({"_sampler_iter_yielded": 3}, "not a shardfeed"),
        (None, "not a shardfeed"),
    ]:
        with pytest.raises(shardfeed.StateMismatch, match=text):
            loader.load_state_dict(broken)


def test_the_dataset_is_told_the_epoch(serve):
    loader = serve("plain:Epochs", length=40).connect()
    seen = [{(int(b["epoch"][0]), float(b["draw"][0])) for b in loader} for _ in range(3)]
    assert [[epoch for epoch, _ in pairs] for pairs in seen] == [[0], [1], [2]]
    assert len({draw for pairs in seen for _, draw in pairs}) == 3


def test_a_set_epoch_that_shuffles_in_place_is_the_same_for_old_and_new_workers(serve):
    old, new = (serve("plain:Reshuffled").connect(batch_size=4) for _ in range(2))
    first, second = indices(old), indices(old)
    new.set_epoch(1)
    assert indices(new) == second != first
    assert sorted(flat(second)) == list(range(200))


def test_a_pickled_loader_carries_on_by_itself(server, epochs):
    loader = server.connect(**SHUFFLED)
    list(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert [indices(copy), indices(copy), indices(loader)] == [epochs[1], epochs[2], epochs[1]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_loader_and_its_pass_work_on_both_sides_of_a_fork(server, epochs):
    loader = server.connect(**SHUFFLED)
    batches = iter(loader)
    next(batches)
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def child():
        results.put([indices(batches), indices(loader)])
        loader.close()

    process = context.Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert results.get() == [indices(batches), indices(loader)] == [epochs[0][1:], epochs[1]]


def test_a_huge_dataset_starts_and_resumes_anywhere(serve):
    loader = serve("plain:Numbers", length=10**10).connect(batch_size=64, shuffle=True)
    assert len(loader) == 156_250_000
    first = next(iter(loader))["index"]
    assert first.max() > 2**32
    loader.set_epoch(0, len(loader) - 2)
    assert len({*first.tolist(), *flat(indices(loader))}) == 3 * 64


@pytest.mark.parametrize(("epoch", "step"), [(0, None), (0, 1), (1, None), (3, 2)])
def test_a_state_follows_the_running_pass_whatever_is_set_for_the_next(server, epochs, epoch, step):
    loader, states = server.connect(**SHUFFLED), []
    for _ in loader:
        loader.set_epoch(epoch, step)
        states.append(loader.state_dict())
    assert loader.state_dict() == states[-1]
    assert indices(loader) == epochs[epoch][step:]

    for taken, state in enumerate(states, 1):
        resumed = server.connect(**SHUFFLED)
        resumed.load_state_dict(state)
        assert indices(resumed) == (epochs[0][taken:] or epochs[1])


def test_a_state_holds_the_epoch_that_is_set_once_no_pass_is_running(server, epochs):
    loader, resumed = server.connect(**SHUFFLED), server.connect(**SHUFFLED)
    for _ in loader:
        break
    loader.set_epoch(2, 1)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == epochs[2][1:]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("pace", ["each its own", "in step"])
def test_readers_with_different_seeds_seldom_switch_a_workers_epoch(
    serve, background, tmp_path, workers, pace
):
    server = serve("epochs:SlowToSwitch", "--workers", workers, log=tmp_path / "calls")
    loaders = [server.connect(batch_size=8, seed=seed) for seed in range(2)]
    if pace == "in step":
        passes = zip(*zip(*loaders, strict=True), strict=True)
    else:
        passes = [reading.result(200) for reading in [background(list, one) for one in loaders]]
    assert [flat(indices(batches)) for batches in passes] == [list(range(2000))] * 2
    assert len((tmp_path / "calls").read_text().split()) <= 10


@pytest.mark.parametrize(("step", "effect"), [(5, "never read"), (-5, "no longer exist")])
def test_a_length_that_changes_with_the_epoch_is_warned_of_once(serve, step, effect):
    loader = serve("epochs:Resizing", step=step).connect()
    with warnings.catch_warnings(action="error"):
        list(loader)
    with pytest.warns(RuntimeWarning, match=f"from 20 to {20 + step}.*{effect}") as warned:
        assert len(list(loader)) == 20
    assert len(warned) == 1
