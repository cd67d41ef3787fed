"""Drops surplus copies of a row. No bound can tell them from the k-th, so they would pass every filter."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.rows import Integers, KernelRows, spaced

_SAMPLE_ROWS = 64
_COMMON = 4  # Copies in the sample.


def worth_searching(train: KernelRows, numbers: Integers, k: int, tag_mask: int) -> NDArray[np.bool_]:
    """Mark the rows to search: one with k earlier copies is in no top k. Only common rows are checked.

    Under tags the first 2k copies stay. Of those, a query may meet k unless it has their commonest tag, so
    the first k of other tags stay too.
    """
    values = train.values
    sample = spaced(len(values), _SAMPLE_ROWS)
    hashes = [hash(values[row].tobytes()) for row in sample]
    keep = np.ones(len(values), bool)
    for common, copies in Counter(hashes).items():
        if copies >= _COMMON:
            equal = (values == values[sample[hashes.index(common)]]).all(axis=1)
            places = np.flatnonzero(equal)
            places = places[np.argsort(numbers[places], kind="stable")]
            keep[places[k * (2 if tag_mask else 1) :]] = False
            if tag_mask:
                tags = numbers[places] & tag_mask
                keep[places[tags != np.bincount(tags[: 2 * k]).argmax()][:k]] = True
    return keep
