"""The server's modules depend on each other one way, as docs/architecture.md lists them."""

import re

from harness import ROOT

SOURCE = ROOT / "server" / "src"


def imported(path):
    """The top-level modules that a file names."""
    for tree in re.findall(r"use crate::([^;]*);", path.read_text()):
        while (flat := re.sub(r"(\w)::\{[^{}]*\}", r"\1", tree)) != tree:
            tree = flat
        yield from re.findall(r"(?<![:\w])[a-z_]+\b", tree)


def test_a_module_of_the_server_uses_only_those_listed_before_it():
    section = (
        (ROOT / "docs" / "architecture.md").read_text().split("| Module |")[1].split("\n\n")[0]
    )
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in section.splitlines()[2:]]
    order = [name for row in rows for name in row]
    assert {*order} == {path.stem for path in SOURCE.iterdir()} - {"lib"}
    for path in SOURCE.rglob("*.rs"):
        if (own := path.relative_to(SOURCE).parts[0].removesuffix(".rs")) != "lib":
            assert {*imported(path)} <= {*order[: order.index(own) + 1]}, path
