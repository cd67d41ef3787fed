"""A model is a dataset that also keeps its settings, its fitted transform and its training profile."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tileknn.storage.rows import Array, Rows
from tileknn.storage.store.findings import SkippedRows
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import ModelManifest, ModelSettings

CELL_PREFIX, CODE_PREFIX, BUNDLE_PREFIX = "cell_", "code_", "bundle_"
_PREFIXES = {"cells": CELL_PREFIX, "codes": CODE_PREFIX, "bundles": BUNDLE_PREFIX}


@dataclass(frozen=True)
class ModelIndexes:
    """The arrays with which a search reads only a part of a model. It may have any of them, or none."""

    cells: Mapping[str, Rows] = field(default_factory=dict)  # Near rows, stored together.
    codes: Mapping[str, Rows] = field(default_factory=dict)  # The rows in 8 bits.
    bundles: Mapping[str, Rows] = field(default_factory=dict)  # The rows of each group, stored together.

    @staticmethod
    def among(arrays: Mapping[str, Rows]) -> "ModelIndexes":
        def named(prefix: str) -> dict[str, Rows]:
            return {key.removeprefix(prefix): one for key, one in arrays.items() if key.startswith(prefix)}

        return ModelIndexes(**{kind: named(prefix) for kind, prefix in _PREFIXES.items()})

    def arrays(self) -> dict[str, Rows]:
        """All of them, by the names that they have in a store."""
        return {_PREFIXES[kind] + key: one for kind, own in vars(self).items() for key, one in own.items()}


@dataclass(frozen=True)
class Model:
    """What a model holds besides its rows."""

    settings: ModelSettings
    skips_bad_rows: bool
    arrays: Mapping[str, Array]
    skipped: SkippedRows | None
    indexes: ModelIndexes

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
            ModelIndexes.among(store.arrays),
        )


def named_by_dimension(arrays: Mapping[str, Array], dimension: str) -> dict[str, Array]:
    """Rename fitted arrays after the axis that they run along, which beside categories is not `feature`."""
    return {re.sub(r"^feature_|^(?=basis$)", f"{dimension}_", name): one for name, one in arrays.items()}


def _plain_name(name: str) -> str:
    return "basis" if name == "encoded_basis" else re.sub(r"^(number|encoded)_", "feature_", name)
