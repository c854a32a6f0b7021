"""`Files` is an ordinary torch dataset."""

import copy
import pickle
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shardfeed
import torch
from formats import FORMATS, assert_same, ids, samples, warned, write, write_lines
from shardfeed import Files
from torch.utils.data import ConcatDataset, DataLoader, Subset


def numbers(path, which):
    return write_lines(path, [{"n": n} for n in which])


def ns(rows):
    return [row["n"] for row in rows]


@pytest.mark.parametrize("name", FORMATS)
def test_its_samples_are_those_of_load(tmp_path, name):
    source, options = FORMATS[name](tmp_path, [30, 20])
    files = Files(source, **options)
    with shardfeed.load(source, batch_size=None, workers=1, **options) as loader:
        expected, state = list(loader), loader.state_dict()
    assert_same(list(files), expected)
    assert_same(files.__getitems__([49, 3, -1, 4]), [expected[n] for n in (49, 3, 49, 4)])
    assert ids(next(iter(DataLoader(Subset(files, [40, 2]), batch_size=2)))) == [40, 2]
    with shardfeed.load(files, batch_size=None, workers=1) as loader:
        assert_same(list(loader), expected)
        assert loader.state_dict() == state


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_under_torchs_workers_after_it_was_used(tmp_path, start):
    first, second = (
        Files(numbers(tmp_path / "a.jsonl", range(5))),
        Files(numbers(tmp_path / "b.jsonl", [7, 8])),
    )
    assert first[0] == {"n": 0}
    loader = DataLoader(
        ConcatDataset([first, second]), 3, num_workers=2, multiprocessing_context=start
    )
    assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2], [3, 4, 7], [8]]


def test_our_dataloader_resumes_with_one_that_was_not_used_yet(tmp_path):
    path = numbers(tmp_path / "a.jsonl", range(12))
    first, second = (
        shardfeed.DataLoader(Files(path), 2, shuffle=True, num_workers=1) for _ in "ab"
    )
    first.dataset[3]
    batches = iter(first)
    next(batches)
    with warnings.catch_warnings(action="error"):
        second.load_state_dict(first.state_dict())
        assert_same(list(second), list(batches))


def test_threads_can_share_it(tmp_path):
    files = Files(numbers(tmp_path / "a.jsonl", range(2000)), shuffle_window="256KiB")
    with ThreadPoolExecutor(4) as threads:
        assert ns(threads.map(files.__getitem__, range(2000))) == list(range(2000))


def test_a_list_of_sources_is_read_in_its_order(tmp_path, monkeypatch):
    numbers(tmp_path / "x/b.jsonl", [1])
    numbers(tmp_path / "y/z/a.jsonl", [2])
    monkeypatch.chdir(tmp_path)
    files = Files(["y", tmp_path / "x/b.jsonl", "y/*/a.jsonl"])
    monkeypatch.chdir("/")
    assert ns(files) == ns(samples(files)) == [2, 1, 2]
    with pytest.raises(shardfeed.DatasetError, match=r"jsonl files.*a\.csv"):
        len(Files([tmp_path / "x", write(tmp_path / "a.csv", "n\n1\n")]))


def test_a_bare_list_of_paths_stays_a_dataset_of_texts_with_a_warning(tmp_path):
    paths = [str(numbers(tmp_path / name, [1])) for name in ("b.jsonl", "a.jsonl")]
    assert warned(paths, "shardfeed.Files") == paths
    assert samples(paths, transform=len) == [len(path) for path in paths]
    assert samples(["example.com", "A sentence."]) == ["example.com", "A sentence."]


def test_it_indexes_at_its_first_use_and_checks_its_options_at_once(tmp_path):
    files = Files(tmp_path / "a.jsonl")
    with pytest.raises(shardfeed.DatasetError, match="there is no"):
        len(files)
    numbers(tmp_path / "a.jsonl", [1])
    assert len(files) == 1
    with pytest.raises(IndexError):
        files[1]
    with pytest.raises(ValueError, match="quote"):
        Files(tmp_path, quote="single")
    with pytest.raises(ValueError, match="columns"):
        shardfeed.load(Files(tmp_path, columns="n"), columns="m")


def test_a_change_of_the_files_is_an_error(tmp_path):
    files = Files(path := numbers(tmp_path / "a.jsonl", [1]))
    assert ns(copy.deepcopy(files)) == [1]
    assert len(files) == 1
    pickled = pickle.dumps(files)
    numbers(path, [2, 3])
    with pytest.raises(shardfeed.DatasetError, match="changed"):
        len(pickle.loads(pickled))
    with pytest.raises(shardfeed.SampleError, match="changed") as raised:
        files[0]
    assert (raised.value.file, raised.value.sample) == (str(path), 0)


def test_the_draws_of_a_transform_follow_torchs_seed(tmp_path):
    def draw(_):
        return random.random(), np.random.random(), torch.rand(1).item()

    files = Files(numbers(tmp_path / "a.jsonl", range(2)), transform=draw)

    def two_epochs():
        torch.manual_seed(1)
        return [list(files), list(files)]

    own = random.getstate()
    first, second = epochs = two_epochs()
    assert random.getstate() == own
    assert len({value for sample in first + second for value in sample}) == 12
    random.seed()
    assert two_epochs() == epochs


def test_no_reader_goes_around_a_transform_or_a_subclass(tmp_path):
    class Doubled(Files):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["n"]

    path = numbers(tmp_path / "a.jsonl", [1, 2])
    assert next(iter(DataLoader(Doubled(path), 2))).tolist() == samples(Doubled(path)) == [2, 4]
    assert samples(Files(path, transform=lambda row: row["n"]), transform=str) == ["1", "2"]


def test_wasteful_access_warns_once_and_reading_in_order_does_not(tmp_path):
    path, order = (
        numbers(tmp_path / "a.jsonl", range(5000)),
        random.Random(0).sample(range(5000), 200),
    )
    with warnings.catch_warnings(action="error"):
        assert ns(Files(path, shuffle_window="4KiB")) == list(range(5000))
        assert ns(Subset(Files(path), order)) == order
    with pytest.warns(RuntimeWarning, match="shardfeed.load") as heard:
        assert ns(Subset(Files(path, shuffle_window="4KiB"), order)) == order
    assert len(heard) == 1
