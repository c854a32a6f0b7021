"""A trainer that reads from the tf.data service."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from bench.feeds import Epochs, Opener, Side
from bench.peers.tfdata_service import service, tensorflow
from bench.workloads import Large, Workload


@contextmanager
def tf_data(
    workload: Workload,
    workers: int = 1,
    requests: Any = None,
    calls: Any = None,
    prefetch: int = 0,
    group: int = 0,
) -> Iterator[Opener]:
    dataset = workload.build()
    stored = (dataset.images if isinstance(dataset, Large) else dataset.tensors[0]).numpy()
    length, size = len(dataset), workload.batch_size

    with service(workers) as target:
        tf = tensorflow()
        api, values = tf.data.experimental.service, tf.constant(stored)
        batches = (
            tf.data.Dataset.from_tensor_slices(np.arange(length))
            .shuffle(length)
            .batch(size * (group or 1))
            .repeat()
            .map(lambda keys: (tf.gather(values, keys % len(stored)), keys), calls)
        )
        name = api.register_dataset(target, batches, compression=None)

        def open_loader() -> Epochs:
            served = api.from_dataset_id(
                api.ShardingPolicy.OFF,
                target,
                name,
                batches.element_spec,
                max_outstanding_requests=requests,
            )
            if group:
                served = served.rebatch(size)
            if prefetch:
                served = served.prefetch(prefetch)
            stream = (list(map(torch.from_numpy, batch)) for batch in served.as_numpy_iterator())
            return Epochs(lambda: islice(stream, math.ceil(length / size)))

        yield open_loader


TF_DATA = Side("tf.data service", tf_data, environment={"NO_GCE_CHECK": "true"}, confined=True)
