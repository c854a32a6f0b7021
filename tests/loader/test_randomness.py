"""Random draws depend on seed, epoch and position, and on nothing else."""

import os
import random
import signal

import numpy as np
import torch
from harness import digests

OPTIONS = {"batch_size": 4, "shuffle": True, "world_size": 2}


def test_draws_differ_where_they_should_and_repeat_where_they_should(serve):
    server = serve("randomness:Draws", "--workers", 1)
    own_states = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    ranks = [server.connect(rank=rank, **OPTIONS) for rank in range(2)]
    epochs = [list(loader) for _ in range(2) for loader in ranks]
    epochs.append(list(server.connect(rank=0, seed=1, **OPTIONS)))
    assert own_states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )

    draws = [x for epoch in epochs for batch in epoch for column in batch.values() for x in column]
    assert len(set(draws)) == len(draws) == 5 * 16 * 8

    for flags in (["--workers", 3], ["--workers", 2, "--start", "spawn"]):
        other = serve("randomness:Draws", *flags)
        loader = other.connect(rank=0, **OPTIONS)
        os.kill(loader.workers[0].pid, signal.SIGKILL)
        assert digests(loader) == digests(epochs[0])
        loader.set_epoch(1, 3)
        assert digests(loader) == digests(epochs[2][3:])


def test_an_unseeded_constructor_builds_the_same_data_after_a_restart(serve):
    server = serve("randomness:Unseeded")
    loader = server.connect(batch_size=6)
    before = digests(loader)
    server.stop()
    server.start()
    assert digests(loader) == before
