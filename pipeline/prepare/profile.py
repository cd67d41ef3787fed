"""What one pass tells about a view: its usable rows, its columns' statistics, its classes."""

from dataclasses import dataclass
from functools import partial as bind

import numpy as np

from tileknn.pipeline.census import Census
from tileknn.pipeline.encoding import measured_columns
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.drift import Columns
from tileknn.pipeline.prepare.reduce import Passes, Sums
from tileknn.pipeline.scrambling import rows_digest
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.statistics import Statistics
from tileknn.pipeline.view import View
from tileknn.storage.limits import MAX_FILLED_FEATURES
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import SparseMatrix
from tileknn.storage.store.dataset import DELETED, MASKED

LISTED_BAD_ROWS = 1000


@dataclass(frozen=True)
class Profile:
    """The statistics and the classes of a view's usable rows, and its bad rows."""

    statistics: Statistics
    census: Census | None  # Taken only where drift is watched.
    class_counts: Array  # By rank; empty without classes.
    bad_count: int
    bad_rows: Array  # The first of them: their positions and status codes.
    bad_digest: int  # Of all their positions.

    @property
    def rows(self) -> int:
        return int(self.statistics.rows)

    def columns(self, view: View) -> Columns:
        """The columns' statistics and census, as drift compares them."""
        assert self.census is not None
        return Columns(self.statistics, self.census, view.dtype)


def sums_bytes(view: View, census: bool) -> int:
    """The size of the sums from which a profile is made."""
    columns = min(view.width, MAX_FILLED_FEATURES) if view.sparse else view.width
    return 8 * ((9 if census else 4) * columns + view.dataset.class_count)


def profile(
    passes: Passes, name: str, view: View, outcomes: Outcomes | None = None, census: bool = False
) -> Profile:
    sums = passes.reduce(name, view, bind(_measure, outcomes, census), _combine, sums_bytes(view, census))
    return Profile(
        Statistics.from_arrays(sums),
        Census.from_arrays(sums),
        sums["class_counts"],
        int(sums["bad_count"]),
        sums["bad_rows"],
        int(sums["bad_digest"][0]),
    )


def _measure(outcomes: Outcomes | None, census: bool, slab: Slab) -> Sums:
    bad = (slab.status != 0) & (slab.status != DELETED) & (slab.status != MASKED)
    counts = np.zeros(0, np.int64)
    if outcomes is not None and outcomes.classes is not None:
        counts = np.bincount(outcomes.at(slab.usable_rows), minlength=len(outcomes.classes))
    values = slab.values
    if isinstance(values, SparseMatrix) and values.width > MAX_FILLED_FEATURES:
        values = values.take(measured_columns(values.width), axis=1)
    sums = Statistics.of(values).arrays() | (Census.of(values).arrays() if census else {})
    return sums | {
        "class_counts": counts,
        "bad_count": bad.sum(),
        "bad_digest": np.array([rows_digest(slab.rows[bad])], np.uint64),
        "bad_rows": np.stack([slab.rows[bad], slab.status[bad]], axis=1)[:LISTED_BAD_ROWS],
    }


def _combine(first: Sums, second: Sums) -> Sums:
    sums = Statistics.from_arrays(first).joined(Statistics.from_arrays(second)).arrays()
    if (ours := Census.from_arrays(first)) and (theirs := Census.from_arrays(second)):
        sums |= ours.joined(theirs).arrays()
    sums |= {name: first[name] + second[name] for name in ("class_counts", "bad_count", "bad_digest")}
    return sums | {"bad_rows": np.concatenate([first["bad_rows"], second["bad_rows"]])[:LISTED_BAD_ROWS]}
