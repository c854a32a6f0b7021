"""An iterable dataset resumes from its own state, on whichever server."""

import itertools
import json
import os
import signal

import pytest
import records
import shardfeed
from harness import digests, flat, indices, source
from probes import ADMIN, metric

pytestmark = pytest.mark.filterwarnings("error:dataset")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "made"


def made(log):
    """The items that have been made since the last call."""
    numbers = [int(line) for line in log.read_text().split()]
    log.unlink()
    return numbers


@pytest.fixture(params=["connect", "load"])
def opener(request, serve, log):
    """Each call gives a function that opens loaders of a `Records` on a new server or pool."""

    def start(lanes=1, **args):
        args["split"] = lanes > 1
        if request.param == "load":
            dataset = records.Records(log, **args)
            return lambda **options: shardfeed.load(dataset, lanes=lanes, output="numpy", **options)
        return serve("records:Records", "--lanes", lanes, log=log, **args).connect

    start.is_served = request.param == "connect"
    return start


def run(loader, steps):
    """An epoch's batches, and the state after some of them."""
    with loader:
        batches = iter(loader)
        first = list(itertools.islice(batches, steps))
        state = json.loads(json.dumps(loader.state_dict()))
        return first + list(batches), state


def resume(loader, state):
    with loader:
        loader.load_state_dict(state)
        return list(loader)


@pytest.mark.parametrize("form", records.FORMS)
def test_a_resume_starts_from_the_datasets_state_if_that_is_plain(opener, log, form):
    whole, state = run(opener(form=form)(batch_size=4), 100)
    made(log)
    assert digests(resume(opener(form=form)(batch_size=4), state)) == digests(whole[100:])
    is_usable = form in ("number", "mixed") or (form == "object" and not opener.is_served)
    # Its generators make the state large enough to be taken every fourth batch.
    assert made(log) == list(range(400 - 4 * 4 if is_usable else 0, 600))
    assert state["version"] == 1


@pytest.mark.parametrize("name", ["Forgetful", "Unloadable"])
def test_a_state_that_does_not_lead_to_the_same_batches_is_not_used(serve, log, name):
    def open_():
        return serve(f"records:{name}", "--lanes", 1, log=log).connect(batch_size=4)

    whole, state = run(open_(), 100)
    assert "bookmark" in state
    assert digests(resume(open_(), state)) == digests(whole[100:])


def test_ranks_save_equal_states_that_fit_another_world(opener, log):
    open_ = opener(lanes=3)
    whole, _ = run(open_(batch_size=4), 0)
    options = {"batch_size": 4, "world_size": 2, "tail": "uneven"}
    first, second = (run(open_(rank=rank, **options), 30)[1] for rank in range(2))
    assert first == second
    made(log)
    assert digests(resume(opener(lanes=3)(batch_size=4), first)) == digests(whole[60:])
    # A spare worker tries item 0, and each of the three lanes has a state every fourth batch.
    assert set(made(log)) <= {0, *flat(indices(whole[59 - 3 * 4 :]))}


def test_a_state_without_a_usable_bookmark_is_replayed_or_refused(opener, log):
    whole, state = run(opener()(batch_size=4), 100)
    open_ = opener()
    without = {key: value for key, value in state.items() if key != "bookmark"}
    assert digests(resume(open_(batch_size=4), without)) == digests(whole[100:])
    assert digests(resume(open_(batch_size=4), {**state, "position": 7})) == digests(whole[7:])
    with pytest.raises(shardfeed.StateMismatch, match="bookmark is damaged"):
        resume(open_(batch_size=4), {**state, "bookmark": "?"})


def test_a_restarted_server_goes_on_from_the_datasets_state(serve, log):
    server = serve("records:Records", "--lanes", 1, log=log, width=1 << 15)
    batches = iter(server.connect(batch_size=4))
    got = list(itertools.islice(batches, 20))
    server.stop(signal.SIGKILL)
    made(log)
    server.start()
    assert flat(indices([*got, *batches])) == list(range(600))
    assert min(made(log)) >= 80 - 4 * 4


def test_a_restarted_server_warns_of_a_dataset_that_does_not_repeat_itself(serve):
    server = serve("streams:Changing", "--lanes", 1, length=400, width=1 << 15)
    batches = iter(server.connect(batch_size=4))
    got = [next(batches)]
    server.stop(signal.SIGKILL)
    server.start()
    with pytest.warns(RuntimeWarning, match="gave other items when it was iterated again"):
        assert flat(indices([*got, *batches])) == list(range(400))


def test_a_pass_leaves_a_replica_that_is_being_built_again(start_server, background, tmp_path):
    arguments = source("records:SlowToRebuild"), "--lanes", 1, "--workers", 1, "--buffer", "8MiB"
    blocks = [tmp_path / f"blocked-{number}" for number in range(2)]
    servers = [
        start_server(*arguments, *ADMIN, env={"BLOCKED": str(blocked)}) for blocked in blocks
    ]
    batches = iter(shardfeed.connect([server.address for server in servers], output="numpy"))
    got = [next(batches)]
    (busy,) = (n for n, one in enumerate(servers) if metric(one, "reads"))
    blocks[busy].touch()
    os.kill(servers[busy].template, signal.SIGKILL)
    got += background(list, batches).result(60)
    assert flat(indices(got)) == list(range(300))
