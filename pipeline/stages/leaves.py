"""How the stage `dedup` decides rows in their order, at any radius.

A row meets only kept rows, so copies cost time and disk in proportion.
The rows are cut into leaves, each of which one task decides in memory. Before that, it must have met all that
earlier leaves have kept. So after leaf n - 1, the next s leaves search what the last s have kept, where s is
the largest power of two in n. Those are ordinary searches, and nearly all of the work is in the largest.
A leaf of sparse rows that is too full for memory is decided in slices, one after another.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial as bind
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.dedup.parts import Part, earlier_part, save_part, view_of
from tileknn.pipeline.engine.engine import Engine, Observer
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.kernels.costs import fits_substrings
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Sink, make_arrays, neighbor_columns, plain_lists
from tileknn.pipeline.search.sizes import Work, work_of
from tileknn.pipeline.stages.nearest import plan_and_find
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, WritableRows, are_written, power_of_two_below, ranges
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:
    from tileknn.pipeline.kernels.topk import TopK

_LEAF_BYTES, _LEAF_SECONDS, _MOST_LEAF_ROWS = 2**23, 0.1, 2**17
_INDEXED_LEAVES = 8  # A leaf is so much larger where an index of substrings decides it.
_CHUNKS_A_LEAF, _NEAREST_ROW_BYTES = 16, 128


def leaf_rows(view: View, *, indexed: bool = False) -> int:
    """The rows of a leaf. They depend on the shapes alone, so that any run can take up another's leaves."""
    pair_seconds = work_of(Question(view, Consecutive(0, 1), view, 1), 1, 0).costs.pair_seconds
    fits = int((_LEAF_SECONDS / pair_seconds) ** 0.5) * (_INDEXED_LEAVES if indexed else 1)
    return power_of_two_below(min(fits, _LEAF_BYTES // view.searched_row_bytes, _MOST_LEAF_ROWS))


def _may_be_indexed(view: View, radius: float) -> bool:
    return not view.sparse and view.groups is None and fits_substrings(view.width, view.metric, radius)


def _suits_index(view: View, radius: float) -> bool:
    """Whether an index of substrings decides a first large leaf. If not, large ones leave workers idle."""
    from tileknn.pipeline.kernels.substrings import thin_by_substrings
    from tileknn.pipeline.kernels.topk import TopK

    slab = view.gather(np.arange(min(len(view.dataset), leaf_rows(view, indexed=True))), 1)
    nearest = TopK.empty(len(slab.values), 1, radius)
    return len(slab.values) > 0 and thin_by_substrings(slab.array, slab.usable_rows, view.metric, nearest)


def among_kept(view: View, asking: Consecutive, kept: View, radius: float) -> Question:
    """The search for the nearest kept row of each asking row."""
    return Question(view, asking, kept, 1, radius, None if view.groups is None else "same_group")


def leaves_work(view: View, radius: float) -> Work:
    """The work of all leaves and searches, roughly, as one search. Its smallest task is a leaf."""
    rows = len(view.dataset)
    question = Question(view, Consecutive(0, rows), view, 1)
    largest = leaf_rows(view, indexed=_may_be_indexed(view, radius))
    work = work_of(question, max(1, min(rows, largest)), _NEAREST_ROW_BYTES)
    return replace(work, query_bytes=work.query_bytes + work.training_bytes // 2)


def numbering_sink(copy: View, leaf_size: int) -> Sink:
    """The sink that names neighbors in a copy of some rows by their own numbers, which are the copy's ids."""
    chunk_rows = math.ceil(leaf_size / _CHUNKS_A_LEAF)
    return Sink(neighbor_columns(1), chunk_rows, _NEAREST_ROW_BYTES, bind(_renumbered, copy.dataset), ["id"])


def _renumbered(copy: Dataset, found: Neighbors) -> tuple[dict[str, Array], Tally]:
    return plain_lists(found._replace(indices=found.values_in(copy, "id")))


@dataclass(frozen=True)
class _Leaves:
    """What the tasks that decide leaves have in common."""

    view: View
    radius: float
    size: int  # The rows of a leaf.
    decided: Mapping[str, WritableRows]  # Each row's nearest earlier kept row, its distance and status.
    folder: Folder

    def earlier(self, leaf: Range) -> list[Part] | None:
        """What the leaf has kept, if an earlier run has decided it."""
        if not are_written(self.decided.values(), *leaf):
            return None
        slices = self.view.slices(np.arange(*leaf))
        found = [earlier_part(self.folder / str(leaf.start + some.start)) for some in slices]
        kept = [one for one in found if one is not None]
        return kept if len(kept) == len(slices) else None

    def decide(
        self, leaf: Range, searches: Sequence[tuple[int, Mapping[str, Rows]]]
    ) -> tuple[list[Part], set[str]]:
        """Decide a leaf, given the first query and the result of each search that it was in."""
        from tileknn.pipeline.kernels.topk import TopK

        rows, nearest = np.arange(*leaf), TopK.empty(leaf.rows, 1, self.radius)
        for first, found in searches:
            distances, indices = (
                found[name].read(leaf.start - first, leaf.stop - first) for name in nearest._fields
            )
            is_nearer = distances < nearest.distances
            nearest.distances[is_nearer] = distances[is_nearer]
            nearest.indices[is_nearer] = indices[is_nearer]
        kept, paths, status = list[Part](), set[str](), np.empty(leaf.rows, np.uint8)
        for some in self.view.slices(rows):
            status[some], own_paths = self._decide_slice(rows[some], nearest.take(some), kept)
            paths |= own_paths
        nearest.distances[nearest.indices < 0] = np.nan
        for name, values in (nearest._asdict() | {"status": status}).items():
            self.decided[name].write(leaf.start, values)
        return kept, paths

    def _decide_slice(self, rows: Array, nearest: "TopK", kept: list[Part]) -> tuple[Array, set[str]]:
        """Decide some rows into `nearest` and `kept`, and return their status codes and the paths taken."""
        from tileknn.pipeline.kernels.thinning import meet, thin

        slab = self.view.gather(rows, power_of_two_below(2**22 // self.view.row_bytes))
        own = nearest.take(usable := np.flatnonzero(slab.status == 0))
        metric, groups, paths = self.view.metric, self.view.groups_of(slab), set[str]()
        if (earlier := [one for one in kept if one.size]) and len(usable):
            count = sum(one.size for one in earlier)
            paths = meet(slab.values, int(rows[0]), groups, metric, own, map(Part.read, earlier), count)
        paths |= thin(slab.values, slab.usable_rows, groups, metric, own)
        nearest.distances[usable], nearest.indices[usable] = own
        is_kept, folder = own.indices[:, 0] < 0, self.folder / str(rows[0])
        groups = None if groups is None else groups[is_kept]
        kept.append(save_part(folder, slab.values[is_kept], slab.usable_rows[is_kept], groups))
        return slab.status, paths


def decide_leaves(
    engine: Engine, view: View, radius: float, folder: Folder, *, tries_cells: bool
) -> Mapping[str, Rows]:
    """Each row's `status`, and as rows × 1 the `indices` and `distances` of its nearest earlier kept row.

    The view has no mask. Only the run shows how many rows are kept. So where cells suit the rows, each search
    is planned by itself.
    """
    rows, step, observer = len(view.dataset), leaf_rows(view), engine.observer
    task_bytes = leaves_work(view, radius).least_task_bytes
    may_grow = rows > step and _may_be_indexed(view, radius)
    if may_grow and all(engine.map([bind(_suits_index, view, radius)], task_bytes)):
        step, folder = leaf_rows(view, indexed=True), folder / "indexed"
    columns = neighbor_columns(1) | {"status": ((), np.dtype(np.uint8))}
    common = _Leaves(
        view, radius, step, make_arrays(folder, columns, rows, max(1, min(rows, step))), folder / "kept"
    )
    leaves = [Range(*leaf) for leaf in ranges(0, rows, step)]
    earlier: list[list[Part] | None] = [None] * len(leaves)
    if common.folder.names():
        earlier = list(engine.map((bind(_Leaves.earlier, common, leaf) for leaf in leaves), task_bytes))
    kept, searched, working = list[list[Part]](), dict[int, Mapping[str, Rows] | None](), folder / "searches"
    observer.begin("deduplicating", rows)
    engine = replace(engine, observer=Observer())  # Its many searches are no news.
    for number, (leaf, done) in enumerate(zip(leaves, earlier, strict=True)):
        engine.counts.tasks += 1
        engine.counts.reused += done is not None
        if done is None:
            for start in _searches_of(number):
                if start not in searched:
                    size = start & -start
                    asking = Consecutive(start * step, min((start + size) * step, rows))
                    among = [one for own in kept[start - size : start] for one in own]
                    searched[start] = _search(
                        engine, common, asking, among, working / str(start), tries_cells
                    )
            found = [(start * step, own) for start in _searches_of(number) if (own := searched[start])]
            ((done, paths),) = engine.map([bind(_Leaves.decide, common, leaf, found)], task_bytes)
            engine.counts.kernels |= paths
        kept.append(done)
        for start in searched.keys() - _searches_of(number + 1):
            del searched[start]
            working.remove(str(start))
        observer.advance(leaf.rows)
    return common.decided


def decided_neighbors(decided: Mapping[str, Rows], block: Range) -> Neighbors:
    """A block's decisions as neighbors: the kept row that each duplicates, or an empty list."""
    status = decided["status"].read(*block)
    distances, indices = (decided[name].read(*block)[status == 0] for name in ("distances", "indices"))
    return Neighbors(np.arange(*block), status, distances, indices)


def _searches_of(leaf: int) -> list[int]:
    """The first leaf of each search that this one is in, ascending."""
    return [leaf >> bit << bit for bit in reversed(range(leaf.bit_length())) if leaf >> bit & 1]


def _search(
    engine: Engine,
    common: _Leaves,
    asking: Consecutive,
    kept: Sequence[Part],
    folder: Folder,
    tries_cells: bool,
) -> Mapping[str, Rows] | None:
    """The nearest of these kept rows within the radius of each asking row, or None if none were kept."""
    if (training := view_of(kept, view := common.view)) is None:
        return None
    question, sink = among_kept(view, asking, training, common.radius), numbering_sink(training, common.size)
    return plan_and_find(engine, question, sink, folder, "searching", tries_cells=tries_cells)
