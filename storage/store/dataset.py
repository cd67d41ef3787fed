"""Rows that are ready to search, wherever their arrays live, and their stored form."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tileknn.storage.layout import JOB_ROLES, Layout, is_kept
from tileknn.storage.rows import Array, MemoryRows, Rows
from tileknn.storage.sparse_rows import FeatureRows, SparseRows, arrays_of
from tileknn.storage.store.chunks import TEXT, row_bytes
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import FORMAT_VERSION, USUAL_VERSION, DatasetManifest, Origin, SparseShape

OK = "ok"
DELETED, DELETED_TEXT = 255, "deleted"  # The status code of a deleted row, in any dataset.
MASKED, MASKED_TEXT = 128, "masked"  # That of a cube's pixel without values. Only staged rows have it.
# The fields that a manifest stores as they are: of a layout, and of a dataset.
_LAYOUT_FIELDS = (
    *("feature_names", "image_shape", "roles", "class_names", "untyped", "text_rule"),
    *("array_path", "dimensions", "source_columns", "positions", "left_out"),
    *("vector_columns", "features_were_named", "kept_types"),
)
_DATASET_FIELDS = ("statuses", "skipped", "skipped_places", "longest_text", "deleted")


def _fields(record: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


@dataclass(frozen=True)
class Dataset:
    """Features and the columns beside them, by row."""

    name: str
    layout: Layout
    features: FeatureRows
    # By role: label (codes into `classes`), target, id, group, time, and status (codes into `statuses`).
    columns: Mapping[str, Rows] = field(default_factory=dict)
    stored_classes: Rows | None = None
    statuses: tuple[str, ...] = (OK,)
    skipped_places: tuple[str, ...] = ()  # Where the first few bad rows stood in the source.
    skipped: int = 0
    longest_text: int = 0  # The UTF-8 bytes of the longest id, label or group.
    deleted: int = 0  # The rows that only keep their places: deleted ones, or masked pixels.

    def __len__(self) -> int:
        return self.features.shape[0]

    @property
    def good_rows(self) -> int:
        """The number of rows that are neither deleted nor known to be bad."""
        return len(self) - self.skipped - self.deleted

    def status_codes(self, start: int, stop: int) -> Array:
        stored = self.columns.get("status")
        return np.zeros(stop - start, np.uint8) if stored is None else stored.read(start, stop)

    @property
    def feature_bytes(self) -> int:
        return sum(row_bytes(array.shape, array.dtype) for array in arrays_of(self.features).values())

    @property
    def class_count(self) -> int:
        return 0 if self.stored_classes is None else self.stored_classes.shape[0]

    @functools.cached_property
    def classes(self) -> Array | None:
        """The label of each code. They are read only for a job that has planned for them."""
        return None if self.stored_classes is None else self.stored_classes.read(0, self.class_count)

    def sketch(self) -> "Dataset":
        """The dataset for planning: with blanks for its classes, which may be too large to read."""
        if (classes := self.stored_classes) is None:
            return self
        blanks = np.full(classes.shape, "" if classes.dtype == TEXT else 0, classes.dtype)
        return replace(self, stored_classes=MemoryRows(blanks))

    @staticmethod
    def array_name(role: str) -> str:
        """The name of the array that holds a role's column in a store."""
        return f"{role}_code" if role in ("label", "status") else role

    def arrays(self) -> dict[str, Rows]:
        arrays = arrays_of(self.features) | {
            self.array_name(role): rows for role, rows in self.columns.items()
        }
        return arrays if self.stored_classes is None else arrays | {"classes": self.stored_classes}

    def manifest(self, origin: Origin, summary: Findings) -> DatasetManifest:
        layout, features, sparse = self.layout, self.features, None
        if isinstance(features, SparseRows):
            sparse = SparseShape(width=features.width, longest=features.longest)
        by_value = layout.categories_by_value or not layout.categories
        has_later_columns = layout.coded or layout.vector_columns or layout.kept_names
        is_later = not by_value or has_later_columns or layout.features_were_named or self.deleted
        if self.deleted:
            summary = summary | {"rows": len(self) - self.deleted, "deleted_rows": self.deleted}
        return DatasetManifest(
            **vars(origin),
            kind="dataset",
            summary=summary,
            rows=len(self),
            categories={str(index): list(values) for index, values in layout.categories.items()},
            sparse=sparse,
            categories_by_value=by_value,
            coded={str(index): kind for index, kind in layout.coded.items()},
            format_version=FORMAT_VERSION if is_later else USUAL_VERSION,
            **_fields(layout, _LAYOUT_FIELDS),
            **_fields(self, _DATASET_FIELDS),
        )

    @staticmethod
    def from_store(store: Store, name: str, features: FeatureRows | None = None) -> "Dataset":
        """Open a stored dataset. `features` are those left in place, if the store has only other columns."""
        manifest = store.manifest
        assert isinstance(manifest, DatasetManifest)
        features = features or store.features
        assert features is not None
        layout = Layout(
            width=features.shape[1],
            dtype=features.dtype,
            categories=dict(sorted((int(at), tuple(values)) for at, values in manifest.categories.items())),
            categories_by_value=manifest.categories_by_value,
            coded={int(at): kind for at, kind in manifest.coded.items()},
            row_nonzeros=math.ceil(features.nonzeros.mean) if isinstance(features, SparseRows) else None,
            **_fields(manifest, _LAYOUT_FIELDS),
        )
        roles = (*JOB_ROLES, "status", *filter(is_kept, manifest.roles))
        names = {role: Dataset.array_name(role) for role in roles}
        columns = {role: store.arrays[array] for role, array in names.items() if array in store.arrays}
        classes = store.arrays.get("classes")
        return Dataset(name, layout, features, columns, classes, **_fields(manifest, _DATASET_FIELDS))
