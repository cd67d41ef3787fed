"""What every filter offers, and how one is run over a piece of training rows.

A filter may drop a pair only if it has proved that the pair comes after the query's k-th. Whatever it
keeps gets the true distance, so a poor filter costs time and nothing else.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.collector import Collector
from tileknn.pipeline.kernels.filters.refine import Survivors, refine
from tileknn.pipeline.kernels.filters.row_order import scattered
from tileknn.pipeline.kernels.filters.second_look import SecondLook
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows
from tileknn.pipeline.kernels.tags import clear_own

_FEWEST_FINDS = 1000
_MANY_QUERIES = 512


class Filter(Protocol):
    """A test that drops pairs which cannot be neighbors, made for one block of queries."""

    name: str
    panel_rows: int

    def load(self, train: KernelRows) -> None:
        """Take a piece of training rows. It holds until any filter with the same scratch loads another."""

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        """Yield at least those pairs in `panels` whose true distance is at most their query's limit.

        Where `ties_lose`, the pairs exactly at the limit may be dropped as well.
        """


class Waste(NamedTuple):
    """The shares of pairs that got a second look or the true distance in vain, late in a piece."""

    looked: float
    refined: float


def search_piece(
    chosen: Filter,
    queries: KernelRows,
    train: KernelRows,
    numbers: Integers,
    metric: Metric,
    best: Collector,
    first_rows: int,
    look: SecondLook | None,
) -> Waste:
    """Search one piece in stages, between which the limits tighten. The first has `first_rows` or more."""
    chosen.load(train)
    if look:
        look.begin(train, numbers)
    count, k = len(queries.values), best.k
    panels = -(-len(numbers) // chosen.panel_rows)
    # Scattered, so that even rows sorted farthest first soon give tight limits.
    order = scattered(panels)
    # A stage should find about this many new neighbors: more come from stale limits, fewer do not pay for it.
    aim = max(count * k / 2, _FEWEST_FINDS)
    # With few queries, a stage costs more to set up than a flood of survivors would.
    leap = 8 if count >= _MANY_QUERIES else 64
    first_row = int(numbers.min())
    size = max(1, panels // 64, first_rows // chosen.panel_rows)
    done = late_panels = late_waste = 0
    while done < panels:
        stage = np.sort(order[done : done + size])
        limits, ties_lose = (look or best).limits(), best.ties_lose_from(first_row)
        found = wasted = 0
        for passed in chosen.survivors(stage, limits, ties_lose):
            survivors = passed[: clear_own(passed, numbers, best.tags)] if best.tags.mask else passed
            if look:
                useful, useless = look.offer(survivors, limits)
            else:
                useful, useless = refine(survivors, queries, train, numbers, metric, limits, best)
            found, wasted = found + useful, wasted + useless
        done += len(stage)
        if 2 * done > panels:
            late_panels, late_waste = late_panels + len(stage), late_waste + wasted
        size = max(done // 4, 1, min(int(len(stage) * aim / (found + 1)), leap * done))
    late_share = late_waste / (count * late_panels * chosen.panel_rows)
    if not look:
        return Waste(0.0, late_share)
    look.end()
    return Waste(late_share, look.in_vain / (count * len(numbers)))
