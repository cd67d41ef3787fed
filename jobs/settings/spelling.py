"""Respell the options that a message marks, for whoever reads it.

`--bad-rows skip` is `bad_rows="skip"` in Python and `bad_rows = "skip"` in a job file. An estimator has no
such parameter, so it does not give that advice.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from tileknn.errors import TileknnError
from tileknn.jobs.settings.options import OPTIONS, spelled
from tileknn.jobs.settings.parsers import as_given
from tileknn.marks import MARK, in_quotes, values_of

Spelling = Callable[[str], str]  # From a message with marks to what its reader sees.
AnySummary = TypeVar("AnySummary")

_NAMES = {spelled(name): name for name in OPTIONS} | {"-o": "output", "--no-header": "header"}
_ONLY_FLAGS = ("--accept", "--rescore", "--verify", "--json")  # The command line's own.
# The keys of a summary that hold messages.
_MESSAGES = ("error", "warnings", "gates", "shortfall", "hint", "places", "left_out", "reason")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?|inf")
_LACKING = "\0"  # Stands for an option that an estimator cannot take.


def _respell(message: str, write: Callable[[str, re.Match[str]], str] | None = None) -> str:
    """Replace each mark by `write(its option's name, the mark)`, or else by what is typed in a shell."""

    def replacement(mark: re.Match[str]) -> str:
        if write is not None and mark["flag"] in _NAMES:
            return write(_NAMES[mark["flag"]], mark)
        if mark["flag"] not in _NAMES and mark["flag"] not in _ONLY_FLAGS:
            return mark[0]
        if not mark["strings"]:
            return mark[0][1:-1]
        is_list = OPTIONS[_NAMES[mark["flag"]]].metavar == "A,B" if mark["flag"] in _NAMES else False
        # A name is found without its commas, which would cut it in two.
        text = ",".join(value.replace(",", "") if is_list else value for value in values_of(mark))
        escaped = re.sub(r'["`$]|\\(?=["`$\\]|$)', r"\\\g<0>", text)
        return f'{mark["flag"]} "{escaped}"'

    return MARK.sub(replacement, message)


def _literal(name: str, mark: re.Match[str]) -> str | None:
    """Write a mark's value as Python. TOML is the same, but for the capitals of True and False."""
    metavar, values = OPTIONS[name].metavar, values_of(mark)
    if metavar is None:
        return str(mark["flag"] != "--no-header" and values != ["False"])
    takes_names = metavar == "A,B" or OPTIONS[name].parse is as_given
    items = [one if _NUMBER.fullmatch(one) and not takes_names else in_quotes(one) for one in values]
    if len(items) > 1 or (items and metavar == "A,B"):
        return f"[{', '.join(items)}]"
    return items[0] if items else None


def _is_before(mark: re.Match[str], text: str) -> bool:
    return mark.string.startswith(text, mark.end())


def on_command_line(message: str) -> str:
    return _respell(message)


def in_python(message: str) -> str:
    def keyword(name: str, mark: re.Match[str]) -> str:
        if not values_of(mark) and _is_before(mark, " is "):
            return name
        return f"{name}={_literal(name, mark) or ''}{',' * _is_before(mark, ' `-')}"

    return _respell(message, keyword)


def in_job_file(message: str) -> str:
    def key(name: str, mark: re.Match[str]) -> str:
        value = _literal(name, mark) if values_of(mark) or not _is_before(mark, " is ") else None
        if value is None:
            return repr(name.removesuffix("_"))
        value = value.lower() if OPTIONS[name].metavar is None else value
        return f"{name.removesuffix('_')} = {value}{' and' * _is_before(mark, ' `-')}"

    return _respell(message, key)


def for_estimator(parameters: Mapping[str, str], message: str) -> str:
    """Spell options as an estimator's `parameters`, by option, and leave out advice that needs another."""

    def parameter(name: str, mark: re.Match[str]) -> str:
        if name not in parameters:
            return _LACKING + name
        value = _literal(name, mark)
        return parameters[name] if value is None else f"{parameters[name]}={value}"

    cause, *advice = re.split(r"(?<=\.) (?=[A-Z])", _respell(message, parameter))
    return " ".join([cause.replace(_LACKING, ""), *filter(None, map(_usable_advice, advice))])


def _usable_advice(sentence: str) -> str:
    """Keep those of the alternatives in "Do this, that, or the other." that lack nothing."""
    if _LACKING not in sentence:
        return sentence
    ways = sentence.removesuffix(".").split(", or ") if ", or " in sentence else []
    usable = ", or ".join(filter(None, (re.sub(f"(^|, )[^,]*{_LACKING}.*", "", way) for way in ways)))
    return usable and f"{usable[0].upper()}{usable[1:]}."


_current: ContextVar[Spelling] = ContextVar("spelling", default=on_command_line)


@contextmanager
def spelling(spell: Spelling) -> Iterator[None]:
    """Respell the errors that leave this block, and the warnings that are logged in it."""
    token = _current.set(spell)
    try:
        yield
    except TileknnError as error:
        if (message := spell(str(error))) != str(error):
            error.args = (message,)
        raise
    finally:
        _current.reset(token)


def for_caller(message: str) -> str:
    """Respell a message as the enclosing `spelling` block does, or else for the command line."""
    return _current.get()(message)


def respelled(summary: AnySummary, spell: Spelling) -> AnySummary:
    """Copy a summary, with the messages in it and in the summaries that it holds respelled."""

    def walk(value: Any, is_message: bool) -> Any:
        if isinstance(value, dict):
            return {key: walk(one, is_message or key in _MESSAGES) for key, one in value.items()}
        if isinstance(value, list):
            return [walk(one, is_message) for one in value]
        return spell(value) if is_message and isinstance(value, str) else value

    return cast(AnySummary, walk(summary, is_message=False))
