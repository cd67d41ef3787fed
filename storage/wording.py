"""Phrases that messages and reports share."""

import difflib
from collections.abc import Iterable


def quoted(text: str) -> str:
    """The user's text in quotes, cut short if it is long."""
    return repr(text if len(text) <= 40 else text[:40] + "…")


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def each_of(count: int, noun: str) -> str:
    return "each of " * (count != 1) + counted(count, noun)


def list_some(items: Iterable[str], most: int = 20) -> str:
    """The first items, and a count of the rest."""
    every = list(items)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return (", ".join(every[:most]) or "nothing") + rest


def suggestion(typed: str, names: Iterable[str]) -> str:
    """A sentence that offers the name closest to a mistyped one, or nothing if none is close."""
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f" Did you mean '{by_lower[close[0]]}'?" if close else ""
