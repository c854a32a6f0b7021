"""How long a mix of many parts takes to resume."""

import time
from dataclasses import dataclass

import shardfeed

from bench.result import Result, Series, no_growth

EPOCH_SIZE, BATCH, TRIALS = 10**9, 64, 20


@dataclass(frozen=True)
class ResumedMix:
    parts: int
    power: int
    at_most: float

    def measure(self, runs: int) -> Result:
        parts = {f"part-{number}": range(1000 + number) for number in range(self.parts)}
        weights = {name: len(part) ** 0.7 for name, part in parts.items()}
        near, far = Series("at sample 0", "ms"), Series(f"at sample 10^{self.power}", "ms")
        with shardfeed.load(
            parts, weights=weights, epoch_size=EPOCH_SIZE, batch_size=BATCH, shuffle=True, workers=2
        ) as loader:
            start = loader.state_dict()
            for trial in range(TRIALS * runs):
                for series, epoch in (near, 0), (far, 10**self.power // EPOCH_SIZE):
                    began = time.perf_counter()
                    loader.load_state_dict({**start, "epoch": epoch, "position": trial * BATCH})
                    batch = next(iter(loader))
                    series.values.append(1000 * (time.perf_counter() - began))
                    if batch.tolist() != [it.index for it in loader.locate(trial, epoch)]:
                        raise RuntimeError("the resumed batch is not that step's")
        subject = f"A mix of {self.parts:,} parts resumes at sample 10^{self.power} over at 0"
        return Result([near, far], [no_growth(subject, far, near, self.at_most)])
