"""Python code as the tokeniser."""

import ctypes
import functools
import os
import random
import re
import subprocess
import time

import numpy as np
import pytest
import shardfeed
import torch
from formats import flags, inspect, refusal, samples, write, write_lines
from harness import digest, python_command
from models import SMOLLM2, downloaded
from texts import packs

# More than are tried for the key, so that only the last rows show an edit.
ROWS = 100


@pytest.fixture
def path(tmp_path, cache_dir):
    return write_lines(tmp_path / "a.jsonl", ({"n": n} for n in range(ROWS)))


def last(path, tokenizer, **options):
    return samples(path, tokenizer=tokenizer, **options)[-1]["input_ids"]


def test_it_may_return_ids_in_any_form_labels_or_none(path):
    def tokenize(row):
        n = row["n"]
        forms = [
            [n, 1],
            np.array([n, 1], np.uint8),
            {"input_ids": torch.tensor([[n, 1]]), "attention_mask": [1, 1]},
            {"input_ids": [n, 1], "labels": [-100, 7]},
            [],
        ]
        return forms[n] if n < len(forms) else None

    plain = [{"input_ids": [n, 1], "labels": [n, 1]} for n in range(3)]
    others = [{"input_ids": [3, 1], "labels": [-100, 7]}, {"input_ids": [], "labels": []}]
    assert samples(path, tokenizer=tokenize) == plain + others
    assert samples(path, tokenizer=tokenize, start="spawn") == plain + others
    assert shardfeed.Files(path, tokenizer=tokenize)[3]["labels"].tolist() == [-100, 7]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("text", "result must be a list of integers"),
        ([0.5], "result must be a list of integers"),
        ([[1, 2], [3]], "result must be a list of integers"),
        ([1 << 70], "that fit in int32"),
        ([1 << 40], "does not fit in int32"),
        ({"ids": [1]}, "returned ['ids'], but no input_ids"),
        ({"input_ids": [1], "assistant_masks": [1]}, "assistant_masks, which would be lost"),
        ({"input_ids": [1], "labels": [1], "loss_mask": [0]}, "loss_mask, which would be lost"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "turn its padding off"),
    ],
)
def test_an_answer_that_is_no_document_is_refused_with_its_row(answer, cause, path):
    said = refusal(path, tokenizer=lambda row: answer if row["n"] == 70 else [1])
    assert "a.jsonl: row 70: " in said and cause in said


def test_an_exception_a_crash_and_a_hang_name_their_row(path):
    said = refusal(path, tokenizer=lambda row: [1 // (70 - row["n"])])
    assert "a.jsonl: row 70: the tokenizer raised ZeroDivisionError" in said
    assert '1 // (70 - row["n"])' in said
    said = refusal(path, tokenizer=lambda row: [1] if row["n"] < 70 else ctypes.string_at(0))
    assert "a.jsonl: row 70: the tokenizer was killed by SIGSEGV (3 of 3 attempts)" in said

    def hang(row):
        return [1] if row["n"] < 70 else time.sleep(600)

    said = refusal(path, tokenizer=hang, sample_timeout=2, retries=0)
    assert "a.jsonl: row 70: the tokenizer was stuck for longer than sample_timeout" in said


@pytest.mark.filterwarnings("ignore:a tokenising process")
def test_a_process_that_dies_once_is_replaced(path, tmp_path):
    marker = str(write(tmp_path / "once", ""))

    def tokenize(row):
        if row["n"] == 70 and os.path.exists(marker):
            os.remove(marker)
            os.abort()
        return [row["n"], 0]

    batch = packs(path, tokenizer=tokenize, pack="cut", seq_len=2, eos=0)
    assert batch["input_ids"][:, 0].tolist() == list(range(ROWS))


def test_random_draws_do_not_depend_on_the_process_or_the_cache(path, tmp_path):
    def tokenize(row):
        return [random.randrange(999), np.random.randint(999), int(torch.randint(999, ()))]

    first = samples(path, tokenizer=tokenize)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    assert samples(path, tokenizer=tokenize, cache_dir=tmp_path / "other") == first
    assert len({str(sample) for sample in first}) == ROWS


def _of_code(value):
    namespace = {"__name__": __name__}
    exec(f"def tokenize(row): return [{value} if row['n'] == {ROWS - 1} else 0]", namespace)
    return namespace["tokenize"]


def _at_last(row, value):
    return [value if row["n"] == ROWS - 1 else 0]


class _Templated:
    def __init__(self, value):
        self.settings = {"template": " " * 10_000 + str(value), "names": {"a", "b"}}

    def __call__(self, row):
        return _at_last(row, int(self.settings["template"]))


def _of_pattern(value):
    pattern = re.compile(" " * 500 + str(value))
    return lambda row: _at_last(row, int(pattern.pattern))


def _of_cache(value):
    box = [value]
    get = functools.cache(lambda: box.pop())
    get()
    return lambda row: _at_last(row, get())


EDITS = {
    "code": _of_code,
    "closure": lambda value: lambda row: _at_last(row, value),
    "default": lambda value: lambda row, value=value: _at_last(row, value),
    "partial": lambda value: functools.partial(_at_last, value=value),
    "attribute": _Templated,
    "method": lambda value: _Templated(value).__call__,
    "pattern": _of_pattern,
    "cache": _of_cache,
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_never_reuses_old_tokens_and_the_same_callable_does(kind, path, cache_dir):
    assert [last(path, EDITS[kind](value)) for value in (1, 2, 1)] == [[1], [2], [1]]
    assert len(list(cache_dir.rglob("*.tokens"))) == 2


MODULE = """
import pathlib, helper

def tokenize(row):
    template = pathlib.Path(__file__).with_name("template").read_text()
    return [helper.first(), int(template)] if row["n"] == 99 else None if row["n"] else [0]
"""


def test_edits_to_modules_files_and_the_version_are_seen(path, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    name = f"python:{write(tmp_path / 'chat.py', MODULE)}:tokenize"
    for first, second in (1, 1), (2, 1), (2, 2):
        write(tmp_path / "helper.py", f"def first(): return {first}")
        write(tmp_path / "template", str(second))
        assert last(path, name) == [first, second]
    assert inspect(path, tokenizer=name)["text"]["dropped_by_tokenizer"] == ROWS - 2
    assert len(list(cache_dir.rglob("*.tokens"))) == 3
    last(path, name, version="2")
    assert len(list(cache_dir.rglob("*.tokens"))) == 4


NOTEBOOK = """
    import os, pathlib, shardfeed, sys, tokenizers, importlib

    os.chdir(sys.argv[1])
    sys.dont_write_bytecode = True

    def of_global(row):
        return [VALUE if row["n"] == 99 else 0]

    def of_import(row):
        if row["n"] < 99:
            return [0]
        from helper import value
        return [value()]

    class OfModule:
        def __call__(self, row):
            return [getattr(self.module, "value")() if row["n"] == 99 else 0]

    def of_native_file(row):
        words = tokenizers.Tokenizer.from_file("words.json")
        return words.encode("a").ids if row["n"] == 99 else [0]

    def last(tokenize):
        return shardfeed.Files("a.jsonl", tokenizer=tokenize)[99]["input_ids"][0]

    for VALUE in 1, 2:
        pathlib.Path("helper.py").write_text(f"def value(): return {VALUE}")
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": VALUE}, "a")).save("words.json")
        sys.modules.pop("helper", None)
        importlib.invalidate_caches()
        found = [last(of_global), last(of_import), last(of_native_file)]
        of_module = OfModule()
        of_module.module = importlib.import_module("helper")
        print(*map(int, [*found, last(of_module)]))
"""


def test_edits_are_seen_in_a_notebook_and_behind_modules_and_native_code(path):
    done = subprocess.run(python_command(NOTEBOOK, path.parent), stdout=subprocess.PIPE, text=True)
    assert done.stdout == "1 1 1 1\n2 2 2 2\n"


def test_a_new_shard_costs_only_itself_wherever_it_sorts(path, cache_dir):
    for name in "z", "0":
        samples(path.parent, tokenizer=_Templated(1))
        before = {*cache_dir.rglob("*.tokens")}
        write_lines(path.with_stem(name), [{"n": ROWS - 1}])
        samples(path.parent, tokenizer=_Templated(1))
        assert len({*cache_dir.rglob("*.tokens")} - before) == 1


def test_a_server_and_parts_run_it_by_name_or_as_an_object(path, tmp_path, start_server):
    code = write(tmp_path / "chat.py", "def tokenize(row): return [row['n'], 7]")
    options = {"pack": "cut", "seq_len": 10, "eos": 0}
    named = {"tokenizer": f"python:{code}:tokenize", **options}
    (served,) = start_server(path, "--workers=1", *flags(named)).connect(batch_size=512)
    assert served["input_ids"][1].tolist() == [5, 7, 6, 7, 7, 7, 8, 7, 9, 7]
    assert digest(packs({"a": path}, **named)) == digest(served)

    parts = {"a": path, "b": shardfeed.Files(path, tokenizer=lambda row: [9, 9])}
    both = packs(parts, tokenizer=lambda row: [row["n"], 7], **options)["input_ids"]
    assert (both[:20] == served["input_ids"]).all() and (both[20:] == 9).all()
    assert "has no absent" in refusal(path, tokenizer=f"python:{code}:absent")


def test_a_real_chat_template_is_applied_and_its_edit_is_seen(tmp_path, cache_dir):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(downloaded(SMOLLM2).parent)
    chats = [[{"role": "user", "content": f"What is {n}?"}] for n in range(ROWS)]
    chats[-1].insert(0, {"role": "tool", "content": "42"})
    path = write_lines(tmp_path / "a.jsonl", ({"messages": chat} for chat in chats))

    def tokenize(row):
        return tokenizer.apply_chat_template(row["messages"])

    before = last(path, tokenize)
    assert before == tokenize({"messages": chats[-1]})["input_ids"]
    assert last(path, tokenize) == before
    assert len(list(cache_dir.rglob("*.tokens"))) == 1
    tokenizer.chat_template += "{% if messages[0]['role'] == 'tool' %}!{% endif %}"
    assert last(path, tokenize) == [*before, tokenizer.convert_tokens_to_ids("!")]
