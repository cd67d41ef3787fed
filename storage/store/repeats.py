"""Whether rows or ids are in a dataset already, found without holding the dataset in memory."""

from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from tileknn.storage.rows import Array, Rows, ranges, slices
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix, held_values

_PIECE_BYTES = 2**22
_END_ROWS = 2**18  # So many are compared at each end of a file.
_KEY = np.dtype(np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_EXAMPLES = 5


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


def repeated_ids(earlier: Rows, grown: Rows, most_held: int) -> tuple[int, list[Any]]:
    """How many of the ids that `grown` has beyond `earlier` are in `earlier`, and the first few.

    `earlier` is read once for each `most_held` new ids.
    """
    count, examples, rows = 0, list[Any](), earlier.shape[0]
    for start, stop in ranges(rows, grown.shape[0], most_held):
        new = grown.read(start, stop).tolist()
        absent = set(new) - {""}
        for first, last in ranges(0, rows, earlier.chunk_rows):
            absent.difference_update(earlier.read(first, last).tolist())
        repeated = [name for name in new if name != "" and name not in absent]
        count, examples = count + len(repeated), [*examples, *repeated[:_EXAMPLES]]
    return count, examples[:_EXAMPLES]


def has_repeats(ids: Rows, memory: int) -> bool:
    """Whether two rows have the same id. The ids are read once for each `memory` bytes of their hashes."""
    rounds = max(1, -(-3 * _KEY.itemsize * ids.shape[0] // memory))
    for share in range(rounds):
        hashes = (_hashes(some[some != ""] if some.dtype.hasobject else some) for some in slices(ids, 2**16))
        held = np.sort(
            np.concatenate([np.empty(0, np.int64), *(one[one % rounds == share] for one in hashes)])
        )
        if (held[1:] == held[:-1]).any():
            return True
    return False


def _hashes(ids: Array) -> Array:
    if ids.dtype.hasobject:
        ids = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, ids.tolist())), _KEY, len(ids))
    mixed = ids.astype(_KEY) * _ODD
    return np.asarray(mixed ^ (mixed >> np.uint64(32))).view(np.int64)
