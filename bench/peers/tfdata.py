"""A trainer that reads from the tf.data service."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch

from bench.feeds import Epochs, Opener, Side
from bench.peers import RECYCLING
from bench.peers.tfdata_service import service, tensorflow
from bench.workloads import Large, Workload


@contextmanager
def tf_data(workload: Workload) -> Iterator[Opener]:
    """For `tiny` and `large`, whose label is the index. The dataset is TensorFlow's own operations.

    One job without compression serves all epochs, so none waits for a job to start. `RECYCLING`
    with huge pages makes `large` four times as fast. A second worker, a parallel map, prefetching
    and more outstanding requests made no clear difference, and `as_numpy_iterator` is slower than
    viewing the native tensors. A message is one batch: sending 64 of `tiny`'s at once and cutting
    them up in the trainer is 1.7 times as fast, but is another workload for the service.
    """
    dataset = workload.build()
    stored = (dataset.images if isinstance(dataset, Large) else dataset.tensors[0]).numpy()
    length, size = len(dataset), workload.batch_size

    with service() as target:
        tf = tensorflow()
        api, values = tf.data.experimental.service, tf.constant(stored)
        batches = (
            tf.data.Dataset.range(length)
            .shuffle(length)
            .batch(size)
            .repeat()
            .map(lambda keys: (tf.gather(values, keys % len(stored)), keys))
        )
        name = api.register_dataset(target, batches, compression=None)

        def open_loader() -> Epochs:
            served = api.from_dataset_id(api.ShardingPolicy.OFF, target, name, batches.element_spec)
            stream = ([torch.from_numpy(np.asarray(one)) for one in batch] for batch in served)
            return Epochs(lambda: islice(stream, math.ceil(length / size)))

        yield open_loader


TF_DATA = Side(
    "tf.data service",
    tf_data,
    environment={"NO_GCE_CHECK": "true", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **RECYCLING},
    confined=True,
)
