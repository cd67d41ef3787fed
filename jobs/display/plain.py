"""Lines and tables as text, in which users' text is never read as markup or as terminal commands."""

import sys
from collections.abc import Iterable
from typing import TextIO

from tileknn.jobs.display.summaries import ShownTable
from tileknn.jobs.text import printable


def print_paragraphs(paragraphs: Iterable[str | ShownTable], file: TextIO | None = None) -> None:
    for one in paragraphs:
        if isinstance(one, str):
            print(printable(one), file=file)
        else:
            _print_table(one, file or sys.stdout)


def _print_table(shown: ShownTable, file: TextIO) -> None:
    from rich.console import Console  # Slow to import, and most summaries have no table.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(shown.header))
    for position, name in enumerate(shown.header):
        table.add_column(name, justify="left" if position < shown.left else "right", overflow="fold")
    for row in shown.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Anywhere else there are no colors, and no line is folded.
    plain = Console(file=file, width=10_000, color_system=None, force_jupyter=False)
    (Console(file=file) if file.isatty() else plain).print(table)
