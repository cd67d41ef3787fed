"""Progress on stderr: a bar in a terminal, plain lines in a log. A notebook shows a bar unasked."""

import contextvars
import html
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tileknn.pipeline.engine.engine import Observer
from tileknn.pipeline.engine.tally import Tally
from tileknn.storage.wording import counted

if TYPE_CHECKING:
    from rich.progress import Progress

_LINE_SECONDS = 5.0
_LONG_SECONDS, _REDRAW_SECONDS = 2.0, 1.0  # In a notebook, a shorter job shows nothing.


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


class _NotebookBar(_Lines):
    """A bar in the cell's output. A thread draws it, so that it appears even while one long task runs."""

    _latest = 0.0, "starting"

    def _show(self) -> None:
        self._latest = self._share, f"{self._stage}: {self._figures()}"

    def draw_until(self, is_over: threading.Event, publisher: Any) -> None:
        shown, is_drawn, started = {"display_id": uuid.uuid4().hex}, False, time.monotonic()
        while not is_over.wait(_REDRAW_SECONDS if is_drawn else _LONG_SECONDS):
            share, line = self._latest
            line += f" ({timedelta(seconds=round(time.monotonic() - started))} so far)"
            bar = f'<p><progress value="{share:.3f}"></progress> {html.escape(line)}</p>'
            publisher.publish({"text/html": bar, "text/plain": line}, transient=shown, update=is_drawn)
            is_drawn = True
        if is_drawn:
            publisher.publish({"text/html": "", "text/plain": ""}, transient=shown, update=True)


@contextmanager
def _in_notebook() -> Iterator[Observer]:
    """Show a long job's progress if this is the kernel of a notebook, and otherwise nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        yield Observer()
        return
    bar, is_over = _NotebookBar(), threading.Event()
    # The kernel knows by the context which cell is running.
    drawing = threading.Thread(
        target=contextvars.copy_context().run, args=(bar.draw_until, is_over, shell.display_pub), daemon=True
    )
    drawing.start()
    try:
        yield bar
    finally:
        is_over.set()
        drawing.join()


@contextmanager
def show_progress(*, quiet: bool | None) -> Iterator[Observer]:
    """Give the observer of a job. A `quiet` of None means that a caller in Python has not said."""
    if quiet is None:
        with _in_notebook() as observer:
            yield observer
        return
    if quiet or not sys.stderr.isatty():
        yield Observer() if quiet else _Lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn

    columns = SpinnerColumn(), "{task.description}", BarColumn(20), "{task.fields[figures]}"
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield _Bar(progress)
