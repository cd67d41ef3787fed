"""Which rows get codes, and what those take in disk and memory. Light to import: no Numba."""

from dataclasses import replace

import numpy as np

from tileknn.pipeline.kernels.costs import (
    FEWEST_PROJECTED_QUERIES,
    FITTED_VALUES,
    PROJECTED_WIDTHS,
    code_record_bytes,
    fits_projection,
    waiting_places,
)
from tileknn.pipeline.kernels.metric import L2
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sizes import Work
from tileknn.pipeline.view import View
from tileknn.storage.rows import MemoryRows, power_of_two_below
from tileknn.storage.sparse_rows import feature_row_bytes
from tileknn.storage.store.chunks import REQUEST_BYTES, chunk_rows_for
from tileknn.storage.store.group import PinnedRows

FEWEST_CODED_VALUES = 2**22  # Fewer are read in a moment.
CODED_WIDTHS = range(48, 2**14 + 1)
CHECK_BYTES = 8
READS_AHEAD = 2  # Chunks of codes, where they have to be waited for.
_PAIR_BYTES = 96  # Of a pair that waits, with all that sorting it takes.
MOST_USUAL_K = 128  # With more neighbors, a large batch needs the floats of most rows.
_CHUNKS_A_BLOCK = 4
_MOST_SAMPLED_ROWS, _SLAB_VALUES = 2**13, 2**19


def may_keep_codes(training: View) -> bool:
    """Whether the rows' metric has the bounds that codes need, and the codes would spare much reading."""
    bound, dataset, width = training.metric.definition.filter_bound, training.dataset, training.width
    if bound is None or bound.norm != L2 or bound.distance is None or dataset.layout.is_sparse:
        return False
    is_large = width in CODED_WIDTHS and len(dataset) * width >= FEWEST_CODED_VALUES
    return is_large and 2 * width <= feature_row_bytes(dataset.features)


def widest_projection(training: View) -> int:
    """The most components that the rows may be projected to, or 0."""
    bound, width = training.metric.definition.filter_bound, training.width
    fitting = [one for one in PROJECTED_WIDTHS if one <= width // 2]
    return fitting[-1] if bound is not None and fits_projection(width, bound) else 0


def chunk_rows(training: View) -> int:
    return min(
        len(training.dataset), chunk_rows_for((code_record_bytes(training.width),), np.dtype(np.uint8))
    )


def block_rows(training: View) -> int:
    """The rows whose codes one task makes, and whose check words share a chunk."""
    return min(len(training.dataset), _CHUNKS_A_BLOCK * chunk_rows(training))


def slab_rows(training: View) -> int:
    """The rows that such a task holds as floats."""
    return power_of_two_below(_SLAB_VALUES // max(training.width, training.stored_row_values))


def sample_rows(training: View) -> int:
    """The rows of the sample to which the centering is fitted."""
    return min(_MOST_SAMPLED_ROWS, 2 * FITTED_VALUES // training.width)


def _row_bytes(training: View) -> int:
    projected = widest_projection(training)
    return code_record_bytes(training.width) + (projected and code_record_bytes(projected)) + CHECK_BYTES


def code_bytes(training: View) -> int:
    """The most that codes add to a model. Its last chunks are written whole."""
    step, projected = block_rows(training), widest_projection(training)
    rows = -(-len(training.dataset) // step) * step
    return rows * _row_bytes(training) + training.width * (8 + 4 * projected)


def coding_bytes(training: View) -> int:
    """The memory of a task that fits the centering or makes codes."""
    making = (block_rows(training) + chunk_rows(training)) * _row_bytes(training)
    making += slab_rows(training) * (training.row_bytes + 32 * training.width)
    return max(making, 36 * 2 * FITTED_VALUES) + training.fixed_bytes


def query_bytes(k: int) -> int:
    """The memory of the pairs that may wait for their floats, for each query."""
    return _PAIR_BYTES * (waiting_places(1, k) - waiting_places(0, k))


def _fetched_rows(question: Question) -> int:
    return 2 * len(question) * question.list_length


def do_codes_pay(question: Question) -> bool:
    """Whether the model has codes, and they spare this question time."""
    if not (codes := question.indexes.codes) or question.among == "same_group":
        return False
    dataset, fetched = question.training.dataset, _fetched_rows(question)
    if isinstance(rows := codes["rows"], PinnedRows) and not rows.opened.location.is_local:
        return fetched * REQUEST_BYTES < 2 * dataset.feature_bytes  # Or the requests would cover them all.
    return question.list_length <= MOST_USUAL_K or 4 * fetched < len(dataset)


def are_worth_making(question: Question) -> bool:
    """Whether codes that are made now would spare small blocks time. Lone rows must be quick to fetch."""
    features = question.training.dataset.features
    is_near = (
        features.opened.location.is_local
        if isinstance(features, PinnedRows)
        else isinstance(features, MemoryRows)
    )
    return is_near and may_keep_codes(question.training) and question.list_length <= MOST_USUAL_K


def code_work(question: Question, work: Work) -> Work:
    """The work of a search through the model's codes, given that of a scan of all rows, to which any task
    may have to turn."""
    codes, k, training = question.indexes.codes, question.list_length, question.training
    if codes:
        step, projected = codes["rows"].chunk_rows, codes["projected"].shape[1] if "projected" in codes else 0
    else:  # They are yet to be made.
        step, projected = chunk_rows(training), code_record_bytes(widest_projection(training))
    row_bytes = code_record_bytes(training.width) + projected * (len(question) >= FEWEST_PROJECTED_QUERIES)
    fetched_share = min(1, _fetched_rows(question) / work.training_rows)
    # Chunks that are read ahead, the one in use and the last, and copies that are narrowed or widened.
    chunks = (READS_AHEAD + 6) * step * (row_bytes + 64)
    return replace(
        work,
        training_chunk_rows=step,
        query_bytes=work.query_bytes + query_bytes(k),
        fixed_bytes=work.fixed_bytes + chunks + _PAIR_BYTES * waiting_places(0, k),
        stored_row_bytes=row_bytes + int(fetched_share * work.stored_row_bytes),
    )
