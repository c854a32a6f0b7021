"""Folders of classes, and images in shards and tables."""

import json
import os
import signal

import mock_stores
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import torch
from formats import held, inspect, read, refusal, samples, warned, write, write_tar
from harness import digest, digests
from pictures import noise, saved, write_folder
from torchvision.datasets import ImageFolder

RANDOM = {"size": 16, "crop": "random", "flip": True}


def write_samples(path, keyed):
    write_tar(path, [{"__key__": key, **members} for key, members in keyed])


def write_names(folder, names):
    """Each file holds its own name."""
    for name in names:
        write(folder / name, name)
    return folder


def listed(source, **options):
    return [(row["image"].decode(), row.get("label")) for row in samples(source, **options)]


def test_samples_labels_and_their_order_are_those_of_image_folder(tmp_path):
    names = [
        "a/2.jpg",
        "a/10.JPEG",
        "a/_DSC1.jpg",
        "a/x/1.png",
        "a/x y/1.bmp",
        "a/z.webp",
        "a/a.txt",
    ]
    names += [
        "a-b/1.jpg",
        "a b/1.jpg",
        "B/1.jpg",
        "_other/1.jpg",
        "é/1.tiff",
        "10/1.jpg",
        "9/1.jpg",
    ]
    write_names(tmp_path, [*names, "train/1.jpg", "README.md"])
    (tmp_path / "an empty class").mkdir()
    theirs = ImageFolder(tmp_path, allow_empty=True)
    # These would be a class and a sample there.
    write_names(tmp_path, [".ipynb_checkpoints/1.jpg", "a/._2.jpg", "__MACOSX/a/._2.jpg"])

    assert listed(tmp_path) == [(os.path.relpath(it, tmp_path), n) for it, n in theirs.samples]
    assert shardfeed.Files(tmp_path).classes == inspect(tmp_path)["classes"] == theirs.classes


def test_classes_are_numbered_over_all_splits(tmp_path):
    names = ["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg", "val/eel/1.jpg", "test/1.jpg"]
    write_names(tmp_path, names)
    assert listed(tmp_path, split="train") == [(names[0], 0), (names[1], 1)]
    assert listed(tmp_path, split="validation") == [(names[2], 1), (names[3], 2)]
    assert listed(tmp_path, split="test") == [(names[4], None)]
    assert [n for _, n in listed(tmp_path, split="validation+train")] == [1, 2, 0, 1]
    assert [
        n for _, n in listed(shardfeed.Files([tmp_path / "train", tmp_path / "val"]), split="all")
    ] == [0, 1, 1, 2]
    assert 'its splits are ["test", "train", "validation"]' in refusal(tmp_path, split="dev")

    assert len(warned(tmp_path, "test/1.jpg", "in no class folder", split="all")) == 4
    warned(tmp_path / "val", 'lacks the class "cat" of "train"')
    (tmp_path / names[4]).unlink()
    warned(tmp_path, "are read as one dataset; pass split")


def test_doubtful_folders_are_warned_of(tmp_path):
    write_folder(tmp_path / "one", count=90)
    warned(tmp_path / "one", "sorted by class", "split_seed", split="[:50%]")
    write(tmp_path / "two/cat/1.bmp", saved(noise(), "PNG"))
    warned(tmp_path / "two", "1.bmp", "only JPEG, PNG and WebP", image={})
    warned({"a": tmp_path / "one", "b": tmp_path / "two"}, "have different classes")


def test_a_table_beside_images_is_read_as_before_unless_images_are_asked_for(tmp_path):
    write(write_folder(tmp_path) / "labels.csv", "a,b\n1,2\n")
    assert samples(tmp_path) == [{"a": 1, "b": 2}]
    assert (
        len(samples(tmp_path, format="images")) == len(samples(tmp_path, image={"size": 1})) == 12
    )
    assert [*read(tmp_path, format="images", columns="label")] == ["label"]


def test_a_start_opens_no_file(tmp_path):
    with held(write_folder(tmp_path) / "cat/000.jpg") as waiting:
        assert len(shardfeed.Files(tmp_path, image=RANDOM)) == 12
        assert waiting() == []


def test_without_size_images_keep_theirs_and_come_as_a_list(tmp_path):
    batch = read(write_folder(tmp_path), image={})
    assert [tuple(it.shape) for it in batch["image"]] == [(3, 30, 40 + n) for n in range(12)]
    fields = inspect(tmp_path, image='{"size": [5, 7], "mean": [0, 0, 0], "std": [1, 1, 1]}')[
        "fields"
    ]
    assert [(it["name"], it["type"], it["shape"]) for it in fields] == [
        ("image", "float32", [3, 5, 7]),
        ("label", "int64", []),
    ]


def _tar(path, rows):
    write_samples(
        path,
        [
            (f"{n}", {"jpg": data, "cls": b"%d" % label, "txt": b"x"})
            for n, (data, label) in enumerate(rows)
        ],
    )


def _bytes(path, rows):
    data, labels = zip(*rows, strict=True)
    pq.write_table(pa.table({"hash": [b"x"] * len(rows), "photo": data, "label": labels}), path)


def _datasets(path, rows):
    import datasets

    data, labels = zip(*rows, strict=True)
    table = datasets.Dataset.from_dict({"photo": data, "label": labels})
    table = table.cast_column("photo", datasets.Image())
    table.to_parquet(path) if path.suffix else table.save_to_disk(path)


SOURCES = {"a.tar": _tar, "a.parquet": _bytes, "b.parquet": _datasets, "saved": _datasets}


@pytest.mark.parametrize("name", SOURCES)
def test_shards_and_tables_give_the_batch_that_the_folder_gives(name, tmp_path):
    folder = write_folder(tmp_path / "photos")
    rows = [(row["image"], row["label"]) for row in samples(folder)]
    SOURCES[name](tmp_path / name, rows)
    expected, batch = read(folder, image=RANDOM), read(tmp_path / name, image=RANDOM)
    image, label = ("jpg", "cls") if name == "a.tar" else ("photo", "label")
    assert digest([batch[image], batch[label]]) == digest([*expected.values()])
    assert digest(read(tmp_path / name, image=RANDOM, transform=dict)[image]) == digest(
        batch[image]
    )

    rows[5] = rows[5][0][:-99], 0
    SOURCES[name](bad := tmp_path / f"bad-{name}", rows)
    with pytest.raises(shardfeed.SampleError, match="row 5: the image is truncated") as raised:
        read(bad, image=RANDOM)
    assert raised.value.file.startswith(str(bad))
    assert len(read(bad, image=RANDOM, on_error="skip")[image]) == 11


def test_the_field_has_to_be_clear(tmp_path):
    data = saved(noise())
    write_samples(
        path := tmp_path / "a.tar", [("0", {"jpg": data, "mask.png": data}), ("1", {"jpg": data})]
    )
    assert '["jpg", "mask.png"] all hold images' in refusal(path, image={})
    assert 'names the field "png", which holds no bytes' in refusal(path, image={"field": "png"})
    assert read(path, image={"field": "jpg", "size": 4})["mask.png"] == [data, None]
    with pytest.raises(shardfeed.SampleError, match=r'row 1: it has no image in "mask\.png"'):
        read(path, image={"field": "mask.png"})
    write_samples(path, [("0", {"jpg": data, "cls": b"cat"})])
    assert 'the member "0.cls" is not an integer' in refusal(path, image={})
    assert read(path)["cls"] == [b"cat"]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ({"sise": 4}, "unknown field `sise`"),
        ({"size": 0}, "a side has from 1 to 8192"),
        ({"size": [1, 2, 3]}, r"or \[height, width\]"),
        ({"crop": "random"}, "need size"),
        ({"size": 4, "scale": [0.1, 1]}, 'for the crop "random"'),
        ({"size": 4, "resize": 3}, "resize cannot be less than size"),
        ({"size": 4, "crop": "random", "ratio": [2, 1]}, r"\[least, most\]"),
        ({"mean": [0, 0, 0]}, "mean and std go together"),
        ({"mean": [123, 116, 103], "std": [58, 57, 57]}, "scale from 0 to 1"),
        (True, "a table such as"),
    ],
)
def test_a_bad_option_is_refused_at_once(image, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        shardfeed.Files(tmp_path, image=image)


def test_a_store_gives_the_batches_that_the_disk_gives(tmp_path, cache_dir, monkeypatch):
    options = {"image": RANDOM, "batch_size": 5, "shuffle": True, "workers": 2}
    with mock_stores.S3() as store, shardfeed.load(write_folder(tmp_path), **options) as local:
        for name, value in store.settings.items():
            monkeypatch.setenv(name, value)
        for path in tmp_path.rglob("*.jpg"):
            store.put(f"photos/{path.relative_to(tmp_path)}", path.read_bytes())
        with shardfeed.load(f"{store.url}/photos/", **options) as remote:
            assert [request.key for request in store.requests] == [None] * len(store.requests)
            remote.load_state_dict(local.state_dict())
            assert digests(remote) == digests(local)


def test_bytes_are_the_same_through_kills_and_on_replicas_and_differ_by_epoch(
    tmp_path, start_server
):
    folder, reading = (
        write_folder(tmp_path / "photos", 90),
        {"batch_size": 4, "shuffle": True, "output": "numpy"},
    )
    with shardfeed.load(folder, image=RANDOM, workers=1, **reading) as loader:
        expected = [digests(loader), digests(loader)]
    servers = [start_server(folder, "--workers=2", "--image", json.dumps(RANDOM)) for _ in range(2)]
    with shardfeed.connect([server.address for server in servers], **reading) as loader:
        for epoch in expected:
            for step, (batch, wanted) in enumerate(zip(loader, epoch, strict=True)):
                assert digest(batch) == wanted
                if step == 2:
                    os.kill(loader.workers[0].pid, signal.SIGKILL)
    with shardfeed.load(folder, image=RANDOM, workers=1, batch_size=90) as loader:
        assert digests(loader) != digests(loader)


def test_a_filter_gets_bytes_and_a_transform_and_a_mix_get_tensors(tmp_path):
    folder = write_folder(tmp_path / "photos")

    def keeps(row):
        return row["image"].startswith(b"\xff\xd8") and row["label"] != 1

    plain = read(folder, image=RANDOM, filter=keeps)
    assert plain["label"].tolist() == [0] * 4 + [2] * 4
    inverted = read(folder, image=RANDOM, filter=keeps, transform=lambda row: 255 - row["image"])
    assert torch.equal(inverted, 255 - plain["image"])
    assert len(shardfeed.Files(folder, image=RANDOM, filter=keeps)) == 8

    options = {"image": RANDOM, "weights": {"a": 1, "b": 2}, "epoch_size": 30, "shuffle": True}
    mixed = read({"a": folder, "b": folder}, **options)
    assert len({digest(image) for image in mixed["image"]}) == 30
    assert digest(read({"a": folder, "b": folder}, transform=dict, **options)) == digest(mixed)
    parts = {"a": folder, "b": shardfeed.Files(folder, image={"size": 16})}
    both = read(parts, image=RANDOM)["image"]
    assert torch.equal(both[12:], read(folder, image={"size": 16})["image"])
    assert torch.equal(both[:12], read(folder, image=RANDOM)["image"])


def test_files_draws_from_the_callers_generator_only_where_it_has_to(tmp_path):
    files = shardfeed.Files(write_folder(tmp_path), image=RANDOM)
    torch.manual_seed(0)
    first = digests([files[0], files[0]])
    torch.manual_seed(0)
    shardfeed.Files(tmp_path, image={"size": 4})[0]
    assert digests([files[0], files[0]]) == first and first[0] != first[1]
