"""Debian's Chromium without a window, driven through the DevTools protocol on a pipe."""

import base64
import itertools
import json
import os
import select
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from harness import ROOT, wait_until

UNPACKED = ROOT / ".venv" / "chromium" / "usr" / "lib"
CHROMIUM = UNPACKED / "chromium" / "chromium-headless-shell"
FLAGS = [
    "--remote-debugging-pipe",
    # Its sandbox does not work for root, and it opens only our own page.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    # It reaches 127.0.0.1 and nothing else.
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Chromium reads commands from descriptor 3, and answers on 4.
ON_PIPES = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]


class Browser:
    def __init__(self, process):
        self._process, self._numbers, self._unread = process, itertools.count(1), b""
        self.events = []

    def call(self, method, session=None, **params):
        """Returns the result. Events that arrive meanwhile are added to `events`."""
        command = {"id": next(self._numbers), "method": method, "params": params}
        if session:
            command["sessionId"] = session
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        deadline = time.monotonic() + 120
        while (message := self._receive(deadline)).get("id") != command["id"]:
            self.events.append(message)
        assert "error" not in message, f"{method}: {message['error']}"
        return message["result"]

    def _receive(self, deadline):
        while b"\0" not in self._unread:
            left = max(0, deadline - time.monotonic())
            assert select.select([self._process.stdout], [], [], left)[0], "Chromium is silent"
            chunk = self._process.stdout.read(1 << 16)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)


class Tab:
    def __init__(self, browser):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        attached = browser.call("Target.attachToTarget", targetId=self._target, flatten=True)
        self._session = attached["sessionId"]
        for domain in "Network", "Runtime", "Log", "Page":
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def open(self, url):
        assert "errorText" not in self.call("Page.navigate", url=url)
        wait_until(lambda: self._events("Page.loadEventFired") and self._loaded(), "the page")

    def _loaded(self):
        return self.evaluate("location.protocol == 'http:' && document.readyState == 'complete'")

    def close(self):
        self._browser.call("Target.closeTarget", targetId=self._target)

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer["exceptionDetails"]
        return answer["result"].get("value")

    def texts(self, selector):
        """The text of each element that matches and is shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.innerText)")

    def wait_for(self, text, selector="body"):
        wait_until(lambda: any(text in one for one in self.texts(selector)), repr(text))

    def click(self, selector):
        x, y = self.evaluate(f"""{{
            const target = document.querySelector({json.dumps(selector)});
            target.scrollIntoView({{block: "center"}});
            const box = target.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2];
        }}""")
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def set_screen(self, width, height, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _events(self, method):
        # Any call collects the events that have arrived.
        self._browser.call("Browser.getVersion")
        own = [event for event in self._browser.events if event.get("sessionId") == self._session]
        return [event["params"] for event in own if event["method"] == method]

    @property
    def requests(self):
        """The URL of each request so far."""
        return [event["request"]["url"] for event in self._events("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """Uncaught exceptions, and what the browser has refused to load or to draw."""
        entries = [event["entry"] for event in self._events("Log.entryAdded")]
        errors = [one for one in entries if one["level"] == "error" and one["source"] != "network"]
        return errors + self._events("Runtime.exceptionThrown")


@contextmanager
def chromium(folder):
    """Skips where it is not installed."""
    if not CHROMIUM.exists():
        pytest.skip("Chromium is not unpacked; tests/setup does that, with Debian's apt")
    libraries = ":".join(map(str, [*UNPACKED.glob("*-linux-*"), *UNPACKED.glob("*/pulseaudio")]))
    env = {"HOME": str(folder), "LD_LIBRARY_PATH": libraries}
    env |= {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SYSTEM", "SESSION")}
    command = [*ON_PIPES, CHROMIUM, *FLAGS, f"--user-data-dir={folder}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=env, process_group=0, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
