"""Whether a job may build on a stored search: `predict --from`, and `search --update`."""

from collections.abc import Sequence
from typing import NoReturn

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.outputs.files import output_at
from tileknn.jobs.settings.options import MODEL, Settings, options_of, spelled
from tileknn.marks import as_typed
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.storage.rows import Rows, SomeColumns
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore, open_store
from tileknn.storage.store.manifest import Origin, digest_of

# Beside the features and the options for neighbors, these decide what a search finds.
_ALSO_DECIDING = ("impute", "rows")


def check_votable(search: ResultStore, settings: Settings, inputs: Sequence[Input]) -> None:
    """That a search with these settings would find just its neighbors."""
    wanted, stored = settings.identity("predict"), search.settings
    deciding = (
        name for name, one in options_of("search").items() if one.group == MODEL or name in _ALSO_DECIDING
    )
    for name in deciding:
        if name != "k" and name in wanted and wanted[name] != stored.get(name):
            raise InputError(
                f"{search.location} was searched with `{spelled(name)} {as_typed(stored.get(name))}`. Leave "
                "that option out, or predict without `--from`."
            )
    for name in ("group", "query_group") if settings.among is not None else ():
        if wanted.get(name) not in (None, stored.get(name)):
            raise InputError(
                f"{search.location} was searched among other groups than those of "
                f"`{spelled(name)} {as_typed(wanted[name])}`. Leave that option out, or predict without "
                "`--from`."
            )
    if wanted["k"] > stored["k"]:
        raise InputError(
            f"{search.location} has only {stored['k']} neighbors. Use `-k {stored['k']}` or less."
        )
    if len(inputs) != len(search.manifest.searched):
        remedy = "Give no QUERY" if len(inputs) > 1 else "Give that QUERY too"
        raise InputError(
            f"{search.location} is a search {'without' if len(inputs) > 1 else 'for'} a QUERY. {remedy}."
        )
    for one in inputs:
        if one.features_digest() != search.manifest.searched[one.part]:
            raise InputError(
                f"{search.location} is a search of other rows or other features than those of "
                f"{one.source.name}. Give the same inputs, with a label that was no feature, or search again."
            )


def check_same_bad_rows(search: ResultStore, found: Findings) -> None:
    then, now = (one.get("skipped_training_rows") for one in (search.manifest.summary, found))
    if (then and (then["count"], then["rows"])) != (now and (now["count"], now["rows"])):
        raise InputError(
            f"{search.location} has left out other training rows than are bad now, such as those without "
            "this label. Search again with this `--label` or `--target`, or predict without `--from`."
        )


def nearest_of(search: ResultStore, k: int) -> tuple[Rows, Rows]:
    """The indices and the distances of each query's k nearest, without itself."""
    first = int(search.settings.get("include_self", False))
    indices, distances = (
        SomeColumns(search.arrays[name], range(first, first + k)) for name in ("indices", "distances")
    )
    return indices, distances


def search_to_update(
    output: str, origin: Origin, inputs: Sequence[Input], training: TrainingSet
) -> ResultStore | None:
    """The output as it is, if there is one yet. Only appends to the training rows may have happened since."""
    place, (train, *queries) = output_at(output, "search"), inputs
    if place.manifest() is None:
        return None

    def refuse(reason: str) -> NoReturn:
        raise InputError(
            f"Cannot update {place.location}: {reason}. To search anew, use `--overwrite` instead."
        )

    if (store := open_store(place.location)).kind != "search":
        refuse(f"it is a {store.kind}")
    then = (result := ResultStore.of(store)).manifest
    if then.format_version == 1:
        refuse("it does not record which version of the training rows it searched")
    for name, value in origin.settings.items():
        if digest_of(then.settings.get(name)) != digest_of(value):
            refuse(
                f"it was made with `{spelled(name)} {as_typed(then.settings.get(name))}`"
                if name != "drift"
                else "`--max-drift` differs"
            )
    asked = [(then.inputs["query"].fingerprint, then.searched["query"])] if "query" in then.inputs else []
    if asked != [(one.fingerprint, one.features_digest()) for one in queries]:
        refuse("the queries are others")
    if train.store is None:
        refuse(f"{train.source.name} is no dataset that has grown by import `--append`")
    if not train.store.manifest.holds_rows_of(then.training_version):
        refuse(f"{train.source.name} has changed by more than appends, or by over 100 of them")
    if training.steps or training.is_encoded:
        refuse("new rows change the fitted scale, components, medians or categories, and so all distances")
    return result
