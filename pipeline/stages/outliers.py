"""What the local outlier factor needs beyond the neighbors: each row's k-distance, and its reach.

A row's k-distance is the distance to the last of its k neighbors. Its reach is the mean, over its neighbors,
of the distance to each or that neighbor's k-distance, whichever is larger: the inverse of its density. Its
factor is the mean of its reach over each neighbor's. Both are columns on disk, looked up as labels are.

A row with k copies has the k-distance 0, which would make it infinitely dense and all rows near it outliers.
It gets the median of the other rows' k-distances instead, and so counts as being of the usual density.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.answer import Answering, BlockReader, stored_neighbors
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.answers import mean_distance
from tileknn.pipeline.predict.result_rows import REACH
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Answered, Sink, neighbor_columns, plain_lists, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.view import Mask, View
from tileknn.storage.rows import Array, ComputedRows, Rows, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.result_columns import FLOAT
from tileknn.storage.workspace.folder import Folder

K_DISTANCE = "k_distance"
_LEAST_REACH = 1e-10  # As in scikit-learn.
_SAME = 1e-20  # Rows that are no farther apart are copies. Under cosine, parallel rows need not be at 0.
_DROPPED_BITS = 48  # The median is found among the k-distances cut to their first five significant bits.
_COLUMN_CHUNK_ROWS = 2**17


def lists_sink(question: Question) -> Sink:
    """The sink that stores the neighbors as they are, and counts the k-distances of those that may be one."""
    columns = neighbor_columns(k := question.k or 0) | {K_DISTANCE: ((), FLOAT)}
    return Sink(columns, _chunk_rows(question), 64 * k, bind(_lists, question))


def _chunk_rows(question: Question) -> int:
    return result_chunk_rows(len(question), question.queries.stored_row_values, 64 * question.list_length)


def _lists(question: Question, found: Neighbors) -> tuple[dict[str, Array], Tally]:
    usable, last = found.status == 0, found.distances[:, -1]
    arrays = plain_lists(found)[0] | {K_DISTANCE: with_gaps(last, usable, np.nan)}
    return arrays, _count(last, found.rows[usable], question.training.mask) if question.exclude_self else {}


def _count(k_distances: Array, rows: Array, mask: Mask | None) -> Tally:
    counted = k_distances if mask is None else k_distances[mask.holds(take(mask.folds, rows))]
    apart = counted[counted > _SAME]
    by_size = np.bincount(apart.view(np.int64) >> _DROPPED_BITS, minlength=2 ** (63 - _DROPPED_BITS))
    return {"k_distances": by_size, "copied": np.array([len(counted) - len(apart)])}


def _median(by_size: Array) -> float:
    """The lower median of the counted k-distances, or 0 if there are none."""
    size = np.searchsorted(np.cumsum(by_size), (by_size.sum() + 1) // 2)
    return float(np.int64(size << _DROPPED_BITS).view(np.float64))


def k_distances(engine: Engine, lists: Answered, folder: Folder) -> Rows:
    """The training rows' k-distances, from the lists of each among the others."""
    usual, found = _median(lists.tally["k_distances"]), lists.arrays[K_DISTANCE]
    return _as_column(engine, found, folder, bind(_unless_copied, usual, found))


def _unless_copied(usual: float, found: Rows, start: int, stop: int) -> Array:
    distances = found.read(start, stop)
    return np.where(distances <= _SAME, usual, distances)


def reaching(question: Question, k_distance: Rows | None = None) -> Answering:
    """The answer stage that gives each query its reach. Without `k_distance`, it serves only a plan."""
    question = replace(question, training=with_column(question.training, K_DISTANCE, k_distance))
    consume = bind(_reach, question.training.dataset)
    sink = Sink({REACH: ((), FLOAT)}, _chunk_rows(question), 96 * question.list_length, consume, [K_DISTANCE])
    return Answering(question, sink)


def _reach(training: Dataset, found: Neighbors) -> tuple[dict[str, Array], Tally]:
    reach = mean_distance(np.maximum(found.distances, found.values_in(training, K_DISTANCE))) + _LEAST_REACH
    return {REACH: with_gaps(reach, found.status == 0, np.nan)}, {}


def reaches(engine: Engine, question: Question, lists: Answered, k_distance: Rows, folder: Folder) -> Rows:
    """Each query's reach, from its list and the training rows' k-distances."""
    found = reader(question, lists.arrays)
    arrays, _ = reaching(question, k_distance).run(engine, found, folder, folder, title="measuring")
    return _as_column(engine, arrays[REACH], folder / "column", arrays[REACH].read)


def reader(question: Question, lists: Mapping[str, Rows]) -> BlockReader:
    """A function that reads a block's neighbors from the stored lists."""
    return bind(stored_neighbors, question, lists["indices"], lists["distances"])


def with_column(view: View, role: str, column: Rows | None) -> View:
    """The view with one more column. For a plan, None stands for one that is yet to be written."""
    rows = len(view.dataset)
    column = column or ComputedRows((rows,), FLOAT, np.arange, _column_chunk_rows(rows))
    return replace(view, dataset=replace(view.dataset, columns={**view.dataset.columns, role: column}))


def _column_chunk_rows(rows: int) -> int:
    return max(1, min(rows, _COLUMN_CHUNK_ROWS))


def _as_column(engine: Engine, values: Rows, folder: Folder, read: Callable[[int, int], Array]) -> Rows:
    """Copy what is `read` of the values into large chunks, since each block looks up rows in all of them."""
    rows = values.shape[0]
    column = folder.array("values", (rows,), FLOAT, _column_chunk_rows(rows))
    engine.fill(column, read, 32 * column.chunk_rows + values.read_overhead)
    return column
