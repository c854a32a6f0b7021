"""Samples that raise or cannot be sent, and leaving bad samples out."""

import pickle

import pytest
import shardfeed
from harness import digests, flat, indices, read_until, source


@pytest.mark.parametrize("dataset", ["faulty:Faulty", "faulty:FaultyTogether"])
def test_any_exception_arrives_with_type_traceback_and_sample(serve, dataset):
    cases = {
        "four": ("faulty.FourArguments", "1 2 3 4"),
        "lock": ("RuntimeError", "locked"),
        "huge": ("ValueError", "語語\\udc80end"),
        "index": ("IndexError", "no such row"),
        "stop_iteration": ("StopIteration", ""),
        "sys_exit": ("SystemExit", "0"),
        "unprintable": ("faulty.Unprintable", "failed"),
    }
    faults = {10 * step + 7: name for step, name in enumerate(cases)}
    loader = serve(dataset, faults=faults).connect(batch_size=5)
    for sample, name in faults.items():
        loader.set_epoch(0, sample // 5 - 1)
        got, error = read_until(shardfeed.SampleError, loader)
        assert got == list(range(sample - 7, sample - 2))
        assert (error.sample, error.type, error.file) == (sample, cases[name][0], None)
        assert cases[name][1] in error.message
        assert "in __getitem__" in error.traceback
        assert len(str(error)) < 200_000
        assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
    assert loader.failures == []


@pytest.mark.parametrize("position", [0, 2])
def test_what_cannot_be_collated_names_the_sample_and_the_field(serve, position):
    cases = {
        "object": "in field ['data']: it has a lock where",
        "none": "in field ['data']: it has None where",
        "shape": "an array of shape [3] where others in its batch have an array of shape [8]",
        "big": "in field ['index']",
    }
    faults = {4 * step + position: name for step, name in enumerate(cases)}
    server = serve("faulty:Faulty", faults=faults, length=16)
    loader = server.connect(batch_size=4)
    for sample, name in faults.items():
        loader.set_epoch(0, sample // 4)
        _, error = read_until(shardfeed.SampleError, loader)
        assert error.sample == sample
        assert cases[name] in error.message
    skipping = server.connect(batch_size=4, on_error="skip")
    assert flat(indices(skipping)) == [index for index in range(16) if index not in faults]


def test_an_uncollated_sample_that_cannot_be_sent_names_the_field(serve):
    loader = serve("faulty:Faulty", faults={0: "object"}).connect(batch_size=None)
    with pytest.raises(shardfeed.SampleError, match=r"sample 0 .*\['data'\].*lock cannot be sent"):
        next(iter(loader))


def test_samples_that_all_need_padding_are_not_skipped(serve):
    loader = serve("faulty:Ragged").connect(batch_size=4, on_error="skip")
    with pytest.raises(shardfeed.SampleError, match="give a collate"):
        next(iter(loader))


def test_an_exception_in_collate_blames_no_sample(serve):
    server = serve("plain:Numbers", "--collate", source("faulty:raising_collate"))
    _, error = read_until(shardfeed.SampleError, server.connect(batch_size=4, on_error="skip"))
    assert (error.sample, error.type) == (None, "KeyError")


FAULTS = {3: "segv", 4: "value", 17: "exit0", 18: "value", 19: "index", 40: "abort"}


def test_skipping_leaves_out_exactly_the_bad_samples_and_keeps_ranks_even(serve):
    server = serve("faulty:Faulty", faults=FAULTS, length=43)
    options = {"batch_size": 5, "shuffle": True, "world_size": 2, "on_error": "skip"}
    ranks = [server.connect(rank=rank, **options) for rank in range(2)]
    steps = [indices(loader) for loader in ranks]

    assert [len(own) for own in steps] == [len(loader) for loader in ranks] == [5, 5]
    assert sorted(flat(flat(steps))) == [index for index in range(43) if index not in FAULTS]
    skipped = {error.sample: type(error) for loader in ranks for error in loader.skipped}
    raising = ("value", "index")
    assert skipped == {
        index: shardfeed.SampleError if name in raising else shardfeed.WorkerDied
        for index, name in FAULTS.items()
    }
    assert ranks[0].state_dict()["position"] == 43


def test_a_batch_with_a_skip_is_the_same_every_time_and_is_listed_once(serve):
    loader = serve("faulty:Faulty", faults=FAULTS).connect(batch_size=8, on_error="skip")
    first = digests(loader)
    loader.set_epoch(0)
    assert digests(loader) == first
    assert [error.sample for error in loader.skipped] == list(FAULTS)


@pytest.mark.parametrize(("limit", "fails_at"), [(0, 3), (1, 4), (3, 18), (5, 40)])
def test_one_skip_too_many_raises(serve, limit, fails_at):
    server = serve("faulty:Faulty", "--retries", 0, faults=FAULTS)
    loader = server.connect(batch_size=8, on_error="skip", max_skipped=limit)
    got, error = read_until(shardfeed.Error, loader)
    assert error.sample == fails_at
    assert got == [index for index in range(fails_at // 8 * 8) if index not in FAULTS]
    assert ("max_skipped" in str(error)) == (limit > 0)


def test_a_wholly_bad_batch_raises_only_where_ranks_must_stay_even(serve):
    server = serve("faulty:Faulty", faults={4: "value", 5: "segv"}, length=8)
    options = {"batch_size": 2, "on_error": "skip"}
    assert indices(server.connect(**options)) == [[0, 1], [2, 3], [6, 7]]
    assert indices(server.connect(rank=0, world_size=2, tail="uneven", **options)) == [[0, 1]]
    got, error = read_until(shardfeed.Error, server.connect(rank=0, world_size=2, **options))
    assert got == [0, 1]
    assert "a step behind" in str(error)
