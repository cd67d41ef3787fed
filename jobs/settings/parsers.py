"""Turn an option's value, typed on a command line or passed from Python or TOML, into what it means.

Each parser raises `ValueError` with what it expected.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Parser = Callable[[Any], Any]


def as_given(value: Any) -> Any:
    return value


def flag(value: Any) -> bool:
    if isinstance(value, str) or value not in (True, False):
        raise ValueError("true or false")
    return bool(value)


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path or a URL")
    return str(os.fspath(value))


def names_parts(output: str | None) -> bool:
    """Whether an output's name asks for a folder of Parquet parts."""
    return output is not None and output.lower().endswith((".parquet/", f".parquet{os.sep}"))


def whole(low: int, high: int | None = None) -> Parser:
    def parse(value: Any) -> int:
        if re.fullmatch(r"\s*[-+]?\d+\s*", str(value)) and low <= int(value) <= (high or int(value)):
            return int(value)
        raise ValueError(
            f"a whole number from {low} to {high}" if high else f"a whole number, at least {low}"
        )

    return parse


def number(expected: str, allowed: Callable[[float], bool]) -> Parser:
    def parse(value: Any) -> float:
        with suppress(ValueError):
            if allowed(parsed := float(str(value))):
                return parsed
        raise ValueError(expected)

    return parse


share = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
not_negative = number("a number, at least 0", lambda value: 0 <= value < math.inf)


@dataclass(frozen=True)
class _OneOf:
    choices: tuple[str, ...]
    aliases: Mapping[str, str]

    def __call__(self, value: Any) -> str:
        word = re.sub(r"[- ]", "_", str(value).strip().lower())
        word = self.aliases.get(word, word)
        if word not in self.choices:
            raise ValueError(f"one of {', '.join(self.choices)}")
        return word


@dataclass(frozen=True)
class _ListOf:
    parse_item: Parser

    def __call__(self, value: Any) -> tuple[Any, ...]:
        items = (
            value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
        )
        if parsed := tuple(dict.fromkeys(map(self.parse_item, items))):
            return parsed
        raise ValueError("at least one value")


def one_of(*choices: str, aliases: Mapping[str, str] | None = None) -> Parser:
    return _OneOf(choices, aliases or {})


def list_of(parse_item: Parser) -> Parser:
    return _ListOf(parse_item)


def choices_of(parse: Parser) -> tuple[str, ...]:
    """The words that a parser takes, alone or in a list, if it takes only certain ones."""
    if isinstance(parse, _ListOf):
        return choices_of(parse.parse_item)
    return parse.choices if isinstance(parse, _OneOf) else ()


def size(value: Any) -> int:
    from dask.utils import parse_bytes

    with suppress(ValueError, OverflowError):
        if str(value).strip()[:1].isdigit():  # Dask takes a bare unit for one of it.
            return parse_bytes(str(value))
    raise ValueError("a size such as 800MB or 4GiB")


def row_range(value: Any) -> tuple[int, int | None]:
    if isinstance(value, slice | range) and value.step in (None, 1):
        value = (value.start, value.stop)
    if isinstance(value, tuple | list):
        value = ":".join("" if bound is None else str(bound) for bound in value)
    match = re.fullmatch(r"(\d*):(\d*)", str(value).replace(" ", ""))
    if match is None or (match[2] and int(match[2]) < int(match[1] or 0)):
        raise ValueError("START:STOP, counting from 0, such as 0:1000")
    return int(match[1] or 0), int(match[2]) if match[2] else None


def folds(value: Any) -> int | str:
    try:
        return "loo" if str(value).strip().lower() == "loo" else int(whole(2, 1000)(value))
    except ValueError as error:
        raise ValueError(f"{error}, or loo") from None


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text that is not empty")
    return value.strip()


def column_weights(value: Any) -> dict[str, float] | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, str):
        pairs = [item.rpartition("=")[::2] for item in value.split(",")]
    else:
        pairs = list(value.items()) if hasattr(value, "items") else []
    with suppress(ValueError):
        weights = {str(name).strip(): abs(not_negative(weight)) for name, weight in pairs}
        if pairs and len(weights) == len(pairs) and "" not in weights:
            return weights
    form = "age=3,income=0.5" if isinstance(value, str) else "{'age': 3, 'income': 0.5}"
    raise ValueError(f"auto, or columns that each have one weight of at least 0, such as {form}")
