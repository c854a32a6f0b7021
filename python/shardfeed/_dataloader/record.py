"""What a loader's iterators leave for the loader, and for each other."""

from dataclasses import dataclass, field
from typing import Any

from shardfeed._dataloader.journal import Journal
from shardfeed._dataloader.progress import Progress
from shardfeed._meter import Meter


@dataclass
class Record:
    """It refers to neither, so that the loader's end also ends a persistent iterator's workers."""

    is_patched: bool = False
    """The loader is torch's, and so has no `state_dict`."""
    loaded: dict[str, Any] | None = None
    """The state for the next iterator to carry on from."""
    progress: Progress | None = None
    trained: Progress | None = None
    """While the caller holds a batch that it has not trained on: the progress before that."""
    journal: Journal = field(default_factory=Journal)
    meter: Meter = field(default_factory=Meter)

    def new_progress(self, loader: Any) -> Progress:
        return Progress(loader, self.loaded, keeps_marks=not self.is_patched)
