"""What the options ask of the readers: for a training set, and for the files that must match it."""

from dataclasses import replace

from tileknn.jobs.inputs.defaults import COLUMN_OPTIONS, TEXT_OPTIONS, as_imported
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import Settings, role_text
from tileknn.storage.layout import ROLES, kept_roles, query_option
from tileknn.storage.readers.columns.source_columns import as_position, name_key
from tileknn.storage.readers.files.listing import is_name
from tileknn.storage.readers.source import ColumnKinds, Request
from tileknn.storage.store.group import Store


def request_like(store: Store | None, settings: Settings, memory: int) -> Request:
    """Ask for a later file to be read as the store's files were, unless it shows that it differs."""
    request = training_request(settings.over(as_imported(store, COLUMN_OPTIONS)), memory)
    usual = {name: value for name, value in as_imported(store, TEXT_OPTIONS).items() if value is not None}
    return replace(request, usual=usual)


def training_request(settings: Settings, memory: int) -> Request:
    return Request(
        roles={role: getattr(settings, role) for role in ROLES if getattr(settings, role) is not None},
        features=settings.features,
        drop=settings.drop,
        keep=settings.keep,
        kinds=None if settings.every_column else ColumnKinds(dict.fromkeys(settings.categorical, ())),
        keep_missing=settings.impute == "median",
        skip_bad_rows=settings.bad_rows == "skip",
        fill_missing_chunks=settings.missing_chunks == "fill",
        na_is_text=settings.na_is_text,
        memory=memory,
        **{name: getattr(settings, name) for name in TEXT_OPTIONS},
    )


def with_kept(request: Request) -> Request:
    """Add the columns of `--keep` as roles, for the input whose rows are those of the output."""
    return replace(request, roles={**request.roles, **kept_roles(request.keep)})


def query_request(settings: Settings, training: Input, outcome: str | None, memory: int) -> Request:
    """Ask for a query to be read as the training set was. It may have the same roles, and need have none."""
    request = request_like(training.store, settings, memory)
    named = {outcome or "": settings.truth, "id": settings.query_id, "group": settings.query_group}
    named = {role: value for role, value in named.items() if value is not None}
    inherited = {
        **training.layout.roles,
        **{role: name for role, name in request.roles.items() if is_name(name)},
    }
    return replace(
        request,
        roles=inherited | named | kept_roles(settings.keep),
        optional=frozenset(inherited.keys() - named.keys()),
        like=training.layout,
        options={role: query_option(role) for role in named},
    )


def has_id_column(training: Input, settings: Settings) -> bool:
    """Whether the training rows' ids were one of their columns, rather than a file or values of their own."""
    name = training.layout.roles.get("id")
    given = as_imported(training.store, ["id"]).get("id") or role_text(settings.id)
    # Ids that are no column have the role's own name, which a column may have too.
    return name is not None and (name != "id" or name_key(given) == name or as_position(given) is not None)
