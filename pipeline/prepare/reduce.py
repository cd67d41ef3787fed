"""One pass over a view, summed over fixed blocks in row order, so that no plan changes a bit."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial as bind
from functools import reduce

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, power_of_two_below, ranges
from tileknn.storage.workspace.folder import Folder, saved_arrays

Sums = dict[str, Array]  # Empty for no rows.
_Measure = Callable[[Slab], Sums]
_Combine = Callable[[Sums, Sums], Sums]

_BLOCK_VALUES = 2**18
_BLOCKS_IN_TASK = 64
# Only the client can save the total, so saving it after every task would hold up a cluster.
_CHECKPOINT_SECONDS = 1.0


def block_rows(view: View) -> int:
    """The rows that a pass measures at a time. They fix the order of its sums, and so its bits."""
    return power_of_two_below(min(2**15, max(_BLOCK_VALUES // _widest(view), 8)))


def _widest(view: View) -> int:
    return view.row_values if view.sparse else max(view.dataset.layout.width, view.encoded_width)


def pass_bytes(view: View, sums_bytes: int) -> int:
    """The memory of a pass's task, given the size of one set of sums."""
    return (
        view.fixed_bytes + block_rows(view) * (view.row_bytes + 24 * _widest(view)) + 6 * sums_bytes + 2**23
    )


def pass_tasks(view: View) -> int:
    return -(-len(view.dataset) // (_BLOCKS_IN_TASK * block_rows(view)))


@dataclass(frozen=True)
class Passes:
    """Makes passes over views, and keeps their checkpoints."""

    engine: Engine
    checkpoints: Folder
    prefix: str  # Begins the names of the checkpoints.
    rows: tuple[int, int] | None = None  # The range to pass over, if not all rows.

    def saved(self, name: str, make: Callable[[], Array]) -> Array:
        """The array that an earlier run saved under this name. If none did, it is made and saved."""
        return saved_arrays(self.checkpoints, f"{self.prefix}-{name}", lambda: {name: make()})[name]

    def reduce(self, name: str, view: View, measure: _Measure, combine: _Combine, sums_bytes: int) -> Sums:
        """Combine the measures of all blocks. `sums_bytes` is the size of one set of sums."""
        engine, name = self.engine, f"{self.prefix}-{name}"
        start, stop = self.rows or (0, len(view.dataset))
        total = self.checkpoints.load_arrays(name) or {}
        resume_at = int(total.pop("next_row", start))
        engine.observer.begin("measuring", stop - start, resume_at - start)
        stretches = ranges(resume_at, stop, _BLOCKS_IN_TASK * block_rows(view))
        tasks = (bind(_sum_stretch, view, measure, combine, *stretch) for stretch in stretches)
        due, task_bytes = 0.0, pass_bytes(view, sums_bytes)
        for (first, last), sums in zip(stretches, engine.map(tasks, task_bytes), strict=True):
            total = _combined(combine, total, sums)
            if last == stop or time.monotonic() >= due:
                self.checkpoints.save_arrays(name, {**total, "next_row": last})
                due = time.monotonic() + _CHECKPOINT_SECONDS
            engine.observer.advance(last - first)
        return total or measure(view.no_slab)


def _sum_stretch(view: View, measure: _Measure, combine: _Combine, start: int, stop: int) -> Sums:
    return reduce(bind(_combined, combine), map(measure, view.slabs(start, stop, block_rows(view))), Sums())


def _combined(combine: _Combine, first: Sums, second: Sums) -> Sums:
    return combine(first, second) if first and second else first or second
