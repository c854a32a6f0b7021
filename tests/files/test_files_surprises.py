"""Files as other software leaves them, which could be misread without anybody noticing."""

import collections
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shardfeed
import torch


def read(source, **options):
    with shardfeed.load(source, **{"batch_size": 100, "workers": 1, **options}) as loader:
        (batch,) = loader
    return batch


def stream(values):
    table, file = pa.table({"a": values}), io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


@pytest.mark.parametrize(
    "files",
    [
        {"data-0.arrow": stream([1, 2]), "cache-1f.arrow": stream([10]), "state.json": b"{}"},
        {"data.jsonl": b'{"a": 1}\n{"a": 2}\n', "meta.json": b'{"rows": 2}'},
    ],
)
def test_files_beside_the_data_are_not_data(tmp_path, files):
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    assert read(tmp_path)["a"].tolist() == [1, 2]


def test_a_readme_is_not_read_as_tokens(tmp_path):
    (tmp_path / "a.dat").write_bytes(bytes(8))
    (tmp_path / "README.md").write_text("words.")
    with pytest.raises(shardfeed.DatasetError, match=r"several kinds.*README"):
        read(tmp_path, dtype="uint16", seq_len=1)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.tsv", b'text\tlabel\n"Hi\t1\nok\t0\nsaid "no\t1\n', "quote.*line 2"),
        ("a.csv", b"Weight, kg;Height, cm\n70,5;180,2\n", "delimiter"),
        ("a.csv", b"Report\nname;city\nAnna;Ulm\nBo;Lund\n", "title"),
        ("a.csv", b"id,price\n,EUR\n1,2.5\n2,3.5\n", "units"),
        ("a.csv", b"```csv\nname,city\nAnna,Ulm\n```\n", "line 2"),
        ("a.arrow", stream([1]) + stream([2]), "after the end"),
    ],
)
def test_what_would_lose_or_garble_rows_is_refused(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(shardfeed.DatasetError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.csv", "a\n1\n#DIV/0!\n3\n", '"a" is read as text.*#DIV/0!.*line 3'),
        ("a.csv", "a,b\n1,1\n,\n3,3\n", "all empty"),
        ("label=x/a.csv", "a\n1\n", "only in the folders"),
    ],
)
def test_what_may_not_be_meant_is_warned_of(tmp_path, name, text, warning):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.warns(RuntimeWarning, match=warning):
        read(tmp_path)


def test_columns_survive_spaces_and_a_second_round_trip_through_pandas(tmp_path):
    (tmp_path / "a.csv").write_text(",Unnamed: 0\n0,5\n")
    assert [column.item() for column in read(tmp_path / "a.csv").values()] == [0, 5]
    (tmp_path / "b.csv").write_text("id, name\n1, Anna\n")
    assert read(tmp_path / "b.csv")["name"] == ["Anna"]


def test_a_category_of_booleans_is_read(tmp_path):
    pd.DataFrame({"a": pd.Categorical([True, False])}).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path)["a"].tolist() == [True, False]


def test_a_part_of_a_null_whole_has_one_form_in_every_batch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"m": {"a": 1}}\n{"m": null}\n')
    with shardfeed.load(tmp_path, workers=1) as loader:
        columns = [batch["m"]["a"] for batch in loader]
    assert [(type(column), *column) for column in columns] == [(list, 1), (list, None)]


def test_labels_stay_with_their_rows(tmp_path):
    one, empty, counts = torch.ones(2), torch.ones(0), collections.defaultdict(int, a=1)
    torch.save({"s": [one] * 3, "y": torch.arange(3), "counts": counts}, tmp_path / "a.pt")
    assert read(tmp_path / "a.pt", columns=["y"])["y"].tolist() == [0, 1, 2]
    torch.save({"a": [one, empty], "b": [empty, one]}, tmp_path / "b.pt")
    with pytest.raises(shardfeed.DatasetError, match="pair up"):
        read(tmp_path / "b.pt")


def test_numpy_times_do_not_lose_their_unit(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 2), "datetime64[s]"))
    with pytest.raises(shardfeed.DatasetError, match="M8"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_every_float8_is_cast_as_torch_does(tmp_path, kind):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}"))[None]
    torch.save(values, tmp_path / "a.pt")
    got = read(tmp_path, cast=torch.float32)
    torch.testing.assert_close(got, values.float(), rtol=0, atol=0, equal_nan=True)
