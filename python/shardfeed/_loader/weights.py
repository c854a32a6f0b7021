"""The `weights` of a mix, as whole numbers."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Rational
from typing import Any

from shardfeed._arguments import integer

Weights = Mapping[str, float] | Mapping[int, Mapping[str, float]]


def schedule(weights: Any) -> dict[int, dict[str, int]]:
    """By the position from which they count."""
    if weights is None:
        return {}
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError(f"weights is a dict of parts' names and numbers, not {weights!r}")
    if not all(isinstance(phase, Mapping) for phase in weights.values()):
        return {0: _whole(weights)}
    return {integer("a key of a schedule", start): _whole(it) for start, it in weights.items()}


def _whole(weights: Mapping[str, Any]) -> dict[str, int]:
    exact = {name: _exact(name, weight) for name, weight in weights.items()}
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    divisor = math.gcd(*(int(weight * scale) for weight in exact.values())) or 1
    whole = {name: int(weight * scale) // divisor for name, weight in exact.items()}
    if sum(whole.values()) >= 2**127:
        raise ValueError("as whole numbers, the weights add up to 2^127 or more; round them")
    return whole


def _exact(name: Any, weight: Any) -> Fraction:
    """A float is the decimal that it prints as, so 0.7 is 7/10."""
    weight = weight.item() if hasattr(weight, "detach") else weight
    is_number = hasattr(weight, "__float__") and not isinstance(weight, bool)
    if not isinstance(name, str) or not is_number or not 0 <= weight < math.inf:
        raise ValueError(
            f"the weight of {name!r} is {weight!r}, but it must be finite and at least 0"
        )
    if isinstance(weight, Rational):
        return Fraction(int(weight.numerator), int(weight.denominator))
    return Fraction(str(weight))
