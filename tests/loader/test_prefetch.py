"""Prefetching the next epoch, which must change nothing but the time."""

import multiprocessing
import os
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import shardfeed
from harness import digest, digests, source, wait_until
from probes import metric

READING = {"batch_size": 4, "shuffle": True, "seed": 7, "output": "numpy"}
LENGTH = 21


@pytest.fixture(params=["load", "connect"])
def make(request, serve, tmp_path):
    """Makes loaders of `Relabelled`. Its first label is for even epochs."""
    for parity in 0, 1:
        (tmp_path / f"label-{parity}").write_text("1")
    if request.param == "connect":
        server = serve("epochs:Relabelled", folder=tmp_path)
        yield lambda **options: server.connect(**READING | options)
        return
    own = {"args": {"folder": str(tmp_path)}, "workers": 2, **READING}
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            shardfeed.load(source("epochs:Relabelled"), **own | options)
        )


def loads(folder, epoch):
    return (folder / "loaded").read_text().split().count(str(epoch))


def wait_for_epoch(folder, epoch):
    wait_until(lambda: loads(folder, epoch) >= LENGTH, f"epoch {epoch} to be prefetched")


def story(loader, epochs=3):
    return [(digest(batch), loader.state_dict()) for _ in range(epochs) for batch in loader]


def test_the_next_epoch_is_loaded_before_it_is_asked_for_and_only_once(make, tmp_path):
    loader = make(prefetch_next_epoch=True)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert {int(batch["epoch"][0]) for batch in loader} == {epoch}
        wait_for_epoch(tmp_path, epoch + 1)
        assert loads(tmp_path, epoch) == LENGTH
        assert loader.state_dict()["epoch"] == epoch
    assert loads(tmp_path, 4) == 0


@pytest.mark.parametrize(
    "options", [{}, {"rank": 1, "world_size": 3}, {"epoch_size": 10}, {"batch_size": None}], ids=str
)
def test_batches_and_states_are_those_of_a_loader_that_does_not_prefetch(make, options):
    expected = story(make(prefetch_next_epoch=False, **options))
    assert story(make(prefetch_next_epoch=True, **options)) == expected


@pytest.mark.parametrize("move", ["epoch", "same epoch", "step", "state"])
def test_a_pass_other_than_the_one_prefetched_gets_its_own_batches(make, tmp_path, move):
    loader = make(prefetch_next_epoch=True)
    digests(loader)
    wait_for_epoch(tmp_path, 1)
    plain = make(prefetch_next_epoch=False)
    saved = plain.state_dict() | {"epoch": 1, "position": 6}
    for one in loader, plain:
        if move == "state":
            one.load_state_dict(saved)
        else:
            one.set_epoch(*{"epoch": [5], "same epoch": [0], "step": [1, 2]}[move])
    assert story(loader, 2) == story(plain, 2)


def test_by_default_python_code_sees_what_changes_between_epochs(make, tmp_path):
    loader = make()
    for epoch in range(4):
        (tmp_path / f"label-{epoch % 2}").write_text(str(epoch))
        assert {int(label) for batch in loader for label in batch["label"]} == {epoch}
        assert loader.workers
        assert loads(tmp_path, epoch + 1) == 0


def test_an_error_of_the_next_epoch_is_raised_there_and_only_if_it_still_holds(make, tmp_path):
    (tmp_path / "label-1").write_text("")
    loader = make(prefetch_next_epoch=True, batch_size=LENGTH)
    assert len(digests(loader)) == 1
    with pytest.raises(shardfeed.SampleError, match="invalid literal"):
        digests(loader)

    (tmp_path / "loaded").write_text("")
    loader.set_epoch(0)
    digests(loader)
    wait_until(lambda: loads(tmp_path, 1), "the prefetched sample to fail")
    (tmp_path / "label-1").write_text("5")
    assert [batch["label"].tolist() for batch in loader] == [[5] * LENGTH]


@pytest.mark.filterwarnings("ignore:.*killed by SIGKILL")
def test_workers_that_die_between_epochs_change_nothing(make):
    expected, loader, got = story(make()), make(prefetch_next_epoch=True), []
    for deaths in range(1, 4):
        got += story(loader, 1)
        os.kill(wait_until(lambda: loader.workers)[0].pid, signal.SIGKILL)
        wait_until(lambda deaths=deaths: len(loader.failures) == deaths)
    assert got == expected


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_both_sides_of_a_fork_get_the_prefetched_epoch(make, tmp_path):
    loader, context = make(prefetch_next_epoch=True), multiprocessing.get_context("fork")
    digests(loader)
    wait_for_epoch(tmp_path, 1)
    results = context.SimpleQueue()

    def child():
        results.put(digests(loader))
        loader.close()

    (process := context.Process(target=child)).start()
    process.join(60)
    assert process.exitcode == 0
    plain = make()
    plain.set_epoch(1)
    assert results.get() == digests(loader) == digests(plain)


@pytest.mark.parametrize(
    ("flags", "choice", "is_prefetched"),
    [
        ([], None, True),
        (["--split", "[:100%]"], None, True),
        ([], False, False),
        (["--transform", "python:copy:copy"], None, False),
        (["--collate", "python:builtins:list"], None, False),
    ],
)
def test_files_without_python_code_are_prefetched_from_the_second_epoch_on(
    start_server, tmp_path, flags, choice, is_prefetched
):
    np.save(tmp_path / "rows.npy", np.arange(80).reshape(40, 2))
    server = start_server(tmp_path / "rows.npy", "--admin=127.0.0.1:0", "--workers=1", *flags)
    loader = server.connect(prefetch_next_epoch=choice, **READING)

    def wait_for_batches(count):
        def are_sent():
            return metric(server, "reads") == 0 and metric(server, "sent_batches_total") == count

        wait_until(are_sent, f"{count} batches to be sent")

    digests(loader)
    wait_for_batches(10)
    digests(loader)
    wait_for_batches(30 if is_prefetched else 20)


@pytest.mark.filterwarnings("ignore:.*killed by SIGKILL")
def test_deaths_are_listed_while_a_prefetched_read_waits_for_its_pass(serve):
    server = serve("plain:Numbers", length=60, width=1 << 20)
    loader = server.connect(prefetch_next_epoch=True)
    assert sum(1 for _ in loader) == 60
    for deaths in range(1, 6):
        os.kill(wait_until(lambda: loader.workers)[0].pid, signal.SIGKILL)
        wait_until(lambda deaths=deaths: len(loader.failures) == deaths)


@pytest.mark.filterwarnings("ignore:.*killed by SIGKILL", "ignore:.*its revision is now")
def test_a_prefetched_pass_does_not_go_on_with_files_that_have_changed(start_server, tmp_path):
    np.save(path := tmp_path / "rows.npy", np.zeros((160, 1 << 20), np.uint8))
    server = start_server(path, "--workers=1")
    loader = server.connect(prefetch_next_epoch=True)
    assert sum(1 for _ in loader) == 160
    batches = iter(loader)
    next(batches)
    np.save(other := tmp_path / "other.npy", np.ones((160, 1 << 20), np.uint8))
    other.replace(path)
    os.kill(server.template, signal.SIGKILL)
    wait_until(lambda: server.log.count("in template") == 2)
    with pytest.raises(shardfeed.Error, match="changed since"):
        for batch in batches:
            assert not batch.any()
