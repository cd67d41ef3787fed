"""What it takes to shuffle a view's rows, from its shapes alone. Light to import: no Arrow."""

from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.shuffle.costs import PAIR_BYTES, SIZES
from tileknn.pipeline.view import View
from tileknn.storage.rows import power_of_two_below, ranges
from tileknn.storage.sparse_rows import nonzeros_of, sparse_row_bytes
from tileknn.storage.workspace.checkpoints import Range

BESIDE_BYTES = 48  # The most that travels with a row: its key, number, rank, group and length.
_MOST_BUCKET_ROWS, _MOST_TASK_ROWS = 2**17, 2**18
_PIECES_HELD = 6  # As read, joined, compared, and as decisions on their way out.


def _record_bytes(view: View) -> int:
    if not view.sparse:
        return BESIDE_BYTES + view.searched_row_bytes
    return BESIDE_BYTES + sparse_row_bytes(round(nonzeros_of(view.dataset.features).mean), view.dtype)


def bucket_rows(view: View) -> int:
    """The rows that a bucket is meant to have."""
    return max(1, min(SIZES.piece_bytes // (2 * _record_bytes(view)), _MOST_BUCKET_ROWS))


def bucket_count(view: View) -> int:
    return max(1, -(-len(view.dataset) // bucket_rows(view)))


def slab_rows(view: View) -> int:
    """The rows that are read, or compared, at a time. Each may be copied a few times in float64."""
    return power_of_two_below(SIZES.piece_bytes // (view.row_bytes + 32 * view.row_values))


def stretches(view: View) -> list[Range]:
    """The rows that each task puts into the shuffle: a few pieces' worth, in whole chunks."""
    step = power_of_two_below(min(4 * SIZES.piece_bytes // _record_bytes(view), _MOST_TASK_ROWS))
    chunk_rows = view.dataset.features.chunk_rows
    return [Range(*one) for one in ranges(0, len(view.dataset), -(-step // chunk_rows) * chunk_rows)]


def shuffling_bytes(view: View) -> int:
    """The memory of a task that shuffles the rows, or works on a bucket of them."""
    piece = min(SIZES.piece_bytes, 2 * len(view.dataset) * _record_bytes(view))
    longest = nonzeros_of(view.dataset.features).longest if view.sparse else view.width
    return _PIECES_HELD * piece + 256 * longest + view.fixed_bytes + column_bytes(view.dataset)


def shuffled_bytes(view: View) -> int:
    """The disk that the shuffled rows take, with the decisions if all are duplicates."""
    has_ranks, rows = "prefer" in view.dataset.columns, len(view.dataset)
    absent = 16 * (not has_ranks) + 8 * (view.groups is None) + 8 * (not view.sparse)
    shuffled = rows * (_record_bytes(view) - absent) * SIZES.passes(bucket_count(view))
    return shuffled + SIZES.disk_bytes(rows * PAIR_BYTES)
