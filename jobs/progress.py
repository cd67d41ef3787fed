"""Progress on stderr: a bar in a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from tileknn.pipeline.engine.engine import Observer
from tileknn.pipeline.engine.tally import Tally
from tileknn.storage.wording import counted

if TYPE_CHECKING:
    from rich.progress import Progress

_LINE_SECONDS = 5.0


class _Lines(Observer):
    _stage = ""

    def begin(self, stage: str, rows: float, done: float = 0) -> None:
        self._repeats = stage == self._stage
        self._stage, self._rows, self._done, self._resumed = stage, rows, done, done
        self._started = time.monotonic()
        if not self._repeats:
            self._shown = self._started
        self._accuracy = self._last = ""
        self._show()

    def advance(self, rows: float, tally: Tally | None = None) -> None:
        self._done += rows
        if tally is not None and "classes" in tally and (judged := tally["classes"][0].sum()):
            self._accuracy = f", accuracy {tally['classes'][2].sum() / judged:.2%}"
        self._show()

    @property
    def _share(self) -> float:
        return min(1.0, self._done / self._rows) if self._rows else 1.0

    def _figures(self) -> str:
        figures = f"{self._share:.0%} of {counted(round(self._rows), 'row')}"
        if self._done > self._resumed:
            rate = (self._done - self._resumed) / max(1e-6, time.monotonic() - self._started)
            left = timedelta(seconds=round(max(0, self._rows - self._done) / rate))
            figures += f", {rate:,.0f} rows/s, {left} left"
        return figures + self._accuracy

    def _show(self) -> None:
        # The first and the last line show, and the last again if the accuracy came after it. The dozens of
        # passes that prepare a table's folds count as one stage.
        news = f"last{self._accuracy}" if self._share > 0.9999 else "first"
        if (news != self._last and not self._repeats) or time.monotonic() - self._shown > _LINE_SECONDS:
            self._last, self._shown = news, time.monotonic()
            print(f"{self._stage}: {self._figures()}", file=sys.stderr, flush=True)


class _Bar(_Lines):
    def __init__(self, progress: "Progress") -> None:
        self._progress, self._task = progress, progress.add_task("starting", total=None, figures="")

    def _show(self) -> None:
        self._progress.update(
            self._task, description=self._stage, total=1, completed=self._share, figures=self._figures()
        )


@contextmanager
def show_progress(*, quiet: bool) -> Iterator[Observer]:
    if quiet or not sys.stderr.isatty():
        yield Observer() if quiet else _Lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn

    columns = SpinnerColumn(), "{task.description}", BarColumn(20), "{task.fields[figures]}"
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield _Bar(progress)
