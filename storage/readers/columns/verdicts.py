"""The rules by which a column gets its verdict: declared, certain, or else asked.

docs/reference/guesses.md lists them.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass

from tileknn.storage.layout import Hint
from tileknn.storage.limits import MAX_CATEGORY_VALUES
from tileknn.storage.readers.columns.names import (
    is_named_like_counter,
    is_named_like_date,
    is_named_like_id,
    is_named_like_row_number,
)
from tileknn.storage.readers.columns.survey import STRAY_WORDS, ColumnFacts
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.values.numerals import ZERO_PADDED
from tileknn.storage.readers.values.times import days_since_1970, is_date
from tileknn.storage.schema import ID_WITH_FEW_VALUES, SHARED_ID, Kind, Verdict
from tileknn.storage.wording import quoted

# Why a column is left out. Stores keep these words.
ID, COUNTER, FREE_TEXT, DATE = "named like an id", "a row counter", "free text", "a date"
COPY_OF = {"label": "the label under another name", "target": "the target under another name"}

LEAST_ROWS = 10  # In fewer, a pattern may well be chance.
FEW_VALUES = 20
MOST_VALUES_UNASKED = 1000
_FEW_AMOUNTS = 10  # So few, such as terms of 36 and 60 months, do well as a category.
_AMOUNT = re.compile(r"-?([$€£¥₹]?) ?-?\d[\d.,]* ?([$€£¥₹%]|°?[^\W\d_]{1,8}(?:/[a-z]{1,3})?|)")
_FRACTION = re.compile(r"\.\d*[1-9]|,(?!\d{3}\b)\d*[1-9]")

NUMBER = Verdict("number", "it holds numbers")


def _doubt(suggested: Kind, reason: str, values: tuple[str, ...] = ()) -> Verdict:
    return Verdict(suggested, reason, values, is_doubt=True)


@dataclass(frozen=True)
class SurveyedColumn:
    """A training column as the survey has found it."""

    name: str | None  # None in a table without a header.
    hint: Hint | None
    facts: ColumnFacts
    rows: int  # Of its table.
    outcome: str | None  # The role that is predicted, if the table has one.
    request: Request

    @property
    def values(self) -> tuple[str, ...]:
        return tuple(sorted(self.facts.cells)) or ("",)

    @property
    def _filled(self) -> int:
        return self.facts.words.total() + self.facts.numbers.total()

    @property
    def _distinct(self) -> int:
        return len(self.facts.words) + len(self.facts.numbers)

    @property
    def _holds_numbers(self) -> bool:
        """Whether it has more different numbers than words, or as many. Any words are then out of place."""
        return len(self.facts.numbers) >= len(self.facts.words)

    @property
    def _holds_dates(self) -> bool:
        return not self._holds_numbers and 2 * sum(map(is_date, self.facts.words)) > len(self.facts.words)

    def reason_to_leave_out(self) -> str | None:
        """The reason why the column is certainly no feature, or None if it may be one."""
        if self._is_copy():
            return COPY_OF[str(self.outcome)]
        if self.hint == "stored":
            return None
        if self._is_id():
            return ID if self._distinct == self._filled else SHARED_ID
        if self.hint == "category" and not self.facts.is_overfull:
            return None
        is_nameless = self.name is None or self.hint == "nameless"
        if self._counts_rows() and (
            self.facts.first <= 1 if is_nameless else is_named_like_counter(self._name)
        ):
            return COUNTER
        if self._is_shuffled_counter():
            return COUNTER
        if self._holds_dates:
            return DATE
        is_varied = self._distinct == self._filled or self._distinct > max(FEW_VALUES, self._filled / 2)
        is_text = not self._holds_numbers and self._unit() is None
        return FREE_TEXT if is_text and is_varied and self.rows >= LEAST_ROWS else None

    def as_feature(self, *, is_alone: bool) -> Verdict:
        """The verdict on the column as a feature, which may be a doubt. It `is_alone` if the table has no
        other."""
        facts, is_named = self.facts, self.request.features is not None or is_alone
        if self.hint == "category":
            return self.as_category("its file says so")
        if self.hint == "nameless" and not is_named:
            return _doubt("left out", "has no name")
        if not self._filled and self.rows >= LEAST_ROWS and not self.request.keep_missing:
            return _doubt("left out", "is missing in every row")
        if self._holds_dates:
            if unread := [
                word for word in facts.words if is_date(word) and math.isinf(days_since_1970(word))
            ]:
                example = quoted(min(unread))
                return _doubt("left out", f"has dates such as {example}, which must be written as 2024-01-31")
            return Verdict("date", "it holds dates, which count as days")
        if not self._holds_numbers:
            if (amount := self._unit()) is not None:
                return _doubt("left out", f"holds numbers with a unit, such as {quoted(amount)}")
            if self._distinct > MOST_VALUES_UNASKED and not is_named:
                return self._may_be_category(f"has over {MOST_VALUES_UNASKED:,} different words", few=False)
            return self.as_category("it holds words")
        return self._as_number(is_named)

    def _as_number(self, is_named: bool) -> Verdict:
        """The verdict on a column that holds mostly numbers, which may still be codes, ids or partly text."""
        facts, has_few = self.facts, self._distinct <= FEW_VALUES
        words = facts.words.total()
        are_bad_rows = words <= STRAY_WORDS or (10 * words < self._filled and not has_few)
        if not are_bad_rows and not (self.request.skip_bad_rows and 2 * words <= self._filled):
            example = quoted(facts.words.most_common(1)[0][0])
            reason = f"is partly text: {words:,} of {self._filled:,} values are no numbers, such as {example}"
            return self._may_be_category(reason, few=has_few)
        padded = next(filter(ZERO_PADDED.fullmatch, facts.numbers), None)
        if padded and self._is_whole() and 2 * self._distinct <= self._filled:
            return self.as_category(f"it holds codes, such as {quoted(padded)}")
        if is_named or not self._filled:
            return NUMBER
        if padded and self._is_whole():
            return self._may_be_category(
                f"has leading zeros, as in {quoted(padded)}, like a code", few=has_few
            )
        if self._counts_rows() and facts.runs == 1:
            return _doubt("number", "counts up from row to row, as the number of a row would")
        if is_named_like_date(self._name):
            return _doubt("left out", "is named like a date, but holds numbers")
        if is_named_like_id(self._name) and self._is_whole() and self._distinct > 2:
            return self.as_category(ID_WITH_FEW_VALUES)
        return NUMBER

    def as_category(self, reason: str) -> Verdict:
        if self.facts.is_overfull:
            return _doubt("left out", f"has over {MAX_CATEGORY_VALUES:,} values, the limit for a category")
        return Verdict("category", reason, self.values)

    def _may_be_category(self, reason: str, *, few: bool) -> Verdict:
        return _doubt("category", reason, self.values) if few else _doubt("left out", reason)

    @property
    def _name(self) -> str:
        return self.name or ""

    def _is_whole(self) -> bool:
        return not any(map(_FRACTION.search, self.facts.numbers))

    def _is_id(self) -> bool:
        is_flag = self._distinct <= 2 and self._distinct < self._filled
        has_many = self._distinct > min(FEW_VALUES, self._filled / 2) and not is_flag
        return is_named_like_id(self._name) and has_many and (self._is_whole() or not self._holds_numbers)

    def _counts_rows(self) -> bool:
        facts = self.facts
        return facts.rises and LEAST_ROWS * max(1, facts.runs) <= self._filled < 2 * facts.unit_steps

    def _is_shuffled_counter(self) -> bool:
        """Whether it holds the rows' places in an earlier table, which was often sorted by the answer."""
        are_all_different = len(self.facts.numbers) == self.facts.cells.total() >= LEAST_ROWS
        return is_named_like_row_number(self._name) and are_all_different and self._is_whole()

    def _is_copy(self) -> bool:
        """Whether it gives the answer away: it equals the target, or has one value for each label or
        target."""
        facts, gaps = self.facts, self.facts.cells[""]
        if self.outcome == "target" and self._holds_numbers:  # Any other function of it may be a cause.
            return facts.equals_outcome and self._filled >= LEAST_ROWS and self._distinct > 1
        if facts.outcome_of is None:
            return False
        outcomes, rows = list(facts.outcome_of.values()), self._filled
        # Gaps that all have one outcome are a value too, unless they are a few of some value's.
        if len(facts.gap_outcomes) == 1 and (gaps >= LEAST_ROWS or facts.gap_outcomes.isdisjoint(outcomes)):
            outcomes, rows = [*outcomes, *facts.gap_outcomes], rows + gaps
        elif not facts.gap_outcomes.issubset(outcomes):
            return False
        return 2 <= len(set(outcomes)) == len(outcomes) <= rows / 2 and rows >= LEAST_ROWS

    def _unit(self) -> str | None:
        """An example, if its words are numbers with one unit. As a category, $57 would be no nearer to $58
        than to $900."""
        amounts = [found for word in sorted(self.facts.words) if (found := _AMOUNT.fullmatch(word))]
        for unit, count in Counter(found.groups() for found in amounts).most_common(1):
            if any(unit) and count > max(_FEW_AMOUNTS, len(self.facts.words) / 2):
                return next(found[0] for found in amounts if found.groups() == unit)
        return None
