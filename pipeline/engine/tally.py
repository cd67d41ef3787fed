"""Counts that tasks hand back. They add up exactly, in any order and any grouping of blocks."""

from fractions import Fraction
from typing import Any

import numpy as np

from tileknn.storage.rows import Array

# Name → an array of integers or of fractions.
Tally = dict[str, Array]


def add_tallies(first: Tally, second: Tally) -> Tally:
    return {name: first.get(name, 0) + second.get(name, 0) for name in {**first, **second}}  # type: ignore[misc]


def tally_to_json(tally: Tally) -> dict[str, Any]:
    """Only the entries that are not 0, since a block meets few of many classes."""
    stored = {}
    for name, array in tally.items():
        places, exact = np.flatnonzero(array), array.dtype == object
        values = array.ravel()[places].tolist()
        stored[name] = [array.shape, exact, places.tolist(), list(map(str, values)) if exact else values]
    return stored


def tally_from_json(stored: dict[str, Any]) -> Tally:
    tally = {}
    for name, (shape, exact, places, values) in stored.items():
        tally[name] = np.full(shape, Fraction(0), object) if exact else np.zeros(shape, np.int64)
        tally[name].flat[places] = list(map(Fraction, values)) if exact else values
    return tally
