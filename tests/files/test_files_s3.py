"""Files in an object store: a real one, and one that misbehaves."""

import io
import os
import signal
import struct
import threading
from collections import Counter

import numpy as np
import pytest
import s3
import shardfeed
import torch
from formats import FORMATS, ids, inspect, read, values
from harness import cli, digests, flat, wait_until

STORE = f"s3://{s3.BUCKET}"
TRIES = 5
# Each fault of the mock, and words of which an error has one.
CAUSES = {
    "silent": ("timed out", "timeout", "silent"),
    "stall": ("timed out", "timeout", "silent"),
    "busy": ("503", "slowdown"),
    "cut": ("body", "short", "connection"),
    "reset": ("connection",),
}


@pytest.fixture
def use(monkeypatch):
    """Makes these the only AWS settings of the processes that the test starts."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)

    def set_all(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with s3.seaweed(tmp_path_factory.mktemp("seaweed")) as store:
        yield store


@pytest.fixture
def real(seaweed, use):
    use(**seaweed.settings)
    return seaweed


@pytest.fixture
def mock(use):
    with s3.Mock() as store:
        use(**store.settings)
        yield store


def npy(numbers):
    np.save(stream := io.BytesIO(), values(numbers))
    return stream.getvalue()


def put_parts(store, prefix, count, rows=10):
    """Returns the numbers of all the rows."""
    for part in range(count):
        store.put(f"{prefix}/part-{part:02}.npy", npy(range(part * rows, (part + 1) * rows)))
    return list(range(count * rows))


def upload(store, folder):
    for path in folder.iterdir():
        store.put(f"{folder.name}/{path.name}", path.read_bytes())
    return f"{STORE}/{folder.name}"


def refusal(source, *options):
    """What `inspect` says of a source that cannot be served."""
    done = cli("inspect", source, *options)
    assert done.returncode == 1, done.stdout + done.stderr
    assert s3.SECRET not in done.stdout + done.stderr
    return done.stdout + done.stderr


def has_one_of(text, *words):
    return any(word in str(text).lower() for word in words)


def be_impatient_with(fault, use):
    if fault in ("silent", "stall"):
        use(AWS_READ_TIMEOUT="300ms")


def test_every_format_reads_as_it_does_locally(real, tmp_path):
    for name, write in FORMATS.items():
        folder, options = write(tmp_path / name, [23, 1, 36])
        options.update(batch_size=16, shuffle=True, workers=1, output="numpy")
        with (
            shardfeed.load(folder, **options) as local,
            shardfeed.load(upload(real, tmp_path / name), **options) as remote,
        ):
            batches = list(remote)
            assert sorted(flat(map(ids, batches))) == list(range(60)), name
            assert digests(batches) == digests(local), name
            # The data may be moved between a checkpoint and the resume.
            assert remote.state_dict() == local.state_dict(), name


def test_a_url_names_a_prefix_a_glob_a_brace_or_one_object(real):
    put_parts(real, "urls/a", 3, rows=2)
    real.put("urls/a/z/é +%20&.npy", npy([6]))
    real.put("urls/a/_SUCCESS", b"")
    real.put("urls/a/.hidden.npy", npy([99]))
    real.put("urls/ab/part-00.npy", npy([7]))
    for path, expected in {
        "a": range(7),
        "a/": range(7),
        "a/*.npy": range(6),
        "a/part-0[02].npy": [0, 1, 4, 5],
        "*/part-?0.npy": [0, 1, 7],
        "**/*.npy": range(8),
        "a/part-{01..02}.npy": range(2, 6),
        "{a,ab}/part-00.npy": [0, 1, 7],
        "a/part-01.npy": [2, 3],
        "a/z/é +%20&.npy": [6],
    }.items():
        assert ids(read(f"{STORE}/urls/{path}")) == list(expected), path

    assert "part-03.npy" in refusal(f"{STORE}/urls/a/part-{{00..03}}.npy")
    assert f"{STORE}/urls/absent" in refusal(f"{STORE}/urls/absent")
    assert "s3://absent" in refusal("s3://absent/urls")


def test_a_real_store_refuses_a_replaced_object_and_wrong_keys(real, use, start_server):
    put_parts(real, "guarded", 3)
    server = start_server(f"{STORE}/guarded", "--workers", 1)
    # It has the same size and header, so only its ETag tells.
    real.put("guarded/part-01.npy", npy(range(90, 100)))
    with pytest.raises(shardfeed.SampleError) as raised:
        list(server.connect(batch_size=10))
    assert raised.value.file.endswith("part-01.npy")
    assert has_one_of(raised.value, "changed", "replaced")

    use(AWS_SECRET_ACCESS_KEY="wrong-secret-77d2")
    with pytest.raises(shardfeed.DatasetError, match=f"{STORE}/guarded") as raised:
        read(f"{STORE}/guarded", bad_files="skip")
    assert has_one_of(raised.value, "403", "signature", "forbidden")
    assert "wrong-secret-77d2" not in str(raised.value)


def test_only_the_selected_layer_is_fetched(mock):
    prompts = [torch.rand(8, tokens, 768) for tokens in (100, 180, 140, 220)]
    torch.save(prompts, stream := io.BytesIO())
    mock.put("acts/group.pt", stream.getvalue())
    expected = torch.cat([prompt[5] for prompt in prompts])

    assert torch.equal(read(f"{STORE}/acts", select=5), expected)
    requests = mock.requests_for("acts/group.pt")
    # Of eight layers. This leaves room for the index, and for reading into the next epoch.
    assert expected.nbytes <= sum(request.sent for request in requests) < 2.5 * expected.nbytes
    assert all({"range", "if-match"} <= set(r.headers) for r in requests if r.sent)


def test_a_worker_killed_in_a_request_costs_nothing(mock, start_server):
    put_parts(mock, "set", 12)
    options = {"batch_size": 7, "shuffle": True}
    quiet = digests(start_server(f"{STORE}/set", "--workers", 2).connect(**options))

    loader = start_server(f"{STORE}/set", "--workers", 1).connect(**options)
    (worker,) = wait_until(lambda: loader.workers)
    killed = threading.Event()

    def kill_once(request):
        if request.key == "set/part-05.npy" and not killed.is_set():
            os.kill(worker.pid, signal.SIGKILL)
            killed.set()

    mock.fault = kill_once
    assert digests(loader) == quiet
    assert [(death.pid, death.signal) for death in loader.failures] == [(worker.pid, 9)]


def test_a_lambda_transforms_samples_in_forked_workers(mock):
    numbers = put_parts(mock, "set", 3)
    offset = 5
    batch = read(f"{STORE}/set", workers=2, transform=lambda row: row + offset)
    assert np.array_equal(batch, values(numbers) + offset)


def test_a_listing_is_followed_through_its_pages(mock):
    numbers = put_parts(mock, "set", 11, rows=2)
    mock.page_size = 3
    mock.fault = lambda request: "busy" if len(mock.requests) == 2 else None
    assert ids(read(f"{STORE}/set")) == numbers
    assert len(mock.requests_for(None)) >= 4


def test_without_keys_requests_are_anonymous(mock, monkeypatch):
    put_parts(mock, "set", 2)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert inspect(f"{STORE}/set")["samples"] == 20
    assert not any("authorization" in request.headers for request in mock.requests)


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_that_passes_changes_nothing(mock, use, start_server, fault):
    numbers = put_parts(mock, "set", 2)
    be_impatient_with(fault, use)
    seen = Counter()

    def once_for_each_key(request):
        seen[request.key] += 1
        return fault if seen[request.key] == 1 else None

    mock.fault = once_for_each_key
    server = start_server(f"{STORE}/set", "--workers", 2)
    seen.clear()
    loader = server.connect(batch_size=7)
    assert flat(map(ids, loader)) == numbers
    assert not loader.failures
    # The listing failed once, and each object when it was indexed and when it was read.
    failed = Counter(request.key for request in mock.requests if request.fault)
    assert failed >= Counter({None: 1, "set/part-00.npy": 2, "set/part-01.npy": 2})


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_that_lasts_is_an_error_until_it_ends(mock, use, start_server, background, fault):
    numbers = put_parts(mock, "read", 2)
    put_parts(mock, "indexed", 2)
    be_impatient_with(fault, use)
    server = start_server(f"{STORE}/read", "--workers", 1, "--bad-files", "skip")
    mock.fault = lambda request: fault if str(request.key).endswith("01.npy") else None

    indexing = background(refusal, f"{STORE}/indexed", "--bad-files", "skip")
    with pytest.raises(shardfeed.SampleError) as raised:
        list(server.connect(batch_size=10))
    for prefix, text in ("read", str(raised.value)), ("indexed", indexing.result(120)):
        assert f"{STORE}/{prefix}/part-01.npy" in text
        assert has_one_of(text, *CAUSES[fault]), text
        assert s3.SECRET not in text + server.log
    assert 1 < len(mock.requests_for("indexed/part-01.npy")) <= TRIES
    # Reading ahead may ask for the block too.
    assert 1 < sum(r.fault is not None for r in mock.requests_for("read/part-01.npy")) <= 3 * TRIES

    mock.fault = lambda request: None
    assert flat(map(ids, server.connect(batch_size=10))) == numbers


def test_expired_credentials_are_named_but_not_shown(mock, use, start_server):
    put_parts(mock, "set", 2)
    use(AWS_SESSION_TOKEN="IQoJb3JpZ2luX2Vj/token+5be07c14==")
    server = start_server(f"{STORE}/set", "--workers", 1)

    mock.fault = lambda request: "expired"
    with pytest.raises(shardfeed.SampleError) as raised:
        list(server.connect(batch_size=10))
    listing = refusal(f"{STORE}/set")
    mock.fault = lambda request: request.key and "expired"
    indexing = refusal(f"{STORE}/set", "--bad-files", "skip")

    for text in f"{raised.value} {vars(raised.value)}", listing, indexing:
        assert f"{STORE}/set" in text
        assert "expired" in text.lower()
        assert not has_one_of(text + server.log, "5be07c14", s3.SECRET)


def test_skipping_leaves_out_a_bad_object_but_never_an_unreachable_one(mock, use, tmp_path):
    FORMATS["parquet"](tmp_path / "set", [10, 10])
    (tmp_path / "set" / "part-002.parquet").write_bytes(b"PAR1 and no more")
    source = upload(mock, tmp_path / "set")
    with shardfeed.load(source, bad_files="skip", workers=1, batch_size=7) as loader:
        assert flat(map(ids, loader)) == list(range(20))
        assert ["part-002.parquet" in str(error) for error in loader.skipped] == [True]

    mock.fault = lambda request: "reset" if request.key == "set/part-001.parquet" else None
    with pytest.raises(shardfeed.DatasetError, match=r"part-001\.parquet"):
        read(source, bad_files="skip")


def test_a_store_that_refuses_connections_is_an_error(use):
    with s3.reserved_port() as port:
        use(**s3.settings(port))
        text = refusal(f"{STORE}/set", "--bad-files", "skip")
    assert f"{STORE}/set" in text
    assert has_one_of(text, "refused", "connect")


def test_files_reads_a_list_of_objects_before_and_after_a_fork(real):
    put_parts(real, "listed/a", 1)
    put_parts(real, "listed/b", 3)
    files = shardfeed.Files([f"{STORE}/listed/b/part-0{{1,2}}.npy", f"{STORE}/listed/a"])
    assert ids(files[0][None]) == [10]
    loader = torch.utils.data.DataLoader(files, 5, num_workers=2, multiprocessing_context="fork")
    assert flat(map(ids, loader)) == [*range(10, 30), *range(10)]
    assert ids(files[-1][None]) == [9]
    with pytest.raises(shardfeed.DatasetError, match="one bucket"):
        len(shardfeed.Files([f"{STORE}/listed/a", __file__], format="npy"))


def test_a_card_and_an_index_beside_tokens_are_read_from_the_store(real):
    card = "---\nconfigs:\n- data_files:\n  - {split: gold, path: b.bin}\n---\n"
    real.put("stated/README.md", card.encode())
    for name, first in ("a", 0), ("b", 70_000):
        real.put(f"stated/{name}.bin", np.arange(first, first + 2, dtype="<i4").tobytes())
        real.put(
            f"stated/{name}.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQiq2q", 1, 4, 1, 2, 2, 0, 0, 1)
        )
    assert read(f"{STORE}/stated", split="gold", seq_len=2).tolist() == [[70_000, 70_001]]
