"""What is particular to web servers."""

import time

import pytest
import shardfeed
from formats import ids, read
from uploads import npy, put_parts, refusal


def test_a_signature_in_the_query_is_sent_and_never_shown(web_server, start_server):
    numbers = put_parts(web_server, "signed", 2)
    url = f"{web_server.url}/signed/part-{{00..01}}.npy?signature=5be07c14"
    server = start_server(f"parts={url}", "--workers", 1)
    assert ids(next(iter(server.connect(batch_size=20)))) == numbers
    text = refusal(url + "0")
    assert "403" in text
    assert "5be07c14" not in text + server.log + str(server.status())


def test_redirects_and_escapes_are_followed(web_server):
    web_server.put("a b/é%.npy", npy([3]))
    for path in "a b/é%25.npy", "a%20b/%C3%A9%25.npy":
        assert ids(read(f"{web_server.url}/{path}")) == [3]
    numbers = put_parts(web_server, "set", 1)
    assert ids(read(f"{web_server.url}/moved/set/part-00.npy")) == numbers


def test_without_an_etag_the_time_tells_a_change(web_server, start_server):
    url = f"{web_server.url}/no-etag/a.npy"
    web_server.put("no-etag/a.npy", npy([1]))
    server = start_server(url, "--workers", 1)
    web_server.put("no-etag/a.npy", npy([2]))
    with pytest.raises(shardfeed.SampleError, match="changed"):
        list(server.connect())
    assert ids(read(url)) == [2]


def test_a_server_without_ranges_gives_only_small_files(web_server):
    web_server.put("no-ranges/small.npy", npy([1]))
    web_server.put("no-ranges/large.npy", npy(range(10_000)))
    assert ids(read(f"{web_server.url}/no-ranges/small.npy")) == [1]
    assert "ranges" in refusal(f"{web_server.url}/no-ranges/large.npy")


def test_what_cannot_be_read_is_named(web_server, monkeypatch):
    put_parts(web_server, "set", 2)
    assert "cannot be listed" in refusal(f"{web_server.url}/set/*.npy")
    assert "cannot be listed" in refusal(f"{web_server.url}/set/")
    assert "part-02.npy" in refusal(f"{web_server.url}/set/part-{{00..02}}.npy")
    assert "hunter2" not in refusal(web_server.url.replace("//", "//me:hunter2@") + "/a.npy")
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "certificate" in refusal(f"{web_server.url}/set/part-00.npy")


def test_an_address_is_sent_as_it_is_written(web):
    web.put("a/b+[1].npy", npy([1]))
    assert ids(read(f"{web.url}/a%2Fb%2B%5B1%5D.npy#part")) == [1]
    assert {request.target for request in web.requests} == {"/data/a%2Fb%2B%5B1%5D.npy"}


def test_an_address_that_is_signed_only_for_get_is_read(web):
    web.put("a.npy", npy(range(10_000)))
    web.fault = lambda request: "denied" if request.method == "HEAD" else None
    for _ in "cold", "warm":
        assert ids(read(f"{web.url}/a.npy")) == list(range(10_000))


def test_a_file_that_could_change_within_its_second_is_not_cached(web_server):
    # nginx's ETag is the size and the second. This one will still be recent on a slow machine.
    soon = time.time() + 100
    for number in 1, 2:
        web_server.put("a.npy", npy([number]), soon)
        assert ids(read(f"{web_server.url}/a.npy")) == [number]
