"""Which files of a folder are read, beside what `datasets` reads."""

import gzip
import json
import lzma
import shutil

import datasets
import pytest
import shardfeed
from formats import hear, inspect, refusal, samples, warned, write, write_lines

CARD = """---
license: mit
configs:
- config_name: small
  data_files: extra/*
- config_name: default
  data_files:
  - split: train
    path: [rows/b*, rows/a*]
  - split: holdout
    path: "rows/c.jsonl"
---
# A dataset
"""
LAYOUTS = {
    "shards": [
        "data/train-00000-of-00002",
        "data/train-00001-of-00002",
        "data/gold-00000-of-00001",
    ],
    "folders": ["train/a", "train/_b", "en/val_2/test", "testing/a", "other/a"],
    "names": ["my-train", "train2", "dev", "eval.2024", "contest", "trainer"],
    "none": ["a", "b/c", "__pycache__/d", ".hidden"],
    "card": ["rows/a", "rows/b", "rows/c", "rows/train", "extra/a"],
}


def theirs(folder, cache):
    loaded = datasets.load_dataset(str(folder), cache_dir=str(cache))
    return {str(name): split.to_list() for name, split in loaded.items()}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_splits_of_a_repository_are_those_of_datasets(tmp_path, layout):
    folder = tmp_path / "repository"
    for name in LAYOUTS[layout]:
        write_lines(folder / f"{name}.jsonl", [{"of": name}])
    write(folder / "README.md", CARD if layout == "card" else "# A dataset")
    write(folder / "dataset_infos.json", "{}")
    expected = theirs(folder, tmp_path / "cache")
    assert len(expected) > 1 or layout == "none"
    assert {name: samples(folder, split=name) for name in expected} == expected
    assert hear(folder, split="all")[0] == [row for rows in expected.values() for row in rows]
    assert json.dumps(list(expected)) in refusal(folder, split="other")


def test_splits_that_are_read_as_one_are_warned_of_by_load_and_inspect(tmp_path):
    for name in "Train", "test":
        write_lines(tmp_path / f"{name}.jsonl", [{"of": name}])
    assert len(warned(tmp_path, "Train.jsonl", "test.jsonl", 'split="train"')) == 2
    assert inspect(tmp_path)["warnings"] == hear(tmp_path)[1]
    assert samples(tmp_path, split="test+train") == [{"of": "test"}, {"of": "Train"}]
    assert len(samples(tmp_path / "{Train,test}.jsonl")) == 2
    assert samples(tmp_path, split="train[-1:]") == [{"of": "Train"}]


def test_a_saved_dataset_dict(tmp_path):
    splits = {"train": [1, 2, 3], "holdout": [4]}
    parts = {name: datasets.Dataset.from_dict({"n": ns}) for name, ns in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards={"train": 2, "holdout": 1})
    saved = datasets.load_from_disk(tmp_path)
    saved["train"].map(lambda row: {"n": -row["n"]})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    for name in splits:
        assert samples(tmp_path, split=name) == samples(tmp_path / name) == saved[name].to_list()
    assert len(warned(tmp_path, "holdout", "split=")) == 4


def test_shards_of_an_earlier_save_are_no_part_of_the_split(tmp_path):
    datasets.Dataset.from_dict({"n": [1, 2]}).save_to_disk(tmp_path, num_shards=2)
    datasets.Dataset.from_dict({"n": [7]}).save_to_disk(tmp_path)
    assert samples(tmp_path, split="train") == datasets.load_from_disk(tmp_path).to_list()
    assert len(warned(tmp_path, "00000-of-00002", "manifest", 'split="train"')) == 3
    (tmp_path / "state.json").rename(tmp_path / ".state")
    assert len(warned(tmp_path, "two different exports")) == 3
    (tmp_path / ".state").rename(tmp_path / "state.json")
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    assert "which is not there" in refusal(tmp_path, split="train")


def test_a_card_of_several_configs_asks_for_one(tmp_path):
    write(tmp_path / "README.md", CARD.replace("default", "large"))
    write_lines(tmp_path / "extra/a.jsonl", [{"n": 1}])
    assert '["small", "large"]' in refusal(tmp_path, split="train")
    assert warned(tmp_path, "several configs") == samples(tmp_path / "extra", split="train")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_description_is_no_silent_sample(tmp_path, indent):
    write(tmp_path / "rows.json", '[{"n": 1}]')
    write(tmp_path / "dataset_info.json", json.dumps({"license": "mit"}, indent=indent))
    assert samples(tmp_path, split="train") == [{"n": 1}]
    if indent:
        assert samples(tmp_path) == [{"n": 1}]
    else:
        assert len(warned(tmp_path, "dataset_info.json", "metadata file")) == 2


LINE = b'{"a": 2}\n'
LEFT_OUT = {
    "b.json.gz": gzip.compress(LINE),
    "b.jsonl.xz": lzma.compress(LINE),
    "b.jsonl.1": LINE,
    "b.h5": b"\x89HDF",
    "_x9.jsonl": LINE,
    "_x9/b.jsonl": LINE,
    "_delta_log/0.json": b"{}",
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_data_that_is_left_out_is_warned_of(tmp_path, name):
    write_lines(tmp_path / "a.jsonl", [{"a": 1}])
    write(tmp_path / name, LEFT_OUT[name])
    assert warned(tmp_path, name) == [{"a": 1}]


def test_what_is_no_data_is_left_out_quietly(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"a": 1}])
    for name in "_SUCCESS", ".a.jsonl.crc", "a.jsonl.md5", "LICENSE", "_temporary/0/b.jsonl":
        write(tmp_path / name, "x")
    assert samples(tmp_path) == [{"a": 1}]


def test_the_globs_that_a_warning_of_underscores_names_settle_it(tmp_path):
    for name in "a", "_b":
        write_lines(tmp_path / f"{name}.jsonl", [{"of": name}])
    assert samples(tmp_path / "{*,_*}") == [{"of": "_b"}, {"of": "a"}]
    assert samples(tmp_path / "[!_]*") == [{"of": "a"}]


def test_an_unknown_format_is_refused_by_name(tmp_path):
    path = write(tmp_path / "a.jsonl.xz", lzma.compress(LINE))
    assert "xz format" in refusal(tmp_path)
    assert "with xz" in refusal(shutil.copy(path, tmp_path / "b.jsonl"))


def test_numbers_that_are_out_of_order_are_warned_of_unless_the_read_is_shuffled(tmp_path):
    paths = [write_lines(tmp_path / f"part{n}.jsonl", [{"n": n}]) for n in range(1, 12)]
    for source in tmp_path, tmp_path / "part{1..11}.jsonl":
        found = warned(source, "part11.jsonl", "part2.jsonl", "Files")
        assert [row["n"] for row in found[:4]] == [1, 10, 11, 2]
        assert len(samples(source, shuffle=True)) == 11
    assert samples(shardfeed.Files(paths)) == [{"n": n} for n in range(1, 12)]
    assert warned(tmp_path / "part{3,2}.jsonl", "Files") == [{"n": 2}, {"n": 3}]


def test_a_warning_comes_once_however_many_files_give_it(tmp_path):
    for number in range(10):
        write(tmp_path / f"{number}.csv", f"a{number}.jpg,{number}\nb.jpg,7\n")
    warned(tmp_path, "0.csv", "9 more")


def test_a_cards_folder_is_no_part_of_the_names_of_splits(tmp_path):
    folder = tmp_path / "repository"
    write(folder / "README.md", "---\nconfigs:\n- config_name: a\n  data_dir: training_data\n---\n")
    for name in "train", "test":
        write_lines(folder / f"training_data/{name}.jsonl", [{"of": name}])
    expected = theirs(folder, tmp_path / "cache")
    assert {name: samples(folder, split=name) for name in ("train", "test")} == expected


def test_a_card_may_have_no_configs_but_must_not_list_a_missing_file(tmp_path):
    write_lines(tmp_path / "rows/a.jsonl", [{"n": 1}])
    write(tmp_path / "README.md", "---\nconfigs:\n---\n")
    assert samples(tmp_path) == samples(tmp_path, split="train")
    write(tmp_path / "README.md", CARD)
    assert '"rows/c.jsonl", which is not there' in refusal(tmp_path, split="train")


def test_folders_of_images_do_not_hide_the_splits_of_tables(tmp_path):
    for name in "train", "test":
        write(tmp_path / f"{name}.csv", f"of\n{name}\n")
        write(tmp_path / f"{name}/1.jpg", b"\xff\xd8")
    assert len(warned(tmp_path, 'split="train"')) == 2
    assert samples(tmp_path, split="train") == [{"of": "train"}]
    write(tmp_path / "extra.csv", "of\nextra\n")
    assert len(warned(tmp_path, "extra.csv", "no split", split="all")) == 2


def test_a_saved_test_set_is_not_the_training_set(tmp_path):
    datasets.Dataset.from_dict({"n": [1]}, split="test").save_to_disk(tmp_path)
    assert samples(tmp_path, split="test") == [{"n": 1}]
    assert 'no split "train"' in refusal(tmp_path, split="train")


def test_data_with_the_name_of_a_manifest_is_warned_of(tmp_path):
    for name in "city", "state":
        write(tmp_path / f"{name}.json", json.dumps({"of": name}, indent=1))
    for split in None, "train":
        assert warned(tmp_path, "state.json", split=split) == [{"of": "city"}]
