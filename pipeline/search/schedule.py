"""Which task of a search comes next. Tasks are made one at a time, as workers fall free.

    block × span → partial top-k → block × next span → partial top-k ─┐
    block × span → partial top-k → block × next span → partial top-k ─┴→ merge, vote, write

Each line is a track. A task hands its top-k to the next in its track, which thus starts with a tight
threshold. Most blocks have one track, whose last task writes the answers. Once there are fewer blocks left
than workers, tracks are split, and their partials are merged as a tree. A search within a radius
runs in the same way, and its partials name the files to which their pairs were spilled.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial as bind
from itertools import count
from typing import Any, NamedTuple

from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.engine.window import Task
from tileknn.pipeline.search.ledger import Ledger, Pending
from tileknn.pipeline.search.sink import Finished
from tileknn.pipeline.search.sizes import TaskSizes
from tileknn.pipeline.search.tasks import (
    Scanned,
    SearchTasks,
    finish_block,
    merge_partials,
    remove_partials,
    scan_span,
)
from tileknn.storage.workspace.checkpoints import LostPartialError, Partial, Range

MERGED_AT_ONCE = 16
_REMOVED_BY_A_SCAN, _REMOVED_AT_ONCE = 2, 16
# A block that loses this many more checkpoints than it began with is on a broken disk.
_LOSSES = 3


class Progress(NamedTuple):
    """What the end of a task adds to a search."""

    rows: float  # In queries that have met every training row.
    tally: Tally | None = None  # Of the whole search so far, if it has changed.
    kernels: frozenset[str] = frozenset()
    pairs_covered: int = 0
    pairs_scanned: int = 0


@dataclass(eq=False)
class _Searching:
    search: SearchTasks[Any]
    ledger: Ledger
    sizes: TaskSizes = field(init=False)
    # For each checkpoint, the queries that still need it. That of an earlier plan may serve several blocks.
    needed: Counter[Partial] = field(default_factory=Counter)
    spent: list[Partial] = field(default_factory=list)


@dataclass(eq=False)
class _Block:
    owner: _Searching
    rows: Range
    slab_rows: int  # What there was room for beside it.
    partials: set[Partial]  # Those that no track or merge is using.
    losses_left: int
    unended: int = 0  # Tracks and merges.


@dataclass(eq=False)
class _Track:
    block: _Block
    seed: Partial | None
    left: Range  # The training rows that no task has been given.


class _Merge(NamedTuple):
    block: _Block
    partials: list[Partial]


class Schedule:
    """The state of searches that run side by side. No call's cost grows with the job or the cluster,
    but for `resize`."""

    def __init__(
        self,
        searches: Sequence[SearchTasks[Any]],
        ledgers: Sequence[Ledger],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._searches = [_Searching(*both) for both in zip(searches, ledgers, strict=True)]
        self._on_progress = on_progress
        self._unopened: deque[tuple[_Searching, Pending]] = deque()
        self._open: set[_Block] = set()
        self._ready: deque[_Track | _Merge] = deque()
        self._tracks: dict[_Track, None] = {}
        self._longest: list[tuple[int, int, _Track]] | None = None  # A heap, once all blocks are open.
        self._order = count()
        self._untidy: dict[_Searching, None] = {}
        for one in self._searches:
            for pending in one.ledger.pending(one.ledger.queries):
                self._unopened.append((one, pending))
                one.needed.update(dict.fromkeys(pending.partials, pending.block.rows))
            one.spent += one.ledger.partials - one.needed.keys()
            if one.spent:
                self._untidy[one] = None

    def resize(self, sizes: Sequence[TaskSizes], capacity: Capacity) -> bool:
        """Size the tasks to come anew. Returns False if a block that is open does not fit a worker."""
        for one, own in zip(self._searches, sizes, strict=True):
            one.sizes = own
        self._capacity, self._workers = capacity, min(one.workers for one in sizes)
        self._blocks_left = sum(
            math.ceil(left.block.rows / one.sizes.block_rows) for one, left in self._unopened
        )
        self._last_blocks = self._blocks_left % self._workers  # Those left over from an even share.
        _, task_bytes = capacity.share(1)
        return all(
            block.owner.search.work.task_bytes(block.rows.rows, block.slab_rows) <= task_bytes
            for block in self._open
        )

    @property
    def has_more(self) -> bool:
        """Whether another worker would get a scan."""
        oldest = next(iter(self._tracks), None)
        return bool(self._unopened or self._ready or (oldest is not None and oldest.left.rows))

    def next_task(self) -> Task | None:
        """The task for a free worker, or None if there is nothing to do until another task ends."""
        if not self._ready:
            if self._unopened:
                self._open_block()
            else:
                self._split_longest_track()
        if not self._ready:
            return self._removal()
        ready = self._ready.popleft()
        return self._scan(ready) if isinstance(ready, _Track) else self._merge(ready)

    def note(self, task: Task) -> None:
        """Take in a task that has ended."""
        on_result, on_loss = task.tag
        try:
            result = task.take_result()
        except LostPartialError as error:
            on_loss(error)
        else:
            on_result(result)

    def _open_block(self) -> None:
        owner, (rows, partials) = self._unopened.popleft()
        if (stop := rows.start + owner.sizes.block_rows) < rows.stop:
            self._unopened.appendleft((owner, Pending(Range(stop, rows.stop), partials)))
        pending = Pending(Range(rows.start, min(stop, rows.stop)), partials)
        block = _Block(owner, pending.block, owner.sizes.slab_rows, set(partials), len(partials) + _LOSSES)
        self._open.add(block)
        tracks = 1 if self._blocks_left > self._last_blocks else self._tracks_of_last_blocks(block)
        self._blocks_left -= 1
        seeds = {partial.span.stop: partial for partial in partials}
        for span in _unscanned(
            pending, owner.ledger.training_rows, tracks, owner.search.work.training_chunk_rows
        ):
            self._add_track(block, seeds.get(span.start), span)
        self._merge_if_due(block)

    def _tracks_of_last_blocks(self, block: _Block) -> int:
        workers, blocks, work = self._workers, self._last_blocks, block.owner.search.work
        if work.training_rows >= 8 * math.ceil(workers / blocks) * block.owner.sizes.span_rows:
            return workers // blocks  # Long tracks are evened out as they go.
        evenly = min(workers // math.gcd(workers, blocks), 4 * math.ceil(workers / blocks))
        useful = self._capacity.useful_tasks(blocks * work.seconds(block.rows.rows, work.training_rows))
        return math.ceil(min(evenly, useful / blocks))

    def _add_track(self, block: _Block, seed: Partial | None, left: Range) -> None:
        track = _Track(block, seed, left)
        block.partials -= {seed}
        block.unended += 1
        self._tracks[track] = None
        self._ready.append(track)
        if self._longest is not None:
            heapq.heappush(self._longest, self._ranked(track))

    def _ranked(self, track: _Track) -> tuple[int, int, _Track]:
        return -track.block.rows.rows * track.left.rows, next(self._order), track

    def _split_longest_track(self) -> None:
        """Give an idle worker the later half of the track that has the most left to scan."""
        if self._longest is None:
            self._longest = sorted(map(self._ranked, self._tracks))
        while self._longest:
            rank, _, track = self._longest[0]
            if not track.left.rows:
                heapq.heappop(self._longest)
            elif (ranked := self._ranked(track))[0] != rank:
                heapq.heapreplace(self._longest, ranked)
            else:
                left, sizes = track.left, track.block.owner.sizes
                *_, taken = _cut(left, 1 + (left.rows > sizes.span_rows), track.block.slab_rows)
                track.left = Range(left.start, taken.start)
                self._add_track(track.block, None, taken)
                return

    def _scan(self, track: _Track) -> Task:
        block, owner, (start, stop) = track.block, track.block.owner, track.left
        # Rows that the block need not meet are covered by the first scan, at no cost.
        left = Range(min(max(start, owner.search.first_row(block.rows)), stop - 1), stop)
        met = next(_cut(left, math.ceil(left.rows / owner.sizes.span_rows), block.slab_rows))
        span, track.left = Range(start, met.stop), Range(met.stop, stop)
        partial = Partial(
            block.rows, Range((span if track.seed is None else track.seed.span).start, span.stop)
        )
        spent = self._take_spent(owner, _REMOVED_BY_A_SCAN)
        return Task(
            bind(scan_span, owner.search, block.slab_rows, partial, track.seed, spent),
            f"the scan of queries {_shown(block.rows)} among rows {_shown(span)}",
            owner.search.work.seconds(block.rows.rows, met.rows),
            (bind(self._scanned, track, partial, span), bind(self._lost_seed, track, partial)),
        )

    def _scanned(self, track: _Track, partial: Partial, span: Range, scanned: Scanned) -> None:
        block = track.block
        pairs = block.rows.rows * span.rows
        rows = pairs / block.owner.ledger.training_rows
        self._on_progress(Progress(rows, None, scanned.kernels, pairs, scanned.pairs))
        used = [] if track.seed is None else [track.seed]
        if not track.left.rows:
            del self._tracks[track]
        if scanned.finished is not None:
            self._finished(block, used, scanned.finished)
        elif track.left.rows:
            self._supersede(block, used, partial)
            track.seed = partial
            self._ready.appendleft(track)
        else:
            self._merged(block, used, partial, None)

    def _merge_if_due(self, block: _Block) -> None:
        """Start the next level of merges, once every training row is in one of the block's partials."""
        if block.unended:
            return
        partials = sorted(block.partials, key=lambda partial: partial.span)
        for group in _cut(Range(0, len(partials)), math.ceil(len(partials) / MERGED_AT_ONCE), 1):
            self._ready.appendleft(_Merge(block, partials[slice(*group)]))
            block.unended += 1
        block.partials.clear()

    def _merge(self, merge: _Merge) -> Task:
        block, partials = merge
        search, span = block.owner.search, Range(partials[0].span.start, partials[-1].span.stop)
        call: Callable[[], Any]
        if span.rows == block.owner.ledger.training_rows:
            call, on_result = bind(finish_block, search, block.rows, partials), bind(self._finished, *merge)
        else:
            merged = Partial(block.rows, span)
            call, on_result = (
                bind(merge_partials, search, merged, partials),
                bind(self._merged, *merge, merged),
            )
        return Task(
            call, f"the merge for queries {_shown(block.rows)}", 0, (on_result, bind(self._lost, *merge))
        )

    def _merged(self, block: _Block, used: list[Partial], partial: Partial, _: None) -> None:
        self._supersede(block, used, partial)
        block.partials.add(partial)
        block.unended -= 1
        self._merge_if_due(block)

    def _finished(self, block: _Block, used: list[Partial], finished: Finished) -> None:
        self._supersede(block, used, None)
        self._open.remove(block)
        block.owner.ledger.finish(finished)
        self._on_progress(Progress(0, block.owner.ledger.tally))

    def _lost_seed(self, track: _Track, partial: Partial, error: LostPartialError) -> None:
        assert track.seed is not None
        left, track.left = Range(partial.span.start, track.left.stop), Range(0, 0)
        del self._tracks[track]
        self._scan_again(track.block, left, error)

    def _lost(self, block: _Block, partials: list[Partial], error: LostPartialError) -> None:
        block.partials |= set(partials) - {error.args[0]}
        self._scan_again(block, error.args[0].span, error)

    def _scan_again(self, block: _Block, span: Range, error: LostPartialError) -> None:
        """Start a track for the rows of a lost checkpoint, in place of the track or merge that needed it."""
        if not block.losses_left:
            raise error
        block.losses_left -= 1
        block.owner.needed.pop(lost := error.args[0], None)
        self._on_progress(Progress(-block.rows.rows * lost.span.rows / block.owner.ledger.training_rows))
        block.unended -= 1
        self._add_track(block, None, span)

    def _supersede(self, block: _Block, used: list[Partial], made: Partial | None) -> None:
        """Mark the checkpoints that `made` replaces as spent, once their last user is known to have ended.
        So a task that Dask runs again, because its worker died with the result, still finds its input."""
        owner = block.owner
        if made is not None:
            owner.needed[made] += block.rows.rows
        for partial in used:
            owner.needed[partial] -= block.rows.rows
            if owner.needed[partial] <= 0:
                del owner.needed[partial]
                owner.spent.append(partial)
                self._untidy[owner] = None

    def _take_spent(self, owner: _Searching, most: int) -> list[Partial]:
        taken = owner.spent[-most:]
        del owner.spent[-most:]
        if not owner.spent:
            self._untidy.pop(owner, None)
        return taken

    def _removal(self) -> Task | None:
        """A task that removes the spent checkpoints which no scan has taken along, for an idle worker."""
        if (owner := next(iter(self._untidy), None)) is None:
            return None
        call = bind(remove_partials, owner.search, self._take_spent(owner, _REMOVED_AT_ONCE))
        return Task(call, "the removal of spent checkpoints", 0, (lambda _: None, None))


def _shown(rows: Range) -> str:
    return f"{rows.start}:{rows.stop}"


def _unscanned(pending: Pending, training_rows: int, tracks: int, chunk_rows: int) -> Iterator[Range]:
    """The training rows that are left, in about `tracks` equal ranges."""
    left, start = training_rows - pending.scanned_rows, 0
    for span in [*(partial.span for partial in pending.partials), Range(training_rows, training_rows)]:
        if start < span.start:
            gap = Range(start, span.start)
            yield from _cut(gap, max(1, round(tracks * gap.rows / left)), chunk_rows)
        start = span.stop


def _cut(rows: Range, pieces: int, grain: int) -> Iterator[Range]:
    """Nearly equal pieces, cut at multiples of `grain` where those are fine enough."""
    grain = grain if rows.rows >= 8 * pieces * grain else 1
    start = rows.start
    for piece in range(1, pieces + 1):
        stop = rows.stop if piece == pieces else (rows.start + rows.rows * piece // pieces) // grain * grain
        if stop > start:
            yield Range(start, stop)
            start = stop
