"""The survey reads a training table for the facts from which the verdicts on its columns are drawn.

It follows only the columns that may be something other than plain numbers. The facts of each are those of its
rows up to the one that makes its values too many to list, so they depend on no format or batch size.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np

from tileknn.storage.layout import Coding
from tileknn.storage.limits import MAX_CATEGORY_VALUES
from tileknn.storage.readers.bad_rows import NOT_A_NUMBER, RAGGED, InexactIntegerError
from tileknn.storage.readers.columns.categories import category_text, encode_cell
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.readers.values.numerals import is_inexact_integer, is_number, is_text
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import dense
from tileknn.storage.store.labels import Vocabulary

STRAY_WORDS = 2  # So few among numbers are only bad rows.
_SMALL_CELLS = 2**21  # In a text file of this size, even plain numbers are read to the end.
_FIRST_ROWS, _LEAST_FIRST_ROWS = 4096, 64
_ENOUGH_ROWS = 2**15  # In so many, ids and free text show that their values are too many.
_FLOAT32_ROUNDING = 1e-6


class ColumnFacts:
    """What has been seen of one column."""

    def __init__(self, parts: int, *, has_outcomes: bool) -> None:
        self.cells = Counter[str]()  # By value. That of a missing cell is empty.
        # The label or target that goes with each value, until a value has had two; and those of the gaps.
        self.outcome_of: dict[str, float] | None = {} if has_outcomes else None
        self.gap_outcomes = set[float]()
        self.equals_outcome = has_outcomes
        # Whether its numbers are whole and rise from row to row, in at most one run for each file.
        self.rises, self.runs, self.unit_steps = True, 0, 0
        self.first = self._last = math.nan
        self._parts = parts

    @property
    def is_overfull(self) -> bool:
        return len(self.cells) > MAX_CATEGORY_VALUES

    @property
    def may_count_or_copy(self) -> bool:
        return self.rises or self.equals_outcome or self.outcome_of is not None

    @cached_property
    def words(self) -> Counter[str]:
        return Counter({value: count for value, count in self.cells.items() if is_text(value)})

    @cached_property
    def numbers(self) -> Counter[str]:
        return Counter({value: count for value, count in self.cells.items() if is_number(value)})

    def add(self, codes: Array, texts: Mapping[float, str], outcomes: Array) -> None:
        """Take in some rows. `outcomes` are their targets or the numbers of their classes, or NaN."""
        distinct, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
        values = [category_text(code, texts) for code in distinct.tolist()]
        new = np.sort(firsts[[value not in self.cells for value in values]])
        room = MAX_CATEGORY_VALUES - len(self.cells)
        if len(new) > room and (last := new[room] + 1) < len(codes):
            self.add(codes[:last], texts, outcomes[:last])
            return
        self.cells.update(dict(zip(values, np.bincount(places).tolist(), strict=True)))
        is_known = ~np.isnan(outcomes)
        if self.outcome_of is not None:
            self._pair(values, places[is_known], outcomes[is_known])
        if self.rises or self.equals_outcome:
            spelled = (encode_cell(value, "value") for value in values)
            numbers = np.array([code if text is None else math.inf for code, text in spelled])[places]
            is_there = ~np.isnan(numbers)
            self.equals_outcome &= bool(_are_equal(numbers, outcomes).all())
            self._count(numbers[is_there])

    def _pair(self, values: list[str], places: Array, outcomes: Array) -> None:
        assert self.outcome_of is not None
        for pair in np.unique(places + 1j * outcomes).tolist():
            if not (value := values[int(pair.real)]):
                self.gap_outcomes = {pair.imag, *list(self.gap_outcomes)[:2]}
            elif self.outcome_of.setdefault(value, pair.imag) != pair.imag:
                self.outcome_of = None
                return

    def _count(self, numbers: Array) -> None:
        self.rises &= bool((np.isfinite(numbers) & (numbers == np.floor(numbers))).all())
        if self.rises and len(numbers):
            if not self.runs:
                self.first, self._last, self.runs = numbers[0], numbers[0] - 1, 1
            with np.errstate(over="ignore"):
                steps, self._last = np.diff(numbers, prepend=self._last), numbers[-1]
            self.runs += int((steps < 1).sum())
            self.unit_steps += int((steps == 1).sum())
            self.rises = self.runs <= self._parts


def _are_equal(numbers: Array, targets: Array) -> Array:
    """Whether each number is its row's target, or either is missing."""
    with np.errstate(all="ignore"):
        return np.asarray(~(np.abs(numbers - targets) > _FLOAT32_ROUNDING * np.abs(targets)))


class Survey:
    """The facts of a source's columns, by feature. A column that is plainly a number has none."""

    def __init__(self, open_with: Callable[[Request], Source], request: Request, source: Source, parts: int):
        self._open, self._request, self._source, self._parts = open_with, request, source, parts
        self.columns: dict[int, ColumnFacts] = {}
        self.rows = 0  # As far as they were read.
        self.outcome = next((role for role in ("label", "target") if role in source.layout.roles), None)

    def run(self, texts: Collection[int], numbers: Collection[int]) -> "Survey":
        """Read the first rows, and then more of the columns that are still undecided. `texts` are read as
        categories are. Of the `numbers`, only those are followed that may count rows or copy the outcome."""
        width, source = self._source.layout.width, self._source
        may_turn_to_text = source.rows is None or self._parts > 1
        is_small = may_turn_to_text and source.estimate_rows() * width <= _SMALL_CELLS
        first_rows = max(_LEAST_FIRST_ROWS, min(_FIRST_ROWS, _SMALL_CELLS // width))
        texts, numbers = set(texts), set(numbers)
        skips_first_look = is_small and not texts  # Whatever its first rows show.
        for most_rows in (first_rows, _ENOUGH_ROWS, math.inf)[skips_first_look:]:
            if not texts | numbers:
                break
            try:
                is_whole, words = self._read(texts, numbers, most_rows)
                worded = self._with_words(is_text, numbers, most_rows) if words > STRAY_WORDS else set()
            except InexactIntegerError:  # As text, it can still be left out or tested for equality.
                worded = self._with_words(
                    lambda cell: is_text(cell) or is_inexact_integer(cell), numbers, most_rows
                )
                if not worded:
                    raise
            if worded:
                texts, numbers = texts | worded, numbers - worded
                is_whole, _ = self._read(texts, numbers, most_rows)
            if is_whole:
                break
            settled = {at for at, facts in self.columns.items() if facts.is_overfull}
            texts, numbers = (
                texts - settled,
                (numbers if is_small else numbers & self.columns.keys()) - settled,
            )
        return self

    def _read(self, texts: set[int], numbers: set[int], most_rows: float) -> tuple[bool, int]:
        """Gather facts anew. Returns whether the rows came to an end, and how many had a stray word."""
        order, vocabulary = sorted(texts | numbers), Vocabulary(as_typed=False)
        codings = {at: self._request.category_coding if at in texts else None for at in order}
        followed: dict[int, ColumnFacts] = {}
        rows = words = 0
        for number, batch in enumerate(self._batches(codings, most_rows)):
            assert batch.features is not None
            # A row without a label still shows what its columns hold. A ragged one does not.
            ragged = [bad.position for bad in batch.bad_rows if bad.status == RAGGED]
            features = np.delete(dense(batch.features), ragged, axis=0) if ragged else dense(batch.features)
            outcomes = np.delete(self._outcomes(batch, vocabulary), np.array(ragged, int))
            if not number:
                suspects = np.isin(order, list(texts)) | self._are_suspect(features, outcomes)
                facts = (ColumnFacts(self._parts, has_outcomes=bool(self.outcome)) for _ in order)
                followed = dict(zip(np.flatnonzero(suspects).tolist(), facts, strict=False))
            for index, column in list(followed.items()):
                if not column.is_overfull:
                    column.add(features[:, index].astype(np.float64), batch.texts, outcomes)
                if order[index] in numbers and not column.may_count_or_copy:
                    del followed[index]
            rows += batch.rows
            words += sum(bad.status == NOT_A_NUMBER for bad in batch.bad_rows)
        self.columns = {at: facts for at, facts in self.columns.items() if at not in codings}
        self.columns |= {order[index]: facts for index, facts in followed.items()}
        self.rows = max(self.rows, rows)
        return rows < most_rows, words

    def _are_suspect(self, features: Array, outcomes: Array) -> Array:
        """Which columns of numbers may count rows or copy the outcome. Only those are looked at more
        closely."""
        head, outcomes = features[:256].astype(np.float64), outcomes[:256]
        with np.errstate(all="ignore"):
            rises = ~(head > np.floor(head)).any(axis=0) & (
                (np.diff(head, axis=0) < 1).sum(axis=0) < self._parts
            )
            if self.outcome != "label":
                return np.asarray(
                    rises | (_are_equal(head, outcomes[:, None]).all(axis=0) & bool(self.outcome))
                )
            head, outcomes = head[~np.isnan(outcomes)], outcomes[~np.isnan(outcomes)]
            _, firsts, classes = np.unique(outcomes, return_index=True, return_inverse=True)
            return np.asarray(rises | ~(np.abs(head - head[firsts[classes]]) > 0).any(axis=0))

    def _with_words(self, is_word: Callable[[str], bool], numbers: set[int], most_rows: float) -> set[int]:
        """Those columns that were taken for numbers, and hold a cell that cannot be read as one."""
        order, found = sorted(numbers), set[int]()
        for batch in self._batches(dict.fromkeys(order, "value"), most_rows) if numbers else ():
            assert batch.features is not None
            words = [code for code, text in batch.texts.items() if is_word(text)]
            found.update(np.compress(np.isin(dense(batch.features), words).any(axis=0), order).tolist())
        return found

    def _batches(self, codings: Mapping[int, Coding | None], most_rows: float) -> Iterator[Batch]:
        request, rows = replace(self._request, surveyed=codings, skip_bad_rows=True, keep_missing=True), 0
        with closing(self._open(request).batches()) as batches:  # type: ignore[type-var]
            for batch in batches:
                yield batch.between(0, int(min(batch.rows, most_rows - rows)))
                if (rows := rows + batch.rows) >= most_rows:
                    return

    def _outcomes(self, batch: Batch, vocabulary: Vocabulary) -> Array:
        outcomes = np.full(batch.rows, np.nan)
        good = np.flatnonzero(batch.good_rows())
        if self.outcome is not None and not vocabulary.is_overfull:
            values = batch.columns[self.outcome][good]
            outcomes[good] = vocabulary.encode(values) if self.outcome == "label" else values
            vocabulary.drain()  # Only the codes are needed, and labels may be long.
        return outcomes
