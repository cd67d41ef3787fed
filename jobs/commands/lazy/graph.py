"""The graph: for each block of queries a read, a tile for each span of training rows, their merge, and the
vote. Tiles depend on no other tile, so any scheduler can spread them over its workers."""

import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from tileknn.errors import SetupError
from tileknn.jobs.commands.lazy import tasks
from tileknn.jobs.commands.lazy.queries import Chunks, LazyQueries, rechunked
from tileknn.jobs.commands.lazy.training import LazyTraining
from tileknn.pipeline.engine.capacity import ChosenSizes
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.routes import MOST_UNARRANGED_QUERIES, ONE_TREE, OneTree, Search
from tileknn.pipeline.search.sizes import task_sizes
from tileknn.storage.rows import ranges
from tileknn.storage.sparse_rows import feature_row_bytes
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.writers.xarray_dataset import dask_meta
from tileknn.version import __version__

# A tile starts without limits, which a job's scan takes from the one before. Longer spans make up for that.
_SPANS_A_TILE = 4
_MERGED_AT_ONCE = 4
_LEAST_BLOCK_ROWS = 64
_READ_COPIES = 4  # Of a block's features: as cut from their chunk, and as they are screened and joined.


class _Tiling(NamedTuple):
    """How a graph cuts its work."""

    plan: tasks.GraphPlan
    blocks: Chunks
    spans: list[Range]  # There are none in a tree.


def lazy_arrays(training: LazyTraining, queries: LazyQueries, reader: tasks.QueryReader) -> dict[str, Any]:
    """The arrays of the result, with the axes and the chunks of the queries' rows."""
    columns, lengths = training.ready.builder.columns, tuple(queries.axes.values())
    if 0 in lengths:
        own = tuple(queries.chunks.values())
        return {
            name: dask.array.empty((*lengths, *shape), dtype=dtype, chunks=(*own, *shape))
            for name, (shape, dtype) in columns.items()
        }
    tiling = _tiling(training, queries.chunks)
    votes, graph = _votes(training, tiling, queries, reader)
    arrays = {}
    for name, (shape, dtype) in columns.items():
        key, within = f"{name}-{votes.rpartition('-')[2]}", (0,) * len(shape)
        layer = _by_key(
            Task((key, *place, *within), operator.getitem, TaskRef((votes, *place)), name)
            for place in np.ndindex(*map(len, tiling.blocks.values()))
        )
        picked = HighLevelGraph({**graph.layers, key: layer}, {**graph.dependencies, key: {votes}})
        chunks = (*tiling.blocks.values(), *zip(shape))
        array = dask.array.Array(picked, key, chunks, meta=dask_meta(dtype, len(chunks)))
        arrays[name] = rechunked(array, dict(enumerate(queries.chunks.values())))
    return arrays


def _tiling(training: LazyTraining, chunks: Chunks) -> _Tiling:
    """Plan as a job of all the queries would, and size the tasks as those of one search for each chunk."""
    (prepared, question, builder, *_), planning = training.ready, training.planning
    settings, rows = planning.job.settings, math.prod(map(max, chunks.values()))
    # Dask decides how many tasks run at once, so none may count on another's memory.
    planner = replace(planning.planner, capacity=replace(planning.planner.capacity, elastic=False))
    sample = planning.sampler(prepared.training, question, of_training=True)
    sink = replace(builder.sink(rows), chunk_rows=min(rows, _LEAST_BLOCK_ROWS))
    whole = planner.plan_for_chunks(question, sink, sample, rows, may_hold=settings.span_rows is None)
    # A block's queries are searched in their own order.
    block = replace(question, query_rows=Consecutive(0, min(rows, MOST_UNARRANGED_QUERIES)))
    search, capacity = Search(block, sink, whole.route), planner.capacity
    if is_tree := whole.route.name == ONE_TREE:
        capacity = OneTree(whole, capacity).holding
    else:
        capacity = replace(capacity, held_bytes=capacity.held_bytes + search.cell_bytes(capacity))
    reading = _READ_COPIES * feature_row_bytes(question.queries.dataset.features)
    work = replace(search.work, queries=rows, query_bytes=search.work.query_bytes + reading)
    chosen, count = ChosenSizes(settings.block_rows, settings.span_rows), math.ceil(len(question) / rows)
    try:
        sizes = task_sizes(work, capacity, chosen, count)
    except SetupError as error:
        raise SetupError(
            f"{error} That is with `--workers {capacity.threads}`, the tasks that run at once."
        ) from None
    blocks = _cut(chunks, min(sizes.block_rows, settings.block_rows or rows))
    tiles = max(
        math.ceil(work.training_rows / (_SPANS_A_TILE * sizes.span_rows)),
        math.ceil(sizes.workers / math.prod(map(len, blocks.values()))),
    )
    step = math.ceil(work.training_rows / tiles)
    if step > work.training_chunk_rows:
        step += -step % work.training_chunk_rows
    spans = [] if is_tree else ranges(0, work.training_rows, settings.span_rows or step)
    store = planning.job.train.store
    stored = None if store is None or store.location is None else (store.location, store.manifest.version_id)
    plan = tasks.GraphPlan(search, builder, planning.planner.capacity, sizes.slab_rows, stored)
    return _Tiling(plan, blocks, list(itertools.starmap(Range, spans)))


def _cut(chunks: Chunks, most_rows: int) -> Chunks:
    """Cut each chunk evenly into blocks of at most so many rows, along its first axes. None is empty."""
    blocks = {}
    for axis, lengths in reversed(chunks.items()):
        counts = [math.ceil(length / most_rows) for length in lengths]
        blocks[axis] = tuple(
            (length + at) // count
            for length, count in zip(lengths, counts, strict=True)
            for at in range(count)
        )
        most_rows //= max(blocks[axis])
    return dict(reversed(blocks.items()))


def _votes(
    training: LazyTraining, tiling: _Tiling, queries: LazyQueries, reader: tasks.QueryReader
) -> tuple[str, HighLevelGraph]:
    """The name of the tasks that give each block's arrays, and their graph."""
    job, plan, arrays = training.planning.job, tiling.plan, queries.in_blocks(tiling.blocks)
    opener, types = reader.opener, {role: one.dtype for role, one in reader.example.columns.items()}
    trained = [__version__, job.command, job.identity(), job.train.identity(), job.train.record().paths]
    kind = tokenize(trained, opener.forms, opener.feature_names, opener.request.memory, repr(types))
    searched = tokenize(
        kind, repr(plan.capacity), plan.search.route, len(plan.search.question), plan.slab_rows
    )
    read = tokenize(kind, [array.name for _, array in arrays])
    token = tokenize(searched, read, tiling.spans)
    planned, reading = DataNode(f"training-{searched}", plan), DataNode(f"reader-{kind}", reader)
    opened = _task(f"open-{searched}", tasks.open_search, planned.ref())
    nodes: list[Task | DataNode] = [planned, reading, opened]
    edges = {axis: np.cumsum([0, *lengths]).tolist() for axis, lengths in tiling.blocks.items()}
    for place in np.ndindex(*map(len, tiling.blocks.values())):
        at = dict(zip(tiling.blocks, place, strict=True))
        block = {axis: tiling.blocks[axis][number] for axis, number in at.items()}
        chunks = (TaskRef((array.name, *(at.get(axis, 0) for axis in dims))) for dims, array in arrays)
        name = _name_of({axis: edges[axis][number : number + 2] for axis, number in at.items()})
        rows = _task((f"read-{read}", *place), tasks.QueryReader.read, reading.ref(), name, block, *chunks)
        found = [
            _task((f"tile-{token}", *place, number), tasks.tile, opened.ref(), rows.ref(), span)
            for number, span in enumerate(tiling.spans)
        ]
        nodes += [rows, *found]
        while (left := len(found)) > 1:
            first, found = found[:_MERGED_AT_ONCE], found[_MERGED_AT_ONCE:]
            found.append(_task((f"merge-{token}", *place, left), tasks.merge, *map(Task.ref, first)))
            nodes.append(found[-1])
        last, shape = found[0].ref() if found else None, tuple(block.values())
        nodes.append(_task((f"vote-{token}", *place), tasks.vote, opened.ref(), rows.ref(), shape, last))
    layer = _by_key(nodes)
    return f"vote-{token}", HighLevelGraph.from_collections(
        f"vote-{token}", layer, [one for _, one in arrays]
    )


def _task(key: Any, function: Any, *arguments: Any) -> Task:
    return Task(key, tasks.as_task, function, *arguments)


def _by_key(nodes: Any) -> dict[Any, Any]:
    return {node.key: node for node in nodes}


def _name_of(sides: Mapping[str, list[int]]) -> str:
    """What messages call a block. They count rows from its start."""
    named = (f"{axis}=" * (len(sides) > 1) + f"{start}:{stop}" for axis, (start, stop) in sides.items())
    return f"QUERY[{', '.join(named)}]"
