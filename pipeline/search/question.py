"""A question says which neighbors are wanted. It is data, and knows nothing of how they are found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.query_rows import Consecutive, QueryRows
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.store.result_columns import gap_of

if TYPE_CHECKING:  # It loads Numba.
    from tileknn.pipeline.kernels.tags import Tagger

# A scan within a radius hands its pairs on as it goes, so it never holds more than about this many a query.
# A result's chunks are sized by it too, so it is part of the stored bytes.
MOST_PAIRS_HELD = 16


@dataclass(frozen=True)
class Question:
    """The queries, the training rows, and which of those count as a query's neighbors."""

    queries: View
    query_rows: QueryRows
    training: View
    k: int | None  # None asks for every row within the radius.
    radius: float = math.inf
    among: str | None = None  # same_group or other_groups, by the views' groups.
    exclude_self: bool = False  # Whether the queries are training rows, and none is its own neighbor.
    indexes: ModelIndexes = field(default_factory=ModelIndexes)  # What a model keeps of these very rows.
    radii: Array | None = None  # Without a k, each query may have its own radius. `radius` is the largest.
    pair_limit: int | None = None  # More pairs within the radius are refused. By default, absurdly many are.

    def __len__(self) -> int:
        return len(self.query_rows)

    def radius_at(self, positions: Array) -> float | Array:
        """The radius of the queries at these positions."""
        return self.radius if self.radii is None else self.radii[positions]

    @property
    def list_length(self) -> int:
        """The rows that a task holds for each query. The k nearest others are among the k + 1 nearest."""
        return (self.k or MOST_PAIRS_HELD) + self.exclude_self

    @property
    def may_be_short(self) -> bool:
        """Whether a query may have fewer than k neighbors, however many training rows there are."""
        return self.radius < math.inf or self.among is not None

    @property
    def is_self_search(self) -> bool:
        """Whether the queries are all the training rows."""
        is_all = self.query_rows == Consecutive(0, len(self.training.dataset))
        return is_all and self.queries is self.training and self.training.mask is None

    def tagger(self, groups: Array | None) -> "Tagger":
        """What keeps queries of these groups from the rows of their own group, if they must be."""
        from tileknn.pipeline.kernels.tags import Tagger

        return Tagger(groups if self.among == "other_groups" else None)


class Neighbors(NamedTuple):
    """A block of queries with their k nearest rows."""

    rows: Array  # The queries' positions,
    status: Array  # their status codes,
    distances: Array  # and the neighbors of those whose status is ok. Short lists end in NaN and -1.
    indices: Array
    # The neighbors' values in the training set's columns, by role, where those have been looked up.
    looked_up: Mapping[str, Array] = MappingProxyType({})

    def values_in(self, dataset: Dataset, role: str) -> Array:
        """Each neighbor's value in one of the training set's columns, with a gap where a list has ended."""
        column, known = dataset.columns[role], self.looked_up.get(role)
        if (self.indices[:, -1] >= 0).all():
            return take(column, self.indices) if known is None else known
        values, present = np.full(self.indices.shape, gap_of(column.dtype), column.dtype), self.indices >= 0
        values[present] = take(column, self.indices[present]) if known is None else known[present]
        return values

    def take(self, which: Array | slice) -> "Neighbors":
        """The same for some of the queries."""
        is_usable = self.status == 0
        if isinstance(which, slice) and is_usable.all():
            own: Array | slice = which
        else:
            own = (is_usable.cumsum() - 1)[which][is_usable[which]]
        looked_up = {role: values[own] for role, values in self.looked_up.items()}
        return Neighbors(
            self.rows[which], self.status[which], self.distances[own], self.indices[own], looked_up
        )


def require_rows(k: int, rows: int, name: str, *, exclude_self: bool) -> None:
    """Refuse a training set that has too few usable rows for k neighbors."""
    if not rows:
        raise InputError(f"{name} has no usable rows. Give a training set with at least {k + exclude_self}.")
    if rows < k + exclude_self:
        raise too_few_rows(k, rows, name, exclude_self)


def too_few_rows(k: int, rows: int, name: str, exclude_self: bool) -> InputError:
    others = f", so each has only {rows - 1} others" if exclude_self and rows else ""
    remedy = (
        f"Use `-k {rows - exclude_self}` or less"
        if rows > exclude_self
        else "Give a training set with more rows"
    )
    return InputError(f"k is {k}, but {name} has {rows} usable rows{others}. {remedy}.")
