"""Notice when only one of two sets of embeddings was quantized: it holds bytes, the other small floats."""

import numpy as np

from tileknn.storage.layout import Layout
from tileknn.storage.sparse_matrix import held_values
from tileknn.storage.sparse_rows import FeatureRows

_SAMPLED_VALUES = 2**16
_LEAST_RATIO = 8
_LEAST_WIDTH = 8  # In fewer features, a small batch may well have only small values.


def range_mismatch(
    known: Layout, known_rows: FeatureRows, new: Layout, new_rows: FeatureRows, first_new: int = 0
) -> str | None:
    """A clause that names the mistake, if the bytes are far larger than the floats. The new rows begin at
    `first_new`."""
    types = sorted([known.dtype, new.dtype], key=lambda dtype: dtype.itemsize)
    if types[0].itemsize > 1 or types[1].kind != "f" or known.categories or known.width < _LEAST_WIDTH:
        return None
    before, now = _largest(known_rows, 0), _largest(new_rows, first_new)
    bytes_reach, floats_reach = (before, now) if known.dtype.itemsize == 1 else (now, before)
    if not 0 < _LEAST_RATIO * floats_reach <= bytes_reach:
        return None
    return (
        f"holds {new.dtype} values of up to {now:.3g}, but the rows that it must match hold {known.dtype} "
        f"values of up to {before:.3g}. Only one side seems to be quantized. Convert both alike"
    )


def _largest(rows: FeatureRows, start: int) -> float:
    stop = min(rows.shape[0], start + max(1, _SAMPLED_VALUES // rows.shape[1]))
    values = held_values(rows.read(start, stop)).astype(np.float64) if stop > start else np.empty(0)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
