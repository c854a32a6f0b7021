"""WebDataset shards, and Python's `transform` and `collate` on files."""

import io
import tarfile

import pytest
import shardfeed
import torch
import webdataset
from formats import FORMATS, assert_same, compress, read, refusal, values, write_tar


def write_members(path, names, dialect=tarfile.PAX_FORMAT):
    """Each member holds its own name. One that ends in a slash is a folder."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=dialect) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            if name.endswith("/"):
                member.type = tarfile.DIRTYPE
            else:
                member.size = len(name.encode())
            archive.addfile(member, io.BytesIO(name.encode()))
    path.write_bytes(compress(stream.getvalue(), path.suffix))
    return path


def samples(source, **options):
    with shardfeed.load(str(source), batch_size=None, workers=1, **options) as loader:
        return list(loader)


def by_webdataset(*paths):
    with_streams = ({"url": str(path), "stream": io.BytesIO(path.read_bytes())} for path in paths)
    members = webdataset.tariterators.tar_file_expander(with_streams)
    return [
        {name: value for name, value in sample.items() if name == "__key__" or name[:2] != "__"}
        for sample in webdataset.tariterators.group_by_keys(members)
    ]


@pytest.mark.parametrize("extension", ["tar", "tar.gz"])
def test_shards_equal_webdataset(tmp_path, extension):
    paths = [tmp_path / f"train-{shard}.{extension}" for shard in range(2)]
    for path in paths:
        # The second shard repeats the keys of the first. Sizes lie around tar's 512-byte records.
        written = [
            {"__key__": f"s{size}", "jpg": (bytes(range(256)) * 300)[:size], "cls": bytes(path)}
            for size in (0, 1, 511, 512, 513, 70_000)
        ]
        write_tar(path, written)
    expected = by_webdataset(*paths)
    assert len(expected) == 12
    assert samples(tmp_path) == expected


@pytest.mark.parametrize("dialect", ["USTAR", "GNU", "PAX"])
def test_members_are_grouped_as_webdataset_does(tmp_path, dialect):
    long = "deep/" * 25 + "é"
    names = ["a.jpg", "a.seg.PNG", "v1.2/", "v1.2/a.jpg", "v1.2/a.left.depth.npy", "README"]
    names += ["./b.jpg", "./b.cls", "other/b.cls", f"{long}.jpg", f"{long}.cls"]
    path = write_members(tmp_path / "a.tar", names, getattr(tarfile, f"{dialect}_FORMAT"))
    expected = by_webdataset(path)
    assert [sample["__key__"] for sample in expected] == ["a", "v1.2/a", "./b", "other/b", long]
    assert samples(path) == expected


def test_the_files_that_macos_adds_are_left_out(tmp_path):
    names = ["._a.jpg", "a.jpg", "._a.cls", "a.cls", "d/._b.jpg", "d/b.jpg", "d/._b.cls", "d/b.cls"]
    clean = write_members(tmp_path / "clean.tar", names[1::2])
    assert samples(write_members(tmp_path / "mac.tar", names)) == by_webdataset(clean)


def test_a_member_that_a_sample_lacks_is_none_in_a_batch(tmp_path):
    write_members(tmp_path / "0.tar", ["a.jpg", "a.cls", "b.jpg"])
    write_members(tmp_path / "1.tar", ["c.txt"])
    assert read(tmp_path) == {
        "__key__": ["a", "b", "c"],
        "jpg": [b"a.jpg", b"b.jpg", None],
        "cls": [b"a.cls", None, None],
        "txt": [None, None, b"c.txt"],
    }
    batch = read(tmp_path, columns=["cls", "__key__"])
    assert_same(batch, {"cls": [b"a.cls", None, None], "__key__": ["a", "b", "c"]})


@pytest.mark.parametrize(
    ("shard", "names"),
    [
        ("apart.tar", ["cat.jpg", "dog.jpg", "cat.cls"]),
        ("apart.tgz", ["cat.jpg", "dog.jpg", "cat.cls"]),
        ("twice.tar", ["cat.cls", "cat.jpg", "cat.cls"]),
    ],
)
def test_a_key_that_comes_again_names_the_shard_and_the_member(tmp_path, shard, names):
    message = refusal(write_members(tmp_path / shard, names))
    assert shard in message and "cat.cls" in message, message


def test_a_transform_decodes_members_and_the_default_collation_follows(tmp_path):
    def decode(sample):
        return torch.frombuffer(bytearray(sample["bin"]), dtype=torch.int64), int(sample["__key__"])

    source, _ = FORMATS["tar-gz"](tmp_path, [3, 4])
    rows, numbers = read(source, transform=decode)
    assert_same([rows, numbers], [values(range(7)), torch.arange(7)])


def test_a_transform_gets_tensors_of_its_own_to_write_into(tmp_path):
    source, options = FORMATS["pt-select"](tmp_path / "pt", [5, 2])
    got = read(source, transform=lambda row: row.mul_(2).long(), **options)
    assert_same(got, 2 * values(range(7)))

    source, _ = FORMATS["npz-deflate"](tmp_path / "npz", [5, 2])
    options = {"batch_size": 7, "workers": 1, "transform": lambda row: row["values"].add_(1)}
    with shardfeed.load(source, **options) as loader:
        assert_same([*loader, *loader], [values(range(7)) + 1] * 2)


def test_collate_gets_a_tables_rows_with_pythons_numbers(tmp_path):
    def describe(rows):
        return [f"{row['id']!r} {row['score']!r} {row['ids']!r} {row['name']!r}" for row in rows]

    (tmp_path / "a.jsonl").write_text(
        '{"id": 1, "score": 0.5, "ids": [1, 2], "name": "a"}\n{"id": 2, "score": 1, "ids": [3]}\n'
    )
    assert read(tmp_path, collate=describe) == [
        "1 0.5 tensor([1, 2]) 'a'",
        "2 1.0 tensor([3]) None",
    ]


def test_a_transform_that_raises_names_the_sample_and_its_file(tmp_path):
    def decode(sample):
        return 12 // (int(sample["__key__"]) - 4)

    source, _ = FORMATS["tar"](tmp_path, [3, 4])
    options = {"batch_size": 7, "workers": 1, "on_error": "skip"}
    with shardfeed.load(source, transform=decode, **options) as loader:
        assert_same(list(loader), [torch.tensor([-3, -4, -6, -12, 12, 6])])
        (error,) = loader.skipped
    assert (error.sample, error.type) == (4, "ZeroDivisionError")
    assert error.file.endswith("part-001.tar")


def test_a_server_takes_transform_and_collate_by_name(start_server, tmp_path):
    (code := tmp_path / "decoding.py").write_text(
        "def number(sample): return int(sample['__key__'])\n"
        "def joined(numbers): return '-'.join(map(str, numbers))\n"
    )
    source, _ = FORMATS["tar"](tmp_path / "shards", [3, 4])
    names = ["--transform", f"python:{code}:number", "--collate", f"python:{code}:joined"]
    server = start_server(source, "--workers", 1, *names)
    assert list(server.connect(batch_size=4)) == ["0-1-2-3", "4-5-6"]
