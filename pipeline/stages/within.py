"""The stage that finds the rows within a radius of each query, and writes them as flat lists."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial as bind
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.answer import Answering
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.radius.tiles import PAIR_COLUMNS, RadiusTasks
from tileknn.pipeline.routes import ONE_TREE, Search
from tileknn.pipeline.search.question import MOST_PAIRS_HELD, Neighbors, Question
from tileknn.pipeline.search.run import run_searches, seed_search
from tileknn.pipeline.search.sink import Answered, Receipts, Sink, plain_sink
from tileknn.pipeline.shuffle.costs import PAIR_BYTES, SIZES
from tileknn.pipeline.stages.cells import arrange_rows, route_folder
from tileknn.pipeline.stages.nearest import EarlierLists, Placed, find_nearest, hold_tree, update_nearest
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.workspace.checkpoints import Range

if TYPE_CHECKING:  # They load Numba and Arrow.
    from tileknn.pipeline.kernels.running_pairs import Pairs
    from tileknn.pipeline.shuffle.buckets import Bucket

_MOST_BUCKET_ROWS, _FEWEST_BUCKETS = 2**16, 4
_PAIRS_WORTH_A_TASK = 2**15  # Fewer are sorted before a second thread has started.


def lists_sink(question: Question, chunk_rows: int) -> Sink:
    """The sink that a search within a radius is planned with. With a k, it keeps the nearest as they are."""
    return plain_sink(question.k or MOST_PAIRS_HELD, chunk_rows)


def bucket_rows_of(search: Search, pairs_each: int) -> int:
    """The number of queries whose pairs one task sorts, given the pairs that each is expected to have."""
    fits = min(SIZES.piece_bytes // (2 * PAIR_BYTES * pairs_each), _MOST_BUCKET_ROWS)
    shared = max(len(search.question) // _FEWEST_BUCKETS, _PAIRS_WORTH_A_TASK // pairs_each)
    chunk_rows = search.sink.chunk_rows
    return chunk_rows * max(1, min(fits, shared) // chunk_rows)


def within_disk_bytes(search: Search, builder: ResultBuilder, pairs: int, capacity: Capacity) -> int:
    """The disk beside the result: the pairs as they were found and as sorted, and the join of their ids."""
    count, k = len(search.question), search.question.k
    found = SIZES.disk_bytes(PAIR_BYTES * pairs) if k is None else 16 * count * k
    found *= search.route.name != ONE_TREE
    joins = sum(one.disk_bytes(capacity) for one in _by_pair(search.question, builder, pairs))
    return found + 16 * pairs + 8 * count + joins


def find_within(
    engine: Engine, placed: Placed, builder: ResultBuilder, bucket_rows: int, earlier: EarlierLists | None
) -> Answered:
    """Find the pairs that the `earlier` result lacks, sort them all, and write the builder's columns."""
    from tileknn.pipeline.kernels.running_pairs import EVERY_COPY
    from tileknn.pipeline.radius.lists import pairs_in_tree, sorted_pairs, spilled_pairs

    (search, folder, target), question, sorting = placed, placed.search.question, engine
    found: list[Callable[[], Iterator[Pairs]]] = []
    stored = earlier.arrays if earlier else {}
    if search.route.name == ONE_TREE:
        sorting, tree = hold_tree(engine, search, EVERY_COPY)
        found = [
            bind(pairs_in_tree, question, tree, Range(*one)) for one in ranges(0, len(question), bucket_rows)
        ]
        del tree
    elif question.k is None:
        found = [bind(spilled_pairs, bucket) for bucket in _find_pairs(engine, placed, bucket_rows, earlier)]
    else:
        nearest = Placed(search, folder, folder / "nearest")
        stored = (
            update_nearest(engine, nearest, earlier) if earlier else find_nearest(engine, [nearest])[0]
        ).arrays
    offsets = target.array("offsets", (len(question) + 1,), np.dtype(np.int64), search.sink.chunk_rows)
    pairs = sorted_pairs(
        sorting,
        question,
        found,
        stored,
        offsets,
        folder,
        includes_self=builder.includes_self,
        bucket_rows=bucket_rows,
        counts_tasks=search.route.name == ONE_TREE,
    )
    del found  # This frees any tree, whose memory the writing has planned to use.
    arrays: dict[str, Rows] = {"offsets": offsets}
    for number, answering in enumerate(_by_pair(question, builder, pairs.shape[0])):
        arrays |= answering.run(
            engine, bind(_pairs_as_queries, pairs), folder / f"pairs-{number}", target
        ).arrays
    by_query = Answering(replace(question, k=1), builder.query_sink(len(question)))
    answered = by_query.run(engine, bind(_without_lists, question), folder / "queries", target)
    return Answered(arrays | dict(answered.arrays), answered.tally)


def _find_pairs(
    engine: Engine, placed: Placed, bucket_rows: int, earlier: EarlierLists | None
) -> list["Bucket"]:
    """Find the pairs, and spill them in buckets of so many queries. A pair may be there twice."""
    from tileknn.pipeline.shuffle.buckets import Shuffle
    from tileknn.storage.workspace.spill import RecordType

    question, folder = placed.search.question, route_folder(placed.search, placed.folder)
    if not len(question):
        return []
    search, scanner, engine, arranged = arrange_rows(engine, placed.search, folder)
    pairs = Shuffle.into(engine, folder / "pairs", RecordType(PAIR_COLUMNS), len(question), bucket_rows)
    tasks = RadiusTasks(
        search.question,
        scanner,
        search.work,
        folder / "partials",
        Receipts(pairs.inlet.folder),
        pairs.inlet,
        arranged,
        own_row=int(question.query_rows.rows(Range(0, 1))[0]) if question.exclude_self else None,
        mirrors=search.mirrors,
    )
    if earlier is not None:
        seed_search(engine, tasks, tasks.seed, earlier.queries, earlier.training_rows)
    (ledger,) = run_searches(engine, [tasks], "searching")
    if folder.in_memory:  # The sorting has planned to use the cells' memory.
        folder.remove("training")
        folder.remove("queries")
    return pairs.buckets(ledger.pieces)


def _by_pair(question: Question, builder: ResultBuilder, pairs: int) -> list[Answering]:
    """The answer stages of the columns with a value for each pair. To them a pair is a query."""
    each = replace(question, query_rows=Consecutive(0, pairs), k=1, exclude_self=False)
    return [Answering(each, sink) for sink in builder.pair_sinks(pairs)]


def _pairs_as_queries(pairs: Rows, block: Range) -> Neighbors:
    indices, bits = np.hsplit(pairs.read(*block), 2)
    return Neighbors(np.arange(*block), np.zeros(block.rows, np.uint8), bits.view(np.float64), indices)


def _without_lists(question: Question, block: Range) -> Neighbors:
    status = question.queries.statuses(rows := question.query_rows.rows(block))
    shape = int((status == 0).sum()), 0
    return Neighbors(rows, status, np.empty(shape), np.empty(shape, np.int64))
