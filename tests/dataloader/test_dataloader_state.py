"""Saving a `DataLoader`'s position, and carrying on from it in a new loader."""

import io
import random

import pytest
import shardfeed
import torch
from shardfeed import DataLoader
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LENGTH = 7


class Logged:
    """Each load adds a byte to a file, whichever process makes it."""

    def __init__(self, log, draws=True):
        self.log, self.draws = log, draws

    def load(self, key):
        with self.log.open("a") as file:
            file.write(".")
        return torch.tensor([key, torch.randint(10**6, ()) if self.draws else 0])


class Indexed(Logged):
    def __len__(self):
        return LENGTH

    def __getitem__(self, key):
        return self.load(key)


def own_keys():
    info = data.get_worker_info()
    return range(info.id, LENGTH, info.num_workers) if info else range(LENGTH)


class Stream(Logged, data.IterableDataset):
    def __iter__(self):
        keys = own_keys()
        return map(self.load, [keys[i] for i in torch.randperm(len(keys))])


class Stateful(Logged, data.IterableDataset):
    position = 0

    def __iter__(self):
        for key in own_keys()[self.position :]:
            self.position += 1
            yield self.load(key)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def lists(loader):
    return [batch.tolist() for batch in loader]


def unbroken(loader, epochs):
    """The batches of each epoch, and a checkpoint for each epoch and step."""
    torch.manual_seed(1)
    batches, checkpoints = [[] for _ in range(epochs)], []

    def save(epoch):
        step = len(batches[epoch])
        checkpoints.append((epoch, step, stored((loader.state_dict(), torch.get_rng_state()))))

    for epoch in range(epochs):
        iterator = iter(loader)
        save(epoch)
        for batch in iterator:
            batches[epoch].append(batch.tolist())
            save(epoch)
        save(epoch)
    return batches, checkpoints


def check_resumes(log, make, remake=None, replays=False):
    batches, checkpoints = unbroken(make(), 4)
    for epoch, step, (state, generator) in checkpoints:
        # The second epoch differs from the first only for persistent workers.
        if epoch > make().persistent_workers:
            break
        first, rest = epoch, batches[epoch][step:]
        if not rest:
            first, rest = epoch + 1, batches[epoch + 1]
        loader = (remake or make)()
        loader.load_state_dict(state)
        torch.set_rng_state(generator)
        log.write_text("")
        assert lists(loader) == rest, (epoch, step)
        assert replays or len(log.read_text()) == sum(map(len, rest)), (epoch, step)
        assert lists(loader) == batches[first + 1], (epoch, step)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "worker_init_fn": abs, "prefetch_factor": 1},
        {"num_workers": 2, "worker_init_fn": abs, "persistent_workers": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_shuffled_run_resumes_at_every_step(tmp_path, options, own_generator):
    def make():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return DataLoader(Indexed(tmp_path / "log"), 3, True, generator=generator, **options)

    check_resumes(tmp_path / "log", make)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 1)])
def test_resumes_with_another_worker_count(tmp_path, before, after):
    dataset = Indexed(tmp_path / "log", draws=bool(before and after))
    check_resumes(
        tmp_path / "log",
        lambda: DataLoader(dataset, 3, True, num_workers=before),
        lambda: DataLoader(dataset, 3, True, num_workers=after),
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_an_iterable_dataset_resumes_at_every_step(tmp_path, kind, batch_size, workers):
    def make():
        collate = torch.stack if batch_size else lambda sample: sample[None]
        dataset = kind(tmp_path / "log")
        return DataLoader(dataset, batch_size, num_workers=workers, collate_fn=collate)

    check_resumes(tmp_path / "log", make, replays=kind is Stream)


def distributed(workers=0, ranks=2, seed=0):
    sampler = data.DistributedSampler(range(12), ranks, 1, seed=seed)
    return DataLoader(range(12), 2, sampler=sampler, num_workers=workers)


def epoch_of(loader, epoch):
    loader.sampler.set_epoch(epoch)
    return lists(loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("step", range(4))
def test_a_loop_over_a_distributed_sampler_resumes(workers, step):
    loader = distributed(workers)
    third, fourth = epoch_of(loader, 3), epoch_of(loader, 4)
    loader.sampler.set_epoch(3)
    iterator = iter(loader)
    assert [next(iterator).tolist() for _ in range(step)] == third[:step]
    state, loader = stored(loader.state_dict()), distributed(workers)
    loader.load_state_dict(state)
    assert [epoch_of(loader, 3), epoch_of(loader, 4)] == [third[step:], fourth]
    if step:
        # The saved epoch is finished first, whatever the sampler has been set to.
        loader.load_state_dict(state)
        assert epoch_of(loader, 4) == (third[step:] or fourth)


def test_a_resume_leaves_the_global_generators_alone():
    loader = DataLoader(range(9), 2, True, num_workers=1)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    torch.manual_seed(99)
    before = torch.get_rng_state().tolist(), random.getstate()
    assert len(lists(loader)) == 4
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_a_state_from_before_any_epoch_starts_at_the_beginning():
    loader = DataLoader(range(4), 2)
    state = stored(loader.state_dict())
    next(iter(loader))
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert lists(loader) == [[0, 1], [2, 3]]


def test_an_older_iterator_does_not_use_up_a_loaded_state():
    loader = DataLoader(range(3))
    older = iter(loader)
    next(older)
    loader.load_state_dict(loader.state_dict())
    next(older)
    assert lists(loader) == [[1], [2]]


@pytest.mark.parametrize(
    ("saved", "other", "cause"),
    [
        (DataLoader(range(8), 2), DataLoader(range(9), 2), "samples: 8"),
        (DataLoader(range(8), 2), DataLoader(range(8), 4), "batch_size: 2"),
        (DataLoader(range(8), 2), DataLoader(range(8), 2, True), "sampler: SequentialSampler"),
        (distributed(), distributed(ranks=3), "world_size: 2"),
        (distributed(), distributed(seed=1), "seed: 0"),
        (DataLoader(Stream(None)), DataLoader(Stream(None), num_workers=2), "num_workers: 0"),
    ],
)
def test_the_state_of_another_loader_is_refused(saved, other, cause):
    with pytest.raises(shardfeed.StateMismatch, match=cause):
        other.load_state_dict(saved.state_dict())


def test_other_states_are_refused():
    loader = DataLoader(range(4))
    for state in ({}, None, {**loader.state_dict(), "version": "1"}):
        with pytest.raises(shardfeed.StateMismatch, match="not the state"):
            loader.load_state_dict(state)
    with pytest.raises(shardfeed.StateMismatch, match="version 2"):
        loader.load_state_dict({**loader.state_dict(), "version": 2})


def test_out_of_order_there_is_a_state_only_between_epochs():
    loader = DataLoader(range(4), num_workers=2, in_order=False)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(shardfeed.Error, match="only between epochs"):
        loader.state_dict()
    list(iterator)
    loader.load_state_dict(loader.state_dict())
    assert sorted(lists(loader)) == [[0], [1], [2], [3]]
