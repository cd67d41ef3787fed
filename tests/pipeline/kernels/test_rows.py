"""float16 is converted and screened by its bits."""

import numpy as np
import pytest

import tileknn
from tileknn.errors import InputError
from tileknn.pipeline.kernels.rows import contiguous


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_float16_is_widened_as_numpy_does_it(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 64)
    with np.errstate(invalid="ignore"):
        found, expected = contiguous(halves, np.dtype(dtype)), halves.astype(dtype)
    np.testing.assert_array_equal(found, expected)
    assert np.array_equal(np.signbit(found), np.signbit(halves))


@pytest.mark.parametrize("others", [1, -1, 65504, -65504])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, -np.nan])
def test_a_float16_that_is_not_finite_is_found_among_values_of_either_sign(others, bad):
    rows = np.full((5, 3), others, np.float16)
    assert not tileknn.search(rows, k=2).distances.any()
    rows[3, 1] = bad
    with pytest.raises(InputError, match="row 3"):
        tileknn.search(rows, k=2)
