"""Tokens are made once, and the batches never depend on what the cache still has."""

import os
import shutil
import signal
import subprocess

import pytest
import shardfeed
from formats import flags, refusal, write
from harness import COMMAND, cli, descendants, digest, digests, wait_gone, wait_until
from texts import documents, packs, write_texts

CUT = {"pack": "cut", "seq_len": 64}


def entries(cache_dir):
    return {path: path.stat().st_ino for path in cache_dir.rglob("*.tokens")}


@pytest.fixture
def corpus(tmp_path):
    for number in range(4):
        write_texts(tmp_path / "corpus" / f"{number}.jsonl.gz", documents(2000, seed=number))
    return tmp_path / "corpus"


def test_shards_of_prepare_make_all_that_any_packing_or_split_needs(corpus, words, cache_dir):
    for shard, count in ("0/2", 2), ("1/2", 4):
        done = cli("prepare", corpus, "--shard", shard, *flags(words))
        assert done.stdout.startswith("corpus: 2 files") and done.stdout.endswith(" tokens\n")
        assert len(made := entries(cache_dir)) == count
    packs(corpus, **CUT, **words)
    packs(corpus, pack="fit", seq_len=128, split="[:50%]", shuffle_window="64MiB", **words)
    packs({"a": corpus}, **CUT, **words)
    assert entries(cache_dir) == made

    write_texts(corpus / "4.jsonl.gz", documents(10))
    packs(corpus, **CUT, **words)
    assert len(entries(cache_dir).items() - made.items()) == 1


def test_only_the_files_of_a_slice_are_tokenised(corpus, words, cache_dir):
    packs(corpus, split="[:25%]", **CUT, **words)
    assert len(entries(cache_dir)) == 1


GATED = """
import os, time

def tokenize(row):
    if row["text"] == "w3 w3 w3 w3" and os.path.exists(gate := os.environ["GATE"]):
        open(gate + ".reached", "w").close()
        time.sleep(600)
    return [int(word[1:]) for word in row["text"].split()] + [0]
"""


def test_a_run_that_is_killed_goes_on_where_it_stopped(
    corpus, words, cache_dir, tmp_path, spawn, monkeypatch
):
    write_texts(corpus / "4.jsonl.gz", [[3, 3, 3, 3]])
    options = {"tokenizer": f"python:{write(tmp_path / 'gated.py', GATED)}:tokenize"}
    monkeypatch.setenv("GATE", str(gate := write(tmp_path / "gate", "")))
    prepare = spawn([COMMAND, "prepare", corpus, *flags(options)], stderr=subprocess.DEVNULL)
    wait_until(lambda: len(entries(cache_dir)) == 4 and gate.with_suffix(".reached").exists())
    made, helpers = entries(cache_dir), descendants(prepare.pid)
    prepare.send_signal(signal.SIGKILL)
    wait_gone(helpers)

    gate.unlink()
    batch = packs(corpus, eos=0, **CUT, **options)
    assert len(entries(cache_dir).items() - made.items()) == 1
    assert digest(batch) == digest(packs(corpus, **CUT, **words))


def delete(cache_dir):
    shutil.rmtree(cache_dir, ignore_errors=True)


def flip_a_byte(cache_dir):
    for path in entries(cache_dir):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\xff", 5001)


def cut_short(cache_dir):
    for path in entries(cache_dir):
        os.truncate(path, 5000)


def swap(cache_dir):
    one, other, *_ = entries(cache_dir)
    one.write_bytes(other.read_bytes())


@pytest.mark.filterwarnings("ignore:.*being made again")
@pytest.mark.parametrize("harm", [delete, flip_a_byte, cut_short, swap])
def test_tokens_that_are_lost_or_damaged_are_made_again(harm, corpus, words, cache_dir):
    options = {"batch_size": 256, "workers": 2, "shuffle": True, **CUT, **words}
    files = shardfeed.Files(corpus, **CUT, **words)
    wanted_samples = digest(files.__getitems__(range(0, len(files), 3)))
    with shardfeed.load(corpus, **options) as loader:
        wanted = digests(loader)
        harm(cache_dir)
        loader.set_epoch(0)
        assert digests(loader) == wanted
        harm(cache_dir)
        loader.set_epoch(1)
        after = digests(loader)
        assert loader.failures == []
    harm(cache_dir)
    assert digest(files.__getitems__(range(0, len(files), 3))) == wanted_samples
    harm(cache_dir)
    with shardfeed.load(corpus, **options) as loader:
        assert [digests(loader), digests(loader)] == [wanted, after]


def test_a_tokenizer_that_gives_other_tokens_later_is_an_error(corpus, cache_dir):
    options = {"tokenizer": lambda row: [os.getpid(), 5], "eos": 0, "on_error": "skip", **CUT}
    with shardfeed.load(corpus, workers=1, **options) as loader:
        shutil.rmtree(cache_dir)
        with pytest.raises(shardfeed.SampleError, match="the tokenizer now gives different"):
            list(loader)


def test_a_cache_that_is_too_small_is_refused_with_both_sizes(corpus, words):
    said = refusal(corpus, cache_size="200KiB", **CUT, **words)
    assert "the tokens need about 3" in said and "has room for 200.0 KiB" in said
    parts = {path.name: path for path in corpus.iterdir()}
    with pytest.raises(shardfeed.DatasetError, match=r"has room for 200\.0 KiB"):
        shardfeed.load(parts, cache_size="200KiB", workers=1, **CUT, **words)
