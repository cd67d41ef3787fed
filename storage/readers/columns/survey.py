"""The survey of a training table: which of its columns are numbers, categories, or no features at all.

Only the columns that the first rows leave in doubt are read to the end. Every verdict is drawn from counts
and sets over all of a column's cells, so it depends on no format or batch size.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_CATEGORY_VALUES
from tileknn.storage.readers.bad_rows import RAGGED
from tileknn.storage.readers.columns.categories import FIRST_HASHED_CODE, category_text
from tileknn.storage.readers.source import Batch, ColumnKinds, Request, Source
from tileknn.storage.readers.values.numerals import is_number, is_text
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import dense
from tileknn.storage.store.labels import Vocabulary
from tileknn.storage.wording import list_some, quoted

COUNTER, FREE_TEXT, DATE, LABEL_TWIN = "a row counter", "free text", "a date", "the label under another name"

_FEW_VALUES = 1000  # The most that a category has unasked.
_LEAST_ROWS = 20  # In fewer, a pattern may well be chance.
_LEAST_ROWS_FROM_ANYWHERE = 300  # A shorter count that does not start at 0 or 1 may be years or ages.
_LEAST_ROWS_A_PART = 100  # A shorter count that starts again in each file may be hours or days.
_HEAD_ROWS = 4096
_EDGE_COLUMNS = 32  # A counter is looked for among so many columns at each end.
_SMALL_CELLS, _SMALL_WIDTH = 2**21, 256  # In a table this small, even plain numbers are read to the end.

_FEW_AMOUNTS = 10  # So few, such as terms of 36 and 60 months, do well as a category.
_AMOUNT = re.compile(r"-?([$€£¥₹]?) ?-?\d[\d.,]* ?([$€£¥₹%]|°?[^\W\d_]{1,8}(?:/[a-z]{1,3})?|)")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
_DAY = (
    r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}|(?:19|20)\d\d[-/](?:0\d|1[0-2])"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d\d?\.?[- /]?{_MONTH}[- /,]*\d{{2,4}}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}})"
)
_DATE = re.compile(rf"(?:{_DAY})(?:[t, ]+{_CLOCK})?", re.IGNORECASE)


class _Column:
    """What has been seen of one column."""

    def __init__(self, most_values: int, parts: int, *, is_category: bool) -> None:
        self.is_category, self._most_values, self._parts = is_category, most_values, parts
        self.cells = self.numbers = self.words = 0  # Missing cells are of neither kind.
        self.values: set[str] | None = set()  # None once there are too many.
        self.distinct_words: set[str] = set()
        self._label_of: dict[str, int] | None = {}  # None once a value has had two labels.
        self._labels_of_missing: set[int] = set()
        self.counts_rows = True
        self._first = self._last = 0.0
        self._runs = self._unit_steps = 0

    @property
    def is_overfull(self) -> bool:
        return len(self.distinct_words) > self._most_values

    def add(self, codes: Array, texts: Mapping[float, str], labels: Array | None) -> None:
        distinct, counts = np.unique(codes, return_counts=True)
        self.cells += len(codes)
        self.numbers += int(counts[~np.isnan(distinct)].sum())
        for at in np.flatnonzero(distinct >= FIRST_HASHED_CODE).tolist():
            if (text := texts.get(distinct[at])) is not None and not is_number(text):
                self.numbers -= int(counts[at])
                if is_text(text):
                    self.words += int(counts[at])
                    if not self.is_overfull:
                        self.distinct_words.add(text)
        if self.values is not None:
            values = [category_text(code, texts) for code in distinct[: self._most_values + 1].tolist()]
            self.values.update(values)
            if len(self.values) > self._most_values:
                self.values = None
            elif labels is not None and self._label_of is not None:
                self._pair(values, np.searchsorted(distinct, codes), labels)
        if self.counts_rows:
            self._count(codes[~np.isnan(codes)])

    def _pair(self, values: list[str], places: Array, labels: Array) -> None:
        assert self._label_of is not None
        for pair in np.unique((places << 32 | labels)[labels > 0]).tolist():
            value, label = values[pair >> 32], pair & (2**32 - 1)
            if not value:
                self._labels_of_missing.add(label)
            elif self._label_of.setdefault(value, label) != label:
                self._label_of = None
                return

    def _count(self, values: Array) -> None:
        """Follow whether the values count rows: they rise, with gaps, and may start anew in each file."""
        if not len(values):
            return
        if not self._runs:
            self._first, self._last, self._runs = values[0], values[0] - 1, 1
        with np.errstate(all="ignore"):
            steps = np.diff(values, prepend=self._last)
        self._runs += int((~(steps >= 1)).sum())
        self._unit_steps += int((steps == 1).sum())
        self._last = values[-1]
        self.counts_rows = self._runs <= self._parts and bool((values == np.floor(values)).all())

    @property
    def is_counter(self) -> bool:
        least = _LEAST_ROWS if self._first in (0, 1) else _LEAST_ROWS_FROM_ANYWHERE
        if self._runs > 1:
            least = max(least, self._runs * _LEAST_ROWS_A_PART)
        return self.counts_rows and least <= self.numbers < 2 * self._unit_steps

    @property
    def is_numeric(self) -> bool:
        return not self.is_category and not self.is_overfull and self.numbers >= self.words

    @property
    def may_mirror(self) -> bool:
        return self._label_of is not None and self.values is not None

    def mirrors(self, classes: int) -> bool:
        """Whether its values and the classes pair off. Missing cells may stand for one of the classes."""
        if self._label_of is None or not self.may_mirror or not 2 <= classes <= _FEW_VALUES:
            return False
        labels = set(self._label_of.values())
        covers = len(labels) == classes or (
            len(labels) == classes - 1
            and len(self._labels_of_missing) == 1 - len(self._labels_of_missing & labels)
        )
        return covers and len(labels) == len(self._label_of) and self.numbers + self.words >= _LEAST_ROWS

    def reason_to_leave_out(self, classes: int) -> str | None:
        if self.is_numeric:
            return COUNTER if self.is_counter else None
        dates = sum(bool(_DATE.fullmatch(word)) for word in self.distinct_words)
        if 2 * dates > len(self.distinct_words):
            return DATE
        filled = self.numbers + self.words
        if self.values is None or (filled >= _LEAST_ROWS and 2 * len(self.values - {""}) > filled):
            return FREE_TEXT
        return LABEL_TWIN if self.mirrors(classes) else None


def open_surveyed(
    open_with: Callable[[Request], Source], request: Request, parts: int
) -> tuple[Source, ColumnKinds | None]:
    """Open a training source of `parts` files with the kinds that its columns turn out to have. Also returns
    those kinds, if it took a survey to find them."""
    source, asked = open_with(request), request.kinds
    layout = source.layout
    if asked is None or request.like is not None:
        return source, None
    named = {at for at, values in layout.categories.items() if not values}
    if layout.doubtful is None and not named:
        return source, None
    columns, classes = _Survey(open_with, request, source, parts, named).run()
    categories, left_out = dict(asked.categories), dict[str, str]()
    for at, column in columns.items():
        name = layout.name(at)
        if at not in named and not layout.categories.get(at):
            _check_has_values(source.name, name, column, request)
            _check_not_amounts(source.name, name, column)
        is_chosen = at in named or request.features is not None
        reason = None if is_chosen else column.reason_to_leave_out(classes)
        if reason is not None and (layout.width > 1 or reason in (FREE_TEXT, DATE)):
            left_out[name] = reason
            # A query may need as a category what these rows alone make look like something else.
            is_spare = asked.keeps_spare and layout.feature_names and reason in (FREE_TEXT, LABEL_TWIN)
            if is_spare and column.values is not None:
                categories[name] = tuple(sorted(column.values))
        elif not column.is_numeric:
            if not layout.categories.get(at):  # A dataset knows its own.
                categories[name] = _values(source.name, name, column)
        elif not request.skip_bad_rows:
            _check_mostly_numbers(source.name, name, column)
    if len(left_out) == layout.width:
        found = list_some(f"{name!r} is {reason}" for name, reason in (layout.left_out | left_out).items())
        raise InputError(
            f"{source.name} has no column left to be a feature: {found}. Check `--separator`, or name the "
            "columns to use all the same with `--features`."
        )
    kinds = ColumnKinds(categories, left_out, asked.keeps_spare)
    return (source if kinds == asked else open_with(replace(request, kinds=kinds))), kinds


def _values(source: str, name: str, column: _Column) -> tuple[str, ...]:
    if column.values is None:
        raise too_many_values(source, name)
    return tuple(sorted(column.values)) or ("",)


def too_many_values(source: str, name: str) -> InputError:
    return InputError(
        f"{source}: column {name!r} has over {MAX_CATEGORY_VALUES:,} different values, which is the limit "
        f"for a category. Leave it out: name it in `--drop {in_quotes(name)}`, and not in `--features` or "
        "`--categorical`."
    )


def _check_has_values(source: str, name: str, column: _Column, request: Request) -> None:
    """Refuse a column that is missing in every row: skipping the rows with a gap would leave none."""
    if column.cells >= _LEAST_ROWS and not (column.numbers or column.words or request.keep_missing):
        raise InputError(
            f"{source}: column {name!r} is missing in every row. Leave it out with "
            f"`--drop {in_quotes(name)}`, or fill missing numbers with `--impute median`."
        )


def _check_not_amounts(source: str, name: str, column: _Column) -> None:
    """Refuse numbers with a unit: as a category, $57 would be as far from $58 as from $900."""
    if column.is_numeric:
        return
    amounts = [found for word in sorted(column.distinct_words) if (found := _AMOUNT.fullmatch(word))]
    for unit, count in Counter(found.groups() for found in amounts).most_common(1):
        if any(unit) and count > max(_FEW_AMOUNTS, len(column.distinct_words) / 2):
            example = next(found[0] for found in amounts if found.groups() == unit)
            raise InputError(
                f"{source}: column {name!r} holds numbers with a unit, such as {quoted(example)}. Save them "
                f"as plain numbers, or leave the column out with `--drop {in_quotes(name)}`. If they are "
                f"codes, take them as a category with `--categorical {in_quotes(name)}`."
            )


def _check_mostly_numbers(source: str, name: str, column: _Column) -> None:
    """Refuse a column of numbers with many words. A few words are only bad rows."""
    filled = column.numbers + column.words
    if column.words >= 3 and 10 * column.words >= filled:
        as_category = (
            "" if column.values is None else f"take it as a category with `--categorical {in_quotes(name)}`, "
        )
        raise InputError(
            f"{source}: column {name!r} is partly text: {column.words:,} of its {filled:,} values are no "
            f"numbers, such as {quoted(min(column.distinct_words))}. Mend them, {as_category}or leave the "
            f"column out with `--drop {in_quotes(name)}`."
        )


class _Survey:
    """Reads the first rows of the columns that may be in doubt, and then all rows of those that are."""

    def __init__(
        self,
        open_with: Callable[[Request], Source],
        request: Request,
        source: Source,
        parts: int,
        named: set[int],
    ) -> None:
        self._open, self._request, self._source = open_with, request, source
        self._parts, self._named = parts, named

    def run(self) -> tuple[dict[int, _Column], int]:
        """The columns that are not plainly numbers, and the number of classes."""
        layout, request = self._source.layout, self._request
        doubtful, edges = self._named | set(layout.doubtful or ()), set[int]()
        if layout.doubtful is not None and layout.from_table:
            if self._may_turn_to_text(layout):
                doubtful = set(range(layout.width))
            if request.features is None and layout.width > 1:
                edges = {*range(layout.width)[:_EDGE_COLUMNS], *range(layout.width)[-_EDGE_COLUMNS:]}
        head, classes, is_whole = self._read(doubtful, _HEAD_ROWS, edges - doubtful)
        undecided = {
            at for at, one in head.items() if not one.is_overfull and (at in doubtful or one.counts_rows)
        }
        if undecided and not is_whole:
            whole, classes, _ = self._read(undecided, None)
            head |= whole
        return {at: one for at, one in head.items() if at in doubtful | undecided}, classes

    def _may_turn_to_text(self, layout: Layout) -> bool:
        if (self._source.rows is not None and self._parts == 1) or layout.width > _SMALL_WIDTH:
            return False
        return self._source.estimate_rows() * layout.width <= _SMALL_CELLS

    def _read(
        self, wanted: Set[int], most_rows: int | None, if_counters: Set[int] = frozenset()
    ) -> tuple[dict[int, _Column], int, bool]:
        """Read some columns. Also returns the number of classes, and whether the rows came to an end. The
        columns in `if_counters` are of interest only while they may count rows."""
        columns = {at: self._column(at) for at in sorted(wanted | if_counters)}
        vocabulary, classes, start = Vocabulary(as_typed=False), 0, 0
        has_labels = "label" in self._source.layout.roles
        if not columns:
            return columns, classes, True
        with closing(self._batches(list(columns))) as batches:  # type: ignore[type-var]
            for batch in batches:
                if most_rows is not None and start >= most_rows:
                    return columns, classes, False
                assert batch.features is not None
                # A row without a label still shows what its columns hold. A ragged one does not.
                ragged = [bad.position for bad in batch.bad_rows if bad.status == RAGGED]
                labels = None
                if has_labels and classes <= _FEW_VALUES and any(one.may_mirror for one in columns.values()):
                    labels = _label_numbers(batch, vocabulary)
                    classes, labels = (
                        max(classes, int(labels.max(initial=0))),
                        np.delete(labels, np.array(ragged, int)),
                    )
                features = dense(batch.features)
                by_column = (np.delete(features, ragged, axis=0) if ragged else features).T
                for (at, column), codes in zip(columns.items(), by_column, strict=True):
                    if at in if_counters and (not column.counts_rows or (codes > np.floor(codes)).any()):
                        column.counts_rows = False
                    elif not column.is_overfull:
                        column.add(codes.astype(np.float64), batch.texts, labels)
                start += batch.rows
        return columns, classes, True

    def _column(self, at: int) -> _Column:
        is_chosen = at in self._named or self._request.features is not None
        is_category = at in self._source.layout.categories
        return _Column(
            MAX_CATEGORY_VALUES if is_chosen else _FEW_VALUES, self._parts, is_category=is_category
        )

    def _batches(self, wanted: Sequence[int]) -> Iterator[Batch]:
        request = replace(self._request, surveyed=tuple(wanted), skip_bad_rows=True, keep_missing=True)
        yield from self._open(request).batches()


def _label_numbers(batch: Batch, vocabulary: Vocabulary) -> Array:
    """Each row's class, counting from 1. It is 0 for a bad row."""
    numbers = np.zeros(batch.rows, np.int64)
    good = np.delete(np.arange(batch.rows), np.array([bad.position for bad in batch.bad_rows], int))
    numbers[good] = vocabulary.encode(batch.columns["label"][good]) + 1
    return numbers
