"""The tasks of a graph. Each puts a job's own function to work on one block of queries in memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tileknn.errors import InputChangedError, InputError
from tileknn.jobs.settings.spelling import in_python, spelling
from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.prepare.groups import Numbering, numbers_of
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.routes import ONE_TREE, Search
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.tasks import Scanner
from tileknn.pipeline.search.top_k import Nearest, merge_tiles, neighbors_of, scan_tile
from tileknn.pipeline.stages.cells import group_rows
from tileknn.pipeline.stages.nearest import found_in_tree, hold_tree
from tileknn.storage.location import Location
from tileknn.storage.readers.source import Batch, Source
from tileknn.storage.rows import Array, MemoryRows, Rows
from tileknn.storage.staging import DatasetWriter, stage
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.labels import label_text
from tileknn.storage.store.metadata import read_manifest
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import MemoryFolder

if TYPE_CHECKING:
    from tileknn.jobs.commands.lazy.queries import BlockOpener
    from tileknn.pipeline.kernels.kdtree_index import TreeIndex


def as_task(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function for Dask: on one thread, and with its errors spelled for a caller in Python."""
    with spelling(in_python), serial_blas():
        try:
            return function(*arguments)
        except InputChangedError as error:
            raise InputError(
                f"{error.args[0]} has changed since compute=False built this graph, or a worker cannot see "
                "it. Build the graph again, from a path that every worker shares."
            ) from None


def example_of(source: Source) -> Dataset:
    """A dataset with the types of this source's columns, even if its first row is bad."""
    writer, columns = DatasetWriter(source, MemoryFolder()), next(source.batches()).columns
    ones = {role: np.full(1, "1" if one.dtype == TEXT else 1, one.dtype) for role, one in columns.items()}
    writer.add(Batch(features := np.empty((1, source.layout.width), source.layout.dtype), ones))
    return writer.finish(MemoryRows(np.zeros_like(features)))


@dataclass(frozen=True)
class QueryReader:
    """Makes a dataset of each block of queries, with columns of the types that the graph has promised."""

    opener: "BlockOpener"
    example: Dataset
    numbering: Numbering | None

    def read(self, name: str, block: Mapping[str, int], *chunks: Any) -> Dataset:
        try:
            source = self.opener.open(name, block, chunks)
            is_plain = source.in_place is not None and not (source.layout.roles or source.layout.categories)
            queries = stage(source, MemoryFolder(), with_features=not is_plain)
        except InputError as error:
            raise error if name in str(error) else InputError(f"In {name}: {error}") from None
        columns, classes = dict(queries.columns), queries.stored_classes
        for role in columns.keys() & {"id", "group"}:
            columns[role] = _as_promised(columns[role], self.example.columns[role], role, name)
        if classes is not None and self.example.stored_classes is not None:
            classes = _as_promised(classes, self.example.stored_classes, "label", name)
        if self.numbering is not None:
            columns["group"] = MemoryRows(numbers_of(self.numbering, columns["group"], 0, len(queries)))
        return replace(queries, columns=columns, stored_classes=classes)


def _as_promised(column: Rows, promised: Rows, role: str, name: str) -> Rows:
    """Whole numbers become text where another block has a gap among them."""
    if column.dtype == promised.dtype:
        return column
    if column.shape[0] and promised.dtype != TEXT:
        raise InputError(
            f"Each {role} of {name} should be {promised.dtype}, but some are missing or of another type. "
            "Give them as text."
        )
    return MemoryRows(
        np.array(list(map(label_text, column.read(0, column.shape[0]).tolist())), promised.dtype)
    )


class Searcher(NamedTuple):
    """What all blocks share: the training rows as they are searched, and the builder of the result."""

    question: Question
    builder: ResultBuilder
    slab_rows: int
    scanner: Scanner | None = None
    tree: "TreeIndex | None" = None  # It stands in for a scanner.

    def asked_by(self, queries: Dataset) -> tuple[Question, Range]:
        """The question of one block, and its rows."""
        view, trained = self.question.queries, self.builder.training.layout
        encoding = view.encoding and view.encoding.for_queries(trained, queries.layout)
        groups = queries.columns["group"] if self.question.among else None
        view = replace(view, dataset=queries, encoding=encoding, groups=groups)
        return replace(self.question, queries=view, query_rows=Consecutive(0, len(queries))), Range(
            0, len(queries)
        )


class GraphPlan(NamedTuple):
    """A search as the graph holds it."""

    search: Search  # Of one block.
    builder: ResultBuilder
    capacity: Capacity
    slab_rows: int
    store: tuple[Location, str] | None  # Where a stored training set is, and its version.


def open_search(plan: GraphPlan) -> Searcher:
    """Load or make the route's index, once for all blocks."""
    if plan.store is not None:
        location, version = plan.store
        if (manifest := read_manifest(location)) is None or manifest.version_id != version:
            raise InputChangedError(location)
    search, engine = plan.search, Engine(Threads(plan.capacity), held_bytes=plan.capacity.held_bytes)
    if search.route.name == ONE_TREE:
        _, tree = hold_tree(engine, search, search.question.list_length)
        return Searcher(search.question, plan.builder, plan.slab_rows, tree=tree)
    grouping = group_rows(engine, search, MemoryFolder())
    return Searcher(grouping.search.question, plan.builder, plan.slab_rows, grouping.scanner)


def tile(searcher: Searcher, queries: Dataset, span: Range) -> Nearest:
    assert searcher.scanner is not None
    question, block = searcher.asked_by(queries)
    rows = len(question.training.dataset)  # Cells hold no bad rows, and so may have fewer.
    span = Range(min(span.start, rows), min(span.stop, rows))
    return scan_tile(question, searcher.scanner, block, span, searcher.slab_rows)[0]


def merge(*tiles: Nearest) -> Nearest:
    return functools.reduce(merge_tiles, tiles)


def vote(
    searcher: Searcher, queries: Dataset, shape: Sequence[int], found: Nearest | None
) -> dict[str, Array]:
    """A block's chunk of each array. With a tree there are no tiles, and nothing is `found` yet."""
    question, block = searcher.asked_by(queries)
    neighbors = _in_tree(searcher, question, block) if found is None else neighbors_of(question, block, found)
    arrays = searcher.builder.for_queries(queries).arrays(neighbors)
    return {name: values.reshape(*shape, *values.shape[1:]) for name, values in arrays.items()}


def _in_tree(searcher: Searcher, question: Question, block: Range) -> Neighbors:
    from tileknn.pipeline.kernels.scratch import Scratch

    assert searcher.tree is not None
    return found_in_tree(question, searcher.tree, defaultdict(Scratch), block)
