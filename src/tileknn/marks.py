"""How a message marks an option, so that each caller can read it in its own spelling.

A message writes an option as on the command line, with its value if it has one, in backticks:
"Skip them with `--bad-rows skip`." A value that is a user's text goes through `in_quotes` or `as_typed`.
`jobs.settings.spelling` respells the marks where a message leaves the product.
"""

import json
import re

_STRING = r'"(?:[^"\\]|\\.)*"'
# Text in quotes is a user's, such as a column's name. It is matched only to be passed over.
MARK = re.compile(
    rf"`(?P<flag>--[a-z][a-z-]*|-[a-z])(?: (?:(?P<strings>{_STRING}(?:,{_STRING})*)|(?P<word>[^`]+)))?`"
    r"|(?<!\w)(?P<quote>['\"]).*?(?P=quote)(?!\w)"
)


def in_quotes(*values: object) -> str:
    """Write any text as a marked option's value. Several values make a list."""
    return ",".join(json.dumps(str(value), ensure_ascii=False) for value in values)


def as_typed(*values: object) -> str:
    """Write values as `in_quotes` does, but bare if a shell would take them so."""
    are_plain = all(re.fullmatch(r"[\w@%+=:./*-]+", str(value)) for value in values)
    return ",".join(map(str, values)) if are_plain else in_quotes(*values)


def values_of(mark: re.Match[str]) -> list[str]:
    """Read a mark's value back, as the items of a list. It is empty if the option stands alone."""
    if mark["strings"]:
        return list(json.loads(f"[{mark['strings']}]"))
    return mark["word"].split(",") if mark["word"] else []
