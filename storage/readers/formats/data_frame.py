"""pandas frames, a slice at a time. pandas itself is never imported: whoever has a frame has it."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tileknn.errors import InputError
from tileknn.storage.readers.columns.source_columns import SourceColumns
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.readers.tables.arrow_table import TypedTable
from tileknn.storage.rows import ranges

_TYPING_ROWS = 2**12
_NOT_ARROW = (pa.ArrowException, OverflowError, TypeError)


class FrameSource(Source):
    """The rows of a pandas frame."""

    def __init__(self, frame: Any, request: Request) -> None:
        self.name, self.rows, self.request = "the data frame", len(frame), request
        self.series = [series for _, series in frame.items()]
        names: list[str] | None = None
        # The numbers 0, 1, 2… that pandas gives to columns are no names.
        if list(frame.columns) != list(range(len(self.series))):
            names = [str(name) for name in frame.columns]
            asked = {*map(str, request.roles.values()), *(request.features or ())}
            for name in frame.index.names:
                if name is not None and str(name) in asked and str(name) not in names:
                    self.series.append(frame.index.get_level_values(name).to_series())
                    names.append(str(name))
        self._names = names
        self.types = [_arrow_type(series) for series in self.series]
        self.table = TypedTable(
            self.name,
            names,
            len(self.series) - frame.shape[1],
            [pa.large_string() if kind is None else kind for kind in self.types],
            request,
            first_values=lambda at: self._slice(at, self.series[at].dropna().iloc[:32]),
            has_nulls=lambda at: bool(self.series[at].isna().any()),
            categories={at for at, series in enumerate(self.series) if series.dtype.name == "category"},
        )
        self.layout, self.warnings = self.table.layout, self.table.chosen.warnings

    def _slice(self, at: int, series: Any) -> pa.Array:
        try:
            if self.types[at] is None:
                cells = zip(series, series.isna(), strict=True)
                return pa.array([None if absent else str(cell) for cell, absent in cells], pa.large_string())
            values = pa.array(_dense(series), self.types[at], from_pandas=True)
        except (*_NOT_ARROW, UnicodeError) as error:
            # There is no `table` yet while it looks at the first values.
            title = SourceColumns(self.name, len(self.series), self._names).title(at)
            raise InputError(
                f"Column {title} of {self.name} cannot be read ({error}). Use `--drop`."
            ) from None
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        step = max(1, min(2**25, self.request.memory // 8) // self.table.row_bytes)
        for start, stop in ranges(0, self.estimate_rows(), step):
            arrays = [self._slice(at, self.series[at].iloc[start:stop]) for at in self.table.used]
            yield self.table.convert(arrays, start)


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
    except (*_NOT_ARROW, UnicodeError):
        return None
