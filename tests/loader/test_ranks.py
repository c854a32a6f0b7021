"""Ranks and tails."""

import pytest
from harness import digests, flat, indices, python_command

TAILS = ["spread", "drop", "pad", "uneven"]


def read_ranks(server, world_size, **options):
    loaders = [server.connect(rank=r, world_size=world_size, **options) for r in range(world_size)]
    steps = [indices(loader) for loader in loaders]
    assert [len(own) for own in steps] == [len(loader) for loader in loaders]
    return steps


def in_step_order(steps):
    return [i for step in range(len(steps[0])) for own in steps for i in flat(own[step : step + 1])]


@pytest.mark.parametrize(
    ("length", "batch_size"), [(21, 2), (21, 4), (0, 4), (1, 4), (65_537, 256)]
)
def test_each_tail_does_as_it_says(serve, length, batch_size):
    server = serve("plain:Numbers", length=length)
    options = {"batch_size": batch_size, "shuffle": True}
    order = flat(indices(server.connect(**options)))
    assert sorted(order) == list(range(length))

    for world_size in (2, 4, 8) if length < 100 else (4,):
        step = world_size * batch_size
        expected = {
            "spread": order,
            "uneven": order,
            "drop": order[: length - length % step],
            "pad": [order[p % length] for p in range(-(-length // step) * step)],
        }
        for tail in TAILS:
            if tail == "spread" and length == 1:
                with pytest.raises(
                    ValueError, match=f'1 samples .* {world_size} ranks.*tail="pad"'
                ):
                    read_ranks(server, world_size, tail=tail, **options)
                continue
            steps = read_ranks(server, world_size, tail=tail, **options)
            assert in_step_order(steps) == expected[tail]
            assert all(0 < len(batch) <= batch_size for batch in flat(steps))
            assert tail == "uneven" or len(set(map(len, steps))) == 1


def test_drop_last_is_a_tail(serve):
    server = serve("plain:ten")
    assert indices(server.connect(batch_size=4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match="drop_last"):
        server.connect(drop_last=True, tail="pad")


def test_processes_with_one_rank_get_the_same_batches_and_wait_for_nobody(serve, spawn):
    server = serve("plain:Numbers")
    script = """
        import sys, shardfeed
        options = dict(batch_size=3, shuffle=True, rank=1, world_size=2, output="numpy")
        loader = shardfeed.connect(sys.argv[1], **options)
        print([batch["draws"].tolist() for batch in loader])
    """
    twins = [spawn(python_command(script, server.address)) for _ in range(3)]
    own = server.connect(batch_size=3, shuffle=True, rank=1, world_size=2)
    expected = f"{[batch['draws'].tolist() for batch in own]}\n"
    assert [twin.stdout.read() for twin in twins] == [expected] * 3


def test_ranks_are_looked_up_at_each_use(serve, monkeypatch):
    server = serve("plain:ten")
    loader = server.connect()
    assert len(loader) == 10
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="nothing says which"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    assert flat(indices(loader)) == [1, 3, 5, 7, 9]
    assert len(server.connect(world_size=1)) == 10
    monkeypatch.setenv("RANK", "two")
    with pytest.raises(ValueError, match="RANK"):
        len(loader)


def test_the_process_group_beats_the_variables(serve, monkeypatch):
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    server = serve("plain:ten")
    loader = server.connect()
    monkeypatch.setenv("WORLD_SIZE", "2")
    distributed.init_process_group("fake", rank=3, world_size=5, store=FakeStore())
    try:
        assert digests(loader) == digests(server.connect(rank=3, world_size=5))
    finally:
        distributed.destroy_process_group()
