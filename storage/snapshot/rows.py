"""The digest of a source's rows, for a source that has no stamps to be known by."""

import numpy as np
import xxhash

from tileknn.storage.layout import Layout
from tileknn.storage.readers.source import Batch, Source
from tileknn.storage.sparse_matrix import SparseMatrix, held_values
from tileknn.storage.store.chunks import TEXT, as_bytes
from tileknn.storage.store.manifest import digest_of


class RowDigest:
    """A digest of batches that ignores how the rows are cut into them."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._rows, self._bad = layout, 0, xxhash.xxh3_128()
        self._columns = {name: xxhash.xxh3_128() for name in ("features", *sorted(layout.roles))}
        self._places = xxhash.xxh3_128(), xxhash.xxh3_128()  # Of sparse values.

    @staticmethod
    def of(source: Source) -> str:
        digest = RowDigest(source.layout)
        for batch in source.batches():
            digest.add(batch)
        return digest.hexdigest()

    def add(self, batch: Batch) -> None:
        assert batch.features is not None
        if isinstance(features := batch.features, SparseMatrix):
            for digest, places in zip(self._places, (features.lengths, features.columns), strict=True):
                digest.update(places.tobytes())
        for name, values in {"features": held_values(features), **batch.columns}.items():
            if values.dtype == TEXT:
                self._columns[name].update("".join(map(repr, values)).encode())
            else:
                self._columns[name].update(as_bytes(np.ascontiguousarray(values)).data)
        self._bad.update((self._rows + np.flatnonzero(~batch.good_rows())).astype(np.int64).tobytes())
        self._rows += batch.rows

    def hexdigest(self) -> str:
        features = digest_of([one.hexdigest() for one in (self._columns["features"], *self._places)])
        columns = (one.hexdigest() for one in self._columns.values())
        return f"{features}-{digest_of([repr(self._layout), self._bad.hexdigest(), *columns])}"


def of_features(digest: str) -> str:
    """The half of a digest of rows that depends on the features alone."""
    return digest.partition("-")[0]
