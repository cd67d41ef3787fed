"""The packing of a long row with a far shorter one, in which the long row is copied in whole vectors.

A level is one value in each lane. The long row is laid out by level once, for all the rows that it meets in
turn. A nonzero in a column that it lacks gets a new level, with zeros in the other lanes, just where that
column belongs in its own.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import inlined, shared
from tileknn.pipeline.kernels.codegen.sums import LANES
from tileknn.pipeline.kernels.rows import Floats, Integers

# One row so many times the other's length pays for its laying out, even if it meets no further row.
LOPSIDED = 64


class Row(NamedTuple):
    """The nonzeros of one row that belong to a lane."""

    columns: NDArray[np.int32]
    values: Floats


class LaidRow(NamedTuple):
    """The long row that was last laid out, and room to work in."""

    columns: NDArray[np.int32]  # Lanes × levels.
    values: Floats  # Levels × lanes, and zeros where a lane has no more.
    counts: Integers  # Of each lane, and then the row's number.
    # Slot 2n is the gap before level n, and slot 2n + 1 that level. Each has its first packed level here.
    slots: NDArray[np.int32]
    short_slots: NDArray[np.int32]  # Of each of the short row's nonzeros.

    @staticmethod
    def blank(longest: int, width: int) -> "LaidRow":
        levels = min(longest, width // LANES) + 1
        return LaidRow(
            np.empty((LANES, levels), np.int32),
            np.zeros((levels, LANES)),
            np.array([0] * LANES + [-1], np.int64),
            np.empty(2 * levels, np.int32),
            np.empty(longest // LOPSIDED, np.int32),
        )


@inlined
def _depth(laid: LaidRow) -> int:
    depth = 0
    for lane in range(LANES):
        depth = max(depth, laid.counts[lane])
    return depth


@inlined
def _lay_out(laid: LaidRow, row: Row) -> None:
    laid.values[: _depth(laid)] = 0.0
    laid.counts[:LANES] = 0
    for at in range(len(row.columns)):
        lane = np.uint64(row.columns[at] & (LANES - 1))
        level = np.uint64(laid.counts[lane])
        laid.columns[lane, level], laid.values[level, lane] = row.columns[at], row.values[at]
        laid.counts[lane] += 1


@inlined
def _slot_of(laid: LaidRow, column: int) -> int:
    lane = column & (LANES - 1)
    columns, level, left = laid.columns[lane], 0, laid.counts[lane]
    while left:  # A binary search, whose steps cannot be predicted and so do not branch.
        half = left >> 1
        level += (left - half) * (columns[np.uint64(level + half)] < column)
        left = half
    return 2 * level + int(level < laid.counts[lane] and columns[level] == column)


@shared
def splice(
    laid: LaidRow, number: int, long: Row, short: Row, packed_long: Floats, packed_short: Floats
) -> int:
    """Pack a long row, given its number, and a short one into zeros. Returns the width that they take."""
    if laid.counts[LANES] != number:
        _lay_out(laid, long)
        laid.counts[LANES] = number
    levels, slots = _depth(laid) + 1, laid.slots
    slots[: 2 * levels] = 0
    for at in range(len(short.columns)):
        laid.short_slots[at] = slot = _slot_of(laid, short.columns[at])
        slots[slot] += 1
    end = 0
    for level in range(np.uint64(levels)):
        start, end = end, end + slots[level + level]
        slots[level + level], slots[level + level + np.uint64(1)] = start, end
        for lane in range(LANES):
            packed_long[np.uint64(end * LANES + lane)] = laid.values[level, lane]
        end += 1
    for at in range(len(short.columns)):
        slot = laid.short_slots[at]
        packed_short[slots[slot] * LANES + (short.columns[at] & (LANES - 1))] = short.values[at]
        slots[slot] += 1 - slot % 2
    return (end - 1) * LANES  # The last level is blank.
