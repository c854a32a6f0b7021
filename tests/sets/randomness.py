"""Datasets that draw random numbers in every way."""

import random

import albumentations
import numpy as np
import torch

MODULE_GENERATOR = np.random.default_rng()


class Jitter:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = torch.Generator()
        self.generator.seed()

    def __call__(self):
        return torch.rand((), generator=self.generator, dtype=torch.float64).item()


class Draws(torch.utils.data.Dataset):
    def __init__(self):
        self.augment = albumentations.Compose(
            [albumentations.OneOf([albumentations.GaussNoise(p=1)], p=1)]
        )
        self.transforms = {"train": [Jitter()]}
        self.legacy = np.random.RandomState()
        own = random.Random()
        self.closure = lambda: own.random()
        self.twins = np.random.default_rng(5), np.random.default_rng(5)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        image = np.full((4, 4, 3), 0.5, np.float32)
        assert self.twins[0].random() == self.twins[1].random()
        return {
            "random": random.random(),
            "numpy": np.random.random(),
            "torch": torch.rand((), dtype=torch.float64).item(),
            "albumentations": float(self.augment(image=image)["image"].sum(dtype=np.float64)),
            "slot": self.transforms["train"][0](),
            "legacy": self.legacy.random(),
            "closure": self.closure(),
            "module": MODULE_GENERATOR.random(),
        }


AT_IMPORT = torch.randn(4)


class Unseeded:
    def __init__(self):
        self.values = torch.randn(24, 4) + AT_IMPORT + np.random.random() + random.random()
        self.words = list({f"word {number}" for number in range(24)})

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.values[index], self.words[index]
