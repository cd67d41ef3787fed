"""Messages in the spelling of their caller."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Found = TypeVar("Found")

_MESSAGES = ("error", "warnings", "gates", "shortfall", "places")  # The keys of a summary that hold any.


def respelled(summary: Found, spell: Callable[[str], str]) -> Found:
    """A copy of a summary, with `spell` applied to the messages in it and in the summaries that it holds."""

    def walk(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: walk(name, one) for name, one in value.items()}
        if isinstance(value, list) and key in (*_MESSAGES, "files"):
            return [walk(key, one) for one in value]
        return spell(value) if isinstance(value, str) and key in _MESSAGES else value

    return cast(Found, walk("", summary))
