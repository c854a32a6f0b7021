"""A dataset that needs no files: noisy points on a plane."""

import numpy as np

SLOPES = np.array([2.0, -3.0], np.float32)


class Points:
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(index)
        position = random.standard_normal(2, np.float32)
        return position, position @ SLOPES + 0.1 * random.standard_normal(1, np.float32)
