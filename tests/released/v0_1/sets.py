"""Datasets that need no torch, so that a server starts them quickly."""

import random

import numpy as np


class Table:
    def __init__(self, length=10, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.array([self.first + index, random.randrange(1000), np.random.randint(1000)])


class Count:
    def __iter__(self):
        return (np.array([index, random.randrange(1000)]) for index in range(7))


def negate(sample):
    return -sample


def join(samples):
    return np.concatenate(samples)
