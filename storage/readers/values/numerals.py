"""Numbers as people write them: either decimal mark, groups of thousands, and words for nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array
from tileknn.storage.wording import quoted

MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "?", "-", "."})
# Fewer, and by letter case, since `Na`, `None` and `-` are good names of classes.
MISSING_LABELS = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", "\\N", "?"}
)
ZERO_PADDED = re.compile(r"0\d{2,}")  # As codes are. Two digits may well be a month or an hour.
_DECIMALS = {".": ".", "point": ".", ",": ",", "comma": ","}
_TRUTH = {"true": 1.0, "false": 0.0}
_SPACES = " \u00a0\u202f'’"  # Between groups of thousands; the Swiss use an apostrophe.


def _spelling(decimal: str, groups: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}([{groups}])\d{{3}}(?:\1\d{{3}})*)"
    return re.compile(rf"[-+−]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_SPELLINGS = {".": _spelling(".", "," + _SPACES), ",": _spelling(",", "." + _SPACES)}
_PLAIN_FRACTION = re.compile(r"-?[0-9]+\.(?:[0-9]{4,}|[0-9]{1,2})")  # Three decimals may be a group.
_WORDS = re.compile(r"[-+]?(nan|inf|infinity)|true|false", re.IGNORECASE)


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    cell = cell.strip()
    return bool(_SPELLINGS["."].fullmatch(cell) or _SPELLINGS[","].fullmatch(cell) or _WORDS.fullmatch(cell))


def is_text(cell: str) -> bool:
    """Whether a cell is neither a number nor a word for a missing one."""
    return cell.strip().lower() not in MISSING_WORDS and not is_number(cell)


def is_inexact_integer(cell: str) -> bool:
    """Whether a cell is a whole number that float64 would round."""
    return len(cell) > 15 and isinstance(number := PLAIN.parse(cell), int) and abs(number) > MAX_EXACT_INTEGER


def _marks(cell: str) -> list[str]:
    """The decimal marks with which a cell is a number."""
    return [mark for mark, pattern in _SPELLINGS.items() if pattern.fullmatch(cell)]


@dataclass(frozen=True)
class Notation:
    """How a file writes its numbers."""

    decimal: str
    grouped: bool  # Whether the other mark is known to set off thousands, so that 1,234 is 1234.

    def parse(self, cell: str) -> float | int | None:
        """The number in a cell, or None. A long whole one is an int, so that rounding can be detected."""
        cell = cell.strip()
        if _WORDS.fullmatch(cell):
            return _TRUTH[cell.lower()] if cell.lower() in _TRUTH else float(cell)
        match = _SPELLINGS[self.decimal].fullmatch(cell)
        if not match:
            return None
        if match[1]:
            if not self.grouped and len(_marks(cell)) == 2 and match[1] in ".,":
                return None
            cell = cell.replace(match[1], "")
        cell = cell.replace(",", ".").replace("−", "-")
        whole = re.fullmatch(r"([-+]?\d{16,308})(\.0*)?", cell)
        return int(whole[1]) if whole else float(cell)


PLAIN = Notation(".", grouped=False)


def plain_numbers(texts: Array, notation: Notation) -> Array:
    """The texts, with those numbers spelled plainly that have a mark of this notation."""
    if notation == PLAIN:
        return texts
    notation = Notation(notation.decimal, grouped=True)  # Or else 1.200 would later be taken for 1.2.
    numbers = {text: notation.parse(text) for text in set(texts.tolist()) if "." in text or "," in text}
    return np.array(
        [text if numbers.get(text) is None else repr(numbers[text]) for text in texts.tolist()], object
    )


def named_notation(request: Request) -> Notation | None:
    if request.decimal is None:
        return None
    if request.decimal not in _DECIMALS:
        raise InputError(f"`--decimal` takes point or comma, not {request.decimal!r}.")
    return Notation(_DECIMALS[request.decimal], grouped=True)


def find_notation(
    table: str, cells: Iterable[tuple[int, str]], separator: str, request: Request
) -> Notation | None:
    """The notation that the user named, or that `cells` (each with its line) show; None if they have
    neither mark."""
    if (named := named_notation(request)) and request.like is None:
        return named
    votes = {".": 0, ",": 0}
    doubtful: dict[str, tuple[int, str]] = {}  # Such as 1,234, by the mark in it.
    for line, cell in cells:
        if _PLAIN_FRACTION.fullmatch(cell):  # Most cells need no closer look.
            votes["."] += 1
        elif "." in cell or "," in cell:
            marks = _marks(cell.strip())
            if len(marks) == 1:
                votes[marks[0]] += 1
            elif marks:
                doubtful.setdefault("." if "." in cell else ",", (line, cell.strip()))
    # One option serves all of a job's files, so a later one that plainly has the other mark keeps it.
    if named and (votes[named.decimal] or not any(votes.values())):
        return named
    if any(votes.values()):
        decimal, other = ".," if votes["."] >= votes[","] else ",."
        return Notation(decimal, grouped=other in doubtful and not votes[other])
    # Semicolons come from places where 1.234 may well be a whole number.
    if "," in doubtful or (doubtful and separator == ";"):
        if usual := _DECIMALS.get(request.usual.get("decimal", "")):
            return Notation(usual, grouped=True)
        line, cell = doubtful.get(",") or doubtful["."]
        raise InputError(
            f"{table}, line {line}: {quoted(cell)} may have a decimal mark or a thousands separator, and no "
            "number near it tells which. Name the decimal mark with `--decimal point` or `--decimal comma`."
        )
    return PLAIN if doubtful else None
