"""A dict of parts in a worker. Native code reads those of files, and hands over their rows."""

import importlib
import json
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardfeed import _output
from shardfeed._loader.settings import source_name
from shardfeed._parts import Part
from shardfeed._worker.built import Built, length_warning
from shardfeed._worker.epochs import EpochAttributes
from shardfeed._worker.labels import labels_of
from shardfeed._worker.seeding import Seeder
from shardfeed._worker.tokenizer import Tokenizer, choose

# The number of a sample's part, its stored index there, and its row if the part is made of files.
_Drawn = tuple[int, int, Any]


@dataclass
class Described:
    name: str
    settings: str
    length: int | None
    has_filter: bool
    has_transform: bool
    identity: str


class _Parts:
    def __init__(self, parts: dict[str, Part]) -> None:
        self.names, self.parts = list(parts), list(parts.values())
        self.output = _output.choose(None)
        importlib.import_module(self.output)

    def __len__(self) -> int:
        """Only the template knows, once it has indexed and filtered them."""
        return 0

    def _stored(self, drawn: _Drawn) -> tuple[Part, Any]:
        part = self.parts[drawn[0]]
        return part, drawn[2] if part.dataset is None else part.dataset[drawn[1]]

    def sample(self, drawn: _Drawn) -> Any:
        part, sample = self._stored(drawn)
        return sample if part.transform is None else part.transform(sample)

    def keeps(self, drawn: _Drawn) -> Any:
        part, sample = self._stored(drawn)
        return part.filter(sample)

    def check_fields(self, inputs: list[_Drawn], samples: list[Any]) -> None:
        """Collation goes by the first sample, and would drop what only others have."""
        pairs = zip(inputs, samples, strict=True)
        if text := self._difference({drawn[0]: sample for drawn, sample in pairs}):
            raise ValueError(text)

    def misfit(self, inputs: list[_Drawn]) -> str | None:
        samples = {}
        for drawn in inputs:
            # A bad sample is reported, or skipped, when it is read.
            with suppress(Exception):
                samples[drawn[0]] = self.sample(drawn)
        return self._difference(samples)

    def _difference(self, by_part: dict[int, Any]) -> str | None:
        forms = {_form(sample): self.names[number] for number, sample in by_part.items()}
        if len(forms) < 2:
            return None
        (one, name), (other, other_name), *_ = forms.items()
        return (
            f"a sample of the part {name!r} has {one}, but one of {other_name!r} has {other}; "
            "make them the same with a transform, or give a collate that joins them"
        )


def _form(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"the fields {sorted(_paths(sample))}"
    return f"{len(sample)} items" if isinstance(sample, tuple | list) else "no fields"


def _paths(sample: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in sample.items():
        inner = _paths(value) if isinstance(value, Mapping) else ()
        yield from [f"{key}.{path}" for path in inner] or [str(key)]


class BuiltParts(Built):
    """The parts' datasets and callables are objects by now, and have the dataset's defaults."""

    def __init__(
        self, parts: dict[str, Part], identities: list[str], collate: Any, seeder: Seeder
    ) -> None:
        whole = _Parts(parts)
        super().__init__(whole, collate, whole.sample, seeder, in_process=False)
        self.filter, self._identities = whole.keeps, identities
        self._datasets = [part.dataset for part in whole.parts]
        self._lengths = [None if it is None else len(it) for it in self._datasets]
        self._attributes = [EpochAttributes(dataset) for dataset in self._datasets]
        seeder.adopt(*self.roots())

    def roots(self) -> list[Any]:
        own = [[part.dataset, part.transform, part.filter] for part in self.dataset.parts]
        return [self.collate, *(root for roots in own for root in roots if root is not None)]

    def describe_parts(self) -> list[Any]:
        each = zip(
            self.dataset.names, self.dataset.parts, self._lengths, self._identities, strict=True
        )
        return [
            Described(
                name,
                json.dumps(part.settings, default=operator.index),
                length,
                part.filter is not None,
                part.transform is not None,
                identity,
            )
            for name, part, length, identity in each
        ]

    def tokenizer(self, part: int, name: str) -> Tokenizer:
        return choose(name, lambda: self.dataset.parts[part].tokenizer)

    def labels(self, samples: list[int], part: int = 0) -> list[bytes] | None:
        return labels_of(self._datasets[part], samples)

    def set_epoch(self, epoch: int, seed: int) -> str | None:
        warning, is_changed = None, False
        for dataset, length, attributes in zip(
            self._datasets, self._lengths, self._attributes, strict=True
        ):
            if callable(own := getattr(dataset, "set_epoch", None)):
                # Each gets the same draws, whichever other parts there are.
                self._seeder.seed(seed)
                attributes.restore()
                own(epoch)
                warning, is_changed = warning or length_warning(length or 0, len(dataset)), True
        if is_changed:
            self._seeder.adopt(*self.roots())
        return warning


def identity_of(part: Part) -> str:
    """What a part adds to its fingerprint, besides its files and its selection."""
    transform = (source_name(part.transform) or "").rpartition(":")[2]
    return json.dumps([transform, part.settings.get("args", {})], sort_keys=True)
