"""Parquet, Arrow, JSON Lines and CSV, against pyarrow and pandas."""

import datetime
import json
import re
from decimal import Decimal
from math import nan

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import shardfeed
import torch
from formats import assert_same, inspect, read, refusal
from harness import ROOT

PUBLIC = ROOT.parent / "shared" / "data" / "parquet-testing"
NUMBERS = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 bool"


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write(path, columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=2)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path, chunksize=2, compression="zstd")
    elif path.suffix == ".jsonl":
        write_jsonl(path, table.to_pylist())
    else:
        pd.DataFrame(table.to_pydict(), dtype=object).to_csv(path, index=False)
    return path


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


def floats(*values):
    return torch.tensor(values, dtype=torch.float64)


def unchanged(values, kind=None):
    return pa.array(values, kind), values


# Each is a column as it is stored, and as it arrives.
IN_JSON_TOO = {
    "integers": ([1, -(2**63), 2**63 - 1], ints(1, -(2**63), 2**63 - 1)),
    "fractions": ([0.1, -2.0, 1e300], floats(0.1, -2.0, 1e300)),
    "booleans": ([True, False, True], torch.tensor([True, False, True])),
    "null fractions": ([0.5, 1.5, None], floats(0.5, 1.5, nan)),
    "null integers": unchanged([0, 2**53 + 1, None]),
    "null booleans": unchanged([False, True, None]),
    "nulls": unchanged([None, None, None]),
    "text": unchanged(['é"\\\n😀', "", None]),
    "digits": unchanged(["01234", "5", "2024-01-02T03:04:05"]),
    "dense": ([[1, 2], [3, 4], [5, 6]], ints([1, 2], [3, 4], [5, 6])),
    "dense nested": ([[[0.5], [1.5]]] * 3, floats(*[[[0.5], [1.5]]] * 3)),
    "ragged": ([[1, 2], [], [3]], [ints(1, 2), ints(), ints(3)]),
    "null row": ([[0.5], [1.5], None], [floats(0.5), floats(1.5), None]),
    "ragged rows": (
        [[[1], [2]], [[3], [4, 5]], [[6, 7]]],
        [ints([1], [2]), [[3], [4, 5]], ints([6, 7])],
    ),
    "null items": ([[1], [2, None], [3, 4]], [ints(1), [2, None], ints(3, 4)]),
    "words": unchanged([["a", None], [], None]),
    "records": unchanged([[{"role": "user", "turn": 1}], [], [{"role": "bot", "turn": 2}] * 2]),
    "nested": (
        [{"size": n, "inner": {"name": str(n)}} for n in range(3)],
        {"size": ints(0, 1, 2), "inner": {"name": ["0", "1", "2"]}},
    ),
    "null nested": (
        [{"size": 0, "score": 0.5}, None, {"size": 2, "score": 1.5}],
        {"size": [0, None, 2], "score": floats(0.5, nan, 1.5)},
    ),
}
TYPED = {
    **{name: (np.array([0, 1, 100], name),) * 2 for name in NUMBERS.split()},
    "null float32": (pa.array([1, None, 2], pa.float32()), torch.tensor([1, nan, 2])),
    "bytes": unchanged([b"\xff\0", b"", None]),
    "fixed bytes": unchanged([b"ab", None, b"cd"], pa.binary(2)),
    "large text": unchanged(["a", None, "c"], pa.large_string()),
    "text views": unchanged(["a" * 20, None, "c"], pa.string_view()),
    "categories": unchanged(["cat", None, "dog"], pa.dictionary(pa.int8(), pa.string())),
    "fixed lists": (
        pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
        torch.tensor([[1.0, 2]] * 3),
    ),
    "large lists": (pa.array([[1], [2], [3]], pa.large_list(pa.int64())), ints([1], [2], [3])),
    "maps": unchanged([[("a", 1), ("b", None)], [], None], pa.map_(pa.string(), pa.int32())),
    "timestamps": (
        pa.array([-1, 0, 10**15], pa.timestamp("us", "Asia/Tokyo")),
        ints(-1, 0, 10**15),
    ),
    "null timestamps": (pa.array([5, None, 7], pa.timestamp("ns")), [5, None, 7]),
    "times": (pa.array([0, 1, 86_399_000], pa.time32("ms")), ints(0, 1, 86_399_000)),
    "durations": (pa.array([-5, 0, 5], pa.duration("us")), ints(-5, 0, 5)),
    "dates": ([datetime.date(1970, 1, day) for day in (1, 2, 31)], ints(0, 1, 30)),
    "long dates": (pa.array([-86_400_000, 0, 86_400_000], pa.date64()), ints(-1, 0, 1)),
    "whole decimals": (pa.array([1, -2, 2**53 + 1], pa.decimal128(18, 0)), ints(1, -2, 2**53 + 1)),
    "decimals": ([Decimal(d) for d in ("0.10", "-2.25", "1234.57")], floats(0.1, -2.25, 1234.57)),
}


@pytest.mark.parametrize("extension", ["parquet", "arrow", "jsonl"])
def test_each_kind_of_column_arrives_as_documented(tmp_path, subtests, extension):
    columns = IN_JSON_TOO if extension == "jsonl" else IN_JSON_TOO | TYPED
    stored = {name: column for name, (column, _) in columns.items()}
    batch = read(write(tmp_path / f"a.{extension}", stored))
    assert list(batch) == list(columns)
    for name, (_, expected) in columns.items():
        with subtests.test(name):
            assert_same(batch[name], expected, name)


def as_python(column):
    if isinstance(column, dict):
        return {name: as_python(part) for name, part in column.items()}
    if isinstance(column, list):
        return [as_python(item) for item in column]
    return column.tolist() if isinstance(column, torch.Tensor) else column


def as_documented(column):
    if pa.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return {field.name: as_documented(part) for field, part in parts}
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.int64())
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return [nan if value is None else float(value) for value in column.to_pylist()]
    return column.to_pylist()


@pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"{PUBLIC} is absent")
def test_files_of_other_parquet_writers_equal_pyarrow(subtests):
    paths = sorted(PUBLIC.glob("*.parquet"))
    assert paths
    for path in paths:
        with subtests.test(path.name):
            table = pq.read_table(path)
            expected = {name: as_documented(table[name]) for name in table.column_names}
            assert_same(as_python(read(path)), expected)


@pytest.mark.parametrize("codec", ["none", "gzip", "brotli", "lz4"])
def test_a_frame_that_pandas_wrote_as_parquet_equals_pandas(tmp_path, codec):
    frame = pd.DataFrame({"count": range(500), "name": [f"n{i % 7}" for i in range(500)]})
    frame.to_parquet(path := tmp_path / "a.parquet", compression=codec, data_page_size=256)
    assert_same(as_python(read(path)), pd.read_parquet(path).to_dict("list"))


def test_a_frame_that_pandas_wrote_as_text_equals_pandas(tmp_path):
    scores = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    scores[7] = nan
    frame = pd.DataFrame({"score": scores, "kept": scores > 0, "name": ['a,"b"\nc', "é"] * 25})
    frame.to_csv(path := tmp_path / "a.csv")
    expected = pd.read_csv(path).to_dict("list")
    assert "Unnamed: 0" in expected
    assert_same(as_python(read(path)), expected)

    frame.to_json(path := tmp_path / "a.jsonl", orient="records", lines=True)
    expected = pd.read_json(path, lines=True, precise_float=True).to_dict("list")
    assert_same(as_python(read(path)), expected)


@pytest.mark.parametrize("extension", ["parquet", "arrow", "jsonl", "csv"])
def test_columns_picks_fields_in_its_order(tmp_path, extension):
    path = write(tmp_path / f"a.{extension}", {"a": [1, 2], "b": ["x", "y"], "c": [0.5, 1.5]})
    got = read(path, columns=["c", "a"], cast="float32")
    assert_same(got, {"c": torch.tensor([0.5, 1.5]), "a": ints(1, 2)})


def test_an_unknown_column_is_an_error_that_lists_the_known(tmp_path):
    message = refusal(write(tmp_path / "a.parquet", {"label": [1]}), columns=["lable"])
    assert "lable" in message and "label" in message


def test_single_samples_are_rows_of_the_same_structure(tmp_path):
    rows = [{"id": n, "ids": [n] * n, "meta": {"name": name}} for n, name in [(1, "a"), (2, None)]]
    write_jsonl(tmp_path / "a.jsonl", rows)
    with shardfeed.load(str(tmp_path), batch_size=None, workers=1) as loader:
        samples = list(loader)
    assert as_python(samples) == rows
    assert_same(samples[1]["ids"], ints(2, 2))


@pytest.mark.parametrize("extension", ["parquet", "arrow", "jsonl", "csv"])
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_files_share_one_schema_whatever_their_order(tmp_path, extension, names):
    first = {"note": [None, None], "score": [1, 2], "count": [0, 1], "old": [0, 7]}
    second = {"count": [None, 2**40], "score": [0.5, 1.5], "note": ["x", "y"]}
    expected = [
        {"count": [0, 1], "note": [None, None], "old": [0, 7], "score": floats(1, 2)},
        {
            "count": [None, 2**40],
            "note": ["x", "y"],
            "old": [None, None],
            "score": floats(0.5, 1.5),
        },
    ]
    for name, columns in zip(names, [first, second], strict=True):
        write(tmp_path / f"{name}.{extension}", columns)
    with shardfeed.load(str(tmp_path), batch_size=2, workers=1) as loader:
        got = [dict(sorted(batch.items())) for batch in loader]
    assert_same(got, expected if names == "ab" else expected[::-1])


def test_integers_widen_and_times_take_the_finest_unit(tmp_path):
    for name, kind, count, unit in [("a", pa.int8(), -1, "ms"), ("b", pa.int32(), 10**6, "us")]:
        columns = {"count": pa.array([count], kind), "at": pa.array([7], pa.timestamp(unit))}
        write(tmp_path / f"{name}.parquet", columns)
    assert_same(read(tmp_path), {"count": ints(-1, 10**6).int(), "at": ints(7000, 7)})
    assert re.search(r"\bus\b|µs|micro", str(inspect(tmp_path)["fields"][1]))


def test_a_conflict_is_no_bad_file_to_skip(tmp_path):
    write(tmp_path / "a.parquet", {"meta": [{"label": 1}]})
    write(tmp_path / "b.parquet", {"meta": [{"label": "cat"}]})
    message = refusal(tmp_path, bad_files="skip")
    assert all(word in message for word in ["label", "a.parquet", "b.parquet"]), message


def test_a_null_or_a_length_that_the_metadata_hides_is_kept(tmp_path):
    counts, lists = list(range(400)), [[n, n] for n in range(400)]
    counts[201], lists[200], lists[201] = None, [1], [2, 3, 4]
    table = pa.table({"count": counts, "list": lists})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=4, write_statistics=False)
    assert_same(as_python(read(tmp_path)), table.to_pydict())


def test_csv_cells_are_numbers_only_if_all_are_plain(tmp_path):
    header = "postcode,phone,price,late,count,score,country,kept\n"
    (tmp_path / "a.csv").write_text(
        header + '01234,+49301234,"1,234.50",1,NA,1e3,NA,true\n' + "5,6,7,2.50,0,N/A,DE,false\n"
    )
    (tmp_path / "b.csv").write_text(header + "8,9,10,three,null,NaN,,true\n")
    expected = {
        "postcode": ["01234", "5", "8"],
        "phone": ["+49301234", "6", "9"],
        "price": ["1,234.50", "7", "10"],
        "late": ["1", "2.50", "three"],
        "count": [None, 0, None],
        "score": floats(1000, nan, nan),
        "country": ["NA", "DE", None],
        "kept": torch.tensor([True, False, True]),
    }
    assert_same(read(tmp_path), expected)


def test_a_comma_that_may_group_thousands_leaves_its_column_text(tmp_path):
    (tmp_path / "a.tsv").write_text("grouped\tdecimal\n1,234\t1,234\n5,678\t0,5\n")
    assert_same(read(tmp_path), {"grouped": ["1,234", "5,678"], "decimal": floats(1.234, 0.5)})


CLEAN = {"id": ints(1, 2), "price": floats(1.5, -20.25), "name": ["Café €", "two\nlines"]}
CSV = 'id,price,name\n1,1.5,Café €\n2,-20.25,"two\nlines"\n'
JSONL = (
    '{"id": 1, "price": 1.5, "name": "Café €"}\n{"id": 2, "price": -20.25, "name": "two\\nlines"}\n'
)
EXCEL = 'id;price;name\r\n1;1,5;Café €\r\n;;\r\n2;-20,25;"two\nlines"\r\n'
UNTIDY = {
    "mark.csv": (CSV.encode("utf-8-sig"), {}),
    "excel.csv": (EXCEL.encode(), {}),
    "pipes.csv": (CSV.replace(",", "|").encode(), {}),
    "colons.csv": (CSV.replace(",", ":").encode(), {"delimiter": ":"}),
    "blanks.csv": (f"\n{CSV}\n\n".replace("€\n", "€\n\n").encode(), {}),
    "title.csv": (f"Prices, in March\n\n{CSV}".encode(), {}),
    "preamble.csv": (f"a,b,c\n{CSV}".encode(), {"header_bytes": 6}),
    "utf-16.tsv": (CSV.replace(",", "\t").encode("utf-16"), {}),
    "windows.csv": (CSV.encode("cp1252"), {"encoding": "windows-1252"}),
    "mark-wins.csv": (f"\ufeff{CSV}".encode("utf-16-be"), {"encoding": "windows-1252"}),
    "UNENDED.CSV": (CSV.rstrip().encode(), {}),
    "mark-and-blanks.jsonl": (JSONL.replace("\n", "\r\n \r\n").encode("utf-8-sig"), {}),
    "utf-16.jsonl": (JSONL.encode("utf-16"), {}),
    "windows.jsonl": (JSONL.encode("cp1252"), {"encoding": "windows-1252"}),
    "title.jsonl": (f"Prices\n{JSONL}".encode(), {"header_bytes": 7}),
    "UNENDED.JSON": (JSONL.rstrip().encode(), {}),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_file_reads_as_the_clean_one(tmp_path, name):
    content, options = UNTIDY[name]
    (tmp_path / name).write_bytes(content)
    for other in ("_SUCCESS", f".{name}", f"._{name}", ".DS_Store"):
        (tmp_path / other).write_bytes(b"\0\5\26\7")
    assert_same(read(tmp_path, **options), CLEAN)


UNCLEAR = {
    "latin.csv": (CSV.encode("cp1252"), "encoding"),
    "latin.jsonl": (JSONL.encode("cp1252"), "encoding"),
    "title.csv": (b"Names, March\nfirst,last,town\nAda,King,London\n", "header_bytes"),
    "wide-title.csv": (f"Prices, March, 2024\n{CSV}".encode(), "header_bytes"),
    "title.jsonl": (f"Prices\n{JSONL}".encode(), "line 1"),
    "long-row.csv": (b"a,b\n" + b"1,2\n" * 40 + b"1,2,3\n", "42"),
    "broken.jsonl": (b'{"a": 1}\n' * 41 + b'{"a": }\n', "42"),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_file_is_named_with_the_option_or_the_line(tmp_path, name):
    content, word = UNCLEAR[name]
    (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path)
    assert name in message and word in message, message


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
def test_lists_of_numbers_equal_pyarrows_however_the_pages_are_cut(tmp_path, version, dictionary):
    chance = np.random.default_rng(0)

    def lists(dtype, lengths, required=False):
        limit = np.iinfo(dtype) if "int" in dtype else np.iinfo("int16")
        whole = dtype if "int" in dtype else "int16"
        rows = [chance.integers(limit.min, limit.max, n, whole).astype(dtype) for n in lengths]
        return pa.array(rows, pa.list_(pa.field("item", dtype, nullable=not required)))

    types = ["int8", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
    columns = {dtype: lists(dtype, chance.integers(1, 40, 300)) for dtype in types}
    columns["ones"] = lists("int32", [1] * 300, required=True)
    columns["long"] = lists("int32", [700] * 300)
    columns["one empty"] = lists("int32", [*[3] * 299, 0])
    table = pa.table({"id": range(300), **columns})
    pages = {"data_page_version": version, "data_page_size": 500, "write_batch_size": 37}
    pq.write_table(table, tmp_path / "a.parquet", 200, use_dictionary=dictionary, **pages)

    with shardfeed.load(tmp_path, batch_size=None, output="numpy", workers=1) as loader:
        got = [{name: np.asarray(value).tolist() for name, value in row.items()} for row in loader]
    assert got == table.to_pylist()


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_lists_of_numbers_equal_pyarrows_in_any_encoding(tmp_path, dtype):
    chance, size = np.random.default_rng(0), 1 << 18
    columns = {f"{bits} bits": chance.integers(0, 1 << bits, size) for bits in (0, 1, 7, 12, 17)}
    columns["runs"] = np.repeat(columns["12 bits"][:512], chance.integers(1, 5000, 512))[:size]
    columns["outgrown"] = columns["other"] = chance.permutation(size)
    lists = pa.FixedSizeListArray.from_arrays
    table = pa.table({name: lists(values.astype(dtype), 256) for name, values in columns.items()})
    leaves = [f"{name}.list.element" for name in columns]
    other = "DELTA_BINARY_PACKED" if dtype == "int32" else "BYTE_STREAM_SPLIT"
    encodings = {"use_dictionary": leaves[:-1], "column_encoding": {leaves[-1]: other}}
    pq.write_table(
        table, path := tmp_path / "a.parquet", dictionary_pagesize_limit=950_000, **encodings
    )
    assert other in pq.read_metadata(path).row_group(0).column(len(leaves) - 1).encodings

    with shardfeed.load(str(path), batch_size=1024, workers=1, output="numpy") as loader:
        (batch,) = loader
    for name, values in columns.items():
        assert np.array_equal(batch[name].ravel(), values), name
