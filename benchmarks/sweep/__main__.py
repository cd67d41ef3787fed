"""Every command, interface, metric and dtype at a small and a large size, beside the obvious peer.

Run `python -m benchmarks sweep`. It ends with the worst gaps. Both sides use two cores, and take turns after
one run each to warm up. A ratio is the peer's time over tileknn's.
"""

import argparse
import contextlib
import logging
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import process, timing
from benchmarks.answers import recall
from benchmarks.speed import cpu, table_lines
from benchmarks.sweep.cases import SIZES, Case, Contest, UnavailableError, cases
from benchmarks.sweep.rows import Rows, Shape

_SHAPES = {"small": Shape(2_000, 200, 20), "large": Shape(100_000, 2_000, 96)}
_TINY = Shape(200, 20, 20)
_OWN_SIZE = "own"
_DISK_BYTES = 2e9
# Idle threads spin for about this long, on the cores that the other side needs.
_SPIN_SECONDS = 0.05
# Without a target, a peer that takes longer than this is timed only once.
_SLOW_SECONDS = 0.5
_WORST = 12
# Every job takes some milliseconds to plan and commit, which would otherwise fill the list of gaps.
_LEAST_GAP_SECONDS = 0.02
_HEADER = ["Case", "Rows × queries × features", "tileknn", "Beside", "Its time", "Ratio", "Target", "Agree"]


class Row(NamedTuple):
    """The figures of one contest."""

    case: Case
    shape: str
    peer: str
    ours: float
    theirs: float
    agreement: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def is_gap(self) -> bool:
        if self.case.target is None:
            return self.ours - self.theirs > _LEAST_GAP_SECONDS
        return self.ratio < self.case.target

    @property
    def cells(self) -> list[str]:
        target = self.case.target
        verdict = "" if target is None else f"{target:g}×{'' if self.ratio >= target else ', MISSED'}"
        times = f"{self.ours:.3g}", self.peer, f"{self.theirs:.3g}", f"**{self.ratio:.2f}×**"
        agreement = "" if self.agreement is None else f"{self.agreement:.0%}"
        return [self.case.name, self.shape, *times, verdict, agreement]


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    for output in Path().glob("out*"):  # A finished output would not be computed again.
        shutil.rmtree(output) if output.is_dir() else output.unlink()
    time.sleep(_SPIN_SECONDS)
    start = time.perf_counter()
    answer = work()
    return time.perf_counter() - start, answer


def _agreement(ours: Any, theirs: Any) -> float | None:
    """The share of neighbors or predictions in common. A peer's rounding and ties can keep it below 1."""
    if not isinstance(ours, np.ndarray):
        return None
    if ours.ndim == 2:
        return recall(ours, theirs)
    return float(np.isclose(ours, theirs, atol=1e-6, equal_nan=True).mean())


def measure(case: Case, contest: Contest, runs: int) -> Row:
    (_, answer), (theirs, their_answer) = _timed(contest.ours), _timed(contest.theirs)
    sides = [contest.ours, contest.theirs]
    if case.target is None and theirs > _SLOW_SECONDS:  # Now that it is warm.
        theirs, sides = _timed(contest.theirs)[0], sides[:1]
    ours, *again = timing.medians_in_turns(
        runs, *(partial(lambda side: _timed(side)[0], one) for one in sides)
    )
    agreement = _agreement(answer, their_answer)
    return Row(case, str(contest.shape), contest.peer, ours, again[0] if again else theirs, agreement)


def _shape(text: str) -> Shape:
    try:
        return Shape(*map(int, text.split("x")))
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError("it must be like 50000x500x300") from None


def _options(known: list[Case]) -> argparse.Namespace:
    parser = timing.option_parser("sweep", __doc__)
    groups = ", ".join(dict.fromkeys(case.name.split("/")[0] for case in known))
    parser.add_argument("--only", metavar="NAME,...", help=f"cases or their groups: {groups}")
    parser.add_argument("--size", choices=SIZES, help="only the cases of this size")
    for size, shape in _SHAPES.items():
        text = f"another shape for that size ({shape})"
        parser.add_argument(f"--{size}", type=_shape, metavar="ROWSxQUERIESxFEATURES", help=text)
    options = parser.parse_args()
    options.cases = [] if options.only else known
    for name in options.only.split(",") if options.only else ():
        if not (named := [case for case in known if name in (case.name, case.name.split("/")[0])]):
            parser.error(f"no case is called {name}; choose from {', '.join(case.name for case in known)}")
        options.cases += named
    return options


def main() -> None:
    options, rows = _options(list(cases())), []
    timing.hold_to_cores()
    logging.getLogger("tileknn").setLevel(logging.ERROR)
    print(f"{cpu()}, {timing.CORES} cores. Seconds, at k = 10.\n", *table_lines([_HEADER]), sep="\n")
    for size in [options.size] if options.size else [*SIZES, _OWN_SIZE]:
        given = options.cut
        if size != _OWN_SIZE:
            given = Rows(getattr(options, size) or (_SHAPES[size] if options.cut == 1 else _TINY))
        with process.scratch(_DISK_BYTES / options.cut) as folder, contextlib.chdir(folder):
            for case in (case for case in options.cases if size in (case.sizes or [_OWN_SIZE])):
                try:
                    rows.append(measure(case, case.make(given), options.runs))
                except (ModuleNotFoundError, UnavailableError) as reason:
                    print(f"Skipped {case.name}: {reason}.", file=sys.stderr)
                else:
                    print(table_lines([rows[-1].cells])[0], flush=True)
    if gaps := sorted((row for row in rows if row.is_gap), key=lambda row: row.ratio):
        print("\nThe worst gaps:\n", *table_lines([_HEADER, *(row.cells for row in gaps[:_WORST])]), sep="\n")


if __name__ == "__main__":
    main()
