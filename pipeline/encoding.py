"""From a table's stored columns to numbers: gaps are filled, and each category becomes one column a value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_CATEGORY_VALUES, MAX_FILLED_FEATURES
from tileknn.storage.readers.columns.categories import by_value, category_codes, respellings
from tileknn.storage.rows import Array


@dataclass(frozen=True)
class Category:
    """One stored column, and the values that it is known to take."""

    column: int
    codes: Array  # Ascending. NaN, for a missing value, comes last.
    # Other values, and the known one that each means.
    respelled: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def _meanings(self) -> tuple[Array, Array]:
        """All codes that stand for a known value, ascending, and the position of that value in `codes`."""
        others, meant = category_codes(self.respelled), category_codes(self.respelled.values())
        codes = np.append(self.codes, others)
        places = np.append(np.arange(len(self.codes)), Category(0, self.codes).places(meant[:, None]))
        return np.sort(codes), np.append(places[np.argsort(codes)], len(self.codes))

    def places(self, values: Array) -> Array:
        """The position of each row's value in `codes`, or len(codes) for a value that is not there."""
        # Here, since a job that encodes nothing may not need Numba.
        from tileknn.pipeline.kernels.one_hot import find_places
        from tileknn.pipeline.kernels.rows import frozen

        places = np.empty(len(values), np.int64)
        codes, meant = self._meanings if self.respelled else (self.codes, None)
        values = frozen(np.ascontiguousarray(values, np.float64))
        find_places(values, self.column, frozen(codes), places)
        return places if meant is None else meant[places]


def measured_columns(width: int) -> Array:
    """The columns of sparse rows that get statistics: all, or of very many an even sample."""
    return np.arange(0, width, -(-width // MAX_FILLED_FEATURES))


@dataclass(frozen=True)
class Encoding:
    """Turns stored rows into their numbers and then each category, one-hot. An unknown value is all zeros."""

    numbers: Array  # The stored columns that hold them.
    medians: Array | None  # To fill their gaps. NaN for a column that had no value at all, and becomes 0.
    categories: tuple[Category, ...]

    @staticmethod
    def of(layout: Layout) -> "Encoding":
        """The encoding that has every category value that the layout lists, and no medians."""
        categories = tuple(
            Category(at, np.unique(category_codes(values))) for at, values in layout.categories.items()
        )
        if layout.is_sparse and layout.width > MAX_FILLED_FEATURES:  # Such rows are never encoded.
            return Encoding(measured_columns(layout.width), None, categories)
        return Encoding(np.delete(np.arange(layout.width), list(layout.categories)), None, categories)

    def for_queries(self, training: Layout, queries: Layout) -> "Encoding":
        """The same encoding for other rows, which may spell the values of the categories in other ways."""
        categories = []
        for category in self.categories:
            known, listed = training.categories[category.column], queries.categories.get(category.column, ())
            # Rows that list no values hold numbers. Of too many, the list depends on how they were read.
            others = listed if 0 < len(listed) <= MAX_CATEGORY_VALUES else map(by_value, known)
            meant = respellings(known, others)
            if training.categories_by_value:
                meant = {value: own for value, own in meant.items() if by_value(value) == own}
            categories.append(replace(category, respelled=meant))
        return replace(self, categories=tuple(categories))

    @property
    def width(self) -> int:
        return len(self.numbers) + sum(len(category.codes) for category in self.categories)

    @property
    def nbytes(self) -> int:
        return 32 * self.width

    def places(self, values: Array) -> Array:
        """Encode rows with one column for each category, which holds the position of its value."""
        places = [category.places(values) for category in self.categories]
        return np.column_stack([replace(self, categories=()).apply(values), *places])

    def apply(self, values: Array) -> Array:
        from tileknn.pipeline.kernels.one_hot import fill_gaps, set_flags
        from tileknn.pipeline.kernels.rows import frozen

        encoded, start = np.zeros((len(values), self.width)), len(self.numbers)
        # A read-only float64 array whatever came, so that each kernel is compiled once.
        values = frozen(np.ascontiguousarray(values, np.float64))
        medians = np.zeros(start) if self.medians is None else self.medians
        fill_gaps(values, frozen(self.numbers), frozen(medians), encoded)
        for category in self.categories:
            set_flags(category.places(values), start, len(category.codes), encoded)
            start += len(category.codes)
        return encoded
