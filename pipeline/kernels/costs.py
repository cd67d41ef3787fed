"""What a scan costs in memory and time, for the planner. Light to import: no Numba."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tileknn.pipeline.kernels.metric import Metric

# 127^2 times this still fits in an int32.
MOST_FILTERED_FEATURES = 2**17
PROJECTED_FEATURES = range(48, 4097)
MOST_TREE_FEATURES = 10
# A filter takes at most this many rows at once, and encodes them in chunks of about this many values.
PIECE_ROWS = 2**16
CHUNK_VALUES = 2**18
# In the sample to which a projection is fitted.
SAMPLE_VALUES = 2**20


@dataclass(frozen=True)
class Costs:
    query_row_bytes: int
    train_row_bytes: int
    fixed_bytes: int
    slab_rows: int
    pair_seconds: float
    split_training: bool


def queue_length(k: int) -> int:
    """Sorting a queue costs its length a row, and merging it costs k over its length. A small k needs none."""
    return 0 if k <= 32 else 8 * round(k**0.5 / 5)


def working_dtype(query_dtype: DTypeLike, train_dtype: DTypeLike) -> np.dtype[Any]:
    """The narrowest of the kernels' three dtypes that holds both exactly."""
    for dtype in (np.uint8, np.float32):
        if np.can_cast(query_dtype, dtype) and np.can_cast(train_dtype, dtype):
            return np.dtype(dtype)
    return np.dtype(np.float64)


def costs(features: int, query_dtype: DTypeLike, train_dtype: DTypeLike, metric: Metric, k: int) -> Costs:
    size = working_dtype(query_dtype, train_dtype).itemsize
    return Costs(
        query_row_bytes=(size + 8) * features + 32 * k + 128,
        train_row_bytes=(size + 8) * features + 128,
        fixed_bytes=16 * 2**20,
        slab_rows=2**20 if features <= MOST_TREE_FEATURES else min(max(64, 2**22 // features), PIECE_ROWS),
        pair_seconds=2e-10 + features * 3e-12,
        split_training=features <= 6,
    )
