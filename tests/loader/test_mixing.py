"""Datasets of parts, `weights`, `epoch_size` and `locate`."""

import base64
import collections
import itertools
import json
import math
import os
import pickle
import random
import re
import signal

import datasets
import numpy as np
import pytest
import shardfeed
import torch
from formats import FORMATS, flags, ids, write, write_lines
from harness import cli, digests, flat
from stock import program, run

LENGTHS = {"a": 37, "b": 5, "c": 120, "d": 1}


def parts(names="abcd"):
    return {name: [f"{name}{index}" for index in range(LENGTHS[name])] for name in names}


def load(source, **options):
    return shardfeed.load(source, **{"batch_size": 16, "workers": 1, "output": "numpy", **options})


def stream(source, epochs=1, **options):
    with load(source, **options) as loader:
        return flat(flat(loader) for _ in range(epochs))


def of_part(samples, name):
    return [sample for sample in samples if sample[0] == name]


@pytest.fixture
def served(start_server, tmp_path):
    """A server with a dataset for each choice of parts, named after them."""
    choices = ["abcd", "abc", "bc", "acd"]
    path = write(tmp_path / "data.py", "\n".join(f"{it} = {parts(it)!r}" for it in choices))
    return start_server(*(f"python:{path}:{it}" for it in choices), "--workers", 1)


def test_without_weights_the_parts_follow_each_other_or_are_shuffled_together():
    stored = flat(parts().values())
    assert stream(parts("dcab"), epochs=2) == stored * 2
    first, second = np.split(np.array(stream(parts(), epochs=2, shuffle=True)), 2)
    assert sorted(first) == sorted(second) == sorted(stored) and list(first) != list(second)
    assert {sample[0] for sample in first[:20]} >= {"a", "c"}


def test_an_epoch_size_cuts_an_endless_run_of_ordinary_epochs():
    numbers = list(range(50))
    whole = stream(numbers, epochs=3, shuffle=True, collate=list)
    assert stream(numbers, epochs=5, shuffle=True, epoch_size=30, collate=list) == whole


def test_each_prefix_has_its_shares_and_each_part_its_own_passes(served):
    rng, passes = random.Random(15), {}
    for _ in range(12):
        weights = {name: rng.choice([0.7, 3, 1e-3, 1 / 3, 12]) for name in rng.sample("abcd", 3)}
        size = rng.randrange(50, 300)
        with served.connect(
            "abcd", batch_size=9, shuffle=True, weights=weights, epoch_size=size
        ) as it:
            samples = flat(flat(it) for _ in range(3))
        counts = collections.Counter()
        for number, sample in enumerate(samples, 1):
            counts[sample[0]] += 1
            for name, weight in weights.items():
                share = number * weight / sum(weights.values())
                assert abs(counts[name] - share) < math.log2(3) + 1
        assert len(samples) == 3 * size and set(counts) <= set(weights)
        for name in weights:
            own, known = of_part(samples, name), passes.setdefault(name, [])
            assert own[: len(known)] == known[: len(own)]
            passes[name] = max(own, known, key=len)
    for name, own in passes.items():
        whole = [
            own[at : at + LENGTHS[name]] for at in range(0, len(own) - LENGTHS[name], LENGTHS[name])
        ]
        assert all(sorted(one) == sorted(parts()[name]) for one in whole)
    assert passes["a"][:37] != passes["a"][37:74]


@pytest.mark.parametrize("seed", range(4))
def test_no_part_repeats_or_loses_a_sample_whatever_changes_at_a_resume(served, seed):
    rng, state, seen = random.Random(seed), None, []
    for _ in range(8):
        names = rng.choice(["abcd", "abc", "bc", "acd"])
        weights = {
            name: rng.randint(1, 9) for name in rng.sample(names, rng.randint(1, len(names)))
        }
        world, size = rng.randint(1, 3), rng.randint(2, 7)
        options = {"batch_size": size, "shuffle": True, "weights": weights, "world_size": world}
        options |= {} if state else {"epoch_size": 90}
        # A step that the ranks cannot share evenly would end the model, and not the mix.
        ranks = [
            served.connect(names, rank=rank, tail="uneven", **options) for rank in range(world)
        ]
        for rank in ranks if state else ():
            rank.load_state_dict(json.loads(json.dumps(state)))
        steps = itertools.zip_longest(*ranks, fillvalue=[])
        taken = flat(flat(step) for step in itertools.islice(steps, rng.randint(1, 14)))
        assert {sample[0] for sample in taken} <= set(weights)
        seen, state = seen + taken, ranks[0].state_dict()
        assert len(seen) == state["epoch"] * 90 + state["position"]
        for rank in ranks:
            rank.close()
    for name in "abcd":
        alone = {"weights": {name: 1}, "epoch_size": len(seen), "batch_size": len(seen)}
        (own,) = served.connect("abcd", shuffle=True, **alone)
        assert of_part(seen, name) == own[: len(of_part(seen, name))]


def test_a_schedule_and_a_resume_keep_the_unbroken_stream():
    weights = {0: {"a": 1}, 50: {"a": 1, "c": 3}, 130: {"b": 1}}
    options = {"weights": weights, "epoch_size": 64, "shuffle": True}
    whole = stream(parts(), epochs=3, **options)
    assert [len(of_part(whole[:130], name)) for name in "abc"] == [70, 0, 60]
    assert {sample[0] for sample in whole[130:]} == {"b"}
    with load(parts(), **options) as first, load(parts(), **options) as second:
        first.set_epoch(1)
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert second.state_dict() == first.state_dict()
        with pickle.loads(pickle.dumps(second)) as copy:
            assert flat(copy) + flat(copy) == whole[80:]
    # Under other weights, set_epoch counts from the state, and can go back before it.
    with load(parts(), weights={"c": 1}, shuffle=True) as third:
        third.load_state_dict(first.state_dict())
        third.set_epoch(1, 0)
        again = flat(third)
        assert again[:16] == whole[64:80] and {sample[0] for sample in again[16:]} == {"c"}


def test_it_starts_at_once_at_any_position():
    weights = {"a": 0.30000000000000004, "c": 1.2345678901234567e-9}
    with load(parts(), weights=weights, epoch_size=10**6) as loader:
        loader.set_epoch(10**6, 5)
        batch = next(iter(loader))
    place = 10**12 + 80
    count = place - math.ceil(place * weights["c"] / sum(weights.values()))
    assert batch == [f"a{(count + step) % 37}" for step in range(16)]


def test_a_state_says_which_part_has_changed():
    with load(parts(), epoch_size=20) as loader:
        state = loader.state_dict()
    assert state["version"] == 2
    for source, options, words in [
        (parts() | {"b": ["b0"]}, {}, 'part "b" had 5 samples, and now has 1'),
        (parts(), {"transform": str.upper}, 'part "a" had another version'),
        (parts(), {"epoch_size": 21}, "epoch_size=20"),
        (["x"], {}, "parts or an epoch_size"),
        (["x"], {"epoch_size": 20}, "only one of"),
    ]:
        with load(source, **options) as loader, pytest.raises(shardfeed.StateMismatch, match=words):
            loader.load_state_dict(state)


MIXED = """
import numpy as np, shardfeed

class Made:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 70

    def __getitem__(self, index):
        return {"id": -index - 1000 * self.epoch, "noise": np.random.rand()}

def noisy(row):
    return {"id": int(row["id"]), "noise": np.random.rand()}

def mix(root):
    files = {"shuffle_window": "8KiB", "transform": noisy}
    return {
        "made": Made(),
        "lines": shardfeed.Files(f"{root}/lines", block_bytes="1KiB", split="[10:]", **files),
        "arrays": shardfeed.Files(f"{root}/arrays", filter=lambda row: row["id"] % 2, **files),
    }
"""


@pytest.mark.filterwarnings("ignore:.*few blocks")
def test_files_and_python_parts_give_the_same_bytes_through_kills(start_server, tmp_path):
    FORMATS["jsonl-gz"](tmp_path / "lines", [300, 200])
    FORMATS["safetensors"](tmp_path / "arrays", [400])
    source = f"python:{write(tmp_path / 'data.py', MIXED)}:mix"
    arguments = source, "--args", json.dumps({"root": str(tmp_path)}), "--workers", 2
    servers = start_server(*arguments), start_server(*arguments)
    options = {"batch_size": 10, "shuffle": True, "epoch_size": 12_000, "output": "numpy"}
    options["weights"] = {"made": 1, "lines": 2, "arrays": 1}
    quiet = servers[0].connect(**options)
    quiet.set_epoch(2)
    expected, batches = list(quiet), []
    found = {number for batch in expected for number in batch["id"].tolist()}
    assert found == {*range(-2069, -1999), *range(10, 500), *range(1, 400, 2)}

    loader = shardfeed.connect([server.address for server in servers], **options)
    loader.set_epoch(2)
    for step, batch in enumerate(loader):
        batches.append(batch)
        if step in (5, 400):
            os.kill(servers[0].status()["datasets"][0]["workers"][0]["pid"], signal.SIGKILL)
        if step == 200:
            servers[1].stop(signal.SIGKILL)
    assert digests(batches) == digests(expected)


@pytest.mark.parametrize(
    "names", [("jsonl-zst", "jsonl"), ("parquet", "arrow"), ("npy", "pt"), ("csv", "parquet")]
)
def test_parts_of_files_are_batched_as_one_source_is(tmp_path, names):
    folders = {name: FORMATS[name](tmp_path / name, [150, 50])[0] for name in names}
    options = {"shuffle_window": "64KiB", "split": "[:90%]", "split_seed": 1, "quote": "double"}
    options |= {"columns": ["id", "text"]} if "csv" in names else {}
    with load(folders, shuffle=True, workers=2, **options) as loader:
        found = collections.Counter(flat(map(ids, loader)))
    assert len(found) == 180 and set(found.values()) == {2}


def test_a_config_file_has_parts_which_prepare_fills_the_cache_for(tmp_path, start_server):
    for name in "web", "code":
        write_lines(tmp_path / f"{name}.jsonl", ({"text": f"{name}{n}", name: n} for n in range(9)))
    write(tmp_path / "data.py", "def made(count):\n    return [{'text': 'made'}] * count")
    config = write(
        tmp_path / "serve.toml",
        '[datasets.mix]\nworkers = 1\ncolumns = ["text"]\nsplit = "[:2]"\n'
        '[datasets.mix.parts.web]\nsource = "web.jsonl"\n'
        '[datasets.mix.parts.code]\nsource = "code.jsonl"\nsplit = "[-1:]"\n'
        '[datasets.mix.parts.made]\nsource = "python:data.py:made"\nargs = {count = 5}\n',
    )
    assert [line[:8] for line in cli("prepare", "--config", config).stdout.splitlines()] == [
        "mix/code",
        "mix/web:",
    ]
    server = start_server("--config", config)
    texts = ["code8", "made", "made", "web0", "web1"]
    assert list(server.connect(batch_size=9)) == [{"text": texts}]
    assert [
        sample["text"] for sample in shardfeed.RemoteDataset(server.address).__getitems__([4, 0])
    ] == ["web1", "code8"]
    write(config, '[datasets.mix.parts.web]\nsource = "web.jsonl"\nworkers = 2\n')
    assert "workers is not an option of a part" in cli("serve", "--config", config).stderr


def test_locate_finds_the_samples_of_a_step(tmp_path, start_server):
    folder, _ = FORMATS["jsonl"](tmp_path / "set", [30, 20])
    files = shardfeed.Files(folder, split="[20%:]", split_seed=0, columns="id")
    made = [{"id": -n} for n in range(9)]
    options = {"shuffle": True, "rank": 1, "world_size": 2, "batch_size": 4}
    with load({"files": files, "made": made}, weights={"files": 3, "made": 1}, **options) as loader:
        loader.set_epoch(3)
        for step, batch in enumerate(loader):
            found = loader.locate(step)
            assert found == loader.locate(step, epoch=3) != loader.locate(step, epoch=4)
            for number, it in zip(batch["id"].tolist(), found, strict=True):
                assert {"files": files, "made": made}[it.part][it.index]["id"] == number
                place = (f"{folder}/part-00{number // 30}.jsonl", number % 30)
                assert (it.file, it.row) == (place if it.part == "files" else (None, None))
        with pytest.raises(ValueError, match="no step 99"):
            loader.locate(99)

    remote = start_server(folder, *flags({"split": "[5:]", "workers": 1})).connect(**options)
    for step, batch in enumerate(remote):
        assert [(it.part, it.index + 5) for it in remote.locate(step)] == [
            (None, n) for n in ids(batch)
        ]
    with load([1, 0], transform=lambda _: os.abort(), batch_size=2) as loader:
        assert [it.index for it in loader.locate(0)] == [0, 1]


def test_a_bad_sample_names_its_part_and_can_be_skipped():
    source = {"a": [1, 2], "b": [3, 0, 4]}
    with pytest.raises(shardfeed.SampleError, match='sample 1 of the part "b"'):
        stream(source, transform=lambda n: 12 // n)
    assert stream(source, transform=lambda n: 12 // n, on_error="skip") == [12, 6, 4, 3]


def test_bad_weights_and_bad_parts_are_refused_before_the_first_batch(tmp_path):
    for weights, words in [
        ({"x": 1}, 'part "x", but the parts are ."a", "b"'),
        ({"a": -1}, "must be finite"),
        ({"a": math.nan}, "must be finite"),
        ({"a": math.inf}, "must be finite"),
        ({"a": 0}, "all weights are zero"),
        ({"a": 1, "none": 1}, "no samples"),
        ({5: {"a": 1}}, "start at 0"),
        ({"a": 1, "b": 1e-300}, "round them"),
    ]:
        with pytest.raises(ValueError, match=words):
            load(parts() | {"none": []}, weights=weights)
    with pytest.raises(ValueError, match="has none"):
        load([1], weights={"a": 1})

    one, other = (write_lines(tmp_path / f"{key}.jsonl", [{key: 1}]) for key in "xy")
    records = {"a": {"m": {"p": 1}}, "b": {"m": {"p": 1, "q": 2}}}
    nested = {key: write_lines(tmp_path / f"{key}.jsonl", [it]) for key, it in records.items()}
    table = datasets.Dataset.from_dict({"x": [1]})
    for source, options, words in [
        ({"a": one, "b": other}, {}, r'"a" has the fields \["x"\], but "b" has \["y"\]'),
        ({"a": one, "b": [{"x": 1, "y": 2}]}, {}, "part 'a' has the fields"),
        ({"a": [{"m": {"p": 1}}], "b": [{"m": {"p": 1, "q": 2}}]}, {}, "m.q"),
        (nested, {}, "m.q"),
        ({"a": one}, {"split": "test"}, "train"),
        ({"a": [1]}, {"split": "90%"}, "no part is made of files"),
        ({"a": [1], "b": 7}, {}, "the part 'b' gave"),
        (datasets.DatasetDict(train=table), {}, "pick one of"),
        ({"x": np.zeros(3), "y": torch.zeros(3)}, {}, "bare array"),
        ({"a": iter([1])}, {}, "not a dataset with indices"),
        ({"a": [1]}, {"start": "spawn"}, "fork"),
    ]:
        with pytest.raises(shardfeed.DatasetError, match=words):
            load(source, **options)
    with pytest.raises(shardfeed.SampleError, match="part 'a' has the fields"):
        stream({"a": one, "b": [{"x": 1}, {"x": 1, "y": 2}]})
    assert stream({"a": one, "b": other}, collate=list) == [{"x": 1}, {"y": 1}]
    assert stream({0: "a", 1: "b"}) == ["a", "b"]


def test_windows_that_cannot_fit_together_are_refused(tmp_path, start_server):
    write_lines(tmp_path / "a.jsonl", [{"text": "x" * 1000}] * 2000)
    tables = "".join(f'[datasets.mix.parts.{name}]\nsource = "a.jsonl"\n' for name in "abc")
    server = start_server(
        "--config", write(tmp_path / "c.toml", tables), "--buffer=5MiB", "--workers=1"
    )
    with pytest.raises(ValueError, match=r"3 parts take .* buffer of 5\.0 MiB"):
        next(iter(server.connect(shuffle=True)))
    assert len(next(iter(server.connect(weights={"a": 1, "b": 1}, batch_size=3)))["text"]) == 3


def test_a_stock_client_asks_for_a_mix_and_for_indices(served):
    def texts(**request):
        flags = "-plaintext", "-d", json.dumps({"dataset": "bc", **request})
        done = run(program("grpcurl"), *flags, served.address, "shardfeed.v1.FeedService/Read")
        payloads = [base64.b64decode(it) for it in re.findall(r'"data": "(.*?)"', done.stdout)]
        return [re.findall(r"[bc]\d+", it.decode("latin-1")) for it in payloads] or done.stderr

    mix = {"epoch_size": 6, "phases": [{"weights": [1, 2]}]}
    ours = served.connect("bc", batch_size=3, weights={"b": 1, "c": 2}, epoch_size=6)
    ours.set_epoch(7)
    assert texts(batch_size=3, epoch=7, mix=mix) == list(ours)
    assert texts(indices=[{"samples": [124, 0]}, {"samples": [5]}]) == [["c119", "b0"], ["c0"]]
    assert "125 is out of range" in texts(indices=[{"samples": [125]}])
    assert "each of 2 parts" in texts(batch_size=3, mix={"phases": [{"weights": [1]}]})
    assert "starts after" in texts(batch_size=3, mix={"phases": [{"start": 1, "weights": [1, 1]}]})


def test_our_trainer_resumes_a_mix_under_other_weights(tmp_path):
    from shardfeed.transformers import Trainer
    from transformers import TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, number):
            self.seen += number.tolist()
            return {"loss": self.weight.sum()}

    def train(weights, steps, resume):
        source = {
            "a": [{"number": n} for n in range(40)],
            "b": [{"number": -n} for n in range(1, 41)],
        }
        options = {"max_steps": steps, "save_steps": 3, "per_device_train_batch_size": 4}
        args = TrainingArguments(
            tmp_path, use_cpu=True, report_to="none", disable_tqdm=True, **options
        )
        (model := Model(1, 1)).seen = []
        with load(source, batch_size=4, weights=weights, output="torch") as loader:
            Trainer(model=model, args=args, train_dataset=loader).train(resume)
        return model.seen

    assert sorted(train({"a": 3, "b": 1}, 3, None)) == [-3, -2, -1, *range(9)]
    assert sorted(train({"a": 1, "b": 3}, 5, True)) == [*range(-9, -3), 9, 10]


def test_a_part_keeps_what_it_says_itself_and_takes_the_rest(tmp_path):
    write_lines(tmp_path / "a/train.jsonl", ({"n": n} for n in range(4)))
    write_lines(tmp_path / "a/test.jsonl", [{"n": -1}])
    for own, whole, expected in [("train", "[75%:]", [3]), ("[:1]", "train[2:]", [0])]:
        with load({"a": shardfeed.Files(tmp_path / "a", split=own)}, split=whole) as loader:
            assert next(iter(loader))["n"].tolist() == expected

    path = write(tmp_path / "t.bin", np.arange(4, dtype="<u2").tobytes())
    source = {"a": shardfeed.Files(path, header_bytes=0), "b": path}
    found = stream(source, dtype="uint16", seq_len=2, header_bytes=4)
    assert np.array(found).tolist() == [[0, 1], [2, 3], [2, 3]]


def test_parts_whose_types_differ_are_warned_of(tmp_path):
    source = {
        key: write_lines(tmp_path / f"{key}.jsonl", [{"n": n}]) for key, n in [("a", 1), ("b", 0.5)]
    }
    with pytest.warns(RuntimeWarning, match='"n" is int64 in the part "a", but float64'):
        load(source).close()


def test_resumes_that_change_what_an_epoch_or_a_step_is_say_so():
    with load(parts("abc"), batch_size=3) as first:
        next(iter(first))
        begun = first.state_dict()
        first.set_epoch(0, len(first) - 1)
        list(first)
        ended = first.state_dict()
    with load(parts("ab"), batch_size=4) as second:
        second.load_state_dict(ended)
        second.set_epoch(0)
        with pytest.warns(RuntimeWarning, match="no longer has each sample once"):
            assert list(second) == []
    with load(parts("abc"), batch_size=4) as third:
        third.load_state_dict(begun)
        with pytest.raises(ValueError, match="no step numbers"):
            third.locate(0)
        assert [it.index for it in third.locate(0, epoch=1)] == [0, 1, 2, 3]


def test_a_schedule_too_large_for_a_request_is_refused_at_once(served):
    weights = {10**6 + start: {"b": 1, "c": start + 1 / 3} for start in range(3000)}
    weights[0] = {"b": 1, "c": 1}
    with pytest.raises(ValueError, match="epoch 1 do not fit"):
        served.connect("bc", weights=weights, epoch_size=10**6)
