"""torchvision and DALI. They read the folder even beside our shards, which is their quicker way."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench.consumer import Batch
from bench.feeds import Epochs, Opener, Side
from bench.images import COUNTS, MEAN, SIDE, STD, Photos
from bench.peers import RECYCLING
from bench.peers.pytorch import with_workers


@contextmanager
def pillow(workload: Photos) -> Iterator[Opener]:
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    dataset = datasets.ImageFolder(workload.folder(), transforms.Compose(steps))
    with with_workers(replace(workload, build=lambda: dataset)) as open_loader:
        yield open_loader


@contextmanager
def decode_jpeg(workload: Photos) -> Iterator[Opener]:
    from torchvision import datasets, io
    from torchvision.transforms import v2

    def read(path: str) -> Any:
        return io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)

    steps = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])
    dataset = datasets.ImageFolder(workload.folder(), steps, loader=read)
    with with_workers(replace(workload, build=lambda: dataset)) as open_loader:
        yield open_loader


@contextmanager
def dali(workload: Photos) -> Iterator[Opener]:
    """It decodes only the crop."""
    from nvidia.dali import fn, pipeline_def, types

    def graph() -> Any:
        files, labels = fn.readers.file(file_root=str(workload.folder()), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1.0])
        images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR)
        mirror = fn.random.coin_flip()
        images = fn.crop_mirror_normalize(images, dtype=types.UINT8, mirror=mirror)
        return images, fn.cast(labels, dtype=types.INT64)

    def open_loader() -> Epochs:
        options = {"batch_size": workload.batch_size, "num_threads": workload.workers}
        pipeline = pipeline_def(graph)(device_id=None, **options)

        def epoch() -> Iterator[Batch]:
            for _ in range(COUNTS[workload.size] // workload.batch_size):
                yield [torch.from_numpy(np.asarray(it.as_tensor())) for it in pipeline.run()]

        return Epochs(epoch)

    yield open_loader


PILLOW = Side("torchvision with Pillow", pillow, environment=RECYCLING)
DECODE_JPEG = Side("torchvision's `decode_jpeg`", decode_jpeg, environment=RECYCLING)
DALI = Side("DALI on CPUs", dali, environment=RECYCLING, confined=True)
