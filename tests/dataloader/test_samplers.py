"""When `DataLoader` calls its sampler, and how far it runs ahead of the trainer."""

import itertools
import multiprocessing
import time

import pytest
import shardfeed
import torch
from harness import wait_until
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class OwnIterator:
    """As Lhotse's samplers are. It notes each call."""

    def __init__(self):
        self.calls, self.next = [], 0

    def __iter__(self):
        self.calls.append("iter")
        self.next = 0
        return self

    def __next__(self):
        if self.next == 20:
            raise StopIteration
        self.calls.append(self.next)
        self.next += 1
        return [self.next - 1]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unknown_sampler_is_called_exactly_when_torch_calls_it(workers):
    def calls(kind):
        sampler = OwnIterator()
        loader = kind(range(20), batch_sampler=sampler, num_workers=workers)
        for steps in (3, None):
            for batch in itertools.islice(loader, steps):
                sampler.calls.append(("trained", int(batch)))
        return sampler.calls

    assert calls(shardfeed.DataLoader) == calls(data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_is_its_own_iterator_resumes(workers):
    first, resumed = (
        shardfeed.DataLoader(range(20), batch_sampler=OwnIterator(), num_workers=workers)
        for _ in range(2)
    )
    head = [int(batch) for batch in itertools.islice(first, 7)]
    resumed.load_state_dict(first.state_dict())
    assert head + [int(batch) for batch in resumed] == list(range(20))


def shuffled_pipe(kind, persistent):
    torch.manual_seed(3)
    pipe = IterableWrapper(range(24)).shuffle().sharding_filter()
    return kind(pipe, batch_size=2, num_workers=2, persistent_workers=persistent)


@pytest.mark.filterwarnings("ignore:.*has replaced a persistent one")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_shuffled_pipe_has_the_orders_of_torch_and_resumes_in_each(persistent):
    theirs = shuffled_pipe(data.DataLoader, persistent)
    expected = [[batch.tolist() for batch in theirs] for _ in range(3)]
    assert expected[0] != expected[1]
    ours, seen, states = shuffled_pipe(shardfeed.DataLoader, persistent), [], []
    for _ in range(3):
        seen.append([])
        for step, batch in enumerate(ours):
            seen[-1].append(batch.tolist())
            if step == 4:
                states.append(ours.state_dict())
    assert seen == expected
    for state, epoch in zip(states, expected, strict=True):
        resumed = shuffled_pipe(shardfeed.DataLoader, persistent)
        resumed.load_state_dict(state)
        assert [batch.tolist() for batch in resumed] == epoch[5:]


def test_a_pipe_saved_by_release_0_1_keeps_the_order_that_it_had():
    loader = shuffled_pipe(shardfeed.DataLoader, False)
    next(iter(loader))
    state = loader.state_dict()
    del state["shared_seed"]
    loader.load_state_dict(state)
    # That release gave the workers the second of the two seeds that torch draws.
    torch.manual_seed(3)
    _, _, second = (int(torch.empty((), dtype=torch.int64).random_()) for _ in range(3))
    pipe = IterableWrapper(range(24)).shuffle()
    data.graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(second))
    order = list(pipe)
    assert [batch.tolist() for batch in loader][:2] == [order[1:4:2], order[4:8:2]]


class Counting:
    def __init__(self):
        self.made = multiprocessing.Value("i", 0)

    def count(self):
        with self.made.get_lock():
            self.made.value += 1
        return 0


class Indexed(Counting, data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, key):
        return self.count()


class Streamed(Counting, data.IterableDataset):
    def __iter__(self):
        return iter(self.count, None)


@pytest.mark.filterwarnings("ignore:.*(get_worker_info|same items)")
@pytest.mark.parametrize("kind", [Indexed, Streamed])
def test_it_runs_ahead_by_what_the_trainer_takes_in_a_second(kind):
    dataset = kind()
    batches = iter(shardfeed.DataLoader(dataset, num_workers=2))
    for taken in range(1, 25):
        next(batches)
        # A slow step. However slow the machine, no more than 11 of them fit in a second.
        time.sleep(0.1)
        assert dataset.made.value - taken <= 14

    def is_far_ahead():
        nonlocal taken
        taken += len(list(itertools.islice(batches, 100)))
        time.sleep(0.05)
        return dataset.made.value - taken > 30

    wait_until(is_far_ahead, "a fast trainer to get more ahead")


class Claiming(data.IterableDataset):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_warnings_of_a_wrong_length_are_those_of_torch(workers):
    dataset = Claiming()

    def warned(kind):
        loader = kind(dataset, num_workers=workers)
        with pytest.warns(UserWarning) as caught:
            assert len(loader) == 2
            list(loader)
        return [str(warning.message) for warning in caught]

    assert warned(shardfeed.DataLoader) == warned(data.DataLoader)


class AsksWithoutSplitting(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        data.get_worker_info().id  # noqa: B018
        return iter(range(self.length))


class SplitsAfterAHeader(data.IterableDataset):
    def __iter__(self):
        return iter([0, *range(data.get_worker_info().id + 1, 40, 8)])


@pytest.mark.parametrize("length", [1, 50])
def test_lanes_that_give_the_same_items_are_warned_of(length):
    with pytest.warns(RuntimeWarning, match="may come 2 times") as caught:
        list(shardfeed.DataLoader(AsksWithoutSplitting(length), num_workers=2))
    assert len(caught) == 1
    with (
        pytest.warns(RuntimeWarning, match="may come 8 times") as caught,
        shardfeed.load(AsksWithoutSplitting(length), workers=1) as loader,
    ):
        assert len(list(loader)) + len(list(loader)) == 16 * length
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_an_equal_first_item_is_no_repetition():
    with shardfeed.load(SplitsAfterAHeader(), workers=1) as loader:
        assert len(list(loader)) == 47
