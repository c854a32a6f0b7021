"""The four keywords that the drop-in adds to torch's. This module does not import torch."""

from typing import NamedTuple

from shardfeed._arguments import choice, integer


class Options(NamedTuple):
    retries: int
    sample_timeout: float | str | None
    on_error: str
    max_skipped: int

    def checked(self) -> "Options":
        return self._replace(
            retries=integer("retries", self.retries, 0, 2**31),
            on_error=choice("on_error", self.on_error, "raise", "skip"),
            max_skipped=integer("max_skipped", self.max_skipped),
        )

    @property
    def allowance(self) -> int:
        """How many samples a pass may leave out."""
        return self.max_skipped if self.on_error == "skip" else 0
