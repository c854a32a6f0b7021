"""The recipes of docs/frameworks.md, on ranks that train together over gloo.

The frameworks are slow to import, so each has one script in frameworks/ that makes all its runs.
"""

import json
import subprocess
import sys

import pytest
from harness import ROOT, cli, flat, python_command, source

TRAIN, VALID, STEPS, EPOCHS = 43, 21, 6, 3


@pytest.fixture
def run(start_server, tmp_path):
    """Runs a script. Returns a function that gives each rank's result of one of its recipes."""
    config = tmp_path / "shardfeed.toml"
    config.write_text(
        "".join(
            f"[datasets.{name}]\nsource = '{source('plain:Numbers')}'\n"
            f"workers = 1\nargs = {{ length = {length} }}\n"
            for name, length in (("train", TRAIN), ("valid", VALID))
        )
        + "".join(
            f"[datasets.{kind.lower()}]\nsource = '{source(f'short:{kind}')}'\nworkers = 1\n"
            for kind in ("Indexed", "Stream")
        )
    )
    server = start_server("--config", config)

    def results(recipe):
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{recipe}-*.json"))]

    def start(script):
        path = ROOT / "tests" / "frameworks" / f"with_{script}.py"
        done = cli("run", "--", sys.executable, path, server.address, tmp_path, cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return results

    return start


def assert_epochs(ranks, samples=TRAIN):
    """Takes each rank's batches of indices."""
    assert [len(batches) for batches in ranks] == [EPOCHS * STEPS] * 2
    orders = [
        flat(flat(batches[start : start + STEPS]) for batches in ranks)
        for start in range(0, EPOCHS * STEPS, STEPS)
    ]
    assert [sorted(order) for order in orders] == [list(range(samples))] * EPOCHS
    assert len(set(map(tuple, orders))) == EPOCHS


def assert_training(ranks, samples=TRAIN):
    assert_epochs([rank["whole"]["batches"] for rank in ranks], samples)
    assert ranks[0]["whole"]["weight"] == ranks[1]["whole"]["weight"] != [1, 1]
    for rank in ranks:
        whole = rank["whole"]
        assert list(rank["resumed"]) == ["2", "6", "8"]
        for step, resumed in rank["resumed"].items():
            assert resumed["batches"] == whole["batches"][int(step) :], f"from step {step}"
            assert resumed["weight"] == whole["weight"], f"from step {step}"


def assert_recipe(ranks):
    assert_training(ranks)
    assert [rank["evaluated"] for rank in ranks] == [list(range(VALID))] * 2


def assert_like_torch(ranks):
    """The same samples and rate in each step, and the same run on from each step."""

    def samples(runs):
        return [sorted(flat(step)) for step in zip(*(it["batches"] for it in runs), strict=True)]

    assert len(ranks) == 2 and len(ranks[0]) >= 2
    for name in ranks[0]:
        accumulation = int(name[-1])
        theirs, whole = ([rank[name][run] for rank in ranks] for run in ("torch", "whole"))
        assert flat(samples(whole))[:48] == [*range(24), *range(100, 124)], name
        assert samples(whole) == samples(theirs), name
        for rank in ranks:
            runs = rank[name]
            assert len(runs["whole"]["rates"]) == {1: 6, 2: 4}[accumulation], name
            for fact in ("rates", "steps", "weight"):
                assert runs["whole"][fact] == pytest.approx(runs["torch"][fact]), name
            after_epoch = [(3, runs["after_epoch"])] if "after_epoch" in runs else []
            for step, resumed in [*enumerate(runs["resumed"], 1), *after_epoch]:
                batches = runs["whole"]["steps"][step - 1]
                rest = {"batches": runs["whole"]["batches"][batches:]}
                rest |= {"rates": runs["whole"]["rates"][step:], "weight": runs["whole"]["weight"]}
                assert {fact: resumed[fact] for fact in rest} == rest, f"{name} from step {step}"


def test_ddp_and_tensor_parallelism(run):
    results = run("torch")
    assert_like_torch(results("every_step"))
    assert_recipe(results("ddp"))

    processes = results("tensor_parallel")
    first, its_twin, second, other_twin = (process["batches"] for process in processes)
    assert (first, second) == (its_twin, other_twin)
    assert_epochs([[batch["index"] for batch in batches] for batches in (first, second)])
    assert [process["with_absent_rank"] for process in processes] == [first] * 4


def test_lightning(run):
    results = run("lightning")
    assert_like_torch(results("every_step"))
    assert results("beside") == [[3], [3]]
    assert results("limited")[0] == [[100, 108]] * 6
    assert_recipe(results("loader"))

    ranks = results("dataloader")
    extra = {"retries": 5, "sample_timeout": "77s", "on_error": "skip", "max_skipped": 3}
    for rank in ranks:
        assert rank["is_ours"]
        assert (rank["sampler"], rank["extra"]) == ("DistributedSampler", extra)
        assert rank["whole"] == rank["torch"]
        assert rank["resumed"]["2"]["batches"] == rank["whole"]["batches"][2:]
    assert_epochs([rank["whole"]["batches"] for rank in ranks], samples=48)
    assert_training(ranks, samples=48)


def test_accelerate(run):
    results = run("accelerate")
    assert_recipe(results("accelerate"))
    assert_like_torch(results("every_step"))
    for replaced, scheduler, skipping in results("mistakes"):
        assert "call shardfeed.patch() first" in replaced
        assert "ends 2 times too early" in scheduler
        assert "call set_epoch(epoch, step)" in skipping


def test_transformers_trainer(run):
    results = run("transformers")
    ranks = results("every_step")
    for rank in ranks:
        for expected, said in rank.pop("said").items():
            assert expected in said and bool(said) == bool(expected)
    assert_like_torch(ranks)

    ranks = results("transformers")
    assert_recipe(ranks)
    assert_recipe([rank["accumulated"] for rank in ranks])
    for rank in ranks:
        assert rank["predicted"] == list(range(VALID))
        tail, batch_size, world_size = rank["refusals"]
        assert 'tail="pad"' in tail
        assert "per_device_eval_batch_size" in batch_size
        assert "world_size is 1" in world_size


def test_importing_shardfeed_imports_no_framework():
    command = python_command("import sys, shardfeed; print(*sys.modules)")
    modules = subprocess.check_output(command, text=True, timeout=60).split()
    assert "shardfeed" in modules
    assert not {"shardfeed.transformers", "transformers", "accelerate", "lightning"} & {*modules}
