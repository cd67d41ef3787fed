"""A job may build on a stored search only if its own search would read the same: `--update`, and `--from`.

A result records what its search read: the options in `settings`, and digests of the rows in `searched`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.outputs.files import output_at
from tileknn.jobs.settings.options import MODEL, options_of, spelled
from tileknn.marks import as_typed
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.prepare.column_weights import weights_by_feature
from tileknn.pipeline.prepare.groups import groups_digest
from tileknn.pipeline.prepare.prepared import Prepared
from tileknn.pipeline.scrambling import rows_digest
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.view import SELECTED
from tileknn.storage.rows import Rows, SomeColumns
from tileknn.storage.store.group import ResultStore, Store, open_store
from tileknn.storage.store.lists import first_of_each
from tileknn.storage.store.manifest import digest_of

# Beside the options for neighbors, these decide what a search finds.
_ALSO_DECIDING = ("impute", "rows")
_BAD_ROWS, _LEARNED = "bad rows", "learned weights"
_SELECTED_ROWS, _COMPARED_TYPE = "selected rows", "compared type"
# What it means if something other than an option differs.
_DIFFERENCES = {
    "inputs": "one of the two is a search without a QUERY",
    "train": "it is a search of other rows or other features than TRAIN's, among which the label may be",
    "query": "it is a search for other rows or other features than QUERY's",
    "query content": "it is a search for another QUERY",
    "train groups": "it was searched among other groups than TRAIN has now",
    "query groups": "it was searched for other groups than QUERY has now",
    _BAD_ROWS: "it has left out other training rows than are bad now, such as those without a label",
    _LEARNED: "it was searched with column weights that were learned from other labels or targets",
    _SELECTED_ROWS: "other training rows met `--where` than do now",
    _COMPARED_TYPE: "new rows have widened the features' type, which can change the rows that meet `--where`",
    "left_out_by": "it has rows that the model leaves out",
    "drift": "`--max-drift` differs",
}


def search_to_build_on(job: Job) -> ResultStore | None:
    """The stored search of `--from` or `--update`, checked as far as that takes no pass over rows."""
    if (earlier := job.stored_search) is not None:
        settings, most = job.settings.identity("predict"), earlier.settings["k"]
        deciding = (
            name for name, one in options_of("search").items() if one.group == MODEL or name in _ALSO_DECIDING
        )
        options = {name: settings[name] for name in deciding if name != "k" and name in settings}
        _require_same(job, earlier, options | {"inputs": len(job.inputs)} | _features(job.inputs))
        if settings["k"] > most:
            raise InputError(f"{earlier.location} has only {most} neighbors. Use `-k {most}` or less.")
        return earlier
    if not job.settings.update or (place := output_at(str(job.settings.output), "search")).manifest() is None:
        return None
    return _search_to_update(job, open_store(place.location))


def _search_to_update(job: Job, store: Store) -> ResultStore:
    if store.kind != "search":
        _refuse(job, store, f"it is a {store.kind}")
    earlier, dataset, name = ResultStore.of(store), job.train.store, job.train.source.name
    if not earlier.manifest.searched:
        _refuse(job, store, "it does not record which version of the training rows it searched")
    queries = {} if job.query is None else _features([job.query]) | {"query content": job.query.fingerprint}
    _require_same(job, earlier, job.identity() | {"inputs": len(job.inputs)} | queries)
    if dataset is None:
        _refuse(job, store, f"{name} is no dataset that has changed by appends, upserts and deletions")
    if not dataset.manifest.descends_from(earlier.manifest.training_version):
        _refuse(job, store, f"{name} was imported anew, or has changed over 100 times")
    if training_set(job, job.train.sketch()).is_fitted:
        fitted = "scale, weights, components, medians or categories"
        _refuse(job, store, f"new rows change the fitted {fitted}, and so all distances")
    return earlier


def searched_digests(
    job: Job, engine: Engine, prepared: Prepared, question: Question, earlier: Store | None
) -> dict[str, str]:
    """The digests of the rows that the search reads. Those that an `earlier` search read must be the same."""
    now = _roles(engine, prepared, question, len(question.training.dataset))
    compared = {}
    if job.settings.where is not None and job.train.store is not None:
        compared[_COMPARED_TYPE] = job.train.layout.dtype.name
    if earlier is not None:
        stored = ResultStore.of(earlier)
        rows = stored.manifest.training_rows
        # Deleted rows can no longer be digested. Unless roles came from other files, the history suffices.
        if has_lost_rows(job, earlier) and not any(job.train.listing.role_parts.values()):
            _require_same(job, stored, compared)
        else:
            is_whole = rows == len(question.training.dataset)
            same_rows = now if is_whole else _roles(engine, prepared, question, rows)
            _require_same(job, stored, _recorded_roles(job, stored, same_rows))
    return _features(job.inputs) | now | compared


def has_lost_rows(job: Job, earlier: Store) -> bool:
    """Whether training rows were deleted or replaced since the search that the job updates."""
    store, version = job.train.store, ResultStore.of(earlier).manifest.training_version
    return job.settings.update and store is not None and not store.manifest.holds_rows_of(version)


def _features(inputs: Sequence[Input]) -> dict[str, str]:
    return {one.name: one.features_digest() for one in inputs}


def _roles(engine: Engine, prepared: Prepared, question: Question, training_rows: int) -> dict[str, str]:
    """Digest what decides the neighbors besides the features, for the first `training_rows` rows."""
    digests = {_BAD_ROWS: prepared.bad_rows_digest(training_rows)}
    if prepared.training.learns:
        digests[_LEARNED] = int(digest_of(weights_by_feature(prepared.view).tolist())[:16], 16)
    if question.training.groups is not None and (bundles := question.indexes.bundles):
        digests["train groups"] = int(bundles["digest"].read(0, 1)[0])
    elif question.training.groups is not None:
        digests["train groups"] = groups_digest(engine, question.training.groups, training_rows)
    if (selected := question.training.dataset.columns.get(SELECTED)) is not None:
        digests[_SELECTED_ROWS] = groups_digest(engine, selected, training_rows)
    if (groups := question.queries.groups) is not None and not question.exclude_self:
        digests["query groups"] = groups_digest(engine, groups, groups.shape[0])
    return {name: f"{digest:016x}" for name, digest in digests.items()}


def _recorded_roles(job: Job, earlier: ResultStore, digests: Mapping[str, str]) -> dict[str, str]:
    """Keep the digests that must be compared. An older result has no digest of its groups, and needs none
    if they were a column of an input whose content it has recorded."""
    unrecorded = set()
    for one, option in zip(job.inputs, ("group", "query_group"), strict=False):
        is_column = one.paths is not None and not any(one.listing.role_parts.get("group") or ())
        if is_column and job.identity()[option] == earlier.settings.get(option):
            unrecorded |= {f"{one.name} groups"} - earlier.manifest.searched.keys()
    return {name: digest for name, digest in digests.items() if name not in unrecorded}


def _require_same(job: Job, earlier: ResultStore, reads: Mapping[str, Any]) -> None:
    """Refuse to build on a search that read anything else than these."""
    then, skipped = earlier.manifest, earlier.manifest.summary.get("skipped_training_rows")
    recorded = {
        _BAD_ROWS: f"{rows_digest(np.array(skipped['rows'] if skipped else [])):016x}",
        **then.settings,
        **then.searched,
        "inputs": len(then.inputs),
        "query content": then.inputs["query"].fingerprint if "query" in then.inputs else None,
    }
    for name, value in reads.items():
        if digest_of(recorded.get(name)) != digest_of(value):
            _refuse(job, earlier, _DIFFERENCES.get(name) or _made_with(name, recorded.get(name)))


def _made_with(name: str, value: Any) -> str:
    if value is None or value is False:
        return f"it was made without `{spelled(name)}`"
    if value is True or isinstance(value, list | dict):
        return f"it was made with {'' if value is True else 'other '}`{spelled(name)}`"
    return f"it was made with `{spelled(name)} {as_typed(value)}`"


def _refuse(job: Job, earlier: Store, reason: str) -> NoReturn:
    if job.settings.update:
        raise InputError(
            f"Cannot update {earlier.location}: {reason}. To search anew, use `--overwrite` instead."
        )
    raise InputError(
        f"Cannot vote with {earlier.location}: {reason}. Give the inputs and options of that search, or "
        "predict without `--from`."
    )


def nearest_of(search: ResultStore, k: int) -> tuple[Rows, Rows]:
    """The indices and the distances of each query's k nearest, without itself."""
    first = int(search.settings.get("include_self", False))
    arrays = first_of_each(search, first + k).arrays
    indices, distances = (
        SomeColumns(arrays[name], range(first, first + k)) for name in ("indices", "distances")
    )
    return indices, distances
