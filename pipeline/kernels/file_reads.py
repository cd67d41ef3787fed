"""Many small reads of a file in one call. Python would take the GIL back after each, and threads that all do
so spend longer on handing it over than on reading."""

import os

import numpy as np
from numba.types import int32, int64
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, bare_kernel, operation
from tileknn.pipeline.kernels.codegen.simd import INT64, ArrayArgument, Builder, Value, call
from tileknn.pipeline.kernels.rows import Integers


@operation(int64, int32, ARRAY, int64, int64, int64)
def _pread(
    builder: Builder, file: Value, target: ArrayArgument, start: Value, length: Value, offset: Value
) -> Value:
    return call(builder, "pread", INT64, file, target.row(start), length, offset)


@bare_kernel
def _read_stretches(file: int, offsets: Integers, target: NDArray[np.uint8], edges: Integers) -> bool:
    for stretch in range(len(offsets)):
        length = edges[stretch + 1] - edges[stretch]
        if _pread(file, target, edges[stretch], length, offsets[stretch]) != length:
            return False
    return True


# A `StretchReader`, where the system has the call.
read_stretches = _read_stretches if hasattr(os, "pread") else None
