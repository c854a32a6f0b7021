"""Becomes a plain child, and starts a daemon and a child that disregards SIGTERM.

Each writes its pid to a file named for it in the given folder, and adds "TERM" on that signal.
"""

import os
import signal
import sys
import time
from pathlib import Path


def live(name, obeys):
    file = Path(sys.argv[1], name)

    def on_terminate(*_):
        with file.open("a") as notes:
            notes.write(" TERM")
        if obeys:
            os._exit(0)

    signal.signal(signal.SIGTERM, on_terminate)
    file.with_suffix(".draft").write_text(str(os.getpid()))
    file.with_suffix(".draft").rename(file)
    time.sleep(300)
    os._exit(0)


if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        live("daemon", obeys=True)
    os._exit(0)
os.wait()
if os.fork() == 0:
    live("stubborn", obeys=False)
live("child", obeys=True)
