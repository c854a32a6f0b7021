"""Packs hold each token once, from any source, and are samples like any other."""

import os
import pickle
import random
import signal

import mock_stores
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import torch
from formats import flags, inspect, refusal, write, write_lines
from harness import cli, digest, digests, flat
from safetensors.numpy import save_file
from texts import (
    EOS,
    documents,
    ended,
    packs,
    pieces,
    whole_documents,
    write_megatron,
    write_texts,
)

CUT, FIT = {"pack": "cut", "seq_len": 64}, {"pack": "fit", "seq_len": 64}


def test_a_batch_is_what_a_model_takes(tmp_path, words):
    path = write_texts(tmp_path / "a.jsonl", [[5, 6], [7, 8, 9, 10], [11]])
    with shardfeed.load(path, batch_size=2, workers=1, pack="cut", seq_len=6, **words) as loader:
        (batch,) = loader
    assert {field.dtype for field in batch.values()} == {torch.int64}
    assert {name: field.tolist() for name, field in batch.items()} == {
        "input_ids": [[5, 6, 0, 7, 8, 9], [10, 0, 11, 0, 0, 0]],
        "labels": [[-100, 6, 0, -100, 8, 9], [-100, 0, -100, 0, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 0, 1]],
    }


@pytest.mark.filterwarnings("ignore:.*no label to learn from")
@pytest.mark.parametrize("seed", range(6))
def test_unpacking_gives_the_documents_back(seed, tmp_path, words):
    chance = random.Random(seed)
    seq_len, files = chance.choice([17, 64, 300]), chance.randint(1, 4)
    all_ids = [documents(chance.randint(1, 300), seq_len - 1, seed * 9 + n) for n in range(files)]
    for number, own in enumerate(all_ids):
        write_texts(tmp_path / f"{number}.jsonl{chance.choice(['', '.gz', '.zst'])}", own)
    options = {"seq_len": seq_len, "block_bytes": chance.choice([2000, 1 << 20]), **words}
    wanted, tokens = ended(flat(all_ids)), flat(ended(flat(all_ids)))

    cut = flat(pieces(packs(tmp_path, pack="cut", **options)))
    # A last token may be a pack with no label, and one of padding looks like a piece.
    assert cut == {1: tokens[:-1], seq_len - 1: [*tokens, EOS]}.get(len(tokens) % seq_len, tokens)
    assert whole_documents(packs(tmp_path, pack="fit", shuffle=True, **options)) == sorted(wanted)


def test_fitting_short_documents_fills_over_98_percent_in_several_groups(tmp_path, cache_dir):
    all_ids = ended(documents(14_000, longest=300))
    path = write_megatron(tmp_path / "a.bin", all_ids)
    options = {"pack": "fit", "seq_len": 2048, "eos": EOS}
    batch, seen = packs(path, shuffle=True, **options), inspect(path, **options)
    assert whole_documents(batch) == sorted(all_ids)
    filled = sum(map(len, all_ids)) / batch["input_ids"].size
    assert seen["blocks"] == 3
    assert filled > 0.98
    assert seen["text"]["padding"] == pytest.approx(1 - filled)


def _columns(path, all_ids, kind):
    pq.write_table(pa.table({"input_ids": pa.array(all_ids, kind)}), path, row_group_size=70)


SOURCES = {
    "a.jsonl": lambda path, ids: write_lines(path, ({"input_ids": own} for own in ids)),
    "a.parquet": lambda path, ids: _columns(path, ids, pa.list_(pa.int32())),
    "b.parquet": lambda path, ids: _columns(path, ids, pa.large_list(pa.uint16())),
    "megatron.bin": write_megatron,
    "wide.bin": lambda path, ids: write_megatron(path, ids, np.int32),
    "raw.bin": lambda path, ids: write(path, np.concatenate(ids).astype("<u2").tobytes()),
    "a.npy": lambda path, ids: np.save(path, np.concatenate(ids).astype("<u4")),
}


@pytest.mark.parametrize("name", SOURCES)
def test_tokens_give_the_packs_that_their_text_gives(name, tmp_path, words):
    all_ids = documents(200)
    text = write_texts(tmp_path / "text.jsonl", all_ids)
    SOURCES[name](tmp_path / name, ended(all_ids))
    own = {"eos": EOS, **({"dtype": "uint16"} if name == "raw.bin" else {})}
    for options in CUT, FIT:
        wanted = digest(packs(text, **words, **options))
        assert digest(packs(tmp_path / name, **own, **options)) == wanted


def test_remote_text_and_token_files_give_the_same_packs(tmp_path, words):
    all_ids = documents(200)
    wanted = digest(packs(write_texts(tmp_path / "a.jsonl.zst", all_ids), **words, **FIT))
    write_megatron(tmp_path / "a.bin", ended(all_ids))
    with mock_stores.Web() as web:
        for path in tmp_path.iterdir():
            web.put(path.name, path.read_bytes())
        assert digest(packs(f"{web.url}/a.jsonl.zst", **words, **FIT)) == wanted
        assert digest(packs(f"{web.url}/a.bin", eos=EOS, **FIT)) == wanted


def test_rows_of_a_tensor_are_documents(tmp_path, cache_dir):
    save_file({"input_ids": np.arange(1, 13).reshape(4, 3)}, tmp_path / "a.safetensors")
    batch = packs(tmp_path, pack="fit", seq_len=6, eos=EOS)
    assert pieces(batch) == np.arange(1, 13).reshape(4, 3).tolist()


def test_labels_are_kept_and_a_pack_without_any_is_left_out_and_counted(tmp_path, cache_dir):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 70, 80]},
        {"input_ids": [9, 10, 11, 12], "labels": [90, -100, -100, -100]},
        {"input_ids": [13, 70_000], "labels": [13, 70_000]},
    ]
    path, options = write_lines(tmp_path / "a.jsonl", rows), {"pack": "fit", "seq_len": 4, "eos": 0}
    with pytest.warns(RuntimeWarning, match="4 of 10 tokens are not read: 1 packs with no label"):
        batch = packs(path, **options)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8], [13, 70_000, 0, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 70, 80], [-100, 70_000, -100, -100]]
    assert inspect(path, **options)["text"]["packs_without_labels"] == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1 << 31]}, "row 1: one of its input_ids does not fit in int32"),
        ({"input_ids": [-1]}, "row 1: one of its input_ids is -1"),
        ({"input_ids": [5, None]}, 'row 1: the field "input_ids" has a null in it'),
        ({"input_ids": None}, 'row 1: the field "input_ids" is missing or null'),
        ({"labels": None}, 'row 1: the field "labels" is missing or null'),
        ({"labels": [5]}, "row 1: it has 2 input_ids, but 1 labels"),
        ({"labels": [5, -1]}, "row 1: one of its labels is -1"),
        ({"attention_mask": [1, 0]}, "row 1: its attention_mask has zeros"),
        ({"input_ids": [0.5]}, "not a list of integers"),
    ],
)
def test_bad_ids_are_refused_with_their_row(row, cause, tmp_path, cache_dir):
    good = {"input_ids": [5, 6], "labels": [5, 6], "attention_mask": [1, 1]}
    path = write_lines(tmp_path / "a.jsonl", [good, good | row])
    assert cause in refusal(path, eos=EOS, **CUT)


def test_a_loss_mask_is_not_passed_over(tmp_path, cache_dir):
    path = write_lines(
        tmp_path / "a.jsonl", [{"input_ids": [5, 6], "labels": [5, 6], "completion_mask": [0, 1]}]
    )
    assert '"completion_mask" would be lost' in refusal(path, eos=EOS, **CUT)
    assert pieces(packs(path, columns="input_ids", eos=EOS, **CUT)) == [[5, 6]]


@pytest.mark.parametrize("mask", [[True, False], [1.0, 0.0]])
def test_padding_is_refused_whatever_the_type_of_its_mask(mask, tmp_path, cache_dir):
    path = write_lines(tmp_path / "a.jsonl", [{"input_ids": [5, 0], "attention_mask": mask}])
    assert "attention_mask has zeros" in refusal(path, eos=EOS, **CUT)


def test_token_files_that_do_not_add_up_are_refused(tmp_path):
    path = write_megatron(tmp_path / "a.bin", ended(documents(9)))
    assert "does not fit in its uint16" in refusal(path, eos=70_000, **CUT)
    write(path, path.read_bytes()[:-2])
    assert ".idx" in refusal(path, eos=EOS, **CUT)


def test_a_token_file_that_changes_is_an_error_with_its_name(tmp_path):
    path = write_megatron(tmp_path / "a.bin", ended(documents(5000)))
    with shardfeed.load(path, batch_size=8, workers=1, eos=EOS, **CUT) as loader:
        list(loader)
        os.truncate(path, 100)
        with pytest.raises(shardfeed.SampleError, match=r"a\.bin") as raised:
            list(loader)
    assert raised.value.file == str(path)


def test_too_long_documents_are_refused_or_counted(tmp_path, words):
    short, long = [5, 6], list(range(10, 19))
    path = write_texts(tmp_path / "a.jsonl", [short, long, long])
    options = {"pack": "fit", "seq_len": 4, **words}
    assert "a.jsonl: row 1 has 10 tokens, and seq_len is 4; 2 of 3" in refusal(path, **options)

    chunks = [long[:4], long[4:8], [18, EOS]]
    chunked = whole_documents(packs(path, too_long="chunk", **options))
    assert chunked == sorted([[*short, EOS], *chunks, *chunks])
    with pytest.warns(RuntimeWarning, match="12 of 23 tokens are not read: 2 .* are truncated"):
        truncated = whole_documents(packs(path, too_long="truncate", **options))
    assert truncated == [[*short, EOS], long[:4], long[:4]]
    with pytest.warns(RuntimeWarning, match="20 of 23 tokens are not read: 2 .* are dropped"):
        assert whole_documents(packs(path, too_long="drop", **options)) == [[*short, EOS]]

    assert inspect(path, too_long="truncate", **options)["text"] == {
        "documents": 3,
        "tokens": 23,
        "packs": 3,
        "padding": 1 / 12,
        "dropped_by_tokenizer": 0,
        "dropped": 0,
        "truncated": 2,
        "packs_without_labels": 0,
        "lost_tokens": 12,
    }
    shown = cli("inspect", path, *flags({"too_long": "drop", **options})).stdout
    assert "tokens   23 in 3 documents\npacks    1, with 25.00% padding\n" in shown
    assert "2 documents longer than seq_len are dropped" in shown


@pytest.fixture
def corpus(tmp_path):
    all_ids = documents(600)
    for number in range(3):
        write_texts(tmp_path / "corpus" / f"{number}.jsonl.zst", all_ids[200 * number :][:200])
    return tmp_path / "corpus", ended(all_ids)


def is_even(row):
    return row["n"] % 2 == 0


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_a_split_and_a_filter_choose_documents_before_packing(start, corpus, words):
    folder, all_ids = corpus
    options = {"start": start, **FIT, **words}
    train = whole_documents(packs(folder, split="[:90%]", split_seed=1, **options))
    valid = whole_documents(packs(folder, split="[90%:]", split_seed=1, **options))
    assert len(valid) == 60
    assert sorted(train + valid) == sorted(all_ids)
    kept = whole_documents(packs(folder, split="[300:]", filter=is_even, **options))
    assert kept == sorted(all_ids[300::2])


def test_files_shows_the_packs_that_load_gives_and_locate_finds(corpus, words):
    (folder, all_ids), options = corpus, {"split": "[100:]", "filter": is_even, **FIT, **words}
    files = shardfeed.Files(folder, **options)
    with shardfeed.load(files, batch_size=4, shuffle=True, workers=2) as loader:
        batches, located = list(loader), loader.locate(step=3, epoch=0)
        assert loader.samples == len(files)
    copy = pickle.loads(pickle.dumps(files))
    for place, found in enumerate(located):
        sample = {name: field[place] for name, field in batches[3].items()}
        assert digest(files[found.index]) == digest(copy[found.index]) == digest(sample)
        first = all_ids[200 * int(os.path.basename(found.file)[0]) + found.row]
        assert sample["input_ids"][: len(first)].tolist() == first


def test_a_transform_and_a_collate_get_packs(corpus, words):
    options = {"batch_size": 3, "workers": 1, **CUT, **words}
    with (
        shardfeed.load(corpus[0], **options) as plain,
        shardfeed.load(corpus[0], transform=dict, **options) as transformed,
        shardfeed.load(corpus[0], collate=torch.utils.data.default_collate, **options) as collated,
    ):
        assert digests(plain) == digests(transformed) == digests(collated)


def test_parts_are_packed_apart_and_mixed_by_weight(tmp_path, corpus, words):
    tokens = write_megatron(tmp_path / "a.bin", [[2000 + n % 50] * 7 + [EOS] for n in range(400)])
    parts = {"text": shardfeed.Files(corpus[0], filter=is_even), "tokens": tokens}
    options = {"weights": {"text": 3, "tokens": 1}, "epoch_size": 400, **FIT, **words}
    batch = packs(parts, shuffle=True, **options)
    are_tokens = batch["input_ids"][:, 0] >= 2000
    assert are_tokens.sum() == 100
    assert (batch["input_ids"][~are_tokens] < 2000).all()
    seen = {tuple(ids) for ids in whole_documents(batch) if ids[0] < 2000}
    assert seen == {tuple(ids) for ids in corpus[1][::2]}
    assert digest(packs(parts, shuffle=True, transform=dict, **options)) == digest(batch)

    parts["tokens"] = shardfeed.Files(tokens, seq_len=32)
    with pytest.raises(shardfeed.DatasetError, match=r'"text" has a seq_len of 64, but .* has 32'):
        shardfeed.load(parts, **options)


def test_ranks_replicas_kills_and_a_resume_all_see_one_stream(corpus, words, start_server):
    options, reading = {**CUT, **words}, {"batch_size": 4, "shuffle": True, "output": "numpy"}
    with shardfeed.load(corpus[0], workers=1, drop_last=True, **options, **reading) as loader:
        stream = flat(batch["input_ids"].tolist() for batch in loader)
    servers = [start_server(corpus[0], "--workers=1", *flags(options)) for _ in range(2)]
    addresses = [server.address for server in servers]

    reading["batch_size"], seen = 2, []
    ranks = [shardfeed.connect(addresses, rank=it, world_size=2, **reading) for it in range(2)]
    for step, batches in zip(range(10), zip(*ranks, strict=True), strict=False):
        seen += flat(batch["input_ids"].tolist() for batch in batches)
        if step == 3:
            os.kill(ranks[0].workers[0].pid, signal.SIGKILL)
    assert sorted(seen) == sorted(stream[:40])
    with shardfeed.load(corpus[0], workers=2, **options, **reading) as alone:
        alone.load_state_dict(ranks[0].state_dict())
        rest = flat(batch["input_ids"].tolist() for batch in alone)
    assert rest[: len(stream) - 40] == stream[40:]


def test_a_llamas_loss_on_packs_is_its_loss_on_the_documents_one_by_one(tmp_path, words):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    # Large weights make attention matter.
    config = LlamaConfig(vocab_size=1000, num_hidden_layers=2, initializer_range=0.5, **sizes)
    model, all_ids = LlamaForCausalLM(config).eval(), documents(24)
    path = write_texts(tmp_path / "a.jsonl", all_ids)
    with shardfeed.load(path, batch_size=64, workers=1, **FIT, **words) as loader:
        (batch,) = loader

    with torch.no_grad():
        alone = [torch.tensor([ids]) for ids in ended(all_ids)]
        losses = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone]
        expected = (sum(losses) / sum(map(len, all_ids))).item()
        assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, rel=1e-5)
        del batch["position_ids"]
        assert model(**batch, use_cache=False).loss.item() != pytest.approx(expected, rel=1e-3)
