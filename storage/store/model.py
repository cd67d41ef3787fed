"""A model is a dataset that also keeps its settings, its fitted transform and its training profile."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tileknn.storage.rows import Array, Rows
from tileknn.storage.store.findings import SkippedRows
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import ModelManifest, ModelSettings

CELL_PREFIX = "cell_"


@dataclass(frozen=True)
class Model:
    """What a model holds besides its rows."""

    settings: ModelSettings
    skips_bad_rows: bool
    arrays: Mapping[str, Array]
    skipped: SkippedRows | None
    cells: Mapping[str, Rows]  # The arrays of its rows as they are grouped into cells, if they are.

    @staticmethod
    def of(store: object) -> "Model | None":
        """The model that a store holds. None if it is no model's store."""
        if not isinstance(store, Store) or not isinstance(manifest := store.manifest, ModelManifest):
            return None
        return Model(
            manifest.model_settings,
            manifest.reading.bad_rows == "skip",
            {_plain_name(name): store.whole(name) for name in manifest.fitted_arrays},
            manifest.summary.get("skipped_training_rows"),
            {
                name.removeprefix(CELL_PREFIX): rows
                for name, rows in store.arrays.items()
                if name.startswith(CELL_PREFIX)
            },
        )


def named_by_dimension(arrays: Mapping[str, Array], dimension: str) -> dict[str, Array]:
    """Rename fitted arrays after the axis that they run along, which beside categories is not `feature`."""
    return {re.sub(r"^feature_|^(?=basis$)", f"{dimension}_", name): one for name, one in arrays.items()}


def _plain_name(name: str) -> str:
    return "basis" if name == "encoded_basis" else re.sub(r"^(number|encoded)_", "feature_", name)
