"""The tasks of a search: scan a span, merge checkpoints, finish a block. All are idempotent, and read what
they need themselves. What a checkpoint holds is up to the question: see `top_k.py` and `radius/tiles.py`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sink import Finished, Receipts
from tileknn.pipeline.search.sizes import Work
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.workspace.checkpoints import LostPartialError, Partial, Range
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # Numba is loaded by the first task, so that commands without a search start sooner.
    from tileknn.pipeline.kernels.finds import Finds

Found = TypeVar("Found")


class Scanner(Protocol):
    """How a block of queries meets a span of training rows."""

    def scan(self, training: View, finds: "Finds", groups: Array | None, span: Range, slab_rows: int) -> None:
        """Carry `finds` on through `span`. Rows that are proven to be no neighbors may be left out.
        `groups` are the queries'."""


@dataclass(frozen=True)
class EveryRow:
    """The scanner with which each query meets each row."""

    def scan(self, training: View, finds: "Finds", groups: Array | None, span: Range, slab_rows: int) -> None:
        # A span that fits one slab is not cut in two, which would cost a second tree.
        slabs = training.slabs(*span, slab_rows if span.rows > slab_rows else span.stop)
        numbered = (
            (one.values, finds.tagger.tagged(one.usable_rows, training.groups_of(one))) for one in slabs
        )
        finds.scan(slice(None), numbered, span.rows)


class Scanned(NamedTuple):
    """What a scan hands back."""

    kernels: frozenset[str] = frozenset()
    pairs: int = 0
    finished: Finished | None = None  # If it met the last of the training rows.

    def after(self, finds: "Finds") -> "Scanned":
        """The same, with the work behind `finds` added."""
        return Scanned(self.kernels | finds.paths, self.pairs + finds.pairs)


@dataclass(frozen=True)
class SearchTasks(ABC, Generic[Found]):
    """What the tasks of one search have in common. `Found` is what a block has found among some rows."""

    question: Question
    scanner: Scanner
    work: Work
    partials: Folder
    receipts: Receipts

    def first_row(self, block: Range) -> int:
        """The training row before which this block has nothing to look for."""
        return 0

    @abstractmethod
    def scan(self, block: Range, span: Range, slab_rows: int, so_far: Found | None) -> tuple[Found, Scanned]:
        """Bring what the block has found so far through one more span."""

    @abstractmethod
    def merged(self, first: Found, second: Found) -> Found: ...

    @abstractmethod
    def save(self, partial: Partial, found: Found) -> None: ...

    @abstractmethod
    def load(self, partial: Partial, block: Range) -> Found:
        """What the checkpoint has of a block that it covers. Raises `LostPartialError` if it is damaged."""

    @abstractmethod
    def check(self, partial: Partial) -> None:
        """Raise `LostPartialError` unless all of a checkpoint, and all that it names, is undamaged."""

    @abstractmethod
    def finish(self, block: Range, found: Found) -> Finished:
        """Write out a block that has met every training row, and leave its receipt."""


def scan_span(
    search: SearchTasks[Found],
    slab_rows: int,
    partial: Partial,
    seed: Partial | None,
    spent: Sequence[Partial] = (),
) -> Scanned:
    """Carry the checkpoint `seed` to the end of the partial's span. If that is all the training rows, finish
    the block, and otherwise leave a checkpoint. The `spent` checkpoints are removed on the way."""
    remove_partials(search, spent)
    block, span = partial
    added = Range(span.start if seed is None else seed.span.stop, span.stop)
    found, scanned = search.scan(block, added, slab_rows, seed and search.load(seed, block))
    if span.rows == len(search.question.training.dataset):
        return scanned._replace(finished=search.finish(block, found))
    search.save(partial, found)
    return scanned


def merge_partials(search: SearchTasks[Found], merged: Partial, partials: Sequence[Partial]) -> None:
    """Make one checkpoint of several with adjoining spans."""
    search.save(merged, _merged(search, merged.block, partials))


def finish_block(search: SearchTasks[Found], block: Range, partials: Sequence[Partial]) -> Finished:
    """Merge a block's checkpoints, and write it out."""
    return search.finish(block, _merged(search, block, partials))


def remove_partials(search: SearchTasks[Found], spent: Sequence[Partial]) -> None:
    for partial in spent:
        search.partials.remove(partial.name)


def is_intact(search: SearchTasks[Found], partial: Partial) -> bool:
    try:
        search.check(partial)
    except LostPartialError:
        return False
    return True


def _merged(search: SearchTasks[Found], block: Range, partials: Sequence[Partial]) -> Found:
    return reduce(search.merged, (search.load(partial, block) for partial in partials))
