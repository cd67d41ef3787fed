"""The tasks of a graph. Each puts a job's own function to work on one block of queries in memory."""

import functools
import threading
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
from tileknn.pipeline.routes import Search
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.top_k import Nearest, merge_tiles, neighbors_of, scan_tile
from tileknn.pipeline.stages.cells import Arrangement, arrange_rows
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
    """Call a function for Dask, with its errors spelled for a caller in Python."""
    with spelling(in_python):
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


class GraphPlan(NamedTuple):
    """A search as the graph holds it."""

    search: Search  # Of one block.
    builder: ResultBuilder
    capacity: Capacity
    slab_rows: int
    store: tuple[Location, str] | None  # Where a stored training set is, and its version.

    def asked_by(self, queries: Dataset) -> tuple[Question, Range]:
        """The question of one block, and its rows."""
        question, rows = self.search.question, len(queries)
        view, groups = question.queries, queries.columns["group"] if question.among else None
        encoding = view.encoding and view.encoding.for_queries(self.builder.training.layout, queries.layout)
        view = replace(view, dataset=queries, encoding=encoding, groups=groups)
        return replace(question, queries=view, query_rows=Consecutive(0, rows)), Range(0, rows)


class Computation:
    """A plan during one computation. In each process, the first task to need the route's index makes it.

    The other tasks wait for that on their threads. Were it a task of its own, Dask would find those threads
    idle meanwhile, and have them load one chunk of QUERY after another.
    """

    def __init__(self, plan: GraphPlan) -> None:
        self.plan, self._lock = plan, threading.Lock()
        self._engine = Engine(Threads(plan.capacity), held_bytes=plan.capacity.held_bytes)
        self._tree: TreeIndex | None = None
        self._arrangement: Arrangement | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Computation, (self.plan,)

    def tree(self) -> "TreeIndex":
        with self._lock:
            if self._tree is None:
                _, self._tree = hold_tree(
                    self._engine, self.plan.search, self.plan.search.question.list_length
                )
            return self._tree

    def arrangement(self) -> Arrangement:
        with self._lock:
            self._arrangement = self._arrangement or arrange_rows(
                self._engine, self.plan.search, MemoryFolder()
            )
            return self._arrangement


def open_search(plan: GraphPlan) -> Computation:
    """Begin a computation, unless the training set has changed. Each read of it checks that again."""
    if plan.store is not None:
        location, version = plan.store
        if (manifest := read_manifest(location)) is None or manifest.version_id != version:
            raise InputChangedError(location)
    return Computation(plan)


def tile(computation: Computation, queries: Dataset, span: Range) -> Nearest:
    with serial_blas():
        (question, block), arrangement = computation.plan.asked_by(queries), computation.arrangement()
        question = replace(question, training=arrangement.search.question.training)
        rows = len(question.training.dataset)  # Cells hold no bad rows, and so may have fewer.
        span = Range(min(span.start, rows), min(span.stop, rows))
        return scan_tile(question, arrangement.scanner, block, span, computation.plan.slab_rows)[0]


def merge(*tiles: Nearest) -> Nearest:
    return functools.reduce(merge_tiles, tiles)


def vote(
    computation: Computation, queries: Dataset, shape: Sequence[int], found: Nearest | None
) -> dict[str, Array]:
    """A block's chunk of each array. With a tree there are no tiles, and nothing is `found` yet."""
    from tileknn.pipeline.kernels.scratch import Scratch

    question, block = computation.plan.asked_by(queries)
    if found is None:
        neighbors = found_in_tree(question, computation.tree(), defaultdict(Scratch), block)
    else:
        neighbors = neighbors_of(question, block, found)
    arrays = computation.plan.builder.for_queries(queries).arrays(neighbors)
    return {name: values.reshape(*shape, *values.shape[1:]) for name, values in arrays.items()}
