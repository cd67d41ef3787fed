"""pandas frames, a slice at a time. pandas itself is never imported: whoever has a frame has it."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tileknn.errors import InputError
from tileknn.storage.readers.columns.matching import is_named_by
from tileknn.storage.readers.source import Batch, Request
from tileknn.storage.readers.tables.arrow_table import TypedSource
from tileknn.storage.rows import ranges

_TYPING_ROWS = 2**12
_MIXED_CATEGORY = pa.dictionary(pa.int32(), pa.large_string())
_NOT_ARROW = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


class FrameSource(TypedSource):
    """The rows of a pandas frame."""

    def __init__(self, frame: Any, request: Request) -> None:
        self.rows, self.series = len(frame), [series for _, series in frame.items()]
        names = list(map(str, frame.columns))
        asked = {*map(str, request.roles.values()), *(request.features or ())}
        # pandas' own 0, 1, 2… are no names, unless the rows to match are named by some of them.
        is_named = list(frame.columns) != list(range(len(names))) or is_named_by(request.like, names)
        for name in frame.index.names if is_named else ():
            if name is not None and str(name) in asked and str(name) not in names:
                self.series.append(frame.index.get_level_values(name).to_series())
                names.append(str(name))
        self._own_types = list(map(_arrow_type, self.series))
        mixed = (
            _MIXED_CATEGORY if one.dtype.name == "category" else pa.large_string() for one in self.series
        )
        types = [text if kind is None else kind for kind, text in zip(self._own_types, mixed, strict=True)]
        note = {"pandas": json.dumps({"index_columns": names[frame.shape[1] :]})}
        super().__init__(
            "the data frame",
            pa.schema(zip(names, types, strict=True), note),
            request,
            first_values=lambda at: self._slice(at, self.series[at].dropna().iloc[:32]),
            has_nulls=lambda at: bool(self.series[at].isna().any()),
            is_named=is_named,
        )

    def _slice(self, at: int, series: Any) -> pa.Array:
        try:
            if self._own_types[at] is None:
                cells = zip(series, series.isna(), strict=True)
                return pa.array([None if absent else str(cell) for cell, absent in cells], pa.large_string())
            values = pa.array(_dense(series), self._own_types[at], from_pandas=True)
        except _NOT_ARROW as error:
            title = self.columns.title(at)
            raise InputError(
                f"Column {title} of {self.name} cannot be read ({error}). Use `--drop`."
            ) from None
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        step = max(1, min(2**25, self.request.memory // 8) // self.row_bytes)
        for start, stop in ranges(0, self.estimate_rows(), step):
            arrays = [self._slice(at, self.series[at].iloc[start:stop]) for at in self.used]
            yield self.convert(arrays, start)


def _dense(series: Any) -> Any:
    return series.sparse.to_dense() if str(series.dtype).startswith("Sparse") else series


def _arrow_type(series: Any) -> pa.DataType | None:
    """The one type that holds all of a column; None for a mixture, which is taken as text."""
    # Python objects have to be looked at, and the last may differ from the first.
    cuts = ranges(0, len(series), _TYPING_ROWS) if series.dtype == object else []
    try:
        slices = (_dense(series.iloc[start:stop]) for start, stop in cuts or [(0, 0)])
        kinds = {pa.array(part, from_pandas=True).type for part in slices}
        schemas = [pa.schema([("", kind)]) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _NOT_ARROW:
        return None
