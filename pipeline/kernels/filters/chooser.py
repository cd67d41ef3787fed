"""Chooses among the filters by trying them.

The candidates run from the cheapest and bluntest filter to the plain scan. A filter starts on a small piece
of rows, and its pieces grow while it does well. If the rows that it lets through in vain cost more than the
next candidate would, it rests, and longer each time in a row, since limits tighten and later rows may differ.
Where rows drift, each slab is scattered and starts with a trial, and filters that fail are fitted to it anew.
An 8-bit filter that fails because the queries lie in tight clusters is replaced by one for each cluster.
Under inner products, the rows that are too short for every query are dropped before each piece.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels import timing
from tileknn.pipeline.kernels.collector import Collector
from tileknn.pipeline.kernels.costs import (
    FEWEST_CHECKED_FEATURES,
    FITTED_VALUES,
    PIECE_ROWS,
    filter_bound,
    filter_norm,
    fits_byte_filter,
    fits_projection,
    fits_second_look,
)
from tileknn.pipeline.kernels.filters import projection
from tileknn.pipeline.kernels.filters.blas_check import blas_keeps_float32
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.filters.clustered import ClusteredFilter, tight_clusters
from tileknn.pipeline.kernels.filters.copies import worth_searching
from tileknn.pipeline.kernels.filters.counts import CountFilter, code_count
from tileknn.pipeline.kernels.filters.exact_bytes import ByteFilter
from tileknn.pipeline.kernels.filters.grid import GridFilter
from tileknn.pipeline.kernels.filters.inner_products import Directions, lengths_above
from tileknn.pipeline.kernels.filters.interface import Filter, search_piece
from tileknn.pipeline.kernels.filters.products import BlasFilter, QuantizedFilter
from tileknn.pipeline.kernels.filters.row_order import drifts, scattered
from tileknn.pipeline.kernels.filters.second_look import SecondLook
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.plain import PLAIN, plain_scan
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, frozen, spaced
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scratch import Scratch

_TRIAL_ROWS = 512
_FIRST_REST_ROWS = 4 * _TRIAL_ROWS
_FITTING_NANOSECONDS = 3e7
_SURE_PAIRS = 2**21
_LONG_SCAN_ROWS = 2**14
# With fewer queries, measuring a row takes about as long as searching it.
_FEWEST_DIRECTIONS = 8
# Wider rows are often too alike for 8 bits, and a trial with all queries would take long to show that.
_MOST_UNPROBED_FEATURES, _PROBING_QUERIES, _PROBED_ROWS = 4096, 6, 64
_HOPELESS_BLUR = 0.5  # The probe is rough, so anything less is left to a trial.
# With fewer queries, sorting rows by length takes longer than the tiles that it lets the checks skip.
_FEWEST_TO_SORT_FOR = 128
_PROJECTED, _CLUSTERED = "projection + ", "clusters + "


@dataclass(eq=False)
class _Candidate:
    """A filter on trial, built when it first runs."""

    nanoseconds: float  # Nanoseconds a pair, survivors apart.
    build: Callable[[], Filter]
    prefix: str = ""
    look: SecondLook | None = None
    piece_rows: int = _TRIAL_ROWS
    rest_rows: int = _FIRST_REST_ROWS
    rests_until: int = 0

    def passed(self, rows: int, growth: int) -> None:
        self.piece_rows = min(max(self.piece_rows, growth * rows), PIECE_ROWS)
        self.rest_rows = max(self.rest_rows - rows, _FIRST_REST_ROWS)

    def failed(self, seen: int) -> None:
        self.piece_rows, self.rests_until = _TRIAL_ROWS, seen + self.rest_rows
        self.rest_rows *= 3

    @functools.cached_property
    def filter(self) -> Filter:
        return self.build()


class _Rows:
    """The rows of a slab that are still to be searched: those at `positions`, or else all in order."""

    def __init__(self, train: KernelRows, numbers: Integers, positions: NDArray[np.intp] | None) -> None:
        self._train, self._numbers, self._positions, self._done = train, numbers, positions, 0
        self.lengths: Floats | None = None  # Of all the slab's rows.
        self.sorts = False  # Whether a piece is sorted by them, so that short rows share their panels.

    def __len__(self) -> int:
        return len(self._numbers if self._positions is None else self._positions) - self._done

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        if not wanted.all():
            left = (np.arange(len(wanted)) if self._positions is None else self._positions)[self._done :]
            self._positions, self._done = left[wanted[left]], 0

    def take(self, count: int) -> tuple[KernelRows, Integers]:
        start, self._done = self._done, self._done + count
        if self._positions is None and not self.sorts:
            return self._train.between(start, self._done), self._numbers[start : self._done]
        which = (
            np.arange(start, self._done) if self._positions is None else self._positions[start : self._done]
        )
        if self.sorts and self.lengths is not None:
            which = which[np.argsort(-self.lengths[which])]
        return self._train.take(which), frozen(self._numbers[which])


class FilterChooser:
    """Searches the slabs of one scan, each piece with the fastest filter that is doing well."""

    def __init__(
        self, queries: KernelRows, metric: Metric, best: Collector, scratch: Scratch, seen: int, end: int
    ) -> None:
        """`best` has met about `seen` rows so far, and will have met `end` when the scan is over."""
        self._queries, self._metric, self._best, self._scratch = queries, metric, best, scratch
        self._seen, self._end = seen, end
        self._met = seen  # Of the rows seen, those that were like the present slab's.
        # So many rows find few neighbors under a seed's limits, and cost little even if all pass.
        self._sure_rows = min(seen // 2, _SURE_PAIRS // len(queries.values))
        self._count, self._features = queries.values.shape
        self._plain = timing.plain(self._features, metric).pair
        self._survivor = timing.survivor(self._features, metric, queries.values.itemsize)
        self._candidates: list[_Candidate] | None = None
        self._bound = bound = filter_bound(self._features, metric)
        self._may_project = False
        self._unclustered: _Candidate | None = None  # The 8-bit filter of floats, until it first fails.
        self._centering: Centering | None = None
        self._look: SecondLook | None = None
        self._norm = filter_norm(self._features, metric)
        # Counts and inner products depend on nothing but the rows' values.
        self._may_drop_copies = bound.drops_copies if bound else self._norm is not None
        self._expects_copies = end - seen >= _LONG_SCAN_ROWS  # A first look for them then costs nothing.
        self._directions: Directions | None = None
        if metric.definition.negated_product and self._norm and self._count >= _FEWEST_DIRECTIONS:
            self._directions = Directions(queries)

    @property
    def struggling(self) -> bool:
        return any(candidate.rests_until > self._seen for candidate in self._candidates or ())

    def add(self, train: KernelRows, numbers: Integers, paths: set[str]) -> None:
        k, drifting = self._best.k, len(numbers) > self._sure_rows and drifts(train)
        left = _Rows(train, numbers, scattered(len(numbers)) if drifting else None)
        thinned, fitted = False, self._candidates is None
        if self._candidates is None:
            self._candidates = self._first_candidates(train, drifting)
        if drifting:  # What the queries have met says little about these rows.
            self._met = self._sure_rows = 0
            for candidate in self._candidates:
                candidate.piece_rows = _TRIAL_ROWS
        enough_to_judge = min(len(numbers), _TRIAL_ROWS)
        if self._directions:
            left.lengths = lengths_above(train)
            left.sorts = self._features >= FEWEST_CHECKED_FEATURES and self._count >= _FEWEST_TO_SORT_FOR
        while len(left) and (not self._directions or self._drop_short(left, int(numbers.min()))):
            if self._may_drop_copies and not thinned and (self.struggling or self._expects_copies):
                before, thinned = len(left), True
                left.keep(worth_searching(train, numbers, self._best.most_copies, self._best.tags.mask))
                self._expects_copies = len(left) < before
                self._seen += before - len(left)
                continue
            resting = (each for each in self._candidates if each.rests_until > self._seen)
            blurred = any(each.prefix != _PROJECTED for each in resting)
            if drifting and blurred and not fitted:
                self._candidates = self._look = self._unclustered = None  # Frees them first.
                fitted = True
                self._candidates = self._first_candidates(train, drifting)
            if self._unclustered and k < self._seen < self._unclustered.rests_until:
                self._split_by_cluster(self._candidates)
            settled = self._seen >= max(3 * _TRIAL_ROWS, 100 * k)
            if self._may_project and settled and len(left) >= enough_to_judge:
                self._may_project = False
                self._candidates[:0] = self._projected_candidates(train, self._candidates[0].nanoseconds)
            self._add_piece(left, [c for c in self._candidates if c.rests_until <= self._seen], paths)

    def _split_by_cluster(self, candidates: list[_Candidate]) -> None:
        """Replace the 8-bit filter by one for each tight cluster of the queries, if they have such."""
        assert self._bound is not None and self._unclustered is not None
        queries, metric, scratch = self._queries, self._metric, self._scratch
        place, self._unclustered = candidates.index(self._unclustered), None
        if not (clusters := tight_clusters(queries, self._best.limits(), metric, self._bound)):
            return

        def build(members: KernelRows) -> Filter:
            most = max(2, min(256, FITTED_VALUES // (8 * self._features)))
            sample = members.take(spaced(len(members.values), most))
            return _quantized(members, Centering.around(sample, metric), sample, scratch)

        cost = timing.tiles(self._features, self._bound.norm).per_pair(self._count // len(clusters))
        candidates[place] = _Candidate(cost, lambda: ClusteredFilter(queries, clusters, build), _CLUSTERED)
        self._may_project = False  # A projection would have the centering that has just failed.

    def _drop_short(self, left: _Rows, first_row: int) -> int:
        """Drop the rows that are too short for any inner product within the limits. Returns how many stay."""
        assert self._directions is not None and left.lengths is not None
        before, best = len(left), self._best
        shortest = self._directions.shortest(best.limits(), best.ties_lose_from(first_row))
        left.keep(left.lengths >= shortest.min())
        self._seen, self._met = self._seen + before - len(left), self._met + before - len(left)
        return len(left)

    def _add_piece(self, left: _Rows, awake: list[_Candidate], paths: set[str]) -> None:
        """Search the next rows with the first candidate."""
        # The first rows pass any filter, and the plain scan measures wide ones faster.
        are_first = not self._seen and len(left) <= _PROBED_ROWS and self._is_wide
        if not awake or are_first:
            self._seen, self._met = self._seen + len(left), self._met + len(left)
            plain_scan(self._queries, *left.take(len(left)), self._metric, self._best)
            paths.add(PLAIN)
            return
        candidate = awake[0]
        sure_rows, self._sure_rows = self._sure_rows, 0
        rows = max(candidate.piece_rows, sure_rows)
        # A short last piece is not worth its set-up.
        rows = min(len(left) if 4 * len(left) <= 5 * rows else rows, PIECE_ROWS)
        piece, look = left.take(rows), candidate.look
        waste = search_piece(
            candidate.filter, self._queries, *piece, self._metric, self._best, sure_rows, look
        )
        paths.add(candidate.prefix + candidate.filter.name)
        self._seen, self._met = self._seen + rows, self._met + rows
        wasted = waste.looked * timing.second_look(self._features).pair + waste.refined * self._survivor
        wasted *= self._met / (self._met + rows)  # Early on, the next piece meets much tighter limits.
        margin = (awake[1].nanoseconds if len(awake) > 1 else self._plain) - candidate.nanoseconds
        if wasted > margin:
            candidate.failed(self._seen)
        else:
            candidate.passed(rows, 32 if 4 * wasted < margin and not self._may_project else 4)

    def _first_candidates(self, train: KernelRows, drifting: bool) -> list[_Candidate]:
        queries, metric, features, scratch = self._queries, self._metric, self._features, self._scratch
        if self._norm is None:
            return []
        norm, bound, look = self._norm, self._bound, None
        options: list[tuple[timing.Timing, Callable[[], Filter]]]
        if (counts := metric.definition.count_bound) is not None:
            options = []
            for by_bits in (True,) if counts.packed else (True, False):
                cost = timing.counts(code_count(features, counts, by_bits), features)
                options.append((cost, functools.partial(CountFilter, queries, counts, by_bits, scratch)))
        elif queries.values.dtype == np.uint8 and bound and fits_byte_filter(features, bound):
            cost = timing.tiles(features, norm, exact=True)
            options = [(cost, lambda: ByteFilter(queries, bound, scratch))]
        else:
            sample = self._sample(train, 256, FITTED_VALUES // 8)
            # Among drifting rows, the pairs that are hard to tell apart lie within the slab. Under inner
            # products, the queries have a centering of their own.
            own = drifting or metric.definition.negated_product
            around = sample.between(len(sample.values) // 2, len(sample.values)) if own else sample
            self._centering = centering = Centering.around(around, metric)
            # Without a second look, each row that is among the nearest for a while gets its true distance.
            passing = self._best.k * math.log((self._end + 1) / (self._seen + self._best.k))
            looking = timing.second_look(features).row * (self._end - self._seen) / self._count
            if passing * self._survivor > looking and self._may_look:
                # Without structure, the nearest rows are too alike for codes to tell them apart.
                is_telling = projection.is_correlated(centering.vectors(sample, scratch)[0])
                look = self._second_look() if is_telling else None
            options = [
                (timing.tiles(features, norm), lambda: _quantized(queries, centering, sample, scratch, look))
            ]
            if centering.order == 2 and blas_keeps_float32():
                options.append((timing.blas(features), lambda: BlasFilter(queries, centering, scratch)))
        candidates = [_Candidate(each.per_pair(self._count), build) for each, build in options]
        candidates[0].look = look
        candidates = [candidate for candidate in candidates if candidate.nanoseconds < self._plain]
        if candidates and self._bound and self._centering:
            self._unclustered = candidates[0]
            if len(candidates) > 1 and self._is_wide and self._blur(train, self._centering) > _HOPELESS_BLUR:
                candidates[0].failed(self._seen)
        long_enough = bool(candidates) and self._repays_fitting(candidates[0].nanoseconds)
        self._may_project = long_enough and self._bound is not None and fits_projection(features, self._bound)
        return candidates

    @property
    def _is_wide(self) -> bool:
        """Whether true distances are so slow that a trial is worth sparing. Those of bytes are quick."""
        return self._features > _MOST_UNPROBED_FEATURES and self._queries.values.itemsize > 1

    def _blur(self, train: KernelRows, centering: Centering) -> float:
        """Estimate the share of pairs that the 8-bit filter for the L2 norm lets through in vain."""
        few, tried = self._queries.between(0, _PROBING_QUERIES), train.between(0, _PROBED_ROWS)
        nearest = RunningTopK.start(len(few.values), 2, None)  # The first may be the query itself.
        plain_scan(few, tried, frozen(np.arange(len(tried.values))), self._metric, nearest)
        share = _share_passing(QuantizedFilter(few, centering, self._scratch), tried, nearest.limits())
        return share - nearest.k / len(tried.values)

    @property
    def _may_look(self) -> bool:
        dtype, k = self._queries.values.dtype, self._best.k
        return self._bound is not None and fits_second_look(self._features, dtype, self._bound, k)

    def _second_look(self) -> SecondLook | None:
        """The second look that all candidates share, if any. It pays only where limits tighten."""
        if self._look is None and self._may_look and isinstance(self._best, RunningTopK):
            assert self._centering is not None
            self._look = SecondLook(self._queries, self._centering, self._best, self._scratch)
        return self._look

    def _repays_fitting(self, nanoseconds: float) -> bool:
        """Whether the rest of the scan, at so much a pair, is long enough to fit a projection."""
        return bool(nanoseconds * self._count * (self._end - self._seen) >= 5 * _FITTING_NANOSECONDS)

    def _sample(self, train: KernelRows, rows: int, values: int) -> KernelRows:
        """A sample of as many queries as training rows, since a centering must suit both."""
        each = max(1, min(rows, values // self._features) // 2)
        a, b = (side.take(spaced(len(side.values), each)) for side in (self._queries, train))
        return KernelRows(frozen(np.concatenate([a.values, b.values])), np.concatenate([a.scales, b.scales]))

    def _projected_candidates(self, train: KernelRows, to_beat: float) -> list[_Candidate]:
        """The projection that does best on a sample under the present limits, if any beats `to_beat`."""
        queries, metric, scratch = self._queries, self._metric, self._scratch
        remaining = self._end - self._seen
        if self._bound is None or not self._repays_fitting(to_beat):
            return []
        if not blas_keeps_float32():  # Rows are projected by a matrix product.
            return []
        fitted = self._sample(train, 2048, FITTED_VALUES)
        sample = self._sample(train, 256, FITTED_VALUES // 8)
        centering = self._centering or Centering.around(sample, metric)
        look, looking = self._second_look(), timing.second_look(self._features)
        survivor, row = (looking.pair, looking.row / self._count) if look else (self._survivor, 0.0)
        asked = spaced(self._count, 128)
        few, limits = queries.take(asked), self._best.limits()[asked]
        tried = train.take(spaced(len(train.values), min(512, FITTED_VALUES // (4 * self._features))))
        # The share that passes falls as the limits tighten, a little slower than the root of the rows seen.
        tightening = (self._seen / (self._seen + remaining / 2)) ** 0.4
        fastest = None
        with np.errstate(all="ignore"):
            for basis in projection.bases(centering.vectors(fitted, scratch)[0], centering.order):
                narrow = replace(centering, basis=basis)
                projecting = timing.projected(self._features, narrow.width, self._bound.norm)
                cost = projecting.per_pair(self._count) + row
                if cost >= to_beat:
                    break
                share = _share_passing(_quantized(few, narrow, sample, scratch), tried, limits)
                if (total := cost + share * tightening * survivor) < to_beat:
                    fastest, to_beat = (cost, narrow), total
                elif fastest is not None:
                    break
        if fastest is None:
            return []
        cost, narrow = fastest
        return [
            _Candidate(cost, lambda: _quantized(queries, narrow, sample, scratch, look), _PROJECTED, look)
        ]


def _quantized(
    queries: KernelRows,
    centering: Centering,
    sample: KernelRows,
    scratch: Scratch,
    look: SecondLook | None = None,
) -> Filter:
    if centering.order == 2:
        return QuantizedFilter(queries, centering, scratch, look)
    return GridFilter(queries, centering, sample, scratch)


def _share_passing(candidate: Filter, train: KernelRows, limits: Floats) -> float:
    candidate.load(train)
    panels = np.arange(max(1, len(train.values) // candidate.panel_rows))
    batches = candidate.survivors(panels, limits, np.zeros(len(limits), bool))
    passing = sum(int(np.bitwise_count(batch[:, 1].view(np.uint64)).sum()) for batch in batches)
    return passing / (len(limits) * len(panels) * candidate.panel_rows)
