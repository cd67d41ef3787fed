"""Several sources, or several arrays, one after another as if they were one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import Layout, widened
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.arrays.role_arrays import WithColumns
from tileknn.storage.readers.source import STREAM_BYTES, Batch, Request, Section, Source, section_row_bytes
from tileknn.storage.rows import Array
from tileknn.storage.store.labels import label_text

_TEXT_GROWTH = 4  # Text takes up to about so many times the bytes of its numbers.


class Link(NamedTuple):
    """One source of a chain, not yet opened."""

    open: Callable[[Request], Source]
    # The size of a text file, which has no header that would give its rows and its type cheaply.
    text_bytes: Callable[[], int] | None = None
    is_file: bool = False  # If so, `open` is small, and works in any process.
    is_streamed: bool = True  # Otherwise its reader may need all the memory that there is.


class Chain(Source):
    """Several sources read as one. Only one is open at a time, so there may be any number."""

    def __init__(self, links: Sequence[Link], request: Request) -> None:
        # A batch widened to the common type sits beside the one that was read.
        request = replace(request, memory=request.memory * 3 // 4)
        first = links[0].open(request)
        self.name = f"{first.name} and {len(links) - 1:,} more"
        self.layout, self.warnings, self.gapped_roles = first.layout, first.warnings, first.gapped_roles
        if first.map is not None and not request.only_samples:
            raise InputError(
                f"{self.name} are several cubes, and a job makes one map. Join them, as with xarray's "
                "`concat`, or give each a job of its own, as an inbox does."
            )
        self.map = first.map
        self._links, self._first_name, self._first_request = links, first.name, request
        # An array that comes first has no column names by which to match the tables after it.
        like = request.like if request.like and not first.layout.feature_names else first.layout
        self._later_request = replace(request, like=like)
        self._counted, self._sections = first.estimate_rows(), {0: _sections_of(first, links[0])}
        known, common = first.rows is not None, first.layout
        for position, link in enumerate(links[1:], 1):
            if link.text_bytes is not None:
                known, common = False, replace(common, dtype=np.dtype(np.float64))
                continue
            source = self._open_later(link)
            common = widened(common, source.layout)
            self.gapped_roles |= source.gapped_roles
            self.map = self.map or source.map
            known = known and source.rows is not None
            self._counted += source.estimate_rows()
            self._sections[position] = _sections_of(source, link)
        self.layout = common
        self.rows = self._counted if known else None
        self._last_cut: tuple[int, Source] | None = None  # Stays open for its next section.

    def _open_later(self, link: Link) -> Source:
        source = _open_like(link, self._later_request, self.layout, self._first_name)
        self.warn(*source.warnings)
        return source

    def estimate_rows(self) -> int:
        text_links = [link for link in self._links[1:] if link.text_bytes]
        if not text_links:
            return self._counted
        sizes = [link.text_bytes() for link in text_links if link.text_bytes]
        largest = self._open_later(text_links[sizes.index(max(sizes))])
        return self._counted + largest.estimate_rows() * sum(sizes) // max(1, *sizes)

    def sections(self) -> list[Section]:
        sections = []
        for position, link in enumerate(self._links):
            if link.text_bytes is not None:
                memory = STREAM_BYTES if link.is_streamed else self._first_request.memory
                self._sections[position] = [Section(0, None, link.text_bytes() // _TEXT_GROWTH, memory)]
            if not self._sections[position]:
                return []
            sections += [section._replace(part=position) for section in self._sections[position]]
        return sections

    def opener(self, section: Section, memory: int, *, serial: bool) -> Callable[[], Source]:
        link = self._links[section.part]
        request = self._later_request if section.part else self._first_request
        if link.is_file and len(self._sections[section.part]) == 1:
            request = replace(request, memory=min(memory, request.memory), serial=serial)
            return partial(_open_like, link, request, self.layout, self._first_name)
        if self._last_cut is None or self._last_cut[0] != section.part:
            self._last_cut = section.part, link.open(request)
        return self._last_cut[1].opener(section._replace(part=0), memory, serial=serial)

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        """Yield batches of the common type, in pieces that take no more memory than those that were read."""
        dtype = self.layout.dtype
        for batch in self.joined(self._batches_of_links()):
            features = batch.features
            assert features is not None
            if features.dtype == dtype:
                yield batch
                continue
            step = max(1, len(features) * features.itemsize // (2 * dtype.itemsize))
            for start in range(0, len(features), step):
                wider = features[start : start + step].astype(dtype)
                yield replace(batch.between(start, start + step), features=wider)

    def _batches_of_links(self) -> Iterator[Batch]:
        for position, link in enumerate(self._links):
            source = self._open_later(link) if position else link.open(self._first_request)
            yield from (replace(batch, source=source.name) for batch in source.batches())
            self.warn(*source.warnings)

    def joined(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Give each role one type in all the files' batches, and refuse files whose types cannot be
        joined."""
        first_types: dict[str, tuple[np.dtype[Any], str]] = {}
        for batch in batches:
            columns = {
                role: _widen(batch.columns[role]) for role in self.layout.roles if role in batch.columns
            }
            for role in self.gapped_roles & columns.keys():  # In one file, all would be text too.
                columns[role] = np.array(list(map(label_text, columns[role].tolist())), object)
            for role, values in columns.items():
                dtype, name = first_types.setdefault(role, (values.dtype, batch.source))
                if values.dtype != dtype:
                    raise InputError(
                        f"`{self._first_request.option(role)}` is {_describe(dtype)} in {name} but "
                        f"{_describe(values.dtype)} in {batch.source}. Save it with one type in all files."
                    )
            yield replace(batch, columns=columns)


def _open_like(link: Link, request: Request, first: Layout, first_name: str) -> Source:
    source = link.open(request)
    if lacking := [role for role in first.roles if role not in source.layout.roles]:
        raise InputError(
            f"{first_name} has the `--{lacking[0]}` '{first.roles[lacking[0]]}', but {source.name} does not. "
            "Give files that all have it, or that all lack it."
        )
    if source.map is not None and not request.only_samples:
        raise InputError(f"{source.name} is a cube, and cannot be joined to the rows of {first_name}.")
    if source.layout.class_names != first.class_names:
        raise InputError(f"{source.name} names its classes differently from {first_name}.")
    return source


def _sections_of(source: Source, link: Link) -> list[Section]:
    """The sections of one link. A file that cannot be cut, or has roles in arrays of their own, is one
    section."""
    sections = [] if isinstance(source, WithColumns) else source.sections()
    if sections or not link.is_file or source.rows is None:
        return sections
    return [Section(0, source.rows, source.rows * section_row_bytes(source.layout), STREAM_BYTES)]


def _widen(values: Array) -> Array:
    """Widen numbers to 64 bits, so that uint8 labels in one file and int32 in the next have one type."""
    if values.dtype.kind in "iu" and np.can_cast(values.dtype, np.int64):
        return values.astype(np.int64, copy=False)
    return values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values


def _describe(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind == "O" else dtype.name


class ChainedArray(RawArray):
    """A role that comes in as many files as the features do."""

    def __init__(self, name: str, arrays: Sequence[RawArray]) -> None:
        self.name, self._arrays = name, arrays
        first = arrays[0]
        for array in arrays:
            if not array.shape or (array.shape[1:], array.dtype.kind) != (first.shape[1:], first.dtype.kind):
                raise InputError(f"{array.name} differs in shape or type from {first.name}. Save them alike.")
        self.shape = (sum(array.shape[0] for array in arrays), *first.shape[1:])
        self.dtype = np.result_type(*{array.dtype for array in arrays})
        self.masked = any(array.masked for array in arrays)
        self.untyped, self.notation = first.untyped, first.notation

    @property
    def least_memory(self) -> int:
        return max(array.least_memory for array in self._arrays)

    def batches(self, memory: int) -> Iterator[Array]:
        for array in self._arrays:
            yield from (batch.astype(self.dtype, copy=False) for batch in array.batches(memory))
