"""Make users' text safe for a terminal, a log or a page, and log warnings."""

import logging
import re

from tileknn.jobs.settings.spelling import for_caller
from tileknn.storage.wording import list_some

# Control characters, line separators, direction overrides, lone surrogates and non-characters. Joiners and
# wide spaces stay: Persian, Indic scripts, Japanese and emoji need them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(value: object) -> str:
    """Write as escapes the characters that could command a terminal or disguise a line."""
    return _UNSAFE.sub(lambda letter: ascii(letter[0])[1:-1], str(value))


def warn(message: str, level: int = logging.WARNING) -> None:
    logging.getLogger("tileknn").log(level, "%s", printable(for_caller(message)))


def some_of(names: list[str]) -> str:
    """List the first few names in quotes, and count the rest."""
    return list_some((f"'{name}'" for name in names), 5)
