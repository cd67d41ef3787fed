"""Read results and datasets of any size a few megabytes at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tileknn.storage.rows import Array, ranges
from tileknn.storage.sparse_matrix import Matrix, dense, held_columns
from tileknn.storage.sparse_rows import (
    FeatureRows,
    SparseRows,
    feature_row_bytes,
    pieces_to_hold,
    take_features,
)
from tileknn.storage.store.group import ResultStore

_PIECE_BYTES = 2**23
_PIECE_ROWS = _COLUMNS_COUNTED = 2**16


def pieces(result: ResultStore, names: Sequence[str]) -> Iterator[dict[str, Array]]:
    """Reads those of the named arrays that the result has, a piece at a time, with each row's `position`."""
    arrays = {name: result.arrays[name] for name in names if name in result.arrays}
    widest = max([*arrays.values(), result.arrays["status"]], key=lambda one: math.prod(one.shape))
    most = min(_PIECE_ROWS, _PIECE_BYTES // (8 * math.prod(widest.shape[1:])))
    for start, stop in ranges(0, widest.shape[0], max(1, most // widest.chunk_rows) * widest.chunk_rows):
        piece = {name: array.read(start, stop) for name, array in arrays.items()}
        yield piece | {"position": np.arange(start, stop)}


def _some_at_a_time(features: FeatureRows, positions: Array) -> Iterator[tuple[Array, Matrix]]:
    """Reads the rows a few at a time, as they may be wide, each time with their places in `positions`."""
    order = np.argsort(positions)
    for start, stop in ranges(0, len(order), max(1, _PIECE_BYTES // feature_row_bytes(features))):
        places = order[start:stop]
        for part in pieces_to_hold(features, positions[places]):
            yield places[part], take_features(features, positions[places[part]])


def fetch(features: FeatureRows, positions: Array, columns: Array) -> Array:
    """Reads these columns of these rows, as float64."""
    found = np.empty((len(positions), len(columns)))
    for places, rows in _some_at_a_time(features, positions):
        found[places] = dense(rows.take(columns, axis=1))
    return found


def telling_columns(features: FeatureRows, positions: Array, usual: Array) -> Array:
    """The columns to show: `usual`, or for sparse rows as many of those that these rows have most often."""
    if not isinstance(features, SparseRows):
        return usual
    counts = Counter[int]()
    for _, rows in _some_at_a_time(features, positions):
        distinct, often = np.unique(held_columns(rows), return_counts=True)
        counts.update(dict(zip(distinct.tolist(), often.tolist(), strict=True)))
        counts = Counter(dict(counts.most_common(_COLUMNS_COUNTED)))
    return np.sort([column for column, _ in counts.most_common(len(usual))]) if counts else usual
