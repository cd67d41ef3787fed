"""A job: a command whose inputs are open and whose options are resolved."""

from dataclasses import dataclass, replace
from typing import Any

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import stream_memory
from tileknn.jobs.inputs.defaults import (
    COLUMN_OPTIONS,
    TEXT_OPTIONS,
    as_imported,
    fold_role,
    outcome_role,
    resolve,
)
from tileknn.jobs.inputs.input import Input, opened
from tileknn.jobs.inputs.requests import (
    copied_columns,
    has_id_column,
    purpose_of,
    query_request,
    training_request,
    with_column_names,
    with_copies,
)
from tileknn.jobs.inputs.rules import Usage, check_given, check_resolved
from tileknn.jobs.settings.options import Settings, spelled
from tileknn.jobs.summary import JobName, Summary
from tileknn.jobs.text import some_of
from tileknn.marks import as_typed
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.storage.layout import JOB_ROLES, ROLES, Layout, kept_roles
from tileknn.storage.map import Map
from tileknn.storage.schema import SHARED_ID, name_key
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.import_command import import_command
from tileknn.storage.store.lists import is_flat
from tileknn.storage.store.model import Model, ModelIndexes


@dataclass(frozen=True)
class Job:
    """What a command is asked to do. It holds no plan, and no row has been staged."""

    command: JobName
    settings: Settings
    train: Input  # For `import`, the source.
    query: Input | None = None  # Without one, the training rows are the queries.
    model: Model | None = None  # TRAIN, if it is a model that serves as it is. `fit` and `cv` fit anew.
    outcome: str | None = None  # The role that is predicted: label or target.
    stored_search: ResultStore | None = None  # What `--from` names.
    appends_to: Store | None = None  # The dataset that `import --append` extends.
    chooses_scale: bool = False  # Whether the scaling is left to a trial,
    scale_trial: Summary | None = None  # and what that adds to the summary.

    @property
    def better_scale(self) -> str | None:
        """The scaling that the trial has preferred to the default, if any."""
        trial = self.scale_trial
        return None if trial is None or trial["scale_is_default"] else trial["scale"]

    @property
    def indexes(self) -> ModelIndexes:
        """The indexes of its model, unless they are in memory, where other processes could not reach them."""
        if self.model is None or (self.settings.is_shared and self.train.in_memory):
            return ModelIndexes()
        return self.model.indexes

    @property
    def inputs(self) -> list[Input]:
        return [self.train] if self.query is None else [self.train, self.query]

    @property
    def map(self) -> Map | None:
        """The map that the result makes, if its rows are all the pixels of a cube."""
        return self.inputs[-1].source.map

    @property
    def k(self) -> int | None:
        """The neighbors of each query, in `cv` the most. None for a search of all rows within a radius."""
        is_unlimited = self.command == "search" and self.settings.radius is not None
        return None if is_unlimited and "k" not in self.settings.given else max(self.settings.k)

    @property
    def watches_drift(self) -> bool:
        """Whether the query's columns are compared with the training rows'. For arrays that is done only on
        request, since its two passes can cost as much as a small search."""
        layout = self.train.layout
        is_table = layout.has_table_names or bool(layout.categories)
        is_wanted = is_table or self.model is not None or self.settings.max_drift is not None
        return is_wanted and self.query is not None and not self.settings.is_lazy

    def copied_role(self, name: str) -> str:
        """The role in TRAIN of a column that `--where` or `--keep neighbor.A` names."""
        roles = kept_roles(copied_columns(self.settings, has_query=self.query is not None))
        return {column: role for role, column in roles.items()}[name]

    def identity(self) -> dict[str, Any]:
        """All but the inputs that shapes the output, as the JSON that its manifest keeps."""
        settings, extra = self.settings, dict[str, Any]()
        if self.command in ("search", "predict"):
            extra = {"k": self.k, "drift": self.watches_drift}
        elif self.command == "fit":
            settings = settings.over(as_imported(self.train.store, COLUMN_OPTIONS + TEXT_OPTIONS))
        elif self.appends_to is not None:
            settings = settings.over(as_imported(self.appends_to, COLUMN_OPTIONS + TEXT_OPTIONS))
            # The dataset's own roles, so that spelling them out again does not make this another append.
            extra = as_imported(self.appends_to, (*ROLES, "keep")) | {
                "upsert" if settings.upsert else "append": True
            }
        own = (
            settings.metric[0] if self.model is None or not self.model.skipped else self.model.settings.metric
        )
        if own != settings.metric[0] and METRICS[own].screens_rows:
            extra["left_out_by"] = own  # Those rows stay out under this metric too.
        return settings.identity(self.command) | extra


def open_job(command: JobName, given: Settings, train: Any, query: Any = None) -> Job:
    """Open the inputs, resolve the options, and refuse what cannot apply. `import` opens its own source."""
    has_query, memory = query is not None, stream_memory(given)
    if not given.in_inbox:  # An inbox has checked its own, with all of its outputs.
        check_given(Usage(command, given, has_query))
    if command == "predict" and not has_query and given.from_ is None:
        raise InputError("predict needs a QUERY. To score the training rows themselves, use cv.")
    search, train = None if given.from_ is None else _stored_search(given.from_), opened(train)
    store = train if isinstance(train, Store) else None
    given = with_column_names(
        with_column_names(given, train, JOB_ROLES), query, ("truth", "query_id", "query_group")
    )
    inherited = resolve(command, given, search, store, None)
    request = training_request(inherited, memory, purpose_of(command, inherited))
    request = with_copies(replace(request, drop_is_shared=has_query), inherited, command, has_query=has_query)
    train = Input(train, request, "train")
    if command == "cv" and (shared_id := _shared_id(given, train)) is not None:
        return open_job(command, given.over({"group": shared_id}), train.given)
    settings = resolve(command, given, search, store, train)
    model = None if command in ("fit", "cv") else Model.of(store)
    if model is not None:
        _check_serves_as_it_is(train, model, settings, given)
    # A model with neither labels nor targets still serves `search`.
    has_outcome = not train.layout.roles.keys().isdisjoint(("label", "target"))
    predicts = command in ("predict", "cv") or (command == "fit" and has_outcome)
    outcome = outcome_role(settings, train) if predicts else None
    if has_query:
        request = query_request(settings, train, outcome, memory)
        request = replace(request, expects_ids=has_id_column(train, settings))
        query = Input(query, request, "query", settings.rows)
    is_free = (
        "scale" not in inherited.given | inherited.inherited and settings.may_scale and not given.every_column
    )
    is_free &= settings.column_weights != "auto"  # Learned weights make up for any scaling.
    chooses = is_free and command in ("predict", "fit") and bool(outcome) and _has_own_units(train.layout)
    job = Job(command, settings, train, query, model, outcome, search, chooses_scale=chooses)
    manifest = None if store is None else store.manifest
    check_resolved(Usage(command, settings, has_query, job.inputs, outcome, manifest))
    return job


def _shared_id(settings: Settings, train: Input) -> str | None:
    """The column of ids that rows share, if `cv` has nothing else to make its folds by."""
    dropped, left_out = set(map(name_key, settings.drop)), train.layout.left_out
    shared = [name for name, why in left_out.items() if why == SHARED_ID and name_key(name) not in dropped]
    if not shared or fold_role(settings, train.layout) is not None:
        return None
    if train.store is not None:  # It may no longer hold the ids.
        again = import_command(train.store, group=shared[0])
        raise InputError(
            f"Rows of {train.source.name} share the ids in {some_of(shared)}, which it has left out, so they "
            f"would straddle the folds. To allow that, use `--drop {as_typed(*settings.drop, *shared)}`. To "
            f"keep them together: {again}"
        )
    if len(shared) > 1:
        raise InputError(
            f"Rows share the ids in {some_of(shared)}, and the folds can keep only one of those together. "
            f"Say which, as in `--group {as_typed(shared[0])}`."
        )
    return shared[0]


def _has_own_units(layout: Layout) -> bool:
    """Whether the features are a table's, and scaling could change how much each counts."""
    return layout.is_table and not layout.is_sparse and max(1, len(layout.categories)) < layout.width


def _stored_search(given: Any) -> ResultStore:
    store = opened(given)
    if not isinstance(store, Store) or store.kind not in ("search", "predict") or store.location is None:
        raise InputError("`--from` takes the .zarr output of a search. Write one with `-o near.zarr`.")
    result = ResultStore.of(store)
    if not result.manifest.searched:
        raise InputError(f"{result.location} does not record which rows it searched. Run that search again.")
    if is_flat(result):
        raise InputError(f"{result.location} has the lists of a `--radius`. To vote, search with `-k` alone.")
    return result


def _check_serves_as_it_is(train: Input, model: Model, settings: Settings, given: Settings) -> None:
    """Refuse other columns or another transform than the model's, which would take another fit."""
    wanted = {name: getattr(settings, name) for name in ("column_weights", "min_variance", "pca")}
    wanted["scale"] = settings.scale[0]
    changed = [name for name, value in wanted.items() if value != getattr(model.settings, name)]
    if changed or train.stored is None:
        what = f"`{spelled(changed[0])}`" if changed else "columns"
        roles = ("features", "drop", "categorical", "label", "target", "id", "group")
        causes = changed or [name for name in roles if name in given.given]
        options = " and ".join(f"`{spelled(name)}`" for name in causes) or "that"
        raise InputError(
            f"{train.source.name} is a model, fitted with other {what}. Leave out {options} here, or fit a "
            f"new model with {'them' if causes[1:] else 'it'}."
        )
