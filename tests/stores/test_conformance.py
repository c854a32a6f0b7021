"""What every store does alike."""

from collections import Counter

import pytest
import s3
import shardfeed
from formats import FORMATS, ids, read, samples
from harness import digests, flat
from uploads import npy, parts_url, put_parts, refusal, upload


def on(*stores):
    return pytest.mark.parametrize("store", stores, indirect=True)


on_all = on("seaweed", "google", "azure", "web_server")
on_mocks = on("mock", "google", "azure", "web")
on_listed_mocks = on("mock", "google", "azure")


@on_all
def test_every_format_reads_as_it_does_locally(store, tmp_path):
    for name, write in FORMATS.items():
        folder, options = write(tmp_path / name, [23, 1, 36])
        options.update(batch_size=16, shuffle=True, workers=1, output="numpy")
        with (
            shardfeed.load(folder, **options) as local,
            shardfeed.load(upload(store, tmp_path / name), **options) as remote,
        ):
            batches = list(remote)
            assert sorted(flat(map(ids, batches))) == list(range(60)), name
            assert digests(batches) == digests(local), name
            # The data may be moved between a checkpoint and the resume.
            assert remote.state_dict() == local.state_dict(), name


@on("seaweed", "google", "azure")
def test_a_url_names_a_prefix_a_glob_a_brace_or_one_object(store):
    put_parts(store, "urls/a", 3, rows=2)
    store.put("urls/a/z/é +%20&.npy", npy([6]))
    store.put("urls/a/_SUCCESS", b"")
    store.put("urls/a/.hidden.npy", npy([99]))
    store.put("urls/ab/part-00.npy", npy([7]))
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
        assert ids(read(f"{store.url}/urls/{path}")) == list(expected), path

    assert "part-03.npy" in refusal(f"{store.url}/urls/a/part-{{00..03}}.npy")
    assert f"{store.url}/urls/absent" in refusal(f"{store.url}/urls/absent")
    absent = store.url.replace(s3.BUCKET, "absent")
    assert absent in refusal(f"{absent}/urls")


@on_all
@pytest.mark.parametrize("cache", ["on", "off"])
def test_an_object_that_is_replaced_is_never_served_from_before(store, start_server, use, cache):
    use(**({"SHARDFEED_CACHE_DIR": "none"} if cache == "off" else {}))
    numbers, url = put_parts(store, "replaced", 3), parts_url(store, "replaced", 3)
    assert ids(read(url)) == numbers
    server = start_server(url, "--workers", 1)
    # It has the same size and header, so only its ETag tells.
    store.put("replaced/part-01.npy", npy(range(90, 100)))
    with pytest.raises(shardfeed.SampleError, match="changed") as raised:
        list(server.connect(batch_size=10))
    assert raised.value.file.endswith("part-01.npy")
    assert ids(read(url)) == [*range(10), *range(90, 100), *range(20, 30)]


@on_mocks
def test_a_second_start_downloads_nothing(store):
    numbers = put_parts(store, "set", 3)
    assert ids(read(parts_url(store, "set", 3))) == numbers
    store.requests.clear()
    assert ids(read(parts_url(store, "set", 3))) == numbers
    assert store.downloaded() == 0


@on_listed_mocks
def test_a_listing_is_followed_through_its_pages(store):
    numbers = put_parts(store, "set", 11, rows=2)
    store.page_size = 3
    store.fault = lambda request: {2: "busy", 4: "cut"}.get(len(store.requests))
    assert ids(read(f"{store.url}/set/")) == numbers
    assert len(store.requests_for(None)) == 7


@on_listed_mocks
def test_sparks_output_reads_as_it_is(store):
    for marker in "out/", "out/day=1/", "out/sub.jsonl/", "out/sub_$folder$", "out/_SUCCESS":
        store.put(marker, b"")
    store.put("out/logs//driver.log", b"text")
    store.put("out/../up.log", b"text")
    store.put("out/.part-00000.jsonl.crc", b"crc")
    for number in range(2):
        store.put(f"out/part-0000{number}.jsonl", b'{"id": %d}' % number)
    for path in "out", "out/", "out/*.jsonl", "out/part-*":
        store.requests.clear()
        assert samples(f"{store.url}/{path}") == [{"id": 0}, {"id": 1}], path
    assert [request.query["prefix"] for request in store.requests_for(None)] == ["out/part-"]

    # Data under such a key is not left out in silence.
    store.put("out//part-00002.jsonl", b'{"id": 2}')
    assert "contains //" in refusal(f"{store.url}/out")


@on_mocks
@pytest.mark.parametrize("fault", ["busy", "cut", "reset"])
def test_a_fault_that_passes_changes_nothing(store, start_server, use, fault):
    numbers, seen = put_parts(store, "set", 2), Counter()
    use(SHARDFEED_CACHE_DIR="none")

    def once_for_each_key(request):
        seen[request.key, request.method] += 1
        return fault if seen[request.key, request.method] == 1 else None

    store.fault = once_for_each_key
    server = start_server(parts_url(store, "set", 2), "--workers", 2)
    seen.clear()
    loader = server.connect(batch_size=7)
    assert flat(map(ids, loader)) == numbers
    assert not loader.failures
    # Each object failed when it was indexed and when it was read.
    failed = Counter(request.key for request in store.requests if request.fault)
    assert failed >= Counter({"set/part-00.npy": 2, "set/part-01.npy": 2})


@pytest.mark.parametrize("fault", ["silent", "stall"])
def test_a_request_that_falls_silent_is_made_again(mock, use, fault):
    numbers = put_parts(mock, "set", 2)
    use(AWS_READ_TIMEOUT="300ms")
    mock.fault = lambda request: None if mock.requests_for(request.key) else fault
    assert ids(read(f"{mock.url}/set/")) == numbers


@on_mocks
def test_a_refusal_is_not_tried_again_and_is_no_bad_file(store):
    put_parts(store, "set", 2)
    store.fault = lambda it: "denied" if (it.method, it.key) == ("GET", "set/part-01.npy") else None
    text = refusal(parts_url(store, "set", 2), "--bad-files", "skip")
    assert "set/part-01.npy" in text and "403" in text
    assert sum(request.fault is not None for request in store.requests) == 1
