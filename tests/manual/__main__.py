"""Bring the manual up to date: `python -m tests.manual [PAGE...]`.

It writes the generated reference, and replaces each output that a page shows and its example no longer
prints. Read the diff afterwards: the text around an output may have to change too.
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.manual.examples import PAGES, run_page
from tests.manual.reference import GENERATED


def refresh_outputs(page: Path) -> None:
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        stale = [output for output in run_page(text) if not output.is_current]
    for output in reversed(stale):
        start, end = output.span
        text = text[:start] + output.printed + text[end:]
    if stale:
        page.write_text(text, "utf-8")
        print(f"{page}: outputs replaced: {len(stale)}")


if __name__ == "__main__":
    for page, generate in GENERATED.items():
        page.write_text(generate(), "utf-8")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh_outputs(page)
