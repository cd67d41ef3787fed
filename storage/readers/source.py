"""What every reader gives: a layout known up front, then batches of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tileknn.storage.column_advice import FixedStore, dropping
from tileknn.storage.layout import Coding, Layout, TextRule, is_kept, is_staged_as_text
from tileknn.storage.map import Map
from tileknn.storage.rows import Array, power_of_two_below
from tileknn.storage.schema import Schema
from tileknn.storage.sparse_matrix import Matrix
from tileknn.storage.sparse_rows import FeatureRows

SECTION_BYTES = 2**26  # Enough to pay for a task and its checkpoint.
STREAM_BYTES = 2**27  # More memory does not speed up one thread that reads a file from its start.


@dataclass(frozen=True)
class Request:
    """What the user said about a source."""

    # Role → a column's name or position, an array in the same container, a file, or (from Python)
    # the values themselves.
    roles: Mapping[str, Any] = field(default_factory=dict)
    # Roles that this source may simply lack, such as the truth in a query.
    optional: frozenset[str] = frozenset()
    takes_obs_names: bool = False  # Whether anndata's `obs_names` are the ids of rows that have no others.
    features: tuple[str, ...] | None = None
    drop: tuple[str, ...] = ()
    feature_dim: str | None = None  # The axis of a cube that holds the features.
    # Whether a cube only gives samples: those of its pixels that are neither masked nor without a label.
    only_samples: bool = False
    # Whether `drop` may also name columns that only the query has.
    drop_is_shared: bool = False
    # The layout to match: the training set's for a query, the dataset's for an append.
    like: Layout | None = None
    like_store: FixedStore | None = None  # Where that layout comes from, if no option can change it.
    # What the user has declared, and then all verdicts. Without one, every column must be numbers.
    schema: Schema | None = None
    # For the survey: batches hold only these features, coded so or as numbers, and the label or target.
    surveyed: Mapping[int, Coding | None] | None = None
    keep_missing: bool = False  # Whether a missing number is NaN, to be imputed, and no bad row.
    skip_bad_rows: bool = False
    fill_missing_chunks: bool = False
    # What the reader may hold at once, its libraries' buffers and the batch in hand included.
    memory: int = 2**28
    serial: bool = False  # Whether the reader keeps to one thread, since other tasks have the other cores.
    # For delimited text. Each is taken from the file where it is None.
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    # The same four as an earlier file of this kind needed them. They only settle what this one leaves open.
    usual: Mapping[str, Any] = field(default_factory=dict)
    # The options that named the roles, where those are not called as the roles are.
    options: Mapping[str, str] = field(default_factory=dict)
    na_is_text: bool = False
    # The roles of text whose numbers will be compared, so that the file's decimal mark must be undone.
    compared: frozenset[str] = frozenset({"prefer"})
    # Whether a query that lacks its ids may have no other column, which could be them under another name.
    expects_ids: bool = False

    @property
    def text_rule(self) -> TextRule:
        """How labels and ids in text are taken. Later rows are read as those were that they must match."""
        if self.like is not None and self.like.text_rule != "clean":
            return self.like.text_rule
        return "na_is_text" if self.na_is_text else "clean"

    @property
    def category_coding(self) -> Coding:
        """How a category's cells are taken: as labels are, unless the rows to match go by value."""
        if self.like is not None and self.like.categories_by_value:
            return "value"
        return "label" if self.text_rule == "clean" else "text"

    def option(self, role: str) -> str:
        """The option that named this role, for a message."""
        return self.options.get(role, "--keep" if is_kept(role) else f"--{role}")

    def dropping(self, names: Iterable[str], categories: Iterable[str] = ()) -> str:
        """For advice: how to leave `names` out of the training rows too, and to declare `categories`."""
        given = (name for name in self.drop if not self.like or name not in self.like.left_out)
        if self.like_store is not None:
            return self.like_store.copy_without([*given, *names])
        return dropping(self.schema or Schema(), [*given, *names], categories)

    def requires(self, role: str) -> bool:
        """Whether a row without this role's value is bad. A row needs no id, and a query no truth."""
        return role != "id" and not is_staged_as_text(role) and role not in self.optional


class BadRow(NamedTuple):
    """A row that cannot be used, and why."""

    position: int  # In its batch.
    status: str  # One of those in `bad_rows`.
    place: str  # File, line and column, and the value where that helps.
    imputable: bool = False  # Whether the fault is a missing number among the features.


@dataclass
class Batch:
    """Consecutive rows. A bad row keeps its place, with zeros or empty text for what it lacks."""

    features: Matrix | None  # rows × width, in the layout's dtype; None if not asked for.
    # Role → one value a row. Targets are float64. Labels, ids and groups keep the source's type
    # (text as `str` in an object array, exactly as typed).
    columns: dict[str, Array] = field(default_factory=dict)
    bad_rows: list[BadRow] = field(default_factory=list)
    texts: dict[float, str] = field(default_factory=dict)  # What the categories' hashed codes stand for.
    source: str = ""  # The name of the file that it came from, where several are joined.
    masked: Array | None = None  # For a cube: the pixels that only keep their places. They are no bad rows.

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())) if self.features is None else self.features)

    def good_rows(self) -> Array:
        """For each row, whether it is neither bad nor masked."""
        good = np.ones(self.rows, bool) if self.masked is None else ~self.masked
        good[[bad.position for bad in self.bad_rows]] = False
        return good

    def between(self, start: int, stop: int) -> "Batch":
        inside = (bad for bad in self.bad_rows if start <= bad.position < stop)
        return Batch(
            None if self.features is None else self.features[start:stop],
            {role: values[start:stop] for role, values in self.columns.items()},
            [bad._replace(position=bad.position - start) for bad in inside],
            self.texts,
            masked=None if self.masked is None else self.masked[start:stop],
        )


class Section(NamedTuple):
    """Consecutive rows of one part of a source, which can be read without those before them."""

    start: int  # In its part.
    rows: int | None  # None for a whole file, whose rows nobody has counted.
    size: int  # In bytes, roughly.
    memory: int  # In which it is read at full speed.
    part: int = 0


def section_rows(layout: Layout) -> int:
    """How many rows make a section. A power of two, so that sections begin where a dataset's chunks do."""
    return power_of_two_below(SECTION_BYTES // section_row_bytes(layout) * 4 // 3)


def section_row_bytes(layout: Layout) -> int:
    return layout.width * layout.dtype.itemsize + 32 * len(layout.roles)


class Source(ABC):
    """Rows to import or search. Opening one reads no more than its head."""

    name: str  # For messages; free of credentials.
    layout: Layout
    rows: int | None = None  # Where known without reading everything.
    # The features as a rows × width array, where they need no staging: NumPy, SciPy or Zarr, all columns.
    in_place: FeatureRows | None = None
    map: Map | None = None  # If the rows are a cube's pixels.
    warnings: tuple[str, ...] = ()
    # The roles of whole numbers or truth values that it gives as text, because some are missing.
    gapped_roles: frozenset[str] = frozenset()

    @abstractmethod
    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        """Yield every row in order, within `Request.memory`. The first bad row raises `InputError` unless bad
        rows are skipped. `with_features=False` is only asked of a source that has `in_place`."""

    def warn(self, *warnings: str) -> None:
        """Add the warnings that it does not have yet."""
        self.warnings = tuple(dict.fromkeys(self.warnings + warnings))

    def estimate_rows(self) -> int:
        """Estimate the number of rows without reading everything, for a plan or a progress bar."""
        assert self.rows is not None
        return self.rows

    def count_rows(self) -> int:
        return sum(batch.rows for batch in self.batches()) if self.rows is None else self.rows

    def sections(self) -> list[Section]:
        """Cut the rows into sections, by the source alone. There are none if only one pass can read them."""
        return []

    def opener(self, section: Section, memory: int, *, serial: bool) -> Callable[[], "Source"]:
        """A function that opens a section as a source, in any process. The arguments are as in `Request`."""
        raise NotImplementedError

    def joined(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Take the batches of all sections in turn, and add what this source adds to their other columns."""
        return batches
