"""Neighbors without ids: ground truth as `.ivecs` or `.ibin`, and the graph as a SciPy CSR matrix."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from tileknn.errors import InputError
from tileknn.storage.rows import Array, Rows, slices
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import is_flat, list_entries, list_lengths

_INT32_MAX = 2**31 - 1
_MOST_VALUES = 2**20  # That are read at once.
NO_FLAT_IVECS = (
    "A .ivecs file needs lists of one length, which `--radius` does not give. Write .ibin or .npz."
)


def _step(memory: int) -> int:
    return min(_MOST_VALUES, memory // 16 // 8)


def _slices(array: Rows, memory: int) -> Iterator[Array]:
    return slices(array, max(1, _step(memory) // math.prod(array.shape[1:])))


def _require_int32(largest: int, what: str, suffix: str) -> None:
    if largest > _INT32_MAX:
        raise InputError(
            f"{what} {largest:,} is beyond what {suffix} can hold ({_INT32_MAX:,}). Write .parquet or .npz."
        )


def write_ivecs(result: ResultStore, stream: BinaryIO, memory: int) -> None:
    """Writes each row as k and then k positions, in little-endian int32; -1 stands for no neighbor."""
    if is_flat(result):
        raise InputError(NO_FLAT_IVECS)
    for indices in _slices(result.arrays["indices"], memory):
        _require_int32(indices.max(), "Training row", ".ivecs")
        stream.write(np.insert(indices.astype("<i4"), 0, indices.shape[1], axis=1).tobytes())


def write_ibin(result: ResultStore, stream: BinaryIO, memory: int) -> None:
    """Writes ground truth as big-ann-benchmarks reads it: the queries and k, all positions, all distances.
    For a radius, the number of pairs stands for k, and the lists' lengths follow it."""
    indices, rows = result.arrays["indices"], result.arrays["status"].shape[0]
    _require_int32(max(rows, indices.shape[-1]), "A count of", ".ibin")
    stream.write(np.array([rows, indices.shape[-1]], "<i4").tobytes())
    for lengths in list_lengths(result, _step(memory)) if is_flat(result) else ():
        stream.write(lengths.astype("<i4").tobytes())
    for some in _slices(indices, memory):
        _require_int32(some.max(), "Training row", ".ibin")
        stream.write(some.astype("<i4").tobytes())
    for some in _slices(result.arrays["distances"], memory):
        with np.errstate(over="ignore", under="ignore"):
            stream.write(some.astype("<f4").tobytes())


def check_has_lists(result: ResultStore, remedy: str) -> None:
    if "indices" not in result.arrays:
        raise InputError(f"A result of {result.kind} has no lists of neighbors. {remedy}")


def _row_ends(result: ResultStore, step: int) -> Iterator[Array]:
    """The `indptr` of the graph, in pieces."""
    yield (ends := np.zeros(1, np.int64))
    for lengths in list_lengths(result, step):
        yield (ends := ends[-1] + np.cumsum(lengths))


def as_csr(result: ResultStore) -> Any:
    """The matrix that `write_csr` writes, in memory."""
    from scipy.sparse import csr_matrix

    check_has_lists(result, "For a graph, use search.")
    ends = np.concatenate(list(_row_ends(result, _MOST_VALUES)))
    entries = (
        np.concatenate([np.empty(0, result.arrays[name].dtype), *list_entries(result, name, _MOST_VALUES)])
        for name in ("distances", "indices")
    )
    return csr_matrix((*entries, ends), shape=(len(ends) - 1, result.manifest.training_rows))


def write_csr(result: ResultStore, stream: BinaryIO, memory: int) -> None:
    """Writes what `scipy.sparse.save_npz` does, without the matrix in memory. Each row's entries stay
    nearest first, which is how scikit-learn wants a precomputed graph."""
    shape, step = np.array([result.arrays["status"].shape[0], result.manifest.training_rows]), _step(memory)
    edges = sum(int(lengths.sum()) for lengths in list_lengths(result, step))
    index_type = "<i4" if max(edges, *shape) <= _INT32_MAX else "<i8"

    # Without `seek`, with which zipfile would write other bytes to a file than to a pipe.
    forward: Any = SimpleNamespace(write=stream.write, flush=lambda: None)
    with zipfile.ZipFile(forward, "w") as archive:

        def add(name: str, dtype: DTypeLike, shape: tuple[int, ...], parts: Iterable[Array]) -> None:
            # A bare ZipInfo has a fixed date.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for part in parts:
                    member.write(part.astype(dtype, copy=False).tobytes())

        add("format", "S3", (), [np.array(b"csr")])
        add("shape", "<i8", (2,), [shape])
        add("indptr", index_type, (int(shape[0]) + 1,), _row_ends(result, step))
        add("indices", index_type, (edges,), list_entries(result, "indices", step))
        add("data", "<f8", (edges,), list_entries(result, "distances", step))
