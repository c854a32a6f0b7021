"""A child that a trainer forks keeps nothing of the trainer's loaders."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import plain
import psutil
import pytest
import shardfeed


def open_files(pid="self"):
    """From each descriptor's link in /proc to what it names."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[link] = os.readlink(link)
    return found


def shared_things(pid="self"):
    kinds = "socket:", "pipe:", "/memfd:shardfeed"
    return {name for name in open_files(pid).values() if name.startswith(kinds)}


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": f"{n:01000}"}) + "\n" for n in range(4000)))
    return str(path)


def test_a_closed_loaders_blocks_are_freed_while_a_later_pool_lives(rows):
    before = set(open_files().items())
    files = shardfeed.load(rows, workers=1, batch_size=100, output="numpy")
    assert len(list(files)) == 40
    new = set(open_files().items()) - before
    link = next(link for link, name in new if "shardfeed-blocks" in name)
    with link.open("rb") as blocks, shardfeed.load(plain.ten, workers=1, output="numpy") as later:
        assert os.fstat(blocks.fileno()).st_blocks * 512 > 1 << 20
        files.close()
        assert os.fstat(blocks.fileno()).st_blocks == 0
        assert len(list(later)) == 10


def test_a_forked_child_has_no_socket_pipe_or_memory_file_of_a_loader(script, serve, rows):
    text = """
        import os, signal, sys, plain, shardfeed
        # The first runtime makes a pair of sockets for signals, which the process keeps.
        shardfeed.connect(sys.argv[2], output="numpy").close()
        print("idle")
        input()
        loaders = [
            shardfeed.load(sys.argv[1], workers=1, output="numpy"),
            shardfeed.load(plain.ten, workers=1, output="numpy"),
            shardfeed.connect(sys.argv[2], output="numpy"),
        ]
        passes = [iter(loader) for loader in loaders]
        firsts = [next(one) for one in passes]
        if os.fork() == 0:
            print(os.getpid())
        signal.pause()
    """
    server = serve("plain:Numbers")
    trainer = script(text, rows, server.address, stdin=subprocess.PIPE)
    assert trainer.stdout.readline() == "idle\n"
    idle = shared_things(trainer.pid)
    print(file=trainer.stdin, flush=True)
    child = psutil.Process(int(trainer.stdout.readline()))
    assert any("shardfeed-blocks" in name for name in shared_things(trainer.pid))
    assert child.net_connections("tcp") == []
    assert shared_things(child.pid) - idle == set()
