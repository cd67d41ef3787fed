"""The condition of `--where`: comparisons of columns with literals. It is parsed, and never run."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NoReturn

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.values.numerals import MISSING_WORDS, PLAIN, is_number
from tileknn.storage.readers.values.times import days_since_1970, parse_time
from tileknn.storage.rows import Array
from tileknn.storage.store.labels import TRUTH_VALUES, clean_label
from tileknn.storage.wording import quoted

Literal = bool | int | float | str

_TOKEN = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`(?P<quoted>[^`]+)`|(?P<number>\.?\d[\w.]*)"""
    r"|(?P<word>[^\W\d][\w.]*)|(?P<sign>[<>!=]+|#)|(?P<space>\s+)"
)
_WORDS = {"and": "and", "or": "or", "not": "not", "in": "in", "true": "True", "false": "False"}
_SIGNS = {"=": "==", "<>": "!=", "#": "?"}  # Python would take the last for a comment, and ignore the rest.
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_CHARACTERS = 2**20


@dataclass(frozen=True)
class Comparison:
    """A column's cells against literals of one kind: before or after the only one, or equal to any."""

    column: str
    literals: frozenset[Literal]
    order: Callable[[Any, Any], bool] | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def holds(self, cells: Mapping[str, Array]) -> Array:
        """Whether each row meets it, given the text of each column."""
        read, listed = self._reader(), cells[self.column].tolist()
        wanted = {read(str(one)) if isinstance(one, str) else one for one in self.literals}
        order, bound = self.order, next(iter(wanted), None)
        meets = {
            text: read(text) in wanted if order is None else bool(text) and order(read(text), bound)
            for text in set(listed)
        }
        if len(verdicts := set(meets.values())) == 1:
            return np.full(len(listed), verdicts.pop())
        return np.fromiter(map(meets.__getitem__, listed), bool, len(listed))

    def _reader(self) -> Callable[[str], Any]:
        """What makes a cell comparable. The literals say whether it is a number, a date or text."""
        if not all(isinstance(one, str) for one in self.literals):
            return self._number
        are_dates = all(_DATE.match(str(one)) and parse_time(str(one)) is not None for one in self.literals)
        return self._date if are_dates and self.literals else clean_label

    def _number(self, text: str) -> float:
        if (word := text.strip().lower()) in MISSING_WORDS:
            return math.nan
        if (number := TRUTH_VALUES.get(word, PLAIN.parse(word))) is None:
            remedy = "To compare it as text, put the value in quotes"
            self._refuse(text, "a number", "Say which `--decimal` mark it has" if is_number(word) else remedy)
        return number

    def _date(self, text: str) -> float:
        if isinstance(time := parse_time(text), int):
            return time
        if math.isfinite(days := days_since_1970(text.strip())):
            return round(days * 86_400) * 10**6
        if text.strip().lower() not in MISSING_WORDS:
            self._refuse(text, "a date", "Write its dates as 2024-01-31")
        return math.nan

    def _refuse(self, text: str, kind: str, remedy: str) -> NoReturn:
        raise InputError(
            f"`--where` compares the column {self.column!r} with {kind}, but it holds {quoted(text)}. "
            f"{remedy}."
        )


@dataclass(frozen=True)
class Combination:
    """Conditions that must all hold, or any of them, or none."""

    how: str
    parts: tuple["Condition", ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.columns))

    def holds(self, cells: Mapping[str, Array]) -> Array:
        join = operator.and_ if self.how == "all" else operator.or_
        held: Array = reduce(join, (part.holds(cells) for part in self.parts))
        return ~held if self.how == "none" else held


Condition = Comparison | Combination


@cache
def parse_condition(text: str) -> Condition:
    names = list[str]()
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"`--where` has over {_MOST_CHARACTERS:,} characters, which is the limit.")
    try:
        tree = ast.parse(_TOKEN.sub(partial(_as_python, names), text).strip(), mode="eval")
        return _condition(tree.body, names)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"`--where` is {quoted(text)}, but must compare columns with values, and join those with and, or "
            "and not, as in \"year >= 2024 and lang in ['de', 'fr']\". Put text and dates in quotes, and a "
            "column's name in backticks if it has spaces or signs."
        ) from None


def _as_python(names: list[str], token: re.Match[str]) -> str:
    """Respell a token for Python's parser. A column becomes `_N`, so that it may have any name."""
    if token["word"] and token["word"].lower() in _WORDS:
        return _WORDS[token["word"].lower()]
    if name := token["quoted"] or token["word"]:
        names.append(name)
        return f" _{len(names) - 1} "
    if token["text"]:  # A backslash stands for itself, but before a quote or another.
        return repr(re.sub(r"""\\(['"\\])""", r"\1", token["text"][1:-1]))
    return " " if token["space"] else _SIGNS.get(token[0], token[0])


def _condition(node: ast.expr, names: list[str]) -> Condition:
    match node:
        case ast.BoolOp(op, values):
            parts = tuple(_condition(one, names) for one in values)
            return Combination("all" if isinstance(op, ast.And) else "any", parts)
        case ast.UnaryOp(ast.Not(), operand):
            return Combination("none", (_condition(operand, names),))
        case ast.Compare(left, signs, others):
            pairs = zip([left, *others], signs, others, strict=False)
            return Combination("all", tuple(_comparison(*pair, names) for pair in pairs))
    return _comparison(node, ast.Eq(), ast.Constant(True), names)


def _comparison(left: ast.expr, sign: ast.cmpop, right: ast.expr, names: list[str]) -> Condition:
    kind: Any = type(sign)
    is_membership = kind in (ast.In, ast.NotIn)
    if isinstance(right, ast.Name) and not is_membership:
        left, right, kind = right, left, _MIRRORED.get(kind, kind)
    value = ast.literal_eval(right)
    literals = list(value) if is_membership and isinstance(value, list | tuple | set) else [value]
    if not isinstance(left, ast.Name) or not all(isinstance(one, Literal) for one in literals):
        raise ValueError
    column = names[int(left.id[1:])]
    if kind in _ORDERS:
        return Comparison(column, frozenset(literals), _ORDERS[kind])
    if kind not in (ast.Eq, ast.NotEq, ast.In, ast.NotIn):
        raise ValueError
    texts = frozenset(one for one in literals if isinstance(one, str))
    kinds = [one for one in (texts, frozenset(literals) - texts) if one] or [texts]
    parts = tuple(Comparison(column, one) for one in kinds)
    return Combination("none" if kind in (ast.NotEq, ast.NotIn) else "any", parts)
