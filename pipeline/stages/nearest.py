"""The stage that finds each query's k nearest rows, on the search's route, and writes its answers."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial as bind
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tileknn.pipeline.answer import Answering
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.indexes import build_tree
from tileknn.pipeline.planner import Planner
from tileknn.pipeline.routes import ONE_TREE, OneTree, Route, Search
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.question import Neighbors, Question, too_few_rows
from tileknn.pipeline.search.run import run_searches, seed_search
from tileknn.pipeline.search.sink import Answered, Finished, Receipts, Sink, neighbor_columns
from tileknn.pipeline.search.sizes import task_sizes
from tileknn.pipeline.search.top_k import NearestTasks, without_self
from tileknn.pipeline.stages.cells import Arrangement, arrange_rows, route_folder
from tileknn.storage.rows import Rows, power_of_two_below
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # Jobs without cells are spared these modules' imports.
    from tileknn.pipeline.cells.arranged_rows import ArrangedRows
    from tileknn.pipeline.kernels.kdtree_index import TreeIndex
    from tileknn.pipeline.kernels.scratch import Scratch
    from tileknn.pipeline.shuffle.buckets import Bucket
    from tileknn.storage.workspace.spill import Spill


class Placed(NamedTuple):
    """A search, with the folders for its work and for its arrays."""

    search: Search
    folder: Folder
    target: Folder


class EarlierLists(NamedTuple):
    """What an earlier search found, before rows were appended. An update starts from it."""

    arrays: Mapping[str, Rows]  # The indices and the distances of the first queries, and any offsets.
    queries: int
    training_rows: int


def find_nearest(engine: Engine, searches: Sequence[Placed], title: str = "searching") -> list[Answered]:
    """Run the searches: those that copy no rows side by side, and then the others in turn, so that few
    copies of the rows are made at once."""
    together = [one for one in searches if _runner_of(one.search.route) is None]
    plain = [_tasks(arrange_rows(engine, one.search, one.folder), one) for one in together]
    answers = iter(_run(engine, plain, title) if plain else ())
    return [
        run(engine, one, title) if (run := _runner_of(one.search.route)) else next(answers)
        for one in searches
    ]


def _runner_of(route: Route) -> Callable[[Engine, Placed, str], Answered] | None:
    """What runs a search on this route, if it must run alone."""
    return _in_cells if route.has_cells else _in_one_tree if route.name == ONE_TREE else None


def _run(engine: Engine, searches: Sequence[NearestTasks], title: str) -> list[Answered]:
    done = zip(searches, run_searches(engine, searches, title), strict=True)
    return [Answered(tasks.receipts.arrays, ledger.tally) for tasks, ledger in done]


def plan_and_find(
    engine: Engine, question: Question, sink: Sink, folder: Folder, title: str, *, tries_cells: bool = True
) -> Mapping[str, Rows]:
    """Plan and run a search whose rows a stage knows only as it runs. Returns the sink's arrays."""
    planner = Planner(engine.capacity(), engine, folder.in_memory, folder)
    search = planner.plan(question, sink, lambda: question if tries_cells else None)
    return find_nearest(engine, [Placed(search, folder, folder)], title)[0].arrays


def update_nearest(engine: Engine, placed: Placed, earlier: EarlierLists) -> Answered:
    """Run a search without cells, in which the earlier queries meet only the new rows."""
    tasks = _tasks(arrange_rows(engine, placed.search, placed.folder), placed)
    seed = bind(NearestTasks.seed, tasks, earlier.arrays["indices"], earlier.arrays["distances"])
    seed_search(engine, tasks, seed, earlier.queries, earlier.training_rows)
    return _run(engine, [tasks], "searching")[0]


def _tasks(arrangement: Arrangement, placed: Placed, partials: Folder | None = None) -> NearestTasks:
    """The tasks that write each block's answers as they end its last scan."""
    search, sink = arrangement.search, placed.search.sink
    receipts = sink.receipts(placed.folder, len(search.question), placed.target)
    partials = partials or placed.folder / "partials"
    return NearestTasks(
        search.question, arrangement.scanner, search.work, partials, receipts, sink.write_block
    )


def hold_tree(engine: Engine, search: Search, most_copies: int) -> tuple[Engine, "TreeIndex"]:
    """Build one tree of all rows, and give it with an engine that leaves room for it."""
    from tileknn.pipeline.kernels.kdtree import KD_TREE

    sizes, training = OneTree(search, engine.capacity()), search.question.training
    engine.observer.begin("building a tree", len(training.dataset))
    engine.counts.kernels.add(KD_TREE)
    engine = engine.holding(sizes.held_bytes)
    return engine, build_tree(engine, training, sizes.dtype, most_copies)


def _in_one_tree(engine: Engine, placed: Placed, title: str) -> Answered:
    """Run a search in which each task of the answer stage finds its block's neighbors in one tree."""
    from tileknn.pipeline.kernels.scratch import Scratch

    question, sizes = placed.search.question, OneTree(placed.search, engine.capacity())
    engine, tree = hold_tree(engine, placed.search, question.list_length)
    found = bind(found_in_tree, question, tree, defaultdict(Scratch))
    return sizes.answering.run(engine, found, placed.folder, placed.target, counts_tasks=True, title=title)


def found_in_tree(
    question: Question, tree: "TreeIndex", scratches: Mapping[int, "Scratch"], block: Range
) -> Neighbors:
    """A block's neighbors, which last until this thread asks for the next block's."""
    view, k = question.queries, question.k
    assert k is not None
    queries = view.gather(question.query_rows.rows(block), power_of_two_below(2**23 // view.row_bytes))
    if len(queries.values) and len(tree) < question.list_length:
        raise too_few_rows(k, len(tree), question.training.dataset.name, question.exclude_self)
    own = queries.usable_rows if question.exclude_self else None
    top = tree.nearest(queries.array, k, own, scratches[threading.get_ident()])
    return Neighbors(queries.rows, queries.status, *top)


def _in_cells(engine: Engine, placed: Placed, title: str) -> Answered:
    search, question = placed.search, placed.search.question
    folder = route_folder(search, placed.folder)
    receipts = search.sink.receipts(placed.folder, len(question), placed.target)
    ledger = Ledger.read(engine, receipts, len(question), search.work.least_task_bytes)
    if ledger.done == [(0, len(question))]:  # The cells are gone by now, and are not made again.
        tasks = task_sizes(search.work, engine.capacity(), engine.chosen).tasks
        engine.counts.tasks, engine.counts.reused = engine.counts.tasks + tasks, engine.counts.reused + tasks
        answered = Answered(receipts.arrays, ledger.tally)
    elif (arrangement := arrange_rows(engine, search, folder)).queries is None:
        (answered,) = _run(arrangement.engine, [_tasks(arrangement, placed, folder / "partials")], title)
    else:
        answering = Answering(question, search.sink)
        buckets = _search_in_cell_order(arrangement, answering, folder, title)
        found = bind(_back_in_order, question, buckets, answering.block_rows)
        answered = answering.run(arrangement.engine, found, placed.folder, placed.target)
    engine.clear(placed.folder / "routes")
    return answered


def _search_in_cell_order(
    arrangement: Arrangement, answering: Answering, folder: Folder, title: str
) -> list["Bucket"]:
    """Spill each query's neighbors under its own position, and gather them for the answer stage's blocks."""
    from tileknn.pipeline.shuffle.buckets import Shuffle
    from tileknn.storage.workspace.spill import RecordType

    search, scanner, engine, queries = arrangement
    assert queries is not None
    records, count = RecordType(neighbor_columns(search.question.list_length)), len(answering.question)
    answers = Shuffle.into(engine, folder / "answers", records, count, answering.block_rows)
    receipts, spill = Receipts(answers.inlet.folder), bind(_spill, answers.inlet, queries)
    tasks = NearestTasks(search.question, scanner, search.work, folder / "partials", receipts, spill)
    return answers.buckets(run_searches(engine, [tasks], title)[0].pieces)


def _spill(
    spill: "Spill", queries: "ArrangedRows", receipts: Receipts, block: Range, found: Neighbors
) -> Finished:
    batch = spill.records.batch(queries.numbers(*block), indices=found.indices, distances=found.distances)
    step = max(1, spill.piece_bytes * block.rows // batch.nbytes)
    pieces = spill.write(
        f"{block.start}-{block.stop}", (batch.slice(at, step) for at in range(0, block.rows, step))
    )
    return receipts.finish(Finished(block, {}, pieces))


def _back_in_order(
    question: Question, buckets: Sequence["Bucket"], block_rows: int, block: Range
) -> Neighbors:
    from tileknn.pipeline.shuffle.buckets import lost_records
    from tileknn.storage.workspace.spill import keys_of

    bucket, rows = buckets[block.start // block_rows], question.query_rows.rows(block)
    batch, status, is_bad = bucket.in_order(), np.zeros(block.rows, np.uint8), np.ones(block.rows, bool)
    is_bad[keys_of(batch) - block.start] = False
    # Bad rows were in no cell, so they are read again for what is wrong with them.
    status[is_bad] = question.queries.statuses(rows[is_bad])
    if not status[is_bad].all():
        raise lost_records()
    distances, indices = (bucket.spill.records.column(batch, name) for name in ("distances", "indices"))
    if question.exclude_self:
        distances, indices = without_self(distances, indices, rows[~is_bad])
    return Neighbors(rows, status, distances, indices)
