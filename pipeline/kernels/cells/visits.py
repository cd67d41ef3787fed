"""Searches runs of rows, each for its own queries: many by a scan, and a few all in one plain loop."""

import functools
from collections.abc import Callable, Iterable, Iterator
from functools import partial as bind
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels import timing
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.collector import Collector, offer
from tileknn.pipeline.kernels.costs import LEAST_PAIR_PLACES, merge_nanoseconds, working_dtype
from tileknn.pipeline.kernels.distance import formula_of
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.plain import PLAIN
from tileknn.pipeline.kernels.rows import Integers, KernelRows, contiguous
from tileknn.pipeline.kernels.scan import SEEDED_SETUP_NANOSECONDS
from tileknn.pipeline.kernels.sparse.distance import any_kernel_rows
from tileknn.pipeline.kernels.sparse.scan import plain_visitor

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import Matrix

_BATCH_BYTES = 2**22  # Short runs are read together, and searched while they are in cache.

# For each array of runs, given as rows of (start, stop): their rows one after another, and the rows' numbers.
# A row whose number is -1 is not to be searched.
RunReader = Callable[[Iterable[Integers]], Iterator[tuple[NDArray[Any], Integers]]]


class Visits(NamedTuple):
    """Runs of rows, each with the queries that search it."""

    runs: Integers  # Rows of (start, stop).
    asking: Integers  # For each run, the (start, stop) of its queries in `queries`.
    queries: Integers

    def within(self, start: int, stop: int) -> "Visits":
        return self._replace(runs=self.runs.clip(start, stop))

    def cut(self, most_rows: int) -> "Visits":
        """Cut the runs so that each has from one to `most_rows` rows."""
        counts = -(-_lengths(self.runs) // most_rows)
        source = np.repeat(np.arange(len(counts)), counts)
        starts = self.runs[source, 0] + most_rows * (
            np.arange(len(source)) - (counts.cumsum() - counts)[source]
        )
        stops = np.minimum(starts + most_rows, self.runs[source, 1])
        return Visits(np.stack([starts, stops], axis=1), self.asking[source], self.queries)

    def batches(self, most_rows: int) -> Iterator["Visits"]:
        """Group the runs into batches of at most that many rows. A longer run is a batch of its own."""
        ends, first = _lengths(self.runs).cumsum(), 0
        while first < len(ends):
            stop = int(np.searchsorted(ends, most_rows + (ends[first - 1] if first else 0), "right"))
            stop = max(stop, first + 1)
            yield Visits(self.runs[first:stop], self.asking[first:stop], self.queries)
            first = stop


def in_batches(runs: Integers, most_rows: int) -> Iterator[Integers]:
    """Cut and group runs of rows into batches of at most `most_rows` rows."""
    # Nobody asks, so any array stands in for the queries.
    return (batch.runs for batch in Visits(runs, runs, runs).cut(most_rows).batches(most_rows))


def _lengths(ranges: Integers) -> Integers:
    return ranges[:, 1] - ranges[:, 0]


def end_to_end(lengths: Integers) -> Integers:
    """The (start, stop) of ranges of these lengths that follow each other from 0."""
    ends = lengths.cumsum()
    return np.stack([ends - lengths, ends], axis=1)


def spelled_out(ranges: Integers) -> Integers:
    """All the numbers from each start up to its stop, one range after another."""
    lengths = _lengths(ranges)
    numbers: Integers = np.repeat(ranges[:, 1] - lengths.cumsum(), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def visit_stored(finds: Finds, visits: Visits, read: RunReader, slab_rows: int, seen_rows: int) -> None:
    """Read the runs and search them. The limits are as tight as after `seen_rows` random rows."""
    cached_rows = min(slab_rows, _BATCH_BYTES // (finds.queries[:1].nbytes + 16))
    batches = list(visits.cut(slab_rows).batches(cached_rows))
    for batch, (rows, numbers) in zip(batches, read(one.runs for one in batches), strict=True):
        runs = end_to_end(_lengths(batch.runs))
        if not (is_wanted := numbers >= 0).all():
            runs = np.append(0, is_wanted.cumsum())[runs]
        if is_wanted.any():
            visit(finds, batch._replace(runs=runs), *wanted_rows(rows, numbers), seen_rows)


def wanted_rows(rows: NDArray[Any], numbers: Integers) -> tuple[NDArray[Any], Integers]:
    """What a `RunReader` gave, without the rows that are not to be searched."""
    return (rows, numbers) if (is_wanted := numbers >= 0).all() else (rows[is_wanted], numbers[is_wanted])


def visit_own_groups(
    finds: Finds, query_groups: Integers, slabs: Iterable[tuple["Matrix", Integers, Any]]
) -> None:
    """Let each query meet only the rows of its own group. A slab has rows, their numbers and their groups."""
    asked, counts = np.unique(query_groups, return_counts=True)
    queries, asking = np.argsort(query_groups, kind="stable"), end_to_end(counts)
    for rows, numbers, groups in slabs:
        order = np.argsort(groups, kind="stable")
        ascending = groups[order]
        runs = np.column_stack([ascending.searchsorted(asked), ascending.searchsorted(asked, "right")])
        sizes, wanted = _lengths(runs), order[spelled_out(runs)]
        visits = Visits(end_to_end(sizes[sizes > 0]), asking[sizes > 0], queries)
        visit(finds, visits, rows.take(wanted, axis=0), numbers[wanted], 0)


def visit(finds: Finds, visits: Visits, rows: "Matrix", numbers: Integers, seen_rows: int) -> None:
    """Search runs of rows that are in memory, each for its own queries."""
    runs, asking, queries = visits
    if isinstance(rows, np.ndarray):
        plain = timing.plain(rows.shape[1], finds.metric).pair
    else:
        plain = merge_nanoseconds(len(rows.values) / max(1, len(rows)), finds.metric)
    pairs = _lengths(runs) * _lengths(asking)
    is_short = pairs < min(SEEDED_SETUP_NANOSECONDS / plain, LEAST_PAIR_PLACES)
    if is_short.any():
        _plainly(finds, Visits(runs[is_short], asking[is_short], queries), rows, numbers)
        finds.pairs += int(pairs[is_short].sum())
    for (start, stop), own in zip(runs[~is_short].tolist(), asking[~is_short], strict=True):
        slab = rows[start:stop], numbers[start:stop]
        # However loose the limits, this is part of a larger job.
        finds.scan(queries[slice(*own)], [slab], stop - start, max(1, seen_rows))


def _plainly(finds: Finds, visits: Visits, rows: "Matrix", numbers: Integers) -> None:
    metric, dtype = finds.metric, working_dtype(finds.queries.dtype, rows.dtype)
    asking, places = np.unique(visits.queries[spelled_out(visits.asking)], return_inverse=True)
    runs, ranges = visits.runs, end_to_end(_lengths(visits.asking))
    both = (any_kernel_rows(one, dtype, metric) for one in (finds.queries.take(asking, axis=0), rows))
    visitor = _plain_visitor(formula_of(metric)) if isinstance(rows, np.ndarray) else plain_visitor(metric)
    search = bind(visitor, *both, contiguous(numbers, np.dtype(np.int64)), float(metric.p))
    with finds.collecting(asking) as (best, fill):
        fill(
            len(runs), lambda start, stop: search(Visits(runs[start:stop], ranges[start:stop], places), best)
        )
    finds.paths.add(PLAIN)


@functools.cache
def _plain_visitor(formula: Formula) -> Callable[..., None]:
    totals, finish, ceiling = formula.totals(1), formula.finish, formula.ceiling

    @bare_kernel
    def visit_plainly(
        queries: KernelRows, train: KernelRows, numbers: Integers, p: float, visits: Visits, best: Collector
    ) -> None:
        for run in range(len(visits.runs)):
            for place in range(visits.asking[run, 0], visits.asking[run, 1]):
                query = visits.queries[place]
                largest = ceiling(best.distances[query, best.k - 1], p)
                for row in range(visits.runs[run, 0], visits.runs[run, 1]):
                    total = totals(
                        queries.values, queries.scales, query, train.values, train.scales, row, p, 1.0
                    )
                    if total[0] <= largest:
                        offer(best, query, finish(total[0], queries, query, train, row, p), numbers[row])
                        largest = ceiling(best.distances[query, best.k - 1], p)

    return visit_plainly
