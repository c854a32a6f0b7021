"""Other people's programs, as tests/setup installs them, and a network to confine them to."""

import http.client
import socket
import subprocess
from contextlib import contextmanager

import pytest
from harness import ROOT, python_command
from probes import in_namespaces


def program(name):
    """Its path. Skips where it is not installed."""
    for folder in "tools", "usr":
        if (path := ROOT / ".venv" / folder / "bin" / name).exists():
            return path
    pytest.skip(f"{name} is not installed; tests/setup does that, with micromamba and apt")


def run(*command, **options):
    """With no variables but those given, so that it finds no proxy, cluster or token of yours."""
    options = {"env": {}, "capture_output": True, "text": True, "timeout": 120, **options}
    return subprocess.run([*map(str, command)], **options)


def output(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def documented(start):
    """The example in docs/deployment.md that begins with this text."""
    page = (ROOT / "docs" / "deployment.md").read_text()
    blocks = [block.split("\n", 1)[1] for block in page.split("```")[1::2]]
    [block] = [block for block in blocks if block.startswith(start)]
    return block


# A socket stays in the namespace in which it was made, whoever holds it.
SOCKET_MAKER = """
    import fcntl, socket, struct

    SIOCSIFFLAGS, IFF_UP = 0x8914, 1
    owner = socket.socket(fileno=0)
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    while owner.recv(1):
        with socket.socket() as made:
            socket.send_fds(owner, [b"."], [made.fileno()])
"""


class Network:
    """A network namespace with loopback only. A command that starts with `prefix` runs in it."""

    def __init__(self, pid, maker):
        self.prefix = ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]
        self._maker = maker
        # Until the first answer, the process may still be in our own namespace.
        self._socket().close()

    def _socket(self):
        self._maker.send(b".")
        [descriptor] = socket.recv_fds(self._maker, 1, 1)[1]
        return socket.socket(fileno=descriptor)

    def request(self, port, path, method="GET", body=None, headers=None, tls=None):
        """The status and text of the answer to an HTTP request. The status is 0 without one."""
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.sock = self._socket()
        try:
            connection.sock.settimeout(60)
            connection.sock.connect(("127.0.0.1", port))
            if tls:
                connection.sock = tls.wrap_socket(connection.sock, server_hostname="127.0.0.1")
            connection.request(method, path, body, headers or {})
            answer = connection.getresponse()
            return answer.status, answer.read().decode()
        except ConnectionError as error:
            return 0, str(error)
        finally:
            connection.close()


@contextmanager
def private_network():
    """Skips where it cannot be made."""
    unshare = in_namespaces("--net")
    ours, theirs = socket.socketpair()
    with theirs:
        maker = subprocess.Popen([*unshare, *python_command(SOCKET_MAKER)], stdin=theirs)
    with maker, ours:
        yield Network(maker.pid, ours)
