"""A cube's pixels come in the order of `reshape`, and each chunk is decoded once, whatever the memory."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tileknn.storage.readers.arrays import pixels
from tileknn.storage.readers.arrays.chunked import ChunkedArray
from tileknn.storage.readers.arrays.pixels import Pixels


class Counted(ChunkedArray):
    def __init__(self, values, chunks):
        self.values, self.chunks, self.overhead, self.decoded = values, tuple(chunks), 0, Counter()
        self.name, self.shape, self.dtype = "the cube", values.shape, values.dtype

    def read(self, box):
        sides = zip(box, self.chunks, strict=True)
        self.decoded.update(itertools.product(*(range(at.start // n, -(-at.stop // n)) for at, n in sides)))
        return self.values[box].copy()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_any_axes_chunks_and_memory(data):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=2, max_size=4))
    chunks = [data.draw(st.integers(1, length + 1)) for length in shape]
    names, features = list("abcd"[: len(shape)]), data.draw(st.integers(0, len(shape) - 1))
    stored = Counted(np.arange(np.prod(shape), dtype=np.int32).reshape(shape), chunks)
    order = data.draw(st.permutations([at for at in range(len(shape)) if at != features]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "_PIECE_BYTES", data.draw(st.sampled_from([4, 40, 4000])))
        rows = Pixels(stored, names, {names[at]: shape[at] for at in order}, names[features])
        read = np.concatenate(
            list(rows.batches(rows.least_memory + data.draw(st.sampled_from([0, 90, 900]))))
        )
    assert np.array_equal(read, stored.values.transpose(*order, features).reshape(-1, shape[features]))
    assert set(stored.decoded.values()) == {1}


def test_a_layer_is_repeated_along_the_axes_that_it_lacks():
    layer = np.arange(12).reshape(4, 3)
    rows = Pixels(Counted(layer, (2, 2)), ["x", "y"], {"y": 3, "time": 2, "x": 4})
    assert np.array_equal(rows.whole(), np.broadcast_to(layer.T[:, None], (3, 2, 4)).ravel())


@pytest.mark.parametrize("chunks", [(6, 1, 128, 128), (1, 1, 512, 512), (1, 4, 64, 512), (1, 1, 1, 1)])
def test_memory(chunks):
    stored = Counted(np.zeros((6, 4, 512, 512), np.float32), chunks)
    stored.read = lambda box: stored.values[box].copy()
    rows = Pixels(stored, ["time", "band", "y", "x"], {"time": 6, "y": 512, "x": 512}, "band")
    tracemalloc.start()
    try:
        count = sum(map(len, rows.batches(rows.least_memory)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 6 * 512 * 512 and peak <= rows.least_memory < stored.values.nbytes / 5
