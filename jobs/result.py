"""What the Python functions return."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tileknn.errors import TileknnError
from tileknn.jobs.display.notebook import as_html, shown_lines
from tileknn.jobs.display.plain import print_paragraphs
from tileknn.jobs.display.summaries import Paragraphs, describe
from tileknn.jobs.finished import FinishedOutput, FinishedStore
from tileknn.jobs.settings.spelling import in_python, spelling
from tileknn.jobs.summary import Summary
from tileknn.storage.store.group import Store
from tileknn.storage.wording import list_some

if TYPE_CHECKING:
    import pandas
    import pyarrow
    import scipy.sparse
    import xarray

_LARGEST_EXACT_FLOAT = 2**53
_SHOWN_LINES = 5


class Result:
    """The summary and the arrays of a finished job.

    Each array is an attribute, which is read whole on first use. With a table as the output, there are only
    the table's columns. polars, Arrow and DuckDB take a result as it is, and get the table that a `.parquet`
    output would hold. A dataset or a model can be passed on as the `train` or `query` of another job.

    A result can be pickled. One with an output is pickled as a reference to that, without its arrays.
    """

    summary: Summary
    """What `--json` prints: the scores, the features, the warnings and how the run went."""

    id: NDArray[Any]
    """Each query's id, if the queries have ids."""
    status: NDArray[np.object_]
    """For each query, "ok" or why it has no answer."""
    indices: NDArray[np.int64]
    """The neighbors' positions among the training rows, nearest first: queries × k, with -1 for none."""
    neighbor_id: NDArray[Any]
    """The neighbors' ids, if the training rows have ids."""
    distances: NDArray[np.float64]
    """The neighbors' distances, with NaN for none."""
    offsets: NDArray[np.int64]
    """With a radius, the neighbors' arrays are flat, and query i owns `offsets[i]:offsets[i + 1]`."""

    prediction: NDArray[Any]
    """The predicted label or target."""
    confidence: NDArray[np.float64]
    """The winner's share of the vote. In a regression it is NaN."""
    proba: NDArray[np.float64]
    """With `proba=True`, each class's share of the vote: queries × classes."""
    classes: NDArray[Any]
    """The labels, in the order of the columns of `proba`."""
    lower: NDArray[np.float64]
    """With `coverage`, where the interval of a target begins."""
    upper: NDArray[np.float64]
    """With `coverage`, where the interval of a target ends."""
    prediction_set: NDArray[np.object_]
    """With `coverage`, the classes that may be the truth, as text."""
    truth: NDArray[Any]
    """The true label or target, where that is known."""
    correct: NDArray[np.int8]
    """1 where the predicted label is the true one, 0 where it is not, and -1 where either is missing."""
    fold: NDArray[np.int32]
    """In a cross-validation, the fold that held the row out."""

    keep: NDArray[np.bool_]
    """In `dedup`, whether the row is kept."""
    duplicate_of: NDArray[np.int64]
    """The position of the kept row that this one duplicates, or -1."""
    duplicate_id: NDArray[Any]
    """That row's id, if the rows have ids."""
    distance: NDArray[np.float64]
    """In `dedup`, the distance to that row. In `outliers`, the mean distance to the neighbors."""
    score: NDArray[np.float64]
    """In `outliers`, the local outlier factor. A usual row scores about 1."""

    def __init__(self, summary: Summary, output: Store | FinishedOutput | None = None) -> None:
        self.summary = summary
        self.store = output if isinstance(output, Store) else None
        self._output = FinishedStore(output) if isinstance(output, Store) else output or FinishedOutput()

    def to_pandas(self) -> pandas.DataFrame:
        """Return the table that a `.parquet` output would hold. A search has a line for each neighbor.

        Whole numbers with gaps become floats, as in `pandas.read_parquet`, unless that would round an id.
        """
        import pandas

        with spelling(in_python):
            table = self._output.table().read_all()
        frame = table.to_pandas()
        for name in filter(lambda name: _would_be_rounded(table[name]), table.column_names):
            nullable = pandas.UInt64Dtype() if table[name].type == "uint64" else pandas.Int64Dtype()
            frame[name] = nullable.__from_arrow__(table[name])
        return frame

    def to_xarray(self) -> xarray.Dataset:
        """Return the arrays as `xarray.open_zarr` gives those of a `.zarr` output, with `id` and `classes`
        as coordinates. If they are stored in one, they are Dask arrays, and nothing is read yet."""
        with spelling(in_python):
            return self._output.dataset()

    def to_sparse(self) -> scipy.sparse.csr_matrix:
        """Return the graph of distances, queries × training rows, as an `.npz` output would hold it.

        A row's entries are nearest first, and a distance of 0 is an entry too, as scikit-learn wants a
        precomputed graph.
        """
        with spelling(in_python):
            return self._output.graph()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Give the table in batches, to any library that takes Arrow's PyCapsule interface."""
        with spelling(in_python):
            return self._output.table().__arrow_c_stream__(requested_schema)

    def __len__(self) -> int:
        """Count the lines of the table, or the rows of a dataset or a model."""
        with spelling(in_python):
            return self._output.count_lines()

    def __bool__(self) -> bool:
        return True  # An empty table is an answer too, and `if result:` should not read it.

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.summary, self.store or self._output)  # Without the arrays that have been read.

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name not in self._output.names:
            known = ", ".join(["summary", *self._output.names])
            raise AttributeError(f"This result has no {name!r}. It has: {known}.")
        with spelling(in_python):
            values = self._output.array(name)
        if name == "prediction" and values.dtype == bool and (is_unanswered := self.status != "ok").any():
            values = np.where(is_unanswered, np.array(None), values)  # False would pass for an answer.
        setattr(self, name, values)
        return values

    def __dir__(self) -> list[str]:
        return ["summary", "to_pandas", "to_sparse", "to_xarray", *self._output.names]

    def __repr__(self) -> str:
        """Say what the command would have printed, and name the arrays. Nothing is read."""
        warnings = (f"warning: {one}" for one in self.summary.get("warnings", ()))
        with spelling(in_python), io.StringIO() as text:
            print_paragraphs([f"<{self._title}>", *warnings, *self._paragraphs()], text)
            return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        """Show the same in a notebook, with the first lines of the table."""
        warnings, lines = self.summary.get("warnings", []), None
        with spelling(in_python):
            try:
                lines = self._output.first_lines(_SHOWN_LINES)
            except (TileknnError, OSError) as error:  # The summary is still worth seeing.
                warnings = [*warnings, in_python(str(error))]
            return as_html(self._title, warnings, self._paragraphs(lines))

    @property
    def _title(self) -> str:
        return (
            f"tileknn {self.summary['command']} {'plan' if self.summary['status'] == 'planned' else 'result'}"
        )

    def _paragraphs(self, lines: pyarrow.Table | None = None) -> Paragraphs:
        yield from describe(self.summary)
        if lines:
            yield shown_lines(lines)
        if self._output.names:
            yield f"Arrays: {list_some(self._output.names)}"


def _would_be_rounded(column: pyarrow.ChunkedArray) -> bool:
    """Whether pandas would make floats of this column's whole numbers, and some would lose digits."""
    if not column.null_count or column.type not in ("int64", "uint64"):
        return False
    values = column.drop_null().to_numpy()
    return bool(((values > _LARGEST_EXACT_FLOAT) | (values < -_LARGEST_EXACT_FLOAT)).any())
