"""Tells whether two builds of a dataset are the same, in one pool or on two replicas."""

import hashlib
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed._objects import CODE, attributes_of, is_own, module_of, packages_of, walk
from shardfeed._worker.contents import contents

_COMMENT_OR_BLANK = re.compile(rb"^[ \t]*(#.*)?\r?\n", re.MULTILINE)


class Revision(NamedTuple):
    certain: str = ""
    """Where this differs, the dataset has been changed."""
    details: str = ""
    """This may also differ between two builds that give the same batches."""


class Inherited:
    """What a fork of the trainer starts with. The trainer may have changed it since the last."""

    def __init__(self, parts: list[Any]) -> None:
        self.contents = contents(parts)
        self.modules = {*sys.modules}
        self.stand_for(parts)

    def stand_for(self, parts: list[Any]) -> None:
        """Also for their copies in a new interpreter."""
        self.parts = {*map(id, [*parts, None])}


def of(parts: list[Any], inherited: Inherited | None) -> Revision:
    """`parts` are what the user has named or passed, and what was made of that."""
    certain, details = ([part] for part in inherited.contents) if inherited else ([], [])
    made = [part for part in parts if not inherited or id(part) not in inherited.parts]
    if made:
        details += contents(made)
        # The trainer's own modules are not read again.
        for name, text in _sources(made, inherited.modules if inherited else set()):
            certain += [name.encode(), _COMMENT_OR_BLANK.sub(b"", text)]
            details.append(text)
    return Revision(_digest(certain), _digest(details))


def _sources(roots: list[Any], loaded: set[str]) -> list[tuple[str, bytes]]:
    """Of the user's modules within reach. Which others were imported may depend on a cache."""
    packages = packages_of(roots)
    code = (value for _, value in walk(roots) if issubclass(type(value), CODE))
    names = {module_of(value) for value in code if is_own(value, packages)} - loaded
    sources = []
    for name in sorted(names):
        file = attributes_of(sys.modules.get(name)).get("__file__")
        if str(file).endswith(".py") and name.partition(".")[0] not in ("shardfeed", "__main__"):
            with suppress(OSError):
                sources.append((name, Path(file).read_bytes()))
    return sources


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12] if parts else ""
