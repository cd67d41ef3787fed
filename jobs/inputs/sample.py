"""A seeded sample of a source's rows, drawn in one pass."""

from collections.abc import Collection, Iterable

import numpy as np

from tileknn.pipeline.scrambling import scramble
from tileknn.storage.readers.source import Batch
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import stack


def draw_rows(batches: Iterable[Batch], size: int, roles: Collection[str]) -> Batch | None:
    """So many usable rows, in order, with these roles. None if there are no rows.

    Each row's lot follows from its position alone, so the sample depends on no format or batch size.
    """
    held, lots, start, highest = list[Batch](), list[Array](), 0, np.uint64(2**64 - 1)
    for batch in batches:
        own = scramble(start + np.arange(batch.rows), 0)
        is_drawn = (own <= highest) & batch.good_rows()
        held.append(_picked([batch], is_drawn, roles))
        lots.append(own[is_drawn])
        start += batch.rows
        if len(every := np.concatenate(lots)) > size:
            highest = np.partition(every, size - 1)[size - 1]
            held, lots = [_picked(held, every <= highest, roles)], [every[every <= highest]]
    return _picked(held, np.ones(sum(map(len, lots)), bool), roles) if held else None


def _picked(batches: list[Batch], marked: Array, roles: Collection[str]) -> Batch:
    features = [batch.features for batch in batches if batch.features is not None]
    columns = {role: np.concatenate([batch.columns[role] for batch in batches])[marked] for role in roles}
    return Batch((features[0] if len(features) == 1 else stack(features))[marked], columns)
