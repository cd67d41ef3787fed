"""One search, and its kinds of task. All are idempotent, and read what they need themselves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.engine.tally import Tally, tally_from_json, tally_to_json
from tileknn.pipeline.query_rows import QueryRows
from tileknn.pipeline.search.plan import Work, work_of
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, WritableRows
from tileknn.storage.workspace.checkpoints import Partial, Range, load_partial, save_partial
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # Numba is loaded by the first task, so that commands without a search start sooner.
    from tileknn.pipeline.kernels.finds import Finds
    from tileknn.pipeline.kernels.tags import Tagger
    from tileknn.pipeline.kernels.topk import TopK


class Rule(NamedTuple):
    """Which training rows may be a query's neighbors."""

    radius: float = math.inf
    among: str | None = None  # same_group or other_groups, by the views' groups.


ANY_ROW = Rule()


class Neighbors(NamedTuple):
    """A block of queries with their k nearest rows."""

    rows: Array  # The queries' positions,
    status: Array  # their status codes,
    distances: Array  # and the neighbors of those whose status is ok. Short lists end in NaN and -1.
    indices: Array
    # The neighbors' values in the training set's columns, by role, where those have been looked up.
    looked_up: Mapping[str, Array] = MappingProxyType({})


class Sink(Protocol):
    """What becomes of a block's neighbors."""

    @property
    def arrays(self) -> Mapping[str, WritableRows]: ...

    @property
    def chunk_rows(self) -> int: ...

    @property
    def row_bytes(self) -> int: ...

    def consume(self, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        """The block's rows of each array, and its share of the counts."""


class Scanner(Protocol):
    """How a block of queries meets a span of training rows."""

    def sized(self, work: Work) -> Work:
        """Its work, given that of meeting every row."""

    def scan(self, training: View, finds: "Finds", groups: Array | None, span: Range, slab_rows: int) -> None:
        """Carry `finds` on through `span`. Rows that are proven to be no neighbors may be left out.
        `groups` are the queries'."""


@dataclass(frozen=True)
class EveryRow:
    """The scanner with which each query meets each row."""

    def sized(self, work: Work) -> Work:
        return work

    def scan(self, training: View, finds: "Finds", groups: Array | None, span: Range, slab_rows: int) -> None:
        # A span that fits one slab is not cut in two, which would cost a second tree.
        slabs = training.slabs(*span, slab_rows if span.rows > slab_rows else span.stop)
        numbered = (
            (one.values, finds.tagger.tagged(one.usable_rows, training.groups_of(one))) for one in slabs
        )
        finds.scan(slice(None), numbered, span.rows)


@dataclass(frozen=True)
class Search:
    """The queries, the training rows, and where the work on them goes."""

    queries: View
    query_rows: QueryRows
    training: View
    k: int
    exclude_self: bool
    sink: Sink
    partials: Folder
    receipts: Folder
    scanner: Scanner = EveryRow()
    rule: Rule = ANY_ROW

    @property
    def kept(self) -> int:
        """The k nearest of the other rows are among the k + 1 nearest of all."""
        return self.k + self.exclude_self

    @property
    def work(self) -> Work:
        sink = self.sink
        count = len(self.query_rows)
        return self.scanner.sized(
            work_of(self.queries, count, self.training, self.kept, sink.chunk_rows, sink.row_bytes)
        )

    def tagger(self, groups: Array | None) -> "Tagger":
        """For a block of queries of these groups."""
        from tileknn.pipeline.kernels.tags import Tagger

        return Tagger(groups if self.rule.among == "other_groups" else None)


class Finished(NamedTuple):
    """What a finished block hands back."""

    block: Range
    tally: Tally

    def __reduce__(self) -> tuple[Any, ...]:
        """On its way from a worker it is as small as its receipt, however many classes there are."""
        return _finished_from, (self.block, tally_to_json(self.tally))


def _finished_from(block: Range, stored_tally: dict[str, Any]) -> Finished:
    return Finished(block, tally_from_json(stored_tally))


class Scanned(NamedTuple):
    """What a scan hands back."""

    kernels: frozenset[str] = frozenset()
    pairs: int = 0
    finished: Finished | None = None  # If it met the last of the training rows.


def scan_span(
    search: Search, slab_rows: int, partial: Partial, seed: Partial | None, spent: Sequence[Partial] = ()
) -> Scanned:
    """Carry `seed`, the top-k so far, to the end of the partial's span. If that is all the training rows,
    write the answers, and otherwise a checkpoint. The `spent` checkpoints are removed on the way."""
    remove_partials(search, spent)
    top, status, scanned = _scan(search, slab_rows, partial, seed)
    if partial.span.rows == len(search.training.dataset):
        return scanned._replace(finished=_answer(search, partial.block, top, status))
    save_partial(search.partials, partial, *top, status)
    return scanned


def _scan(
    search: Search, slab_rows: int, partial: Partial, seed: Partial | None
) -> tuple["TopK", Array, Scanned]:
    """With a row and a status code for every query of the block."""
    from tileknn.pipeline.kernels.topk import TopK

    block = partial.block
    added = Range(partial.span.start if seed is None else seed.span.stop, partial.span.stop)
    if seed is None:
        top = TopK.empty(block.rows, search.kept, search.rule.radius)
    else:
        top = TopK(*load_partial(search.partials, seed, block, search.kept)[:2])
    rows, status, scanned = search.query_rows.rows(block), np.empty(block.rows, np.uint8), Scanned()
    for part in search.queries.parts(rows):
        status[part], own = _carry_on(search, rows[part], top.part(part), added, slab_rows, seed is not None)
        scanned = Scanned(scanned.kernels | own.kernels, scanned.pairs + own.pairs)
    return top, status, scanned


def _carry_on(
    search: Search, rows: Array, top: "TopK", span: Range, slab_rows: int, is_seeded: bool
) -> tuple[Array, Scanned]:
    """Bring `top`, of the queries at these positions, through the span. Returns their status codes too."""
    from tileknn.pipeline.kernels.finds import NearestFinds
    from tileknn.pipeline.kernels.scan import rows_seen
    from tileknn.pipeline.kernels.topk import TopK

    queries = search.queries.gather(rows, slab_rows)
    if not len(queries.values):
        return queries.status, Scanned()
    usable = slice(None) if len(queries.values) == len(rows) else queries.status == 0
    groups, so_far = search.queries.groups_of(queries), TopK(top.distances[usable], top.indices[usable])
    seen = rows_seen(so_far) if is_seeded else 0
    finds = NearestFinds(queries.values, search.training.metric, search.tagger(groups), so_far, seen)
    search.scanner.scan(search.training, finds, groups, span, slab_rows)
    top.distances[usable], top.indices[usable] = finds.result()
    return queries.status, Scanned(frozenset(finds.paths), finds.pairs)


def merge_partials(search: Search, merged: Partial, partials: Sequence[Partial]) -> None:
    """Make one checkpoint of several with adjoining spans."""
    top, status = _merged(search, merged.block, partials)
    save_partial(search.partials, merged, *top, status)


def finish_block(search: Search, block: Range, partials: Sequence[Partial]) -> Finished:
    """Merge a block's partials, and write its answers."""
    return _answer(search, block, *_merged(search, block, partials))


def remove_partials(search: Search, spent: Sequence[Partial]) -> None:
    for partial in spent:
        search.partials.remove(partial.name)


def _merged(search: Search, block: Range, partials: Sequence[Partial]) -> tuple["TopK", Array]:
    from tileknn.pipeline.kernels.topk import TopK, merge

    distances, indices, status = load_partial(search.partials, partials[0], block, search.kept)
    others = (
        TopK(*load_partial(search.partials, partial, block, search.kept)[:2]) for partial in partials[1:]
    )
    return reduce(merge, others, TopK(distances, indices)), status


def _answer(search: Search, block: Range, top: "TopK", status: Array) -> Finished:
    distances, indices = top
    rows = search.query_rows.rows(block)
    if status.any():
        distances, indices = distances[status == 0], indices[status == 0]
    if search.rule != ANY_ROW:
        absent = (indices < 0) | (distances > search.rule.radius)
        distances, indices = np.where(absent, np.nan, distances), np.where(absent, -1, indices)
    elif (indices[:, -1] < 0).any():
        raise _too_few_rows(
            search.k, int((indices[0] >= 0).sum()), search.training.dataset.name, search.exclude_self
        )
    if search.exclude_self:
        distances, indices = without_self(distances, indices, rows[status == 0])
    return write_block(search, block, Neighbors(rows, status, distances, indices))


def without_self(distances: Array, indices: Array, rows: Array) -> tuple[Array, Array]:
    """From the k + 1 nearest of all rows, the k nearest of the others."""
    own = indices == rows[:, None]
    own[~own.any(axis=1), -1] = True  # Crowded out by duplicates of itself.
    shape = len(rows), indices.shape[1] - 1
    return distances[~own].reshape(shape), indices[~own].reshape(shape)


def write_block(search: Search, block: Range, found: Neighbors) -> Finished:
    """Vote, write, and only then leave the receipt that marks the block as done."""
    columns, tally = search.sink.consume(found)
    digests = {name: array.write(block.start, columns[name]) for name, array in search.sink.arrays.items()}
    receipt = {"digests": digests, "tally": tally_to_json(tally)}
    search.receipts.save_json(f"{block.start}-{block.stop}.done", receipt)
    return Finished(block, tally)


def require_rows(k: int, rows: int, name: str, *, exclude_self: bool) -> None:
    if not rows:
        raise InputError(f"{name} has no usable rows. Give a training set with at least {k + exclude_self}.")
    if rows < k + exclude_self:
        raise _too_few_rows(k, rows, name, exclude_self)


def _too_few_rows(k: int, rows: int, name: str, exclude_self: bool) -> InputError:
    others = f", so each has only {rows - 1} others" if exclude_self and rows else ""
    remedy = (
        f"Use `-k {rows - exclude_self}` or less"
        if rows > exclude_self
        else "Give a training set with more rows"
    )
    return InputError(f"k is {k}, but {name} has {rows} usable rows{others}. {remedy}.")
