"""Times as people write them: numbers, or dates and moments in ISO 8601."""

import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np

from tileknn.storage.readers.values.numerals import PLAIN, Notation
from tileknn.storage.rows import Array

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


def parse_time(text: str, notation: Notation = PLAIN) -> int | float | None:
    """A number as a float, or a date as whole microseconds since 1970. Without an offset it is in UTC."""
    text = text.strip()
    is_date = text[4:5] == "-" and text[:4].isdigit()  # Most are told at once, which spares the patterns.
    if not is_date and (number := notation.parse(text)) is not None:
        return float(number) if math.isfinite(number) else None
    with suppress(ValueError):
        moment = datetime.fromisoformat(
            f"{text}-01" if len(text) == len("2024-03") else text.removesuffix(" UTC")
        )
        return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND
    return None


def plain_times(texts: Array, notation: Notation) -> Array:
    """The texts, with numbers spelled plainly and with nothing where they are no time."""

    def plain(text: str) -> str:
        time = parse_time(text, notation)
        return "" if time is None else repr(time) if isinstance(time, float) else text

    spelled = {text: plain(text) for text in set(texts.tolist())}
    return np.array([spelled[text] for text in texts.tolist()], object)
