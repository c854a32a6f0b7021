"""Naming files: folders, globs and braces, options, fingerprints and `inspect`."""

import fcntl
import os
import shutil
import struct
import subprocess
import termios

import numpy as np
import pytest
import shardfeed
from formats import FORMATS, ids, inspect, read, refusal, values, without_folders
from harness import cli, flat, python_command

pytestmark = pytest.mark.filterwarnings("ignore:left out :RuntimeWarning")

BAD_OPTION = (shardfeed.DatasetError, ValueError)
# In the bytewise order of their paths, in which "-" and "." come before "/".
TREE = ["B.npy", "a-08.npy", "a-09.npy", "a-10.npy", "a.npy", "a/1.npy", "a/b/2.NPY", "é.npy"]
HIDDEN = [".hidden.npy", "_temporary/0.npy", "a/.cache/0.npy", "a/_0.npy"]


@pytest.fixture
def tree(tmp_path):
    folder = tmp_path / "tree"
    for number, name in reversed(list(enumerate(TREE + HIDDEN))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            np.save(file, values([number]))
    for name in ("README.md", "meta.json", "index.bin"):
        (folder / name).write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", TREE),
        ("a", TREE[5:7]),
        ("a.npy", ["a.npy"]),
        ("_temporary/0.npy", ["_temporary/0.npy"]),
        ("*.npy", [*TREE[:5], "é.npy"]),
        ("a-?[0-8].npy", ["a-08.npy", "a-10.npy"]),
        ("**/[0-9].*", TREE[5:7]),
        ("a-{08..10}.npy", TREE[1:4]),
        ("{a/1,B}.npy", ["B.npy", "a/1.npy"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_source_gives_its_files_in_bytewise_order(tree, pattern, expected):
    assert [(TREE + HIDDEN)[number] for number in ids(read(tree / pattern))] == expected


@pytest.mark.parametrize(
    ("pattern", "word"),
    [
        ("absent", "absent"),
        ("*.pt", "*.pt"),
        ("a-{08..11}.npy", "a-11.npy"),
        ("a-{0..99999999999}.npy", "1048576"),
        ("README.md", "format"),
    ],
)
def test_a_source_without_its_files_is_an_error(tree, pattern, word):
    assert word in refusal(tree / pattern, BAD_OPTION).replace(",", "")


def test_load_takes_a_path_and_keeps_to_it_after_a_change_of_folder(tree, monkeypatch):
    monkeypatch.chdir(tree)
    with shardfeed.load(tree.joinpath("a").relative_to(tree), workers=1) as loader:
        monkeypatch.chdir("/")
        assert flat(map(ids, loader)) == [5, 6]


def test_links_are_followed_as_in_a_hub_cache(tree, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "0.npy").symlink_to((tree / "é.npy").rename(tmp_path / "0a1b2c"))
    (snapshot / "more").symlink_to(tree / "a")
    assert ids(read(snapshot)) == [7, 5, 6]


def test_two_formats_are_an_error_unless_format_picks_one(tmp_path):
    FORMATS["npy"](tmp_path, [2])
    FORMATS["csv"](tmp_path, [3])
    message = refusal(tmp_path, BAD_OPTION)
    assert all(word in message for word in ["npy", "csv", "format"]), message
    assert ids(read(tmp_path, format="csv")) == [0, 1, 2]


def test_format_reads_a_file_of_any_name(tmp_path):
    FORMATS["parquet"](tmp_path, [3])
    path = (tmp_path / "part-000.parquet").rename(tmp_path / "export")
    assert ids(read(path, format="parquet")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("parquet", "select", 1),
        ("npy", "delimiter", ";"),
        ("tar", "seq_len", 8),
        ("npy", "rows", "first"),
        ("npy", "bad_files", "ignore"),
        ("csv", "encoding", "klingon"),
    ],
)
def test_an_option_that_does_not_apply_or_has_no_such_value_is_named(tmp_path, name, option, value):
    source, _ = FORMATS[name](tmp_path, [2])
    assert option in refusal(source, BAD_OPTION, **{option: value}).replace("-", "_")


def test_a_file_option_on_a_python_dataset_is_an_error():
    with pytest.raises((*BAD_OPTION, TypeError), match="select"):
        shardfeed.load([1, 2, 3], select=1)


def test_datasets_are_named_after_their_folder_or_file_and_need_no_python(start_server, tmp_path):
    train, _ = FORMATS["parquet"](tmp_path / "train", [3, 2])
    shards, _ = FORMATS["tar"](tmp_path / "shards", [1, 1, 1])
    FORMATS["pt"](tmp_path / "single", [4])
    single = (tmp_path / "single" / "part-000.pt").rename(tmp_path / "acts.pt")
    sources = [
        f"{train}/",
        f"{shards}/part-{{000..001}}.tar",
        single,
        f"held-out={train}/*1.parquet",
    ]
    server = start_server(*sources, "--workers", 1, "--python", "/absent", env={"PATH": "/absent"})
    names = [dataset["name"] for dataset in server.status()["datasets"]]
    got = {name.removesuffix(".pt"): flat(map(ids, server.connect(name))) for name in names}
    assert got == {
        "train": [0, 1, 2, 3, 4],
        "shards": [0, 1],
        "acts": [0, 1, 2, 3],
        "held-out": [3, 4],
    }


def test_a_config_file_has_the_options_and_paths_relative_to_itself(start_server, tmp_path):
    FORMATS["pt-select"](tmp_path / "data" / "acts", [7, 3])
    FORMATS["tokens"](tmp_path / "data" / "tokens", [3])
    FORMATS["csv"](tmp_path / "data" / "table", [2])
    (tmp_path / "data" / "table" / "empty.csv").touch()
    (config := tmp_path / "shardfeed.toml").write_text(
        """
        [datasets.acts]
        source = "data/acts/part-*.pt"
        select = -2
        rows = "last"
        shuffle_window = "1MiB"

        [datasets.tokens]
        source = "data/tokens"
        format = "tokens"
        dtype = "uint32"
        header_bytes = 4
        seq_len = 8
        stride = 16
        cast = "int64"

        [datasets.table]
        source = "data/table"
        columns = ["text", "id"]
        delimiter = ","
        encoding = "utf-8"
        bad_files = "skip"
        """
    )
    server = start_server("--config", config, "--workers", 1)
    acts, tokens, table = (
        next(iter(server.connect(name, batch_size=100))) for name in ("acts", "tokens", "table")
    )
    assert ids(acts) == [2, 5, 6, 9]
    assert (ids(tokens), tokens.dtype) == ([0, 2], np.int64)
    assert (ids(table), list(table)) == ([0, 1], ["text", "id"])


def test_a_negative_select_can_be_a_flag(start_server, tmp_path):
    source, _ = FORMATS["pt-select"](tmp_path / "acts", [7])
    server = start_server(source, "--workers", 1, "--select", -2, "--rows", "last")
    assert flat(map(ids, server.connect())) == [2, 5, 6]


def test_a_state_fits_moved_files_but_no_other_files_or_options(tmp_path):
    source, _ = FORMATS["pt-select"](tmp_path / "old", [9, 6])

    def resume(**options):
        options = {"select": 1, "batch_size": 5, "shuffle": True, "workers": 1, **options}
        with shardfeed.load(str(moved), **options) as loader:
            loader.load_state_dict(state)
            return flat(map(ids, loader))

    with shardfeed.load(source, select=1, batch_size=5, shuffle=True, workers=1) as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        rest = flat(map(ids, batches))
    moved = shutil.copytree(source, tmp_path / "new")
    shutil.rmtree(source)
    os.utime(moved / "part-000.pt", (0, 0))
    assert (resume(), len(rest)) == (rest, 10)

    for options in ({"select": 2}, {"shuffle_window": "1KiB"}):
        with pytest.raises(shardfeed.StateMismatch):
            resume(**options)
    renamed = (moved / "part-001.pt").rename(moved / "part-002.pt")
    with pytest.raises(shardfeed.StateMismatch):
        resume()
    renamed.unlink()
    FORMATS["pt-select"](moved, [6, 9])
    with pytest.raises(shardfeed.StateMismatch):
        resume()


def test_inspect_describes_a_tensor_and_counts_what_it_ignores(tree):
    report = inspect(tree)
    keys = "format", "files", "samples", "ignored_files"
    assert [report[key] for key in keys] == ["npy", 8, 8, 3]
    assert report["fields"] == [{"name": "", "type": "int64", "shape": [8], "nullable": False}]


def test_inspect_describes_each_field_of_a_table(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"label": 1, "box": [[0.5, 1], [2, 3]], "tokens": [1]}\n'
        '{"label": null, "box": [[4, 5], [6, 7]], "tokens": [2, 3]}\n'
    )
    assert inspect(tmp_path)["fields"] == [
        {"name": "label", "type": "int64", "shape": [], "nullable": True},
        {"name": "box", "type": "float64", "shape": [2, 2], "nullable": False},
        {"name": "tokens", "type": "int64", "shape": [None], "nullable": False},
    ]


def test_inspect_prints_length_fields_and_bad_files_and_writes_nothing(tmp_path):
    source, _ = FORMATS["safetensors"](tmp_path, [300, 17])
    (tmp_path / "broken.safetensors").touch()
    before = sorted(tmp_path.iterdir())
    done = cli("inspect", ".", "--bad-files", "skip", cwd=source)
    assert done.returncode == 0, done.stderr
    text = without_folders(done.stdout)
    assert all(word in text for word in ["317", "values", "int64", "broken.safetensors"]), text
    assert sorted(tmp_path.iterdir()) == before


def test_indexing_shows_its_progress_when_asked(tmp_path, capsys):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text("a\n1\n")
    shardfeed.load(tmp_path, workers=1).close()
    assert capsys.readouterr().err == ""
    shardfeed.load(tmp_path, workers=1, progress=True).close()
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_a_slow_start_shows_its_progress_only_on_a_terminal(tmp_path, terminal):
    (tmp_path / "a.csv").write_text("a\n1\n")
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.5)\nfrom copy import copy")
    script = """
        import shardfeed, time
        # After so long a pause, the bar is first due when the start is already over.
        time.sleep = lambda _, sleep=time.sleep: sleep(4)
        options = {"transform": "python:slow:copy", "workers": 1, "output": "numpy"}
        assert len(list(shardfeed.load("a.csv", **options))) == 1
    """
    ours, theirs = os.openpty() if terminal else os.pipe()
    if terminal:
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(python_command(script), cwd=tmp_path, stderr=theirs, check=True)
    os.write(theirs, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"1/1 files" in shown if terminal else shown == b"end"
