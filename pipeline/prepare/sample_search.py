"""A sample of the training rows is searched among the others, to stand in for the queries to come.

A row that has a copy, which is any other at distance 0, stands only for the queries that have one too. The
other queries need rows that are measured without their copies, and those take a deeper search.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.result_rows import without_empty_lists
from tileknn.pipeline.query_rows import Listed
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import ArrayTypes, Sink, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.stages.nearest import plan_and_find
from tileknn.storage.rows import Array
from tileknn.storage.store.result_columns import FLOAT
from tileknn.storage.workspace.folder import Folder

_DEPTHS = 32, 4096  # The copies that each further search looks past. A row with more is not measured alone.
_LEAST_DISTINCT = 400


@dataclass(frozen=True)
class SampledRows:
    """The sampled rows that have neighbors."""

    rows: Array
    values: Array
    first_copies: Array  # Each row's first copy, or -1.

    @property
    def has_copy(self) -> Array:
        return np.asarray(self.first_copies >= 0)


@dataclass(frozen=True)
class SampleSearch:
    """The search of the question's rows, and the numbers that are taken of each one's neighbors."""

    question: Question
    title: str
    measure: Callable[[Neighbors], Array]  # Gives each row `width` numbers. The first is never NaN.
    width: int
    neighbor_bytes: int  # What measuring takes for each neighbor.
    roles: Sequence[str] = ()

    @property
    def sink(self) -> Sink:
        k = self.question.k
        assert k is not None
        chunk_rows = result_chunk_rows(len(self.question), self.question.training.stored_row_values, 16 * k)
        columns: ArrayTypes = {"values": ((self.width,), FLOAT), "first_copy": ((), np.dtype(np.int64))}
        return Sink(columns, chunk_rows, self.neighbor_bytes * k, bind(_columns, self.measure), self.roles)

    def of_rows(self, rows: Array) -> "SampleSearch":
        return replace(self, question=replace(self.question, query_rows=Listed(rows)))

    def run(self, engine: Engine, folder: Folder) -> SampledRows:
        # Its cells are not those of the job's own search, which the summary tells of.
        cells_before = engine.counts.cells, engine.counts.cell_bytes
        arrays = plan_and_find(engine, self.question, self.sink, folder, self.title)
        engine.counts.cells, engine.counts.cell_bytes = cells_before
        values, copies = (arrays[name].read(0, len(self.question)) for name in ("values", "first_copy"))
        if self.question.training.metric.definition.negated_product:  # 0 is between rows at right angles.
            copies = np.full_like(copies, -1)
        has_neighbors = ~np.isnan(values[:, 0])
        return SampledRows(self._rows[has_neighbors], values[has_neighbors], copies[has_neighbors])

    def without_copies(self, engine: Engine, folder: Folder, found: SampledRows) -> Array:
        """The values of distinct rows when their copies are no neighbors. `found` is what `run` gave."""
        k, most = self.question.k, len(self.question.training.dataset)
        assert k is not None
        parts, rows = [found.values[~found.has_copy]], _distinct_copied_rows(found)
        for depth in _DEPTHS:
            if len(rows):
                # Within a radius, a list may be shorter than k, as it is where the rows run out.
                question = replace(self.question, k=min(k + depth, most), radius=sys.float_info.max)
                deeper = replace(self, question=question, measure=bind(_past_copies, self.measure, k))
                alone = deeper.of_rows(rows).run(engine, folder / f"past-{depth}")
                parts.append(alone.values)
                rows = np.setdiff1d(rows, alone.rows)
        return np.concatenate(parts)

    @property
    def _rows(self) -> Array:
        assert isinstance(self.question.query_rows, Listed)
        return self.question.query_rows.positions


def _columns(measure: Callable[[Neighbors], Array], found: Neighbors) -> tuple[dict[str, Array], Tally]:
    found = without_empty_lists(found)
    usable, copies = found.status == 0, np.where(found.distances[:, 0] == 0, found.indices[:, 0], -1)
    values = with_gaps(measure(found), usable, np.nan)
    return {"values": values, "first_copy": with_gaps(copies, usable, -1)}, {}


def _past_copies(measure: Callable[[Neighbors], Array], k: int, found: Neighbors) -> Array:
    """Measure the k neighbors that follow each row's copies. It is NaN where a list was cut off too soon."""
    places = (found.distances == 0).sum(axis=1)[:, None] + np.arange(k)
    last = found.indices.shape[1] - 1
    is_there = (places <= last) & ((places[:, -1] <= last) | (found.indices[:, last] < 0))[:, None]

    def taken(values: Array) -> Array:
        return np.take_along_axis(values, places.clip(max=last), axis=1)

    distances = np.where(is_there, taken(found.distances), np.nan)
    indices = np.where(is_there, taken(found.indices), -1)
    others = without_empty_lists(Neighbors(found.rows, found.status, distances, indices))
    return with_gaps(measure(others), indices[:, 0] >= 0, np.nan)


def _distinct_copied_rows(found: SampledRows) -> Array:
    """The sampled rows that come before all their copies, so that a row counts once however often it is
    repeated. If the distinct rows are then few, the first copies of other sampled rows are added."""
    rows, copies = found.rows[found.has_copy], found.first_copies[found.has_copy]
    firsts, others = rows[rows < copies], np.setdiff1d(copies[copies < rows], rows)
    if (lacking := _LEAST_DISTINCT - (len(found.rows) - len(rows)) - len(firsts)) <= 0:
        return np.asarray(firsts)
    return np.union1d(firsts, others[spread_sample(len(others), lacking)])
