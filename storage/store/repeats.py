"""Whether rows are in a dataset already, or its ids repeat, found without holding the dataset in memory."""

from collections.abc import Iterable
from itertools import starmap
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from tileknn.storage.rows import Array, ranges
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix, held_values
from tileknn.storage.store.dataset import DELETED, Dataset

_PIECE_BYTES = 2**22
_END_ROWS = 2**18  # So many are compared at each end of a file.
_KEY = np.dtype(np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class RepeatedRows(NamedTuple):
    """How many of a file's rows a dataset has already. Of a long file, only the two ends are compared."""

    rows: int  # Those that equal one of the dataset's.
    is_whole: bool  # Whether it has several, and they all lie there in order.


def row_keys(features: Matrix) -> Array:
    """A 64-bit hash of each row's values, whatever their type, and whether or not they are sparse."""
    keys = np.empty(len(features), _KEY)
    step = max(1, len(features) * _PIECE_BYTES // (32 * max(1, held_values(features).size)))
    for start, stop in ranges(0, len(features), step):
        rows = SparseMatrix.of(features[start:stop])
        bits = rows.values.astype(np.float64).view(_KEY) + (rows.columns.astype(_KEY) + 1) * _ODD
        for _ in range(3):
            bits ^= bits >> np.uint64(32)
            bits *= _ODD
        keys[start:stop] = np.diff(np.concatenate([np.zeros(1, _KEY), bits.cumsum()])[rows.starts])
    return keys


class RowKeys:
    """The hashes of some of a dataset's rows, held in a temporary file."""

    def __init__(self, keys: Iterable[Array], file: BinaryIO) -> None:
        file.writelines(piece.tobytes() for piece in keys)
        self._file, self._rows = file, file.tell() // _KEY.itemsize

    def overlap(self, others: Iterable[Array]) -> RepeatedRows:
        """Compare the hashes of a file's rows with these."""
        head = tail = np.empty(0, _KEY)
        for keys in others:
            room = _END_ROWS - len(head)
            head, tail = np.append(head, keys[:room]), np.append(tail, keys[room:])[-_END_ROWS:]
        ends = np.append(head, tail)
        distinct, counts = np.unique(ends, return_counts=True)
        is_there, missing = np.zeros(len(distinct), bool), {head.tobytes(), tail.tobytes()}
        for start in range(0, self._rows if len(ends) else 0, _END_ROWS):
            self._file.seek(start * _KEY.itemsize)
            piece = self._file.read(2 * _END_ROWS * _KEY.itemsize)  # So that no end falls between two.
            missing = {end for end in missing if end not in piece}
            keys = np.frombuffer(piece, _KEY)[:_END_ROWS]
            places = np.minimum(np.searchsorted(distinct, keys), len(distinct) - 1)
            is_there[places[distinct[places] == keys]] = True
        return RepeatedRows(int(counts[is_there].sum()), len(ends) > 1 and not missing)


def has_repeats(dataset: Dataset, memory: int) -> bool:
    """Whether two rows have the same id. The ids are read once for each `memory` bytes of their hashes."""

    def hashes(start: int, stop: int) -> Array:
        ids = dataset.columns["id"].read(start, stop)[dataset.status_codes(start, stop) != DELETED]
        return _hashes(ids[ids != ""] if ids.dtype.hasobject else ids)

    rounds = max(1, -(-3 * _KEY.itemsize * len(dataset) // memory))
    for share in range(rounds):
        every = starmap(hashes, ranges(0, len(dataset), max(2**16, dataset.columns["id"].chunk_rows)))
        held = np.sort(
            np.concatenate([np.empty(0, np.int64), *(one[one % rounds == share] for one in every)])
        )
        if (held[1:] == held[:-1]).any():
            return True
    return False


def _hashes(ids: Array) -> Array:
    if ids.dtype.hasobject:
        ids = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, ids.tolist())), _KEY, len(ids))
    mixed = ids.astype(_KEY) * _ODD
    return np.asarray(mixed ^ (mixed >> np.uint64(32))).view(np.int64)
