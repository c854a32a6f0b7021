"""The admin port's live page, in Chromium."""

import json
import os
import re
import signal
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browser import Tab, chromium
from harness import ROOT, held_worker, source, wait_until
from probes import ADMIN, admin_address

PAGE = ROOT / "server" / "src" / "admin" / "page.html"
MARKUP = "<img src=x onerror=alert(1)><i>&amp;</i>"
TOKEN = "0123456789abcdef"

CRASHING = """
class Crashing:
    def __init__(self, markup):
        self.crash = compile("import ctypes; ctypes.string_at(0)", markup, "exec")

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if index == 0:
            exec(self.crash)
        return index
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


@pytest.fixture
def tab(browser):
    opened = Tab(browser)
    yield opened
    complaints = opened.complaints
    opened.close()
    assert not complaints


def open_page(tab, server):
    url = f"http://{admin_address(server)}/"
    tab.open(url)
    return url


def assert_no_markup_was_parsed(tab):
    assert tab.evaluate("document.querySelectorAll('img, i').length") == 0


def enter_token(tab, token):
    tab.click("#token")
    tab.type(token)
    tab.click("#login button")


def curves(tab):
    """For each plot, the stretches of its curve, each as the heights of its points from 0 to 1."""
    paths = tab.evaluate("[...document.querySelectorAll('.curve')].map(e => e.getAttribute('d'))")
    return [
        [
            [round(1 - float(y) / 100, 2) for y in re.findall(r",([\d.]+)", stretch)]
            for stretch in path.split("M")[1:]
        ]
        for path in paths
    ]


@pytest.fixture
def keep_reading(background):
    """Reads epoch after epoch from a loader, until the test ends."""
    done, readers = threading.Event(), []

    def read(loader):
        with loader:
            while not done.is_set():
                for _ in loader:
                    if done.is_set():
                        return

    yield lambda loader: readers.append(background(read, loader))
    done.set()
    for reader in readers:
        reader.result(60)


@pytest.fixture
def troubled_server(start_server, tmp_path):
    """Starts a server with markup in a build's error and in the stack of a worker's death."""

    def start(*flags, **credentials):
        (tmp_path / "crashing.py").write_text(CRASHING)
        tables = {
            "crashing": f'source = "python:crashing.py:Crashing"\nargs.markup = "{MARKUP}"',
            "broken": f'source = "{source("building:raising")}"\nargs.message = "{MARKUP}"',
        }
        config = tmp_path / "shardfeed.toml"
        config.write_text("".join(f"[datasets.{name}]\n{text}\n" for name, text in tables.items()))
        server = start_server("--config", config, "--workers", 1, "--retries", 0, *ADMIN, *flags)
        with server.connect("crashing", on_error="skip", **credentials) as loader:
            assert next(iter(loader)).tolist() == [1]
        return server

    return start


@contextmanager
def running_job(server, name, **credentials):
    """It stays in mid-epoch, past the sample that crashes."""
    with server.connect("crashing", job=name, **credentials) as loader:
        loader.set_epoch(0, 1)
        batches = iter(loader)
        next(batches)
        yield


def test_the_page_plots_a_job_and_shows_each_worker_with_no_outside_resource(
    tab, serve, keep_reading
):
    server = serve("plain:Numbers", *ADMIN, length=10_000, delay=0.01)
    keep_reading(server.connect(batch_size=4, job="first-run"))
    url = open_page(tab, server)
    tab.wait_for("first-run", "#jobs td")

    def all_rise():
        heights = [[height for stretch in plot for height in stretch] for plot in curves(tab)]
        return len(heights) == 3 and all(len(plot) > 2 and max(plot) > 0.1 for plot in heights)

    wait_until(all_rise, "three curves above zero")
    boxes = "[...document.querySelectorAll('.curve')].map(e => e.getBoundingClientRect().width)"
    assert all(width > 3 for width in tab.evaluate(boxes))
    [dataset] = server.status()["datasets"]
    workers = [f"{worker['index']} pid {worker['pid']}" for worker in dataset["workers"]]
    assert len(workers) == 2
    assert [" ".join(text.split()[:3]) for text in tab.texts(".workers li")] == workers
    tab.wait_for(" ms", ".slowest li")
    assert not tab.texts("#login, #trouble")
    assert {*tab.requests} - {"data:,"} == {url, f"{url}status.json"}


def test_markup_in_a_job_a_death_and_a_build_error_stays_text(tab, troubled_server):
    server = troubled_server()
    with running_job(server, MARKUP):
        open_page(tab, server)
        tab.wait_for(MARKUP, "#jobs td")
    tab.wait_for(f"ValueError: {MARKUP}", "pre.failed")
    tab.wait_for("SIGSEGV", ".deaths summary")
    tab.click(".deaths summary")
    tab.wait_for(MARKUP, ".deaths pre")
    assert_no_markup_was_parsed(tab)


def test_jobs_and_messages_appear_only_with_a_token(tab, troubled_server, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    server = troubled_server("--token-file", tmp_path / "token", token=TOKEN)
    private = ["secret-run", "ValueError", "SIGSEGV", f"pid {server.pid}"]

    def shown():
        content = tab.evaluate("document.documentElement.outerHTML")
        return [text for text in private if text in content]

    with running_job(server, "secret-run", token=TOKEN):
        open_page(tab, server)
        tab.wait_for("crashing", "h2")
        assert tab.texts("#login") and not shown()

        for wrong, refusal in ("not the token", "refused"), ("語", "ASCII"):
            enter_token(tab, wrong)
            tab.wait_for(refusal, "#refusal")
            assert not shown()

        enter_token(tab, TOKEN)
        wait_until(lambda: shown() == private, "the private parts")
        assert not tab.texts("#login")
        assert TOKEN not in str([*tab.requests, tab.evaluate("location.href")])
        assert tab.evaluate("localStorage.length + document.cookie.length") == 0

        tab.click("#forget")
        assert not shown()
        tab.wait_for("crashing", "h2")
        assert tab.texts("#login") and not shown()


def test_a_token_that_is_withdrawn_stops_showing_details(tab, serve, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    open_page(tab, serve("plain:Numbers", *ADMIN, "--token-file", tmp_path / "token"))
    tab.wait_for("Enter a token")
    enter_token(tab, TOKEN)
    tab.wait_for("pid", ".workers")
    (tmp_path / "token").write_text(TOKEN[::-1])
    tab.wait_for("refused", "#refusal")
    assert "pid" not in tab.texts("body")[0]


def test_a_new_death_leaves_an_open_one_focused_and_selected(tab, serve, keep_reading, tmp_path):
    server = serve("plain:Gated", *ADMIN, "--retries", 5, folder=tmp_path, at=3)
    keep_reading(server.connect())
    open_page(tab, server)
    try:
        os.kill(first := held_worker(tmp_path), signal.SIGKILL)
        tab.wait_for(str(first), ".deaths summary")
        tab.click(".deaths summary")
        [headline] = tab.texts(".deaths summary")
        tab.evaluate("getSelection().selectAllChildren(document.activeElement)")

        os.kill(second := held_worker(tmp_path), signal.SIGKILL)
        tab.wait_for(str(second), ".deaths summary")
        assert tab.texts(".deaths summary")[1:] == tab.texts("[open] summary") == [headline]
        assert tab.texts(":focus") == [headline]
        assert tab.evaluate("getSelection().toString()").strip() == headline
    finally:
        (tmp_path / "open").touch()


def test_the_page_says_when_the_server_is_frozen_or_gone(tab, serve):
    server = serve("plain:Numbers", *ADMIN)
    open_page(tab, server)
    tab.wait_for("Numbers", "h2")
    server.process.send_signal(signal.SIGSTOP)
    tab.wait_for("cannot be reached", "#trouble")
    server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not tab.texts("#trouble"), "the notice to go")
    server.stop()
    tab.wait_for("cannot be reached", "#trouble")
    assert tab.texts(".stale h2") == ["Numbers"]


class Stub(BaseHTTPRequestHandler):
    """The real page below a prefix, as behind a proxy, with a status that the test chooses."""

    def do_GET(self):
        answers = {
            "/feed/": (200, "text/html", PAGE.read_text()),
            "/feed/status.json": (self.server.code, "text/json", json.dumps(self.server.status)),
        }
        code, kind, body = answers.get(self.path, (404, "text/plain", ""))
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def status_with(*datasets):
    usual = {"name": "train", "state": "ready", "samples_per_second": 0, "bytes_per_second": 0}
    usual |= {"waiting_share": None, "worker_count": 1, "busy_share": 0, "deaths": 0}
    server = {"restricted": True, "version": "1", "buffer_bytes": 0, "buffer_limit_bytes": 1 << 30}
    return server | {"datasets": [usual | dataset for dataset in datasets]}


@pytest.fixture
def stub(tab, background):
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        server.code, server.status = 200, status_with()
        background(server.serve_forever, 0.05)
        try:
            tab.open(f"http://127.0.0.1:{server.server_port}/feed/")
            yield server
        finally:
            server.shutdown()


def test_markup_in_a_datasets_name_stays_text(tab, stub):
    """A real server refuses such a name."""
    name = f'">{MARKUP}'
    stub.status = status_with({"name": name})
    wait_until(lambda: tab.texts("h2") == [name], "the name")
    assert_no_markup_was_parsed(tab)


def test_plots_have_the_figures_to_scale_and_no_waiting_without_a_trainer(tab, stub):
    stub.status = status_with({"samples_per_second": 1500, "bytes_per_second": 2.5e6})
    tab.wait_for("1,500 samples/s")
    assert tab.texts("figcaption") == ["1,500 samples/s", "2.5 MB/s sent", "\N{EN DASH} no trainer"]
    assert curves(tab)[2] == []

    stub.status = status_with({"samples_per_second": 3600, "waiting_share": 0.25})
    tab.wait_for("25%", "figcaption")
    assert tab.texts("figcaption + small") == ["4,000", "3 MB/s", "100%"]
    ends = [(plot[0][0], plot[-1][-1]) for plot in curves(tab)]
    assert ends == [(0.38, 0.9), (0.83, 0), (0.25, 0.25)]


def test_plots_leave_a_gap_for_an_absence_and_forget_what_is_older_than_five_minutes(tab, stub):
    def skip_ahead(seconds):
        tab.evaluate(f"{{ const now = Date.now; Date.now = () => now() + {1000 * seconds}; }}")

    stub.status = status_with({"samples_per_second": 100})
    tab.wait_for("100 samples/s")
    skip_ahead(130)
    wait_until(lambda: re.search("[345] min ago", tab.texts("figure")[0]), "a longer span")
    assert len(curves(tab)[0]) >= 2

    stub.status = status_with({"samples_per_second": 10})
    tab.wait_for("10 samples/s")
    assert tab.texts("figcaption + small")[0] == "100"
    skip_ahead(301)
    wait_until(lambda: tab.texts("figcaption + small")[0] == "10", "the old figures to go")


def test_datasets_come_and_go_and_a_half_typed_token_stays(tab, stub):
    stub.status = status_with({"name": "a"}, {"name": "b"})
    tab.wait_for("b", "h2")
    tab.click("#token")
    tab.type("half")
    stub.status = status_with({"name": "c", "state": "starting"}, {"name": "b"})
    wait_until(lambda: tab.texts("h2") == ["c", "b"], "the new datasets")
    assert tab.evaluate("document.activeElement.value") == "half"


def test_workers_show_their_busy_share_and_deaths_their_last_words(tab, stub):
    workers = [
        {"index": 0, "pid": 11, "host": "here", "busy": 0.25},
        {"index": 1, "pid": 12, "host": "there", "busy": 0},
    ]
    death = {"message": "it died", "pid": 10, "stack": "line 6", "stderr": MARKUP, "hint": "Fix it"}
    server = {"restricted": False, "host": "here", "pid": 1, "uptime_seconds": 1, "jobs": []}
    stub.status = status_with({"workers": workers, "recent_deaths": [death]}) | server
    tab.wait_for("it died")
    assert tab.texts(".workers li") == ["0 pid 11 25% busy", "1 pid 12 on there 0% busy"]
    tab.click("summary")
    assert tab.texts("details pre") == [f"line 6\n\nLast lines of its stderr:\n{MARKUP}\n\nFix it"]
    assert_no_markup_was_parsed(tab)


def test_a_proxys_error_is_named(tab, stub):
    stub.code = 502
    tab.wait_for("HTTP status 502", "#trouble")


def test_a_long_name_fits_a_phones_screen(tab, stub):
    tab.set_screen(360, 700, "dark")
    stub.status = status_with({"name": "long" * 60})
    tab.wait_for("long", "h2")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
