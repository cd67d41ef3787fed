"""Times and dates as people write them."""

import functools
import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from tileknn.storage.readers.values.numerals import PLAIN, Notation
from tileknn.storage.rows import Array

_EPOCH, _MICROSECOND, _ONE_DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1), timedelta(1)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
_DAY = (
    r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}|(?:19|20)\d\d[-/](?:0\d|1[0-2])"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d\d?\.?[- /]?{_MONTH}[- /,]*\d{{2,4}}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}})|{_MONTH}[- /](?:\d\d){{1,2}}|\d{{4}}[- /]{_MONTH}"
)
_DATE = re.compile(rf"(?:{_DAY})(?:[t, ]+{_CLOCK})?|\d{{8}}t\d{{4,6}}z?", re.IGNORECASE)
# Which of its numbers is the day, the month or the year depends on who wrote it.
_AMBIGUOUS_DATE = re.compile(rf"\d\d?[-/]\d|{_MONTH}[- /]\d\d$", re.IGNORECASE)
_LEADING_DAY = re.compile(r"\d\d?(?!\d)")
_DISPUTED_YEARS = range(50, 69)  # POSIX puts these in the 2000s, and spreadsheets in the 1900s.


def is_date(text: str) -> bool:
    return _DATE.fullmatch(text) is not None


def days_since_1970(text: str) -> float:
    """A date as a number. It is infinite if the text is no date, or could be several."""
    if not is_date(text) or _AMBIGUOUS_DATE.match(text):
        return math.inf
    try:
        return _since_1970(_parse_date(text)) / _ONE_DAY
    except ValueError:
        return math.inf


def _parse_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        moment: datetime = _date_parser().parse(text.upper(), _EPOCH, dayfirst="." in text[:3])
    # dateutil tries other orders where this one fails: 01.13.2024 would be in January, and 01.12.2024 not.
    if (day := _LEADING_DAY.match(text)) and int(day[0]) != moment.day:
        raise ValueError(text)
    return moment


@functools.cache
def _date_parser() -> Any:
    from dateutil.parser import parser, parserinfo

    class FixedCenturies(parserinfo):  # type: ignore[misc]
        """Reads a year of two digits alike on any day. dateutil's own rule goes by the current year."""

        def convertyear(self, year: int, century_specified: bool = False) -> int:
            if century_specified or year >= 100:
                return year
            if year in _DISPUTED_YEARS:
                raise ValueError(year)
            return year + (2000 if year < _DISPUTED_YEARS.start else 1900)

    return parser(FixedCenturies())


def _since_1970(moment: datetime) -> timedelta:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH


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
        return _since_1970(moment) // _MICROSECOND
    return None


def plain_times(texts: Array, notation: Notation) -> Array:
    """The texts, with numbers spelled plainly and with nothing where they are no time."""

    def plain(text: str) -> str:
        time = parse_time(text, notation)
        return "" if time is None else repr(time) if isinstance(time, float) else text

    spelled = {text: plain(text) for text in set(texts.tolist())}
    return np.array([spelled[text] for text in texts.tolist()], object)
