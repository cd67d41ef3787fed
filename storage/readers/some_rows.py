"""Sources that give only some of another's rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tileknn.storage.readers.bad_rows import refusal
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.store.dataset import DELETED_TEXT


class WantedRows(Source):
    """A source of which only some rows will be used: reading ends with them, and only they must be good."""

    def __init__(self, source: Source, wanted: tuple[int, int | None], request: Request) -> None:
        """Wrap a source that skips bad rows. `request` says whether those in `wanted` may be skipped."""
        self._source, self._request = source, request
        self._start, self._stop = wanted[0], 2**63 if wanted[1] is None else wanted[1]
        self.name, self.layout, self.warnings = source.name, source.layout, source.warnings
        self.rows = source.rows

    def estimate_rows(self) -> int:
        return self._source.estimate_rows()

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        first = 0
        for batch in self._source.batches():
            for bad in () if self._request.skip_bad_rows else batch.bad_rows:
                if self._start <= first + bad.position < self._stop and bad.status != DELETED_TEXT:
                    raise refusal(bad)
            # Cut at the same row under any memory ceiling, so that the rows have the same digest.
            yield batch.between(0, self._stop + 1 - first)
            first += batch.rows
            if first > self._stop:
                break
        self.warnings = self._source.warnings


class LiveRows(Source):
    """A source without the rows that only keep their places: deleted ones, and a cube's masked pixels."""

    def __init__(self, source: Source, deleted_rows: int) -> None:
        self._source, self._deleted_rows = source, deleted_rows
        self.name, self.layout, self.warnings = source.name, source.layout, source.warnings
        self.rows = None if source.map else source.rows and source.rows - deleted_rows

    def estimate_rows(self) -> int:
        return self._source.estimate_rows() - self._deleted_rows

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        for batch in self._source.batches():
            is_live = np.ones(batch.rows, bool) if batch.masked is None else ~batch.masked
            is_live[[bad.position for bad in batch.bad_rows if bad.status == DELETED_TEXT]] = False
            if not is_live.any():
                continue
            places = is_live.cumsum() - 1
            assert batch.features is not None
            yield replace(
                batch,
                features=batch.features[is_live],
                columns={role: values[is_live] for role, values in batch.columns.items()},
                bad_rows=[
                    bad._replace(position=int(places[bad.position]))
                    for bad in batch.bad_rows
                    if is_live[bad.position]
                ],
                masked=None,
            )
        self.warnings = self._source.warnings
