"""Tokens, certificates and their rotation, and where a server may listen."""

import pickle
import stat
import subprocess
from functools import partial

import pytest
import shardfeed
from certificates import Authority
from harness import COMMAND, cli, flat, held_worker, indices, source
from probes import (
    ADMIN,
    DESCRIBE,
    READ,
    STATUS,
    admin_address,
    after_shell,
    call,
    channel_to,
    get,
    in_namespaces,
    is_serving,
    metric,
    outcome,
    read_request,
)

TEN = source("plain:ten"), "--workers", 1
# No output may have the part that these share.
SECRET = "k9Qz7"
TOKEN, NEW, WRONG = (f"{name}-{SECRET}/x+y=" for name in ("old", "new", "wrong"))
# A refusal that was tried again would outlast the test.
FOR_EVER = {"reconnect_timeout": 3600}


@pytest.fixture
def token_file(tmp_path):
    (file := tmp_path / "token").write_text(f"{TOKEN}\n")
    return file


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def can_read(server, **credentials):
    with server.connect(batch_size=10, **credentials) as loader:
        return indices(loader) == [list(range(10))]


def refusal(server, **credentials):
    with pytest.raises(shardfeed.Unauthenticated) as raised:
        server.connect(**FOR_EVER, **credentials)
    return str(raised.value)


def guarded_outcomes(channel, **headers):
    """Those of every method but health's."""
    list_services = b"\x3a\x00"
    requests = {DESCRIBE: b"", STATUS: b"", READ: read_request(batch_size=10)} | {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": list_services
        for version in ("v1", "v1alpha")
    }
    return {outcome(call(channel, *request, **headers)) for request in requests.items()}


def test_every_call_but_health_needs_the_whole_token(start_server, token_file):
    server = start_server(*TEN, *ADMIN, "--token-file", token_file)
    wrong = [f"Bearer {token}" for token in (WRONG, TOKEN[:-1], TOKEN + "x", TOKEN.upper(), "")]
    with channel_to(server) as channel:
        assert is_serving(channel) and is_serving(channel, "ten")
        assert guarded_outcomes(channel, authorization=f"Bearer {TOKEN}") == {"OK"}
        # That the connection has shown the token before counts for nothing.
        assert guarded_outcomes(channel) == {"UNAUTHENTICATED"}
        for header in [*wrong, TOKEN, f"Basic {TOKEN}"]:
            assert guarded_outcomes(channel, authorization=header) == {"UNAUTHENTICATED"}, header
    assert metric(server, "refusals_total", reason="unauthenticated") == 8 * 5
    assert SECRET not in server.log


def test_a_trainer_gives_its_token_by_keyword_or_variable(start_server, token_file, monkeypatch):
    server = start_server(*TEN, "--token-file", token_file)
    assert "needs a token" in refusal(server)
    assert "wrong" in refusal(server, token=WRONG)
    assert can_read(server, token=TOKEN) and can_read(server, token=token_file)
    assert len(list(pickle.loads(pickle.dumps(server.connect(token=TOKEN))))) == 10
    for name, value in {"SHARDFEED_TOKEN": TOKEN, "SHARDFEED_TOKEN_FILE": token_file}.items():
        with monkeypatch.context() as variables:
            variables.setenv(name, str(value))
            assert can_read(server)
            assert "wrong" in refusal(server, token=WRONG)
            assert cli("status", server.address).returncode == 0

    assert cli("read", server.address, "--token-file", token_file).returncode == 0
    assert cli("health", server.address).returncode == 0
    for command in ("status", "read"):
        done = cli(command, server.address)
        assert (done.returncode, "token" in done.stderr) == (1, True)


def test_no_output_has_a_token(start_server, token_file, monkeypatch):
    server = start_server(*TEN, *ADMIN, "--token-file", token_file, "--log-format", "json")
    loader = server.connect(token=TOKEN)
    texts = [repr(loader), repr(vars(loader)), repr(loader.state_dict())]
    texts += [refusal(server, token=WRONG), get(server, "/metrics")[1]]
    for malformed in (f"{TOKEN} {TOKEN}", f"é{TOKEN}"):
        with pytest.raises(ValueError, match="token") as raised:
            server.connect(token=malformed)
        texts.append(repr(raised.value))
    for token, arguments in [(TOKEN, ["--json"]), (WRONG, []), (TOKEN, ["--help"])]:
        monkeypatch.setenv("SHARDFEED_TOKEN", token)
        done = cli("status", server.address, *arguments)
        texts.append(done.stdout + done.stderr)
    server.stop()
    assert [text for text in [*texts, server.log] if SECRET in text or not text] == []


def test_a_token_file_may_have_a_byte_order_mark_and_crlf(start_server, token_file, tmp_path):
    token_file.write_bytes(f"\ufeff{TOKEN}\r\n\r\n {NEW} \r\n".encode())
    server = start_server(*TEN, "--token-file", token_file)
    (own := tmp_path / "own").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    assert all(can_read(server, token=token) for token in (TOKEN, NEW, own, f"{NEW}\n"))
    with channel_to(server) as channel:
        assert guarded_outcomes(channel, authorization="Bearer ") == {"UNAUTHENTICATED"}


def test_a_token_is_rotated_without_a_restart(serve, background, token_file, tmp_path):
    server = serve("plain:Gated", "--token-file", token_file, folder=tmp_path, at=5, length=10)
    (own := tmp_path / "own").write_text(TOKEN)
    moving, staying = (server.connect(token=token, **FOR_EVER) for token in (own, TOKEN))
    reading = background(indices, staying)
    held_worker(tmp_path)
    assert "wrong" in refusal(server, token=NEW)

    token_file.write_text(f"{TOKEN}\n{NEW}\n")
    assert [server.connect(token=token).samples for token in (TOKEN, NEW)] == [10, 10]
    own.write_text(NEW)
    # Kubernetes replaces a secret by turning a link.
    (tmp_path / "next").write_text(NEW)
    (tmp_path / "link").symlink_to("next")
    (tmp_path / "link").replace(token_file)
    assert "wrong" in refusal(server, token=TOKEN)

    (tmp_path / "open").touch()
    assert flat(reading.result(60)) == flat(indices(moving)) == list(range(10))
    with pytest.raises(shardfeed.Unauthenticated):
        list(staying)
    assert SECRET not in server.log


def test_a_bad_token_file_leaves_the_last_good_one_in_force(start_server, token_file):
    server = start_server(*TEN, "--token-file", token_file)
    contents = [b"", f"{NEW} {NEW}".encode(), NEW.encode("utf-16"), b"x" * (2 << 20)]
    spoilers = [*(partial(token_file.write_bytes, bad) for bad in contents), token_file.unlink]
    for count, spoil in enumerate(spoilers, 1):
        spoil()
        assert can_read(server, token=TOKEN)
        assert "token" in refusal(server) and "wrong" in refusal(server, token=NEW)
        server.wait_logged("keeping", count)
        assert server.log.count("keeping") == count
    token_file.write_text(NEW)
    assert can_read(server, token=NEW)
    assert SECRET not in server.log


def test_a_trainer_refuses_a_server_that_it_cannot_verify(start_server, authority, tmp_path):
    server = start_server(*TEN, *authority.issue("server").flags)
    assert can_read(server, tls_ca=authority.pem)
    for fault in ({"host": "127.0.0.9"}, {"expired": True}):
        authority.issue("server", **fault)
        assert "certificate" in refusal(server, tls_ca=authority.pem)


def test_every_call_but_health_needs_a_valid_client_certificate(start_server, authority, tmp_path):
    clients, trust = Authority(tmp_path, "clients"), {"tls_ca": authority.pem}
    flags = *authority.issue("server").flags, "--tls-client-ca", clients.pem
    server = start_server(*TEN, *flags, "--listen", f"unix:{tmp_path}/s")
    good = clients.issue("trainer")
    assert can_read(server, **trust, **good.keywords)
    assert "needs a client certificate" in refusal(server, **trust)
    (tmp_path / "forged").mkdir()
    forged = Authority(tmp_path / "forged", "clients").issue("trainer")
    for bad in (authority.issue("stranger"), clients.issue("late", expired=True), forged):
        assert "certificate" in refusal(server, **trust, **bad.keywords)

    with channel_to(server, **trust) as channel:
        assert is_serving(channel)
        assert guarded_outcomes(channel) == {"UNAUTHENTICATED"}
    with channel_to(server, **trust, **good.keywords) as channel:
        assert guarded_outcomes(channel) == {"OK"}
    assert cli("health", server.address, "--tls-ca", authority.pem).returncode == 0
    assert cli("status", server.address, "--tls-ca", authority.pem).returncode == 1
    assert cli("status", server.address, "--tls-ca", authority.pem, *good.flags).returncode == 0
    assert shardfeed.connect(f"unix:{tmp_path}/s").samples == 10


def test_a_token_and_a_client_certificate_are_both_needed(start_server, authority, token_file):
    flags = "--tls-client-ca", authority.pem, "--token-file", token_file
    server = start_server(*TEN, *ADMIN, *authority.issue("server").flags, *flags)
    trust, identity = {"tls_ca": authority.pem}, authority.issue("trainer").keywords
    assert can_read(server, token=TOKEN, **trust, **identity)
    assert "certificate" in refusal(server, token=TOKEN, **trust)
    assert "token" in refusal(server, **trust, **identity)
    assert cli("health", f"http://{admin_address(server)}").returncode == 0


def test_certificates_are_rotated_without_a_restart(serve, background, authority, tmp_path):
    (client_ca := tmp_path / "client-ca").write_bytes(authority.pem.read_bytes())
    flags = *authority.issue("server").flags, "--tls-client-ca", client_ca
    server = serve("plain:Gated", *flags, folder=tmp_path, at=5, length=10)
    successor = Authority(tmp_path, "successor")
    old, new = authority.issue("old").keywords, successor.issue("new").keywords
    reading = background(indices, server.connect(tls_ca=authority.pem, **old))
    held_worker(tmp_path)

    successor.issue("server")
    assert "certificate" in refusal(server, tls_ca=authority.pem, **old)
    assert "certificate" in refusal(server, tls_ca=successor.pem, **new)
    client_ca.write_bytes(authority.pem.read_bytes() + successor.pem.read_bytes())
    assert [server.connect(tls_ca=successor.pem, **own).samples for own in (old, new)] == [10, 10]
    client_ca.write_bytes(successor.pem.read_bytes())
    assert "certificate" in refusal(server, tls_ca=successor.pem, **old)

    (tmp_path / "open").touch()
    assert flat(reading.result(60)) == list(range(10))
    assert can_read(server, tls_ca=successor.pem, **new)


def test_bad_certificate_files_leave_the_last_good_ones_in_force(start_server, authority, tmp_path):
    (client_ca := tmp_path / "client-ca").write_bytes(authority.pem.read_bytes())
    own, other = authority.issue("server"), authority.issue("trainer")
    server = start_server(*TEN, *own.flags, "--tls-client-ca", client_ca)
    key = own.key.read_bytes()
    spoilt = [
        (own.key, other.key.read_bytes()),
        (own.key, key[:100]),
        (own.cert, key),
        (client_ca, b""),
    ]
    for count, (file, content) in enumerate(spoilt, 1):
        good = file.read_bytes()
        file.write_bytes(content)
        assert can_read(server, tls_ca=authority.pem, **other.keywords)
        assert "certificate" in refusal(server, tls_ca=authority.pem)
        server.wait_logged("keeping", count)
        assert server.log.count("keeping") == count
        file.write_bytes(good)
    assert key.decode().splitlines()[1] not in server.log


def test_unusable_secrets_keep_a_server_from_starting(authority, tmp_path):
    own, other = authority.issue("server"), authority.issue("other")
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "spaced").write_text(f"Bearer {TOKEN}")
    cases = [
        (("--token-file", "absent"), "absent"),
        (("--token-file", "empty"), "no token"),
        (("--token-file", "spaced"), "spaced"),
        (("--tls-cert", own.cert), "--tls-key"),
        (("--tls-client-ca", authority.pem), "--tls-cert"),
        (("--tls-cert", own.cert, "--tls-key", other.key), "other.key"),
        ((*own.flags, "--tls-client-ca", "empty"), "no PEM certificate"),
    ]
    for flags, cause in cases:
        done = cli("serve", *TEN, "--listen", "127.0.0.1:0", *flags, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (1, ""), flags
        assert cause in done.stderr and SECRET not in done.stderr


def test_listening_beyond_loopback_needs_a_guard_or_consent(
    start_server, authority, token_file, tmp_path
):
    # In a network of its own, so that nothing is exposed whatever the server does.
    prefix, tls = in_namespaces("--net"), authority.issue("server").flags
    for flags in [("0.0.0.0:0",), ("[::]:0",), ("0.0.0.0:0", *tls, "--insecure=false")]:
        command = [*prefix, COMMAND, "serve", *TEN, "--listen", *flags]
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (1, "")
        assert all(way in done.stderr for way in ("--token-file", "--tls-client-ca", "--insecure"))

    (config := tmp_path / "shardfeed.toml").write_text("insecure = true")
    allowed = [
        (("--token-file", token_file), {}),
        ((*tls, "--tls-client-ca", authority.pem), {}),
        (("--insecure",), {}),
        (("--config", config), {}),
        ((), {"SHARDFEED_INSECURE": "1"}),
    ]
    for flags, env in allowed:
        server = start_server(*flags, *TEN, listen="0.0.0.0:0", prefix=prefix, env=env)
        assert server.address.startswith("0.0.0.0:")


def test_a_socket_file_is_its_owners_alone_and_needs_the_token(start_server, token_file, tmp_path):
    options = {"listen": f"unix:{tmp_path}/s", "prefix": after_shell("umask 0")}
    server = start_server(*TEN, "--token-file", token_file, **options)
    assert stat.filemode((tmp_path / "s").stat().st_mode) == "srw-------"
    assert "token" in refusal(server)
    assert can_read(server, token=TOKEN)
