"""A folder as an S3 bucket on loopback, which waits before each answer and costs little CPU."""

import asyncio
import multiprocessing
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

LATENCY, PAGE = 0.05, 1000
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@contextmanager
def serving(folder: Path) -> Iterator[int]:
    """Gives the port. The bucket may have any name."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=lambda: asyncio.run(_serve(listener, folder)))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


async def _serve(listener: socket.socket, folder: Path) -> None:
    sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
    server = await asyncio.start_server(partial(_talk, folder, sizes), sock=listener, backlog=1024)
    await server.serve_forever()


def _listing(sizes: dict[str, int], query: dict[str, str]) -> bytes:
    after = query.get("continuation-token", "")
    keys = [key for key in sizes if key.startswith(query.get("prefix", "")) and key > after]
    parts = [
        f'<Contents><Key>{key}</Key><Size>{sizes[key]}</Size><ETag>"{key}"</ETag>'
        "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
        for key in keys[:PAGE]
    ]
    if len(keys) > PAGE:
        parts.append(f"<NextContinuationToken>{keys[PAGE - 1]}</NextContinuationToken>")
    return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()


async def _talk(
    folder: Path, sizes: dict[str, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    def start(status: str, length: int, more: str = "") -> None:
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {length}\r\n{more}\r\n".encode())

    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while request := (await reader.readuntil(b"\r\n\r\n")).decode():
            method, target, _ = request.split(" ", 2)
            key = urlsplit(target).path[1:].partition("/")[2]
            await asyncio.sleep(LATENCY)
            known = f'ETag: "{key}"\r\nLast-Modified: {DATE}\r\n'
            if not key:
                body = _listing(sizes, dict(parse_qsl(urlsplit(target).query)))
                start("200 OK", len(body))
                writer.write(body)
            elif key not in sizes:
                start("404 Not Found", 0)
            elif method == "HEAD":
                start("200 OK", sizes[key], known)
            else:
                first, last = map(int, re.findall(r"(?i)range: bytes=(\d+)-(\d+)", request)[0])
                span = f"Content-Range: bytes {first}-{last}/{sizes[key]}\r\n"
                start("206 Partial Content", last + 1 - first, known + span)
                with (folder / key).open("rb") as file:
                    loop = asyncio.get_running_loop()
                    await loop.sendfile(writer.transport, file, first, last + 1 - first)
    writer.close()
