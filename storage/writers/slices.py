"""An array in slices of any size, with each of its chunks read once."""

from collections.abc import Iterator

import numpy as np

from tileknn.storage.rows import Array, Rows, ranges


def slices(array: Rows, step: int) -> Iterator[Array]:
    rows = array.shape[0]
    held, held_stop = np.empty((0, *array.shape[1:]), array.dtype), 0
    for start, stop in ranges(0, rows, step):
        if stop > held_stop:
            chunk_stop = min(rows, stop + -stop % array.chunk_rows)
            fresh = array.read(held_stop, chunk_stop)
            held, held_stop = np.concatenate([held, fresh]) if len(held) else fresh, chunk_stop
        yield held[: stop - start]
        held = held[stop - start :]
