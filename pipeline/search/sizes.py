"""The sizes of a search's tasks follow from its shapes, the memory ceiling and the workers."""

import math
from dataclasses import dataclass

from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.kernels.costs import Costs, costs, sparse_costs
from tileknn.pipeline.search.question import Question
from tileknn.storage.rows import power_of_two_below
from tileknn.storage.sparse_rows import feature_row_bytes, nonzeros_of
from tileknn.storage.store.chunks import CHUNK_BYTES, TEXT, chunk_rows_for
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.checkpoints import record_bytes

_CLASS_BYTES = 500
_TASK_SECONDS = 3.0
# On a large cluster tasks last longer, so that they take no more than this share of the scheduler's time.
_SCHEDULER_LOAD = 0.4
_READ_SECONDS_PER_BYTE = 1e-9
# Threads and extra tasks cost about this much, so shorter work is not split.
SHORTEST_SECONDS = 0.002
# Enough queries to pay for reading and packing the training rows once more.
_AMPLE_BLOCK = 2048
# With this many training rows to a query, reading them twice costs more than a second track's loose start.
_LONG_SCAN = 100


@dataclass(frozen=True)
class Work:
    """The rows of a search, and the memory and the time that each of them takes."""

    queries: int
    training_rows: int
    chunk_rows: int  # Of the result. Blocks are made of whole chunks.
    training_chunk_rows: int
    query_bytes: int  # For each row of a block,
    training_bytes: int  # for each row of a slab,
    fixed_bytes: int  # and for a task as such.
    stored_row_bytes: int
    checkpoint_row_bytes: int
    costs: Costs
    # Where blocks skip most rows, workers share the queries, in blocks of up to this many.
    skipping_block_rows: int | None = None

    @property
    def least_slab_rows(self) -> int:
        return min(
            self.training_rows, power_of_two_below(min(self.costs.slab_rows, 2**22 // self.training_bytes))
        )

    @property
    def least_task_bytes(self) -> int:
        return self.task_bytes(self.chunk_rows, self.least_slab_rows)

    def task_bytes(self, block_rows: int, slab_rows: int) -> int:
        return self.fixed_bytes + block_rows * self.query_bytes + slab_rows * self.training_bytes

    def seconds(self, block_rows: int, training_rows: int) -> float:
        return training_rows * (
            block_rows * self.costs.pair_seconds + self.stored_row_bytes * _READ_SECONDS_PER_BYTE
        )


def column_bytes(*datasets: Dataset) -> int:
    """The bytes that a task needs for labels, ids and all else but the features."""
    # Labels, ids, statuses and fold numbers are read a chunk at a time.
    longest_text = max(dataset.longest_text for dataset in datasets)
    chunks = 2 * CHUNK_BYTES + 3 * chunk_rows_for((), TEXT) * longest_text
    # A class has a name, a rank, tallies and scores.
    classes = sum(dataset.class_count for dataset in datasets)
    return chunks + classes * (_CLASS_BYTES + 2 * longest_text)


def work_of(question: Question, chunk_rows: int, result_row_bytes: int) -> Work:
    """The work of letting every query meet every training row."""
    queries, training, k = question.queries, question.training, question.list_length
    features = training.dataset.features
    if training.sparse:
        asked = nonzeros_of(queries.dataset.features)
        kernel, gathered = sparse_costs(training.width, asked, nonzeros_of(features), training.metric, k), 0
    else:
        kernel = costs(training.width, queries.dtype, training.dtype, training.metric, k)
        gathered = queries.searched_row_bytes
    checkpoint_bytes = 3 * record_bytes(k)  # As read, as arrays, as written.
    scanning = gathered + kernel.query_row_bytes
    return Work(
        queries=len(question),
        training_rows=max(1, len(training.dataset)),
        chunk_rows=chunk_rows,
        training_chunk_rows=features.chunk_rows,
        query_bytes=checkpoint_bytes + max(scanning, result_row_bytes),
        training_bytes=max(training.row_bytes + kernel.train_row_bytes, queries.row_bytes),
        fixed_bytes=kernel.fixed_bytes
        + max(training.fixed_bytes, queries.fixed_bytes)
        + column_bytes(queries.dataset, training.dataset),
        stored_row_bytes=feature_row_bytes(features),
        checkpoint_row_bytes=0 if question.k is None else record_bytes(k),
        costs=kernel,
    )


def result_chunk_rows(queries: int, width: int, result_row_bytes: int) -> int:
    """The rows in a chunk of a result. They depend on the shapes alone, so every plan writes the same files.

    One chunk of queries must fit a small ceiling, and a small result needs several to share among workers.
    """
    fits = power_of_two_below(min(2**14, 2**23 // (4 * width + result_row_bytes)))
    return max(1, min(fits, queries, max(64, math.ceil(queries / 16))))


@dataclass(frozen=True)
class TaskSizes:
    """The sizes of a search's tasks, and how many run at once."""

    workers: int
    block_rows: int
    span_rows: int
    slab_rows: int
    peak_bytes: int
    blocks: int
    tasks: int  # Block × span scans.


def task_sizes(work: Work, capacity: Capacity, chosen: ChosenSizes, searches: int = 1) -> TaskSizes:
    """Size the tasks of a search, of which `searches` alike run side by side."""
    workers, task_bytes = capacity.share(work.least_task_bytes)
    seconds = searches * work.seconds(work.queries, work.training_rows)
    workers = math.ceil(min(workers, seconds / SHORTEST_SECONDS, capacity.useful_tasks(seconds)))
    spare = task_bytes - work.least_task_bytes
    slab_rows = _slab_rows(work, spare // (2 if work.costs.split_training else 3))
    most_rows = (task_bytes - work.task_bytes(0, slab_rows)) // work.query_bytes
    block_rows = _block_rows(work, most_rows, math.ceil(workers / searches), chosen.block_rows)
    slab_rows = _slab_rows(work, task_bytes - work.task_bytes(block_rows, work.least_slab_rows))
    task_seconds = max(_TASK_SECONDS, workers * capacity.dispatch_seconds / _SCHEDULER_LOAD)
    span_rows = chosen.span_rows or max(slab_rows, int(task_seconds / work.seconds(block_rows, 1)))
    blocks = math.ceil(work.queries / block_rows)
    spans = max(math.ceil(work.training_rows / span_rows), math.ceil(workers / max(1, searches * blocks)))
    peak_bytes = capacity.peak_bytes(workers, work.task_bytes(block_rows, slab_rows))
    return TaskSizes(max(1, workers), block_rows, span_rows, slab_rows, peak_bytes, blocks, blocks * spans)


def _slab_rows(work: Work, spare_bytes: int) -> int:
    rows = min(work.costs.slab_rows, work.least_slab_rows + spare_bytes // work.training_bytes)
    if rows >= work.training_rows:
        return work.training_rows
    return (
        rows - rows % work.training_chunk_rows
        if rows >= work.training_chunk_rows
        else power_of_two_below(rows)
    )


def _block_rows(work: Work, most_rows: int, workers: int, chosen: int | None) -> int:
    # A task scans at least one slab, and should still end in seconds.
    slab_seconds = min(work.training_rows, work.costs.slab_rows) * work.costs.pair_seconds
    largest = work.skipping_block_rows or work.costs.block_rows
    wanted = chosen or min(largest, int(_TASK_SECONDS / slab_seconds))
    most_chunks = max(1, min(most_rows, wanted) // work.chunk_rows)
    chunks = max(1, math.ceil(work.queries / work.chunk_rows))
    blocks = math.ceil(chunks / most_chunks)
    long_scan = work.training_rows > _LONG_SCAN * work.queries
    ample = work.queries >= workers * _AMPLE_BLOCK and not (long_scan or work.costs.split_training)
    if (
        chosen is None
        and workers
        and (ample or work.skipping_block_rows or work.queries >= work.training_rows)
    ):
        blocks = math.ceil(blocks / workers) * workers
    return math.ceil(chunks / blocks) * work.chunk_rows
