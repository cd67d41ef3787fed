"""Brings an earlier search's lists up to date with the training rows that were deleted since.

A list that has lost no neighbor still has the nearest of the earlier rows. Only the others are searched anew.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial as bind
from typing import Any

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.query_rows import Consecutive, InFold
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sink import plain_sink
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.stages.nearest import EarlierLists, plan_and_find
from tileknn.pipeline.view import Mask
from tileknn.storage.rows import Array, ComputedRows, Rows, take
from tileknn.storage.store.dataset import DELETED
from tileknn.storage.store.result_columns import gap_of
from tileknn.storage.workspace.folder import Folder

_NEIGHBORS_A_TASK = 2**19


def mended(engine: Engine, question: Question, earlier: EarlierLists, folder: Folder) -> EarlierLists:
    """The earlier lists as they would be if the deleted rows had never been there."""
    indices, statuses = earlier.arrays["indices"], question.training.dataset.columns["status"]
    if question.k is None:  # Within a radius no other row moves up.
        live = _like(indices, _live, statuses, indices)
        return earlier._replace(arrays={**earlier.arrays, "indices": live})
    if not len(lost := _lost_lists(engine, question, earlier, folder)):
        return earlier
    chunk_rows = result_chunk_rows(len(lost), question.queries.stored_row_values, 16 * question.k)
    anew, sink = replace(question, query_rows=lost), plain_sink(question.k, chunk_rows)
    found = plan_and_find(engine, anew, sink, folder, "mending")
    read = bind(_with_new_lists, earlier, lost, _first_row(question), found)
    return earlier._replace(arrays={name: _like(old, read, name) for name, old in earlier.arrays.items()})


def _like(rows: Rows, read: Callable[..., Array], *arguments: Any) -> Rows:
    """An array of the shape of `rows`, whose values `read` gives from these arguments and a range."""
    overhead = 2 * rows.read_overhead
    return ComputedRows(rows.shape, rows.dtype, bind(read, *arguments), rows.chunk_rows, overhead)


def _live(statuses: Rows, indices: Rows, start: int, stop: int) -> Array:
    """The neighbors, with -1 for each that is deleted."""
    own = indices.read(start, stop)
    return np.where(take(statuses, own.clip(min=0)) == DELETED, -1, own)


def _first_row(question: Question) -> int:
    assert isinstance(question.query_rows, Consecutive)
    return question.query_rows.start


def _lost_lists(engine: Engine, question: Question, earlier: EarlierLists, folder: Folder) -> InFold:
    """The queries that have lost a neighbor, and are not deleted themselves."""
    indices, rows = earlier.arrays["indices"], _first_row(question) + earlier.queries
    step = max(1, min(rows, _NEIGHBORS_A_TASK // indices.shape[1]))
    marks = folder.array("lost", (rows,), np.dtype(np.int8), step)
    counts = engine.fill(
        marks, bind(_have_lost, question, indices), 64 * _NEIGHBORS_A_TASK + indices.read_overhead
    )
    return InFold(Mask(marks, 1, inside=True), np.cumsum([0, *counts]))


def _have_lost(question: Question, indices: Rows, start: int, stop: int) -> Array:
    is_lost, first = np.zeros(stop - start, np.int8), _first_row(question)
    if (own := max(start, first)) < stop:
        lists = indices.read(own - first, stop - first)
        statuses = take(question.training.dataset.columns["status"], lists.clip(min=0))
        is_live = question.queries.dataset.status_codes(own, stop) != DELETED
        is_lost[own - start :] = ((statuses == DELETED) & (lists >= 0)).any(axis=1) & is_live
    return is_lost


def _with_new_lists(
    earlier: EarlierLists,
    lost: InFold,
    first_row: int,
    found: Mapping[str, Rows],
    name: str,
    start: int,
    stop: int,
) -> Array:
    """Rows of one earlier array, with the lists that were searched anew in the places of the `lost` ones."""
    values, first = earlier.arrays[name].read(start, stop).copy(), first_row + start
    if len(places := lost.mask.rows(first, first_row + stop) - first):
        own = (before := lost.before(first)), before + len(places)
        # The update meets the new rows again, and would have them twice.
        is_new = found["indices"].read(*own) >= earlier.training_rows
        without = np.where(is_new, gap_of(found[name].dtype), found[name].read(*own))
        values[places] = np.take_along_axis(without, np.argsort(is_new, axis=1, kind="stable"), axis=1)
    return values
