"""Datasets of torchvision, Hugging Face and WebDataset give what torch's loader gives."""

import io
import json
import os
import signal
import tarfile
from functools import partial

import numpy as np
import pytest
import shardfeed
from harness import digest, digests, flat, held_worker, indices, wait_gone
from sets import libraries

FILES, PER_FILE = 4, 21
SAMPLES = FILES * PER_FILE


def picture(index):
    from PIL import Image

    pixels = np.random.default_rng(index).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    """The same samples as a folder of classes, as JSON lines and as tar shards."""
    folder = tmp_path / "data"
    for number in range(FILES):
        own = range(number * PER_FILE, (number + 1) * PER_FILE)
        (images := folder / f"class-{number}").mkdir(parents=True)
        rows = [{"index": index, "text": f"row {index}", "x": [index / 2, 1.5]} for index in own]
        (folder / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            for index in own:
                (images / f"{index}.png").write_bytes(png := picture(index))
                for suffix, data in (("cls", b"%d" % index), ("png", png)):
                    member = tarfile.TarInfo(f"{index}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return folder


@pytest.mark.parametrize("name", ["image_folder", "table"])
def test_map_dataset(name, folder, serve):
    import torch

    server = serve(f"libraries:{name}", folder=folder)
    dataset = getattr(libraries, name)(folder)
    assert len(dataset) == SAMPLES
    expected = digests(torch.utils.data.DataLoader(dataset, batch_size=8))

    with shardfeed.load(dataset, batch_size=8, workers=2) as loader:
        assert digests(loader) == expected
    with server.connect(batch_size=8, output="torch") as loader:
        assert digests(loader) == expected

    def shuffled(kind):
        torch.manual_seed(3)
        return digests(kind(dataset, batch_size=8, shuffle=True, num_workers=2))

    assert shuffled(shardfeed.DataLoader) == shuffled(torch.utils.data.DataLoader) != expected


@pytest.mark.parametrize("name", ["stream", "tars"])
def test_iterable_dataset(name, folder, serve, background):
    import torch

    server = serve(f"libraries:{name}", "--lanes", 2, folder=folder)
    # Each loader gets its own: a Hugging Face dataset keeps its epoch in shared memory.
    build = partial(getattr(libraries, name), folder)
    torchs = list(torch.utils.data.DataLoader(build(), batch_size=4, num_workers=2))
    assert sorted(flat(indices(torchs))) == list(range(SAMPLES))

    # Left to choose, it takes more lanes than there are files.
    with shardfeed.load(build(), batch_size=4, workers=2) as loader:
        assert samples(loader) == samples(torchs)

    shared = build()
    with shardfeed.load(shared, batch_size=4, workers=2, lanes=2) as loader:
        unbroken = list(loader)
        list(loader)
    assert getattr(shared, "epoch", 0) == 0
    assert samples(unbroken) == samples(torchs)
    # The loader's seed decides the draws of a shuffle buffer, so only that order is not torch's.
    assert (digests(unbroken) == digests(torchs)) == (name == "tars")

    def kill_in_mid_epoch():
        try:
            os.kill(pid := held_worker(folder), signal.SIGKILL)
            wait_gone([pid])
        finally:
            (folder / "shut").unlink()
        return pid

    def check(make, expected):
        (folder / "shut").touch()
        killed = background(kill_in_mid_epoch)
        loader = make()
        assert digests(loader) == digests(expected)
        assert [death.pid for death in loader.failures] == [killed.result()]
        assert samples(loader) == samples(torchs)

    check(lambda: shardfeed.DataLoader(build(), batch_size=4, num_workers=2), torchs)
    check(lambda: shardfeed.load(build(), batch_size=4, workers=2, lanes=2), unbroken)
    check(lambda: server.connect(batch_size=4, output="torch"), unbroken)


def samples(batches):
    """Each sample's index and digest, whatever batch it came in."""
    return sorted(
        (int(index), digest({name: values[row] for name, values in batch.items()}))
        for batch in batches
        for row, index in enumerate(batch["index"])
    )
