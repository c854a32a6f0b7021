"""What is particular to web servers."""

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
