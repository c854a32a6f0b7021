"""Does what a page of the manual says: in a folder, a Python session and a network of its own."""

import doctest
import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

from harness import ROOT, descendants, python_command, wait_gone
from stock import output, run

INTERPRETER = """
    def _interpret():
        import contextlib, importlib, io, json, os

        requests, answers = open(os.dup(0)), open(os.dup(1), "w")
        os.dup2(2, 1)
        for request in requests:
            importlib.invalidate_caches()
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(*json.loads(request), "exec"), globals())
            print(json.dumps(printed.getvalue()), file=answers, flush=True)

    _interpret()
"""
# torchrun looks up the machine's own name.
HOSTS = f"127.0.0.1 localhost {socket.gethostname()} data-host feed-shardfeed.data.svc\n"


class Reader:
    """It passes over the commands and blocks that begin with one of `excused`."""

    def __init__(self, page, excused, folder, network, spawn):
        self.folder, self.unread = folder, page.blocks
        self.address = "127.0.0.1:7461"
        self._excused, self._spawn = excused, spawn
        self._server = self._session = None
        (folder / "hosts").write_text(HOSTS)
        mount = 'mount --bind hosts /etc/hosts; exec "$@"'
        self._prefix = [*network.prefix, "unshare", "--mount", "sh", "-ec", mount, "sh"]
        path = f"{Path(sys.executable).parent}:{ROOT}/.venv/tools/bin:{os.environ['PATH']}"
        self.env = {
            "PATH": path,
            "HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def follow(self, *headings, rewrite=lambda text: text):
        """Runs the blocks under these headings, or all that are left, and compares their output."""
        blocks = [block for block in self.unread if block.heading in headings or not headings]
        assert blocks, f"nothing is left under {headings}"
        return [self._follow(block, rewrite) for block in blocks]

    def follow_next(self, rewrite=lambda text: text):
        """Runs only the first block that is left."""
        return self._follow(self.unread[0], rewrite)

    def _follow(self, block, rewrite):
        self.unread.remove(block)
        parts = [rewrite(part) for part in block.parts if not part.startswith(self._excused)]
        printed = "".join(self._do(block, part) for part in parts)
        if block.output is not None:
            fits = doctest.OutputChecker().check_output
            assert fits(block.output, printed, doctest.ELLIPSIS), f"{block}\n{printed}"
        return printed

    def _do(self, block, text):
        if block.file:
            (self.folder / block.file).write_text(text)
        elif block.language == "python":
            return self._execute("\n" * block.line + text, str(ROOT / block.page))
        elif block.language == "sh":
            return self.shell(text)
        return ""

    def python(self, code):
        """Returns what it prints."""
        return self._execute(textwrap.dedent(code), "<test>")

    def _execute(self, code, file):
        if self._session is None:
            self._session = self._start(python_command(INTERPRETER), stdin=subprocess.PIPE)
        print(json.dumps([code, file]), file=self._session.stdin, flush=True)
        answer = self._session.stdout.readline()
        assert answer, "the Python session has ended; see its stderr"
        return json.loads(answer)

    def shell(self, command):
        """Returns its stdout. A server is left running, in place of the one before."""
        if not command.startswith("shardfeed serve"):
            return output(run(*self._prefix, "bash", "-ec", command, cwd=self.folder, env=self.env))
        self._stop_server()
        self._server = self._start(["bash", "-c", f"exec {command}"])
        line = self._server.stdout.readline()
        assert line.startswith("listening on "), f"{command} failed; see its stderr"
        # It listens even if a dataset has failed.
        assert ": failed" not in self.shell(f"shardfeed status {self.address}")
        return line

    def _start(self, command, **options):
        return self._spawn([*self._prefix, *command], cwd=self.folder, env=self.env, **options)

    def _stop_server(self):
        if self._server is not None:
            self._server.terminate()
            assert self._server.wait(60) == 0

    def close(self):
        if self._session is not None and self._session.poll() is None:
            processes = descendants(self._session.pid)
            self._session.kill()
            wait_gone(processes)
        self._stop_server()
