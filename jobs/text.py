"""Users' text, made safe for a terminal or a log."""

import re

# Control characters, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    return _UNSAFE.sub(lambda letter: ascii(letter[0])[1:-1], str(value))


def some_of(names: list[str], most: int = 5) -> str:
    listed = ", ".join(f"'{name}'" for name in names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
