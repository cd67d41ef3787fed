"""What a finished job has left, in a store or in a file, read as arrays, a table, a dataset or a graph.

Arrow, SciPy and xarray are imported only when they are needed, since most jobs need none of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tileknn.errors import InputError
from tileknn.storage.rows import Array, MemoryRows
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.manifest import ExportManifest, Manifest, ResultManifest
from tileknn.storage.store.maps import in_map_shape
from tileknn.storage.store.parts import table_names
from tileknn.storage.workspace.output import Output
from tileknn.storage.writers.export import TABLE_SUFFIXES
from tileknn.storage.writers.graph import as_csr
from tileknn.storage.writers.sizes import count_lines, shown_columns
from tileknn.storage.writers.xarray_dataset import as_dask, as_xarray

if TYPE_CHECKING:
    import pyarrow as pa
    import scipy.sparse
    import xarray

    from tileknn.storage.writers.readback import WrittenTable

_NOTHING = "A dry run has only its summary. Remove `--dry-run` to get the answer."


class FinishedOutput:
    """What a job has left. This one stands for a dry run, which leaves nothing."""

    @property
    def names(self) -> list[str]:
        """The names of its arrays."""
        return []

    def array(self, name: str) -> Array:
        raise InputError(_NOTHING)

    def table(self) -> pa.RecordBatchReader:
        raise InputError(_NOTHING)

    def first_lines(self, count: int) -> pa.Table | None:
        """At most so many lines of its table, if it has one. This is quick however long the table is."""
        return None

    def count_lines(self) -> int:
        raise TypeError("A dry run has no lines.")

    def dataset(self) -> xarray.Dataset:
        raise InputError(_NOTHING)

    def graph(self) -> scipy.sparse.csr_matrix:
        raise InputError(_NOTHING)


@dataclass(frozen=True)
class FinishedStore(FinishedOutput):
    """A result, a dataset or a model, in a `.zarr` output or in memory."""

    store: Store

    @property
    def names(self) -> list[str]:
        return list(self.store.arrays)

    def _checked(self) -> Store:
        if self.store.location is not None:
            output = Output.at(self.store.location, is_store=True)
            _check_not_replaced(output, output.manifest(), self.store.manifest)
        return self.store

    def _result(self) -> ResultStore:
        if not isinstance(self.store.manifest, ResultManifest):
            raise InputError(f"A {self.store.kind} holds no answers. For its arrays, use to_xarray().")
        return ResultStore.of(self._checked())

    def array(self, name: str) -> Array:
        return in_map_shape(self.store.manifest.map, name, self._checked().whole(name))

    def table(self) -> pa.RecordBatchReader:
        from tileknn.storage.writers.table import typed_table

        return typed_table(self._result())

    def first_lines(self, count: int) -> pa.Table | None:
        from tileknn.storage.writers.table import first_lines

        return first_lines(self._result(), count) if isinstance(self.store.manifest, ResultManifest) else None

    def count_lines(self) -> int:
        return (
            count_lines(self._result())
            if self.store.kind == "search"
            else self.store.manifest.summary["rows"]
        )

    def dataset(self) -> xarray.Dataset:
        store = self._checked()
        read = self.array if store.location is None else lambda name: as_dask(store, name)
        return as_xarray({name: read(name) for name in store.arrays}, store.manifest.map)

    def graph(self) -> scipy.sparse.csr_matrix:
        return as_csr(self._result())


@dataclass(frozen=True)
class FinishedFile(FinishedOutput):
    """A result in a file or a folder of parts. Of the arrays, it has those that its table shows."""

    output: Output
    manifest: ExportManifest

    @cached_property
    def names(self) -> list[str]:
        manifest = self.manifest
        columns = shown_columns(manifest, manifest.dtypes) if self.output.suffix in TABLE_SUFFIXES else {}
        if manifest.kind == "search" and not manifest.k:  # A query with an empty radius has no line.
            return [name for name, column in columns.items() if column.per == "neighbor"]
        return [*columns, *["classes"] * ("proba" in columns)]

    def _check(self) -> None:
        _check_not_replaced(self.output, self.output.manifest(), self.manifest)

    @contextmanager
    def _reading(self) -> Iterator[WrittenTable]:
        """Give the table, and make sure before and afterwards that it is this result's."""
        self._check()
        try:
            yield self._written()
        except Exception:
            self._check()  # A change would explain any error.
            raise
        self._check()

    def _written(self) -> WrittenTable:
        from tileknn.storage.writers.readback import WrittenTable

        place = self.output.location
        if self.output.suffix not in TABLE_SUFFIXES:
            raise InputError(f"{place} is no table. Give an output that ends in .zarr or .parquet, or none.")
        files = [place / part for part in table_names(place)] if self.output.is_parts else [place]
        return WrittenTable(files, self.output.suffix, self.manifest)

    def _arrays(self, names: list[str]) -> dict[str, Array]:
        with self._reading() as written:
            return {name: written.array(name) for name in names}

    def array(self, name: str) -> Array:
        return in_map_shape(self.manifest.map, name, self._arrays([name])[name])

    def table(self) -> pa.RecordBatchReader:
        import pyarrow as pa

        def batches() -> Iterator[pa.RecordBatch]:
            yield from written.batches()
            self._check()

        self._check()
        written = self._written()
        return pa.RecordBatchReader.from_batches(written.first_lines(0).schema, batches())

    def first_lines(self, count: int) -> pa.Table | None:
        # `_check` takes a pass over the whole file, so it is only made to explain an error.
        _check_not_replaced(self.output, self.output.recorded_manifest(), self.manifest)
        try:
            return self._written().first_lines(count) if self.names else None
        except (ValueError, LookupError):
            self._check()
            raise

    def count_lines(self) -> int:
        if self.manifest.kind != "search":
            return self.manifest.summary["rows"]
        if not self.names:
            raise TypeError(f"{self.output.location} has no lines.")
        with self._reading() as written:
            return written.count_lines()

    def dataset(self) -> xarray.Dataset:
        arrays, record = self._arrays(self.names), self.manifest.map
        if record is None or (self.manifest.kind == "search" and not self.manifest.k):
            return as_xarray(arrays)
        arrays = {name: in_map_shape(record, name, values) for name, values in arrays.items()}
        found = as_xarray(arrays | self._written().coordinates(), record)
        if "prediction" not in arrays or "classes" in arrays:
            return found
        # Without the classes, only the status tells which pixels have no label.
        labels = found.prediction.astype("int16") if found.prediction.dtype == bool else found.prediction
        return found.assign(prediction=labels.where(found.status == "ok"))

    def graph(self) -> scipy.sparse.csr_matrix:
        manifest, place = self.manifest, self.output.location
        if self.output.suffix == ".npz":
            import scipy.sparse

            self._check()
            with place.open() as stream:
                return scipy.sparse.load_npz(stream)
        # A table has ids in place of positions, and no line for a deleted row or an empty radius.
        if "indices" not in self.names or not manifest.k or manifest.summary.get("deleted_rows"):
            raise InputError(
                f"{place} does not hold the positions of all queries and their neighbors. For a graph, "
                "search with an output that ends in .zarr or .npz, or with none."
            )
        arrays = self._arrays(["indices", "distances"])
        return as_csr(ResultStore(manifest, {name: MemoryRows(values) for name, values in arrays.items()}))


def _check_not_replaced(output: Output, now: Manifest | None, then: Manifest) -> None:
    if now is None or not now.holds_rows_of(then.version_id):
        raise InputError(
            f"{output.location} has been replaced or removed since this result was made. Run the job again."
        )
