"""The sweep's data: rows in a few broad classes, as arrays and as the files that commands read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.workloads import Array

CLASSES = 5
_DIRECTIONS = 12
# Tables and self-searches take one in so many of a large size's rows, since their peers are slow.
_TABLE_SHARE, _FEWEST_TABLE_ROWS = 5, 2_000


class Shape(NamedTuple):
    rows: int
    queries: int
    features: int

    def __str__(self) -> str:
        return " × ".join(f"{extent:,}" for extent in self if extent)


@dataclass
class Rows:
    """The data of one size. Its files lie in the working directory, and are written when first needed."""

    shape: Shape

    @functools.cached_property
    def _all(self) -> tuple[Array, Array]:
        random, count = np.random.default_rng(0), self.shape.rows + self.shape.queries
        labels = random.integers(0, CLASSES, count)
        hidden = random.normal(random.normal(size=(CLASSES, _DIRECTIONS))[labels])
        values = hidden @ random.normal(0, _DIRECTIONS**-0.5, (_DIRECTIONS, self.shape.features))
        return random.normal(values).astype(np.float32), labels

    def split(self, convert: Callable[[Array], Array] = np.asarray) -> list[Array]:
        """The training rows and the queries."""
        return np.split(convert(self._all[0]), [self.shape.rows])

    @property
    def labels(self) -> Array:
        return self._all[1][: self.shape.rows]

    @functools.cached_property
    def files(self) -> Shape:
        """Writes train.npy, labels.npy, new.npy, train.csv and new.csv, and gives their shape."""
        count = min(self.shape.rows, max(self.shape.rows // _TABLE_SHARE, _FEWEST_TABLE_ROWS))
        train, queries = self.split()
        np.save("labels.npy", self.labels[:count])
        tables = ("train", train[:count], {"kind": self.labels[:count]}), ("new", queries, {})
        for name, rows, roles in tables:
            np.save(f"{name}.npy", rows)
            columns = {f"x{place}": column for place, column in enumerate(rows.T)}
            pyarrow.csv.write_csv(pa.table(columns | roles), Path(f"{name}.csv"))
        return self.shape._replace(rows=count)
