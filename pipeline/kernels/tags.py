"""Keeps a query from meeting the rows of its own group.

The groups of a block's queries are numbered. A training row carries the number of its group, its tag, in the
low bits of its row number. That leaves the order of the rows as it is, and the tag goes with the row.
"""

from typing import NamedTuple

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.scalars import bit_count, lowest_bit
from tileknn.pipeline.kernels.rows import Integers

_FEW_BITS = 6


class OwnTags(NamedTuple):
    """Each query's tag, and the mask of the bits of a row number that hold a tag: 0 without groups."""

    own: Integers = np.empty(0, np.int64)
    mask: int = 0

    def of(self, asking: Integers | slice) -> "OwnTags":
        return OwnTags(self.own[asking], self.mask) if self.mask else self


NO_TAGS = OwnTags()


class Tagger:
    """Puts the tags of one block on row numbers, and takes them off."""

    def __init__(self, query_groups: Integers | None = None) -> None:
        self.tags, self._bits = NO_TAGS, 0
        if query_groups is not None:
            self._groups, own = np.unique(query_groups, return_inverse=True)
            self._bits = len(self._groups).bit_length()
            self.tags = OwnTags(own.astype(np.int64), 2**self._bits - 1)

    def tagged(self, numbers: Integers, groups: Integers | None = None) -> Integers:
        """Put each row's tag on its number. A row of a group that no query has gets a tag that none has."""
        if not self._bits:
            return numbers
        tags = np.array(self.tags.mask)
        if groups is not None:
            places = np.searchsorted(self._groups, groups).clip(max=len(self._groups) - 1)
            tags = np.where(self._groups[places] == groups, places, tags)
        return np.asarray(numbers << self._bits | tags)

    def untagged(self, numbers: Integers) -> Integers:
        """Take the tags off row numbers. -1 stays -1, as it does in `tagged`."""
        return numbers >> self._bits if self._bits else numbers


@bare_kernel
def clear_own(survivors: Integers, numbers: Integers, tags: OwnTags) -> int:
    """Drop a filter's survivors that are of their query's own group. Returns how many stay, at the front."""
    passed = 0
    for record in range(len(survivors)):
        head, mask = survivors[record, 0], survivors[record, 1]
        own, first, others = tags.own[head >> 32], head & 0xFFFFFFFF, 0
        lanes = min(64, len(numbers) - first)
        if bit_count(mask) > _FEW_BITS:  # In vectors, so that a huge group costs little more than the filter.
            for lane in range(lanes):
                others |= (numbers[np.uint64(first + lane)] & tags.mask != own) << lane
        else:
            left = mask
            while left:
                lane = min(lowest_bit(left), lanes - 1)
                others |= (numbers[np.uint64(first + lane)] & tags.mask != own) << lane
                left &= left - 1
        survivors[passed, 0], survivors[passed, 1] = head, mask & others
        passed += mask & others != 0
    return passed
