"""What an append, an upsert and a deletion have in common: each makes a dataset's next version."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.findings.features import describe_features
from tileknn.jobs.text import some_of
from tileknn.storage.location import Location
from tileknn.storage.readers.columns.categories import category_codes
from tileknn.storage.rows import Rows, WritableRows, ranges
from tileknn.storage.sparse_matrix import dense
from tileknn.storage.sparse_rows import ranges_to_read
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.deletion import without_rows
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import Store, open_store
from tileknn.storage.store.ids import MARKED_ROWS
from tileknn.storage.store.manifest import DatasetManifest
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.output import Output

_IMPORT_AGAIN = "Import it again, with an `--id` that names one row each."
_VERSIONS_REMEMBERED = 100  # A job that reads a dataset, or `--update`, goes on through so many changes.


def dataset_to_change(named: Location, what: str, *, needs_ids: bool) -> Store:
    """Open a dataset whose rows are to be appended, replaced or deleted, as `what` says for a refusal."""
    store = open_store(Output.at(named, is_store=True).location)
    if store.kind != "dataset":
        raise InputError(f"{store.location} is not a dataset, so nothing can be {what}. Check the path.")
    if needs_ids and "id" not in store.arrays:
        raise InputError(f"{store.location} has no ids, so no row can be {what}. Import it with `--id`.")
    return store


def row_marks(dataset: Dataset, folder: Folder) -> WritableRows:
    """The array in which `match_ids` marks the rows that are to go."""
    return folder.array("gone", (len(dataset),), np.dtype(bool), min(len(dataset), MARKED_ROWS))


def refuse_shared_ids(ids: Sequence[Any], name: str, remedy: str = _IMPORT_AGAIN) -> None:
    if ids:
        raise InputError(
            f"The ids of {name} are not unique: several rows have {some_of(list(map(str, ids)))}. Nothing "
            f"was changed. {remedy}"
        )


def after_deletion(dataset: Dataset, gone: Rows) -> Dataset:
    """The dataset without these rows, and without any class or category's value that only they had."""
    dataset = without_rows(dataset, gone)
    if not (categories := dataset.layout.categories):
        return dataset
    codes = {at: category_codes(values) for at, values in categories.items()}
    unseen = {at: ~np.isnan(own) for at, own in codes.items()}
    features = dataset.features
    for chunk in ranges(0, len(dataset), MARKED_ROWS):
        is_good = dataset.status_codes(*chunk) == 0
        for start, stop in ranges_to_read(features, *chunk, features.chunk_rows):
            if not any(own.any() for own in unseen.values()):
                return dataset
            held = dense(features.read(start, stop).take(list(codes), axis=1))
            for at, column in zip(codes, held[is_good[start - chunk[0] : stop - chunk[0]]].T, strict=True):
                unseen[at] &= ~np.isin(codes[at], column)
    # A category must list some value. The missing one gives no deleted row away.
    left = {at: tuple(np.array(categories[at], object)[~unseen[at]]) or ("",) for at in codes}
    return replace(dataset, layout=replace(dataset.layout, categories=left))


def describe_dataset(dataset: Dataset) -> Findings:
    summary = Findings(
        rows=len(dataset) - dataset.deleted,
        features=describe_features(dataset.layout),
        dtype=dataset.layout.dtype.name,
        warnings=[],
    )
    if dataset.stored_classes is not None:
        summary["classes"] = dataset.class_count
    if dataset.skipped:
        summary["skipped"] = dataset.skipped
    return summary


def following(manifest: DatasetManifest, before: DatasetManifest) -> DatasetManifest:
    """Add to a new version's manifest the history of the version `before` it."""
    versions = (*before.grown_from, before.version_id)
    has_lost = manifest.deleted > before.deleted
    return replace(
        manifest,
        sources=before.sources,
        taken_in={**before.taken_in, **manifest.taken_in},
        version_1_rows=before.untracked_rows,
        grown_from=() if has_lost else versions[-_VERSIONS_REMEMBERED:],
        changed_from=(*before.changed_from, *versions * has_lost)[-_VERSIONS_REMEMBERED:],
    )
