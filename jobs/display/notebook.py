"""A result as HTML for a notebook. It takes its colors from the page, and so suits light and dark themes."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tileknn.jobs.display.summaries import ShownTable
from tileknn.jobs.text import printable

if TYPE_CHECKING:
    import pyarrow as pa

_MOST_LINES, _MOST_COLUMNS, _LONGEST_CELL = 20, 20, 80
# The class is doubled to outweigh the notebook's own rules.
_STYLE = """<style>
.tileknn.tileknn p { margin: .2em 0; text-align: left; overflow-wrap: anywhere }
.tileknn.tileknn .warning { padding: .2em .6em; border-left: 3px solid #e0922b; background: #e0922b22 }
.tileknn .scroll { width: fit-content; max-width: 100%; margin: .5em 0; overflow: auto }
.tileknn .long { max-height: 22em; scrollbar-color: #8888 transparent }
.tileknn.tileknn .note { margin: -.3em 0 .6em; font-size: .85em; opacity: .7 }
.tileknn.tileknn table { margin: 0; border-collapse: collapse; table-layout: auto }
.tileknn.tileknn :is(th, td) { padding: .2em .7em; max-width: none; text-align: right; white-space: pre }
.tileknn.tileknn .name { text-align: left }
</style>"""


def as_html(title: str, warnings: Iterable[str], paragraphs: Iterable[str | ShownTable]) -> str:
    parts = [f"<p><b>{_escaped(title)}</b></p>"]
    parts += [f'<p class="warning">{_escaped(warning)}</p>' for warning in warnings]
    parts += [f"<p>{_escaped(one)}</p>" if isinstance(one, str) else _table(one) for one in paragraphs if one]
    # Jupyter would typeset what stands between two dollar signs.
    return f'<div class="tileknn tex2jax_ignore mathjax_ignore">{_STYLE}{"".join(parts)}</div>'


def shown_lines(lines: "pa.Table") -> ShownTable:
    """Spell the first columns of some lines of a result's table."""

    def spell(value: object) -> str:
        return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    shown, rest = lines.select(range(min(_MOST_COLUMNS, lines.num_columns))), ["…"]
    rest *= shown.num_columns < lines.num_columns
    rows = ([*map(spell, line.values()), *rest] for line in shown.to_pylist())
    return ShownTable([*shown.column_names, *rest], rows)


def _table(table: ShownTable) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        kinds = (' class="name"', "")
        spelled = (
            f"<{tag}{kinds[position >= table.left]}>{_escaped(_cut(str(cell)))}</{tag}>"
            for position, cell in enumerate(cells)
        )
        return f"<tr>{''.join(spelled)}</tr>"

    head = f"<thead>{line('th', table.header)}</thead>" if any(table.header) else ""
    body = [line("td", row) for row in table.rows]
    whole = f"<table>{head}<tbody>{''.join(body)}</tbody></table>"
    if len(body) <= _MOST_LINES:
        return f'<div class="scroll">{whole}</div>'
    # Some systems hide their scroll bars.
    return f'<div class="scroll long">{whole}</div><p class="note">Scroll for all {len(body)} lines.</p>'


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
