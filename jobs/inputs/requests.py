"""What the options ask of the readers: for a training set, and for the files that must match it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tileknn.jobs.inputs.defaults import COLUMN_OPTIONS, TEXT_OPTIONS, as_imported
from tileknn.jobs.inputs.input import Input, names_a_file
from tileknn.jobs.settings.options import Settings, role_text
from tileknn.pipeline.condition import parse_condition
from tileknn.storage.column_advice import FixedStore
from tileknn.storage.layout import JOB_ROLES, is_kept, kept_roles, query_option
from tileknn.storage.readers.columns.source_columns import as_position
from tileknn.storage.readers.files.listing import is_name
from tileknn.storage.readers.formats.in_memory import is_instance
from tileknn.storage.readers.source import Request
from tileknn.storage.schema import DECLARED_CATEGORY, Purpose, Schema, name_key
from tileknn.storage.store.group import Store

LEARNING = ("predict", "fit", "cv")  # To these commands, a cube as TRAIN only gives samples.


def request_like(store: Store | None, settings: Settings, memory: int) -> Request:
    """Ask for a later file to be read as the store's files were, unless it shows that it differs."""
    request = training_request(settings.over(as_imported(store, COLUMN_OPTIONS)), memory)
    usual = {name: value for name, value in as_imported(store, TEXT_OPTIONS).items() if value is not None}
    return replace(request, usual=usual)


def training_request(settings: Settings, memory: int, purpose: Purpose = "search") -> Request:
    schema = Schema(dict.fromkeys(settings.categorical, DECLARED_CATEGORY), purpose)
    return Request(
        roles={role: getattr(settings, role) for role in JOB_ROLES if getattr(settings, role) is not None},
        takes_obs_names=not settings.every_column,
        features=settings.features,
        feature_dim=settings.feature_dim,
        only_samples=purpose == "import",
        drop=settings.drop,
        schema=None if settings.every_column else schema,
        keep_missing=settings.impute == "median",
        skip_bad_rows=settings.bad_rows == "skip",
        fill_missing_chunks=settings.missing_chunks == "fill",
        na_is_text=settings.na_is_text,
        memory=memory,
        **{name: getattr(settings, name) for name in TEXT_OPTIONS},
    )


def purpose_of(command: str, settings: Settings) -> Purpose:
    if command != "dedup":
        return "validate" if command == "cv" else "search"
    metric = settings.metrics[0].definition
    # Under these metrics and steps, rows that differ may be at distance 0.
    merges = metric.screens_rows or (metric.untransformed and not metric.compares_values)
    reduces = (
        settings.packed_bits or settings.pca or settings.column_weights or settings.min_variance is not None
    )
    return "near" if settings.radius or merges or reduces else "equal"


def with_column_names(settings: Settings, rows: Any, options: Iterable[str]) -> Settings:
    """The same settings, with a column's name for each role that is a series of the frame `rows`."""
    names = {}
    for option in options:
        series = getattr(settings, option)
        for library in ("pandas", "polars"):
            if is_instance(series, library, "Series") and is_instance(rows, library, "DataFrame"):
                is_there = series.name is not None and list(rows.columns).count(series.name) == 1
                if is_there and rows[series.name].equals(series):
                    names[option] = str(series.name)
    return replace(settings, **names) if names else settings  # type: ignore[arg-type]


def with_kept(request: Request, references: Sequence[Any], as_typed: int = 0) -> Request:
    """Add columns that are only copied, as roles. All but the first `as_typed` may be compared later."""
    roles = kept_roles(references)
    compared = request.compared.union(list(roles)[as_typed:])
    return replace(request, roles={**request.roles, **roles}, compared=compared)


def copied_columns(settings: Settings, *, has_query: bool) -> list[str]:
    """The columns of TRAIN that are copied to the output, and those that `--where` names."""
    tested = [] if settings.where is None else parse_condition(settings.where).columns
    return [*([] if has_query else settings.own_keep), *dict.fromkeys([*settings.neighbor_keep, *tested])]


def with_copies(request: Request, settings: Settings, command: str, *, has_query: bool) -> Request:
    """Add those columns to TRAIN's request. A role that is no column is known by its own word, as `label`."""

    def reference(name: str) -> Any:
        given = request.roles.get(name)
        return given if given is not None and (not is_name(given) or names_a_file(str(given))) else name

    names, kept = copied_columns(settings, has_query=has_query), (*settings.own_keep, *settings.neighbor_keep)
    options = {role: "--where" for role, name in kept_roles(names).items() if name not in kept}
    as_typed = 0 if has_query or command == "fit" else len(settings.own_keep)
    request = with_kept(request, list(map(reference, names)), as_typed)
    return replace(request, options=options, only_samples=command in LEARNING)


def query_request(settings: Settings, training: Input, outcome: str | None, memory: int) -> Request:
    """Ask for a query to be read as the training set was. It may have the same roles, and need have none."""
    store = training.store
    request = request_like(store, settings, memory)
    named = {outcome or "": settings.truth, "id": settings.query_id, "group": settings.query_group}
    named = {role: value for role, value in named.items() if value is not None}
    inherited = {
        **{role: name for role, name in training.layout.roles.items() if not is_kept(role)},
        **{role: name for role, name in request.roles.items() if is_name(name)},
    }
    return replace(
        request,
        roles=inherited | named | kept_roles(settings.own_keep),
        optional=frozenset(inherited.keys() - named.keys()),
        like=training.layout,
        like_store=FixedStore(store.kind, store.location) if store and store.kind == "model" else None,
        options={role: query_option(role) for role in named},
    )


def has_default_ids(training: Input, settings: Settings) -> bool:
    """Whether the training rows' ids are anndata's `obs_names`, though nobody has named them as `--id`."""
    return (
        training.has_obs_names and settings.id is None and not as_imported(training.store, ["id"]).get("id")
    )


def has_id_column(training: Input, settings: Settings) -> bool:
    """Whether the training rows' ids were one of their columns, rather than a file or values of their own."""
    name = training.layout.roles.get("id")
    given = as_imported(training.store, ["id"]).get("id") or role_text(settings.id)
    if has_default_ids(training, settings):
        return False
    # Ids that are no column have the role's own name, which a column may have too.
    return name is not None and (name != "id" or name_key(given) == name or as_position(given) is not None)
