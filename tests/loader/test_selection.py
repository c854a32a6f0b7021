"""`split`, `split_seed` and `filter`, on files and on Python datasets."""

import os
import pickle
import signal
import time
import warnings
from pathlib import Path

import datasets
import numpy as np
import pytest
import shardfeed
import torch
from formats import FORMATS, ids, inspect, refusal, samples, warned, write, write_lines
from harness import digests, flat

NUMBERS = list(range(1000))


def epoch(source, **options):
    options = {"batch_size": 50, "workers": 2, "output": "numpy", **options}
    with shardfeed.load(source, **options) as loader:
        batches = list(loader)
        assert len(batches) == len(loader)
        return batches


def numbers(source=NUMBERS, **options):
    return flat(batch.tolist() for batch in epoch(source, **options))


def rows(files):
    return [sample["id"] for sample in files.__getitems__(range(len(files)))]


@pytest.mark.parametrize("length", [7, 50, 250, 999])
def test_slices_round_as_datasets_does(tmp_path, length):
    path = write_lines(tmp_path / "a.jsonl", ({"id": n} for n in range(length)))
    slices = "[:90%] [90%:] [1%:3%] [5%:15%] [-25%:] [:-1%] [0:50%] [3:] [-3:] [:1_000] [5:2] [:]"
    whole = ["[10%:21%](pct1_dropremainder)"] * (length >= 100)
    for text in slices.split() + whole:
        (told,) = datasets.ReadInstruction.from_spec(f"x{text}").to_absolute({"x": length})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*leave none")
            assert rows(shardfeed.Files(path, split=text)) == NUMBERS[told.from_ : told.to], text


def test_a_seeded_split_is_the_same_for_any_dataset_of_that_length(tmp_path):
    held_out = numbers(split="[90%:]", split_seed=3)
    assert sorted(held_out + numbers(split="[:90%]", split_seed=3)) == NUMBERS
    assert {np.sum(np.array(held_out) // 100 == tenth) for tenth in range(10)} <= {8, 9, 10, 11, 12}
    assert len(set(held_out) & set(numbers(split="[90%:]", split_seed=4))) < 30
    assert sorted(numbers(split="[90%:]", split_seed=3, shuffle=True, seed=8)) == held_out

    for name, more in {
        "npy": {},
        "parquet": {"shuffle_window": "16KiB"},
        "jsonl-gz": {"shuffle_window": "16KiB", "block_bytes": "1KiB"},
    }.items():
        folder, _ = FORMATS[name](tmp_path / name, [400, 1, 599])
        options = {"split": "[90%:]", "split_seed": 3, **more}
        assert flat(map(ids, epoch(folder, **options))) == held_out
        shuffled = flat(map(ids, epoch(shardfeed.Files(folder, **options), shuffle=True)))
        assert sorted(shuffled) == held_out != shuffled
        assert inspect(folder, **options)["samples"] == 100
    assert rows(shardfeed.Files(folder, **options)) == held_out


def test_a_slice_decodes_only_its_blocks(tmp_path, start_server):
    FORMATS["jsonl-gz"](tmp_path / "set/train", [2000] * 4)
    FORMATS["jsonl-gz"](tmp_path / "set/test", [5])
    flags = "--block-bytes=4KiB", "--shuffle-window=64KiB", "--workers=2"
    whole = start_server(tmp_path / "set", "--split=train", *flags).status()["datasets"][0]
    server = start_server(tmp_path / "set", "--split=train[20%:30%]", *flags)
    found = flat(map(ids, server.connect(batch_size=64, shuffle=True)))
    assert sorted(found) == list(range(1600, 2400))
    assert server.status()["datasets"][0]["decoded_bytes"] < whole["epoch_bytes"] / 8


def test_a_state_fits_only_the_same_samples():
    def state(**options):
        with shardfeed.load(NUMBERS, workers=1, **options) as loader:
            return loader.state_dict()

    assert state() == state(split="[:100%]", split_seed=1) == state(filter=lambda n: True)
    assert state(split="[:50%]") == state(split="[:500]") != state(split="[500:]")
    assert state(split="[:500]", split_seed=0) != state(split="[:500]", split_seed=1)
    with (
        shardfeed.load(NUMBERS, workers=1, filter=lambda n: n % 2 == 0) as loader,
        pytest.raises(shardfeed.StateMismatch, match="filter"),
    ):
        loader.load_state_dict(state(filter=lambda n: n % 2 == 1))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_filter_runs_once_for_each_sample_between_split_and_transform(tmp_path, start):
    def keeps(number):
        with (tmp_path / "asked").open("a") as file:
            print(number, os.getpid(), file=file)
        return number % 3 == 0

    options = {"split": "[100:]", "filter": keeps, "transform": lambda n: -n, "start": start}
    with shardfeed.load(NUMBERS, batch_size=300, workers=2, **options) as loader:
        assert (loader.samples, len(loader)) == (300, 1)
        os.kill(loader.workers[0].pid, signal.SIGKILL)
        for _ in range(2):
            assert next(iter(loader)).tolist() == [-n for n in range(102, 1000, 3)]
    asked = np.loadtxt(tmp_path / "asked", int)
    assert sorted(asked[:, 0]) == NUMBERS[100:]
    assert os.getpid() not in asked[:, 1]


def test_a_random_filter_keeps_the_same_samples_with_any_workers():
    kept = [numbers(filter=lambda _: np.random.rand() < 0.5, workers=count) for count in (1, 3)]
    assert kept[0] == kept[1] and 400 < len(kept[0]) < 600


def is_rare(sample):
    return sample["id"] % 300 < 7


@pytest.mark.parametrize("name", ["npz", "safetensors", "parquet", "jsonl-zst"])
def test_files_are_filtered_alike_by_load_and_by_files(tmp_path, name):
    folder, _ = FORMATS[name](tmp_path / "set", [400, 1, 599])
    options = {"filter": is_rare, "shuffle_window": "32KiB"}
    options |= {"block_bytes": "1KiB"} if name == "jsonl-zst" else {}
    expected = [n for n in NUMBERS if n % 300 < 7]
    assert flat(map(ids, epoch(folder, **options))) == expected
    files = shardfeed.Files(folder, **options)
    assert sorted(flat(map(ids, epoch(files, shuffle=True, batch_size=5)))) == expected
    assert rows(files) == rows(pickle.loads(pickle.dumps(files))) == expected


def test_a_server_takes_them_as_flags_and_keys(tmp_path, start_server):
    write(tmp_path / "data.py", "numbers = list(range(1000))\ndef even(n):\n    return n % 2 == 0")
    keys = 'source = "python:data.py:numbers"\nfilter = "python:data.py:even"\nsplit_seed = 3\n'
    config = write(tmp_path / "serve.toml", f"[datasets.numbers]\n{keys}")
    server = start_server("--config", config, "--split", "[90%:]", "--workers", 1)
    options = {"split": "[90%:]", "split_seed": 3, "filter": lambda n: n % 2 == 0, "shuffle": True}
    assert digests(server.connect(batch_size=50, shuffle=True)) == digests(
        epoch(NUMBERS, **options)
    )


def misbehaving(how, marker=None):
    def keeps(number):
        if number == 777 and not (marker and marker.exists()):
            if marker:
                marker.touch()
            how()
        return True

    return keeps


def test_a_filter_that_crashes_hangs_or_raises_names_the_sample(tmp_path):
    def crash():
        os.kill(os.getpid(), signal.SIGSEGV)

    assert numbers(filter=misbehaving(crash, tmp_path / "once")) == NUMBERS
    for how, words in {
        crash: r"SIGSEGV, at stored sample 777 \(2 of 2",
        lambda: time.sleep(60): "stuck .* at stored sample 777",
        lambda: 1 / 0: "stored sample 777 raised ZeroDivisionError",
    }.items():
        with pytest.raises(shardfeed.DatasetError, match=words):
            numbers(split="[700:]", filter=misbehaving(how), retries=1, sample_timeout=2)
    folder, _ = FORMATS["csv"](tmp_path / "set", [3, 3])
    assert "part-001.csv" in refusal(folder, filter=lambda row: 1 / (row["id"] - 4))
    assert "returned None" in refusal(folder, filter=lambda row: None)


def test_errors_and_skips_go_by_the_index_within_the_selection():
    options = {
        "split": "[500:]",
        "filter": lambda n: n % 2 == 1,
        "transform": lambda n: 1 // (n - 511),
    }
    with pytest.raises(shardfeed.SampleError) as raised:
        numbers(**options)
    assert raised.value.sample == 5
    assert len(numbers(on_error="skip", **options)) == 249


def test_a_slice_of_sorted_classes_is_warned_of(tmp_path):
    labels = np.arange(600) // 60
    for order, is_sorted in (labels, True), (np.random.default_rng(0).permutation(labels), False):
        path = write_lines(tmp_path / "a.jsonl", ({"label": int(label)} for label in order))
        with_targets = type("Photos", (list,), {})(range(600))
        with_targets.targets = order.tolist()
        for source in (
            path,
            with_targets,
            [(0.5, int(label)) for label in order],
            torch.utils.data.TensorDataset(torch.zeros(600), torch.tensor(order)),
            datasets.Dataset.from_dict({"label": order}),
        ):
            if is_sorted:
                assert len(warned(source, "sorted by class", "split_seed", split="[:80%]")) == 480
            assert len(samples(source, split="[:80%]", split_seed=0 if is_sorted else None)) == 480


def test_what_makes_no_selection_is_refused(tmp_path):
    for options, words in [
        ({"split": "train"}, "no split named"),
        ({"split": "[:0.5]"}, "is not like"),
        ({"split": "[:101%]"}, "at most 100%"),
        ({"split": "[10:20%]"}, "is not like"),
        ({"split": "a+b[:5]"}, "only one split"),
        ({"split_seed": 0}, "needs a slice"),
    ]:
        with pytest.raises(ValueError, match=words):
            shardfeed.load(NUMBERS, **options)
    stream = type("Stream", (), {"__iter__": lambda self: iter(NUMBERS)})()
    for options in {"split": "[:5]"}, {"filter": bool}:
        with pytest.raises(shardfeed.DatasetError, match="iterable"):
            shardfeed.load(stream, workers=1, **options)
    path = write_lines(Path(tmp_path, "a.jsonl"), [{"id": 1}])
    for source in NUMBERS, path:
        assert warned(source, "leave none", filter=lambda _: False, shuffle=True) == []
