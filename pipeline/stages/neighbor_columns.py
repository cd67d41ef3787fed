"""The stage that copies columns of the training rows to the places where a result has them as neighbors."""

import math
from collections.abc import Mapping, Sequence
from functools import partial as bind

import numpy as np

from tileknn.pipeline.answer import Answering
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Sink
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows
from tileknn.storage.store.chunks import TEXT, TEXT_BYTES, chunk_rows_for
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder


def copying(training: View, roles: Sequence[str], shape: tuple[int, ...]) -> Answering:
    """The answer stage for neighbors of this shape, which is flat or has a list for each query."""
    (rows, *lists), dataset = shape, training.dataset
    k = math.prod(lists)
    chunk_rows = max(1, min(rows, chunk_rows_for((), TEXT) // k))
    row_bytes = 3 * k * len(roles) * (TEXT_BYTES + dataset.longest_text)
    columns = dict.fromkeys(roles, (tuple(lists), TEXT))
    sink = Sink(columns, chunk_rows, row_bytes, bind(_values, dataset, roles, tuple(lists)), roles)
    return Answering(Question(training, Consecutive(0, rows), training, k), sink)


def copy_to_neighbors(
    engine: Engine, training: View, roles: Sequence[str], indices: Rows, folder: Folder
) -> Mapping[str, Rows]:
    """The text of each role's column, in an array of the shape of `indices`."""
    return copying(training, roles, indices.shape).run(engine, bind(_lists, indices), folder, folder).arrays


def _lists(indices: Rows, block: Range) -> Neighbors:
    lists = indices.read(*block).reshape(block.rows, -1)
    return Neighbors(np.arange(*block), np.zeros(block.rows, np.uint8), np.zeros(lists.shape), lists)


def _values(
    dataset: Dataset, roles: Sequence[str], row_shape: tuple[int, ...], found: Neighbors
) -> tuple[dict[str, Array], Tally]:
    return {role: found.values_in(dataset, role).reshape(-1, *row_shape) for role in roles}, {}
