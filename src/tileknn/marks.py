"""Options in messages are marked, so that each caller can read them in its own spelling.

A message writes an option as on the command line, with its value if it has one, in backticks:
"Skip them with `--bad-rows skip`." A value that is a user's text goes through `in_quotes` or `as_typed`.
"""

import json
import re

_STRING = r'"(?:[^"\\]|\\.)*"'
# Text in quotes is a user's, such as a column's name. It is matched only to be passed over.
MARK = re.compile(
    rf"`(?P<flag>--[a-z][a-z-]+|-[a-z])(?: (?:(?P<strings>{_STRING}(?:,{_STRING})*)|(?P<word>[^`]+)))?`"
    r"|(?<!\w)(?P<quote>['\"]).*?(?P=quote)(?!\w)"
)


def in_quotes(*values: object) -> str:
    """Any text as a marked option's value. Several make a list."""
    return ",".join(json.dumps(str(value), ensure_ascii=False) for value in values)


def as_typed(*values: object) -> str:
    """As `in_quotes`, but values that a shell takes as they are stay bare."""
    are_plain = all(re.fullmatch(r"[\w@%+=:./*-]+", str(value)) for value in values)
    return ",".join(map(str, values)) if are_plain else in_quotes(*values)


def on_command_line(message: str) -> str:
    """The message with each option as it is typed in a shell."""

    def typed(mark: re.Match[str]) -> str:
        if not mark["strings"]:
            return mark[0][1:-1] if mark["flag"] else mark[0]
        value = re.sub(r'(["`$]|\\(?=["`$\\]|$))', r"\\\1", ",".join(json.loads(f"[{mark['strings']}]")))
        return f'{mark["flag"]} "{value}"'

    return MARK.sub(typed, message)
