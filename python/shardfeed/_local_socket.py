"""Sockets between the processes of one user on one machine. They have no file to leave behind."""

import errno
import os
import secrets
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

_LENGTH = struct.Struct("Q")
_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited() -> None:
    # Or a client would wait for ever on a listener that only its own copy keeps open.
    for inherited in list(_open):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


class Link:
    """A connection that carries messages of bytes."""

    def __init__(self, connected: socket.socket) -> None:
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            connected.close()
            raise ConnectionRefusedError("the other end belongs to another user")
        connected.settimeout(None)
        _open.add(connected)
        self.socket = connected

    @classmethod
    def to(cls, address: str) -> "Link":
        client = socket.socket(socket.AF_UNIX)
        try:
            client.connect(address)
        except OSError:
            client.close()
            raise
        return cls(client)

    def send(self, message: bytes) -> None:
        self.socket.sendall(_LENGTH.pack(len(message)))
        self.socket.sendall(message)

    def receive(self) -> bytearray:
        """Raises EOFError if the other end has gone."""
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def _read(self, size: int) -> bytearray:
        rest = memoryview(message := bytearray(size))
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return message

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.socket.close()


class Listener:
    """Calls `serve` for each connection, on a thread of its own."""

    def __init__(self, serve: Callable[[Link], object]) -> None:
        self.address = f"\0shardfeed-{secrets.token_hex(16)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.address)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.settimeout(None)
        _open.add(self._socket)
        threading.Thread(target=_accept, args=(self._socket, serve), daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    __del__ = close


def _accept(listening: socket.socket, serve: Callable[[Link], object]) -> None:
    def run(connected: socket.socket) -> None:
        with connected, suppress(EOFError, OSError):
            serve(Link(connected))

    with listening:
        while True:
            try:
                threading.Thread(target=run, args=(listening.accept()[0],), daemon=True).start()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):
                    return
                # Descriptors are short. To give up would look like the end of the data.
                time.sleep(0.1)
