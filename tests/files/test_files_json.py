"""JSON comes back as Python's `json` reads it."""

import gzip
import json
import math
import random
import subprocess

import pytest
import shardfeed
import torch
from formats import hear, inspect, read, refusal, samples, warned, write, write_lines
from harness import COMMAND

ATOMS = [
    *(None, True, False, 0, -1, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, -(10**40)),
    *(0.0, -0.0, 2.0, 1e22, 5e-324, 1.7976931348623157e308, math.nan, math.inf, -math.inf),
]
LETTERS = 'ab ,:"\\/[]{}\n\r\t\0\x7f\u2028\ufeffé語😀'


def any_text(chance, letters):
    return "".join(chance.choices(letters, k=chance.randrange(6)))


def any_value(chance, letters, depth):
    match chance.randrange(6 if depth else 4):
        case 0:
            return chance.choice(ATOMS)
        case 1:
            return chance.choice([chance.randrange(-999, 999), chance.gauss(0, 1e6)])
        case 2 | 3:
            return any_text(chance, letters)
        case 4:
            return [any_value(chance, letters, depth - 1) for _ in range(chance.randrange(4))]
    keys = [any_text(chance, letters) for _ in range(chance.choice([0, 1, 3, 20]))]
    return {key: any_value(chance, letters, (depth - 1) // 2) for key in keys}


LAYOUTS = {
    "lines": lambda records, **how: "\n".join(json.dumps(record, **how) for record in records),
    "array": lambda records, **how: json.dumps(records, separators=(",", ":"), **how),
    "indented": lambda records, **how: json.dumps(records, indent=2, **how),
    "objects": lambda records, **how: "\n".join(json.dumps(r, indent=1, **how) for r in records),
    "key": lambda records, **how: json.dumps({"a": records, "b": {"c": records}, "d": 1}, **how),
}


def spelt(records):
    """Tells 2 from 2.0, and keeps the order of keys below the record's own."""
    return [sorted((key, json.dumps(value)) for key, value in one.items()) for one in records]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(4))
def test_any_records_come_back(tmp_path, layout, seed):
    chance, fields, is_ascii = random.Random(seed), ["a", "b c", 'é"'], seed % 2 == 0
    letters = LETTERS + ("\ud83d\ude00" if is_ascii else "")
    records = [
        {
            name: any_value(chance, letters, 4)
            for name in chance.sample(fields, chance.randint(1, 3))
        }
        for _ in range(300)
    ]
    path = write(tmp_path / "a.json", LAYOUTS[layout](records, ensure_ascii=is_ascii))
    options = {"select": "b.c"} if layout == "key" else {}
    expected = spelt(json.loads(json.dumps(records)))
    # With a small window, there are many blocks. The fields' types are mixed, so `raw` is implied.
    assert spelt(samples(path, shuffle_window="256KiB", **options)) == expected
    packed = write(tmp_path / "a.json.gz", gzip.compress(path.read_bytes()))
    assert spelt(samples(packed, raw=fields, **options)) == expected


def test_tool_calls_keep_their_own_keys_and_numbers(tmp_path):
    arguments = [{"times": 2}, {"city": "Oslo"}, {"times": 1.5}]
    chats = [{"messages": [{"role": "tool", "calls": [{"with": one}]}]} for one in arguments]
    path = write_lines(tmp_path / "a.jsonl", chats)
    assert json.dumps(samples(path)) == json.dumps(chats)
    assert json.dumps(read(path)["messages"]) == json.dumps([chat["messages"] for chat in chats])
    assert inspect(path)["fields"][0]["type"] == "json"


@pytest.mark.parametrize(
    "values",
    [
        [[[0, 4, "PLACE"]]],
        [[{"content": "Be brief."}, {"content": [{"type": "text"}]}]],
        [1, "1a"],
        [1, True],
        [{"n": 1}, {"n": "one"}],
        [[1], [{"n": 1}]],
        [2**64, 1],
        ["half \ud83d", "whole"],
    ],
    ids=ascii,
)
def test_what_no_column_holds_is_raw_within_a_file_and_across_files(tmp_path, values):
    records = [{"n": n, "x": value} for n, value in enumerate(values)]
    for record in records:
        write_lines(tmp_path / f"many/{record['n']}.jsonl", [record])
    for source in write_lines(tmp_path / "one.jsonl", records), tmp_path / "many":
        batch = read(source)
        assert json.dumps(batch["x"]) == json.dumps(values)
        assert batch["n"].dtype == torch.int64


def test_raw_values_pass_through_a_transform_and_a_server(tmp_path, start_server):
    records = [{"x": [10**30, "\udcff", {"a": 1.0}]}]
    path = write_lines(tmp_path / "a.jsonl", records)
    assert samples(path, transform=lambda sample: sample) == records
    assert list(start_server(path, "--workers", 1).connect(batch_size=None)) == records


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([{"t0": "ok"}, {"t1": "ok"}], "added as null"),
        ([{"a": {"b": 1}}, {"a": {}}], "added as null"),
        ([2**53 + 1, 0.5], "lose digits"),
    ],
)
def test_a_column_that_changes_a_value_warns_of_raw(tmp_path, values, words):
    records = [{"x": value} for value in values]
    path = write_lines(tmp_path / "a.jsonl", records)
    assert warned(path, "a.jsonl", words, 'raw="x"') != records
    assert samples(path, raw=["x"]) == records
    assert 'raw names "y"' in refusal(path, raw="y")


@pytest.mark.parametrize(("keys", "window"), [(1000, None), (2, "1MiB")])
def test_objects_whose_keys_are_data_are_raw(tmp_path, keys, window):
    count = 20 if keys > 2 else 3000
    records = [{"x": {f"{n}-{key}": 1 for key in range(keys)}} for n in range(count)]
    lines = write_lines(tmp_path / "a.jsonl", records).read_bytes()
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(lines))
    assert samples(path, shuffle_window=window) == records


@pytest.mark.parametrize("indent", [None, 2])
def test_a_document_is_one_sample_with_a_warning_until_select_names_its_records(tmp_path, indent):
    document = {"version": "1", "data": [{"q": "a"}, {"q": "b"}]}
    path = write(tmp_path / "a.json", "\n" + json.dumps(document, indent=indent))
    assert warned(path, "a.json", 'select="data"') == [document]
    assert samples(path, select="data") == document["data"]
    assert samples(path, raw="data") == [document]
    assert '["version", "data"]' in refusal(path, select="rows")
    assert "no array" in refusal(path, select="version")


def test_a_table_of_columns_is_warned_of(tmp_path):
    path = write(tmp_path / "a.json", '{"a": {"0": 1, "1": 2}}')
    assert len(warned(path, 'orient="records"')) == 1
    for name in "ab":
        write(tmp_path / f"{name}.json", '{"text": ["x", "y"], "label": [0, 1]}')
    assert len(warned(tmp_path, 'orient="records"')) == 2


def test_an_empty_shard_gives_no_sample_and_no_other_fingerprint(tmp_path):
    write_lines(tmp_path / "0.jsonl", [{"a": 1}])
    with shardfeed.load(tmp_path, workers=1) as loader:
        state = loader.state_dict()
    write(tmp_path / "1.jsonl", "")
    assert warned(tmp_path, "1.jsonl", "empty") == [{"a": 1}]
    with pytest.warns(RuntimeWarning), shardfeed.load(tmp_path, workers=1) as loader:
        assert loader.state_dict() == state


def test_the_last_value_of_a_repeated_key_counts_with_a_warning(tmp_path):
    many = ", ".join(f'"k{n % 18}": {n}' for n in range(20))
    text = f'{{"a": 1, "b": [{{{many}}}], "a": 2}}'
    assert warned(write(tmp_path / "a.jsonl", text), "twice") == [json.loads(text)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2 is malformed or truncated"),
        ('[{"a": 1},\n{"a": ', "line 2 is malformed or truncated"),
        ('[{"a": 1}\n{"a": 2}]', "line 2 is malformed"),
        ('[{"a": 1},]', "line 1 is malformed"),
        ('[\n {\n  "a": 01\n }\n]', "line 3 is malformed"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2 has more after an array"),
        ('[{"a": 1},\n"text"]', "line 2 has a record that is not a JSON object"),
        ('{"a": "cut\n{"a": 2}\n', "line 1 is malformed or truncated"),
        ('{"a": %s}' % ("1" * 4301), "limit of 4300"),
    ],
    ids=lambda text: text[:24],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, text, words):
    assert words in refusal(write(tmp_path / "a.json", text))


def test_an_array_is_indexed_in_less_memory_than_its_size(tmp_path):
    record = json.dumps({"text": "x" * (1 << 20)})
    with (path := tmp_path / "a.json").open("w") as file:
        file.writelines(["[", record, *[f",{record}"] * 199, "]"])
    capped = ["sh", "-c", 'ulimit -d 131072 && exec "$@"', "sh", COMMAND]
    assert "samples  200\n" in subprocess.check_output([*capped, "inspect", path], text=True)


def test_text_files_are_one_sample_each(tmp_path):
    texts = ["one\r\ntwo\n", "", "é"]
    for number, text in enumerate(texts):
        write(tmp_path / f"{number}.txt", text.encode("utf-16" if number == 2 else "utf-8"))
    assert 'format="text"' in refusal(tmp_path)
    assert hear(tmp_path, format="text") == ([{"text": text} for text in texts], [])
    assert "encoding" in refusal(write(tmp_path / "3.txt", b"caf\xe9"), format="text")
