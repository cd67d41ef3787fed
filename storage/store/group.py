"""An opened dataset, model or result: one version of it, whatever is committed meanwhile."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tileknn.errors import DamagedChunkError, InputChangedError, InputError
from tileknn.storage.location import Location
from tileknn.storage.rows import Array, Rows, StretchReader, WrappedRows, ranges, take
from tileknn.storage.sparse_rows import DENSE_NAME, STARTS_NAME, VALUES_NAME, FeatureRows, SparseRows
from tileknn.storage.store.chunks import ChunkedRows
from tileknn.storage.store.manifest import DatasetManifest, Manifest, ResultManifest, digest_of
from tileknn.storage.store.map_chunks import as_rows
from tileknn.storage.store.metadata import StoreVersion, read_version, root_stamp


@dataclass(frozen=True)
class Store:
    """A manifest and named arrays, on disk or (with no location) in memory."""

    manifest: Manifest
    arrays: Mapping[str, Rows]
    location: Location | None = None

    @property
    def kind(self) -> str:
        """What the store is: dataset, model, search, predict, cv, dedup or outliers."""
        return self.manifest.kind

    @property
    def settings(self) -> Mapping[str, Any]:
        """The options of the job that made it."""
        return self.manifest.settings

    def whole(self, name: str) -> Array:
        return self.arrays[name].read(0, self.arrays[name].shape[0])

    @property
    def features(self) -> FeatureRows | None:
        """The features of a dataset or model, unless they were left in place."""
        if isinstance(self.manifest, DatasetManifest) and self.manifest.sparse and STARTS_NAME in self.arrays:
            return SparseRows.from_arrays(self.arrays, **self.manifest.sparse)
        return self.arrays.get(DENSE_NAME)

    def verify(self) -> int:
        """Read every chunk, which checks it. Returns their number."""
        chunks = 0
        for array in self.arrays.values():
            for start, stop in ranges(0, array.shape[0], array.chunk_rows):
                array.read(start, stop)
                chunks += 1
        return chunks


@dataclass(frozen=True)
class ResultStore(Store):
    """A store that holds a result of `search`, `predict`, `cv`, `dedup` or `outliers`."""

    manifest: ResultManifest

    @staticmethod
    def of(store: Store) -> "ResultStore":
        if not isinstance(store.manifest, ResultManifest):
            raise InputError(
                f"{store.location} is a {store.kind}. Give the .zarr result of search, predict, cv, dedup "
                "or outliers."
            )
        return ResultStore(store.manifest, store.arrays, store.location)


def open_store(location: Location) -> Store:
    """Open the store as it is now. Its arrays give those rows or raise `InputChangedError`, never others."""
    version = read_version(location)
    pin = _Pin(location, version)
    arrays = {name: PinnedRows(pin, name, rows) for name, rows in version.arrays.items()}
    return Store(version.manifest, as_rows(arrays, version.arrays), location)


def open_held_store(location: Location) -> Store:
    """Open a store whose lock this run holds, so that its reads need no check for changes."""
    manifest, arrays, _ = read_version(location)
    return Store(manifest, as_rows(arrays, arrays), location)


def with_digests(manifest: DatasetManifest, arrays: Mapping[str, ChunkedRows]) -> DatasetManifest:
    """The manifest with the digest of the store's content: of its chunks, and of how they are to be read."""
    so_far = {name: rows.digest_so_far() for name, rows in sorted(arrays.items())}
    described = {
        name: [rows.shape, rows.dtype.str, rows.chunk_rows, so_far[name].digest, rows.last_checksum()]
        for name, rows in arrays.items()
    }
    digest = digest_of([manifest.description(), described])
    return replace(manifest, digest=digest, chunk_digests={name: one.digest for name, one in so_far.items()})


def content_digest(store: Store) -> str:
    """The digest of a dataset or model that `open_store` gave. It is computed for format version 1."""
    assert isinstance(store.manifest, DatasetManifest)
    opened = {name: rows.opened for name, rows in store.arrays.items() if isinstance(rows, PinnedRows)}
    return store.manifest.digest or with_digests(store.manifest, opened).digest


class _Pin:
    """Reads the rows of one version. A commit replaces the root `zarr.json` before it alters any of them,
    so a read is sound if the root is still the same afterwards. An append leaves the earlier rows as they
    were, so they can then be read from the new version."""

    def __init__(self, location: Location, version: StoreVersion) -> None:
        self._location, self._version_id = location, version.manifest.version_id
        self._latest = version.stamp, version.arrays

    def read(self, name: str, read: Callable[[ChunkedRows], Array]) -> Array:
        while True:
            stamp, arrays = self._latest
            # On a disk a link can be turned and turned back, and a look before costs nothing.
            if not self._location.is_local or root_stamp(self._location) == stamp:
                try:
                    values = read(arrays[name])
                except DamagedChunkError:
                    if root_stamp(self._location) == stamp:
                        raise
                else:
                    if root_stamp(self._location) == stamp:
                        return values
            self._follow()

    def _follow(self) -> None:
        if root_stamp(self._location) is None:
            raise InputChangedError(self._location)
        manifest, arrays, stamp = read_version(self._location)
        # An append of sparse rows replaces dense features by other arrays.
        if not manifest.holds_rows_of(self._version_id) or not self._latest[1].keys() <= arrays.keys():
            raise InputChangedError(self._location)
        self._latest = stamp, arrays


class PinnedRows(WrappedRows):
    """An array of a store, which gives the rows of the version that was opened."""

    def __init__(self, pin: _Pin, name: str, opened: ChunkedRows) -> None:
        super().__init__(opened)
        self.pin, self.name, self.opened = pin, name, opened

    def read_runs(self, runs: Array, reader: StretchReader | None = None) -> Array:
        return self.pin.read(self.name, lambda rows: rows.read_runs(runs, reader))

    def take(self, positions: Array) -> Array:
        return self._as_opened(self.pin.read(self.name, lambda rows: take(rows, positions)))

    def read(self, start: int, stop: int) -> Array:
        return self._as_opened(self.pin.read(self.name, lambda rows: rows.read(start, stop)))

    def _as_opened(self, values: Array) -> Array:
        if values.dtype == self.dtype:
            return values
        if self.name not in (DENSE_NAME, VALUES_NAME):  # An append has turned the labels into text.
            raise InputChangedError(self.opened.location.parent)
        return values.astype(self.dtype)  # An append has widened them.
