"""Which of a source's columns are the features, and which have a role.

A reader describes its columns as `SourceColumns`, and reads the positions that `resolve_columns` chooses.
The rules are the same for every format, and nothing here reads a file.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.layout import Coding, is_kept
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.readers.columns.chosen import ChosenColumns
from tileknn.storage.readers.columns.matching import (
    check_ids_are_absent,
    check_numbers_ascend,
    check_vector,
    match_names,
    trained_vector,
)
from tileknn.storage.readers.columns.names import is_named_like_id
from tileknn.storage.readers.columns.positions import listed_columns, remaining_columns
from tileknn.storage.readers.columns.source_columns import NAMELESS, SourceColumns, as_position
from tileknn.storage.readers.columns.verdicts import ID
from tileknn.storage.readers.source import Request
from tileknn.storage.schema import SHARED_ID, Schema, name_key
from tileknn.storage.wording import list_some


def resolve_columns(columns: SourceColumns, request: Request) -> ChosenColumns:
    """Decide what each column is for: by the schema, or in a query or a later file by `request.like`."""
    request = replace(request, like=(like := request.like and request.like.without_checks()))
    _check_few_enough_to_list(columns, request)
    roles, guessed = _find_roles(columns, request)
    if like is None:
        _check_references(columns, request)
    left_out, unread = _left_out_by_schema(columns, request)
    request = replace(request, drop=(*request.drop, *unread))
    features, guessed, unfit = _find_features(columns, request, roles, guessed)
    has_vector = columns.names is not None and any(at in features for at in columns.lists)
    other_vector = check_vector(columns.source, [*map(columns.name, features)] if has_vector else [], like)
    roles = _settled_roles(columns, request, features, roles, guessed)
    _check_choice(columns, features, roles, request)
    if request.expects_ids and "id" not in roles:
        check_ids_are_absent(columns, request, {*features, *roles.values()})
    used = {at for role, at in roles.items() if not is_kept(role)}
    names = {
        role: columns.name(at) if columns.names else str(request.roles[role]) for role, at in roles.items()
    }
    references = (*request.roles.values(), *(request.features or ()), *request.drop)
    by_position = not like and any(columns.position(one) is not None for one in references)
    chosen = ChosenColumns(
        columns,
        features,
        roles,
        names,
        {at: reason for at, reason in (left_out | unfit).items() if at not in used},
        columns.count if by_position else like.source_columns if like else None,
        *_read_as_text(columns, request, features),
        unused_ids=_unused_ids(columns, request, features, used),
        were_named=bool(request.features),
        other_vector=other_vector,
    )
    return chosen.with_checks() if request.surveyed is None else chosen.narrowed(request.surveyed)


def _left_out_by_schema(columns: SourceColumns, request: Request) -> tuple[dict[int, str], list[str]]:
    """The columns that the schema leaves out, with its reasons; and the names of those that are not read at
    all, since a dataset stores the others as spares. A query leaves out what the training rows did."""
    if (like := request.like) is not None:
        spares = set(map(like.name, like.categories))
        return {}, [name for name, why in like.left_out.items() if why != NAMELESS and name not in spares]
    schema = request.schema or Schema()
    unasked = {name: why for name, why in schema.left_out.items() if why == SHARED_ID or not request.features}
    left_out = {columns.require(name, "--drop"): reason for name, reason in unasked.items()}
    return left_out, [name for name in unasked if name not in schema.categories]


def _find_features(
    columns: SourceColumns, request: Request, roles: dict[str, int], guessed: dict[str, int]
) -> tuple[Sequence[int], dict[str, int], dict[int, str]]:
    """Find the features by the training names, by `--features`, or else as the columns that remain. Also
    returns where the `guessed` roles then stand, and why any other columns are left out."""
    like = request.like
    trained = like.feature_names if like and columns.names is not None else None
    # A table with a list column and no training name has its features in the list.
    if trained and (not columns.lists or any(map(columns.has, trained))):
        return match_names(columns, trained, request), guessed, {}
    if vector := trained_vector(columns, like):
        return vector, guessed, {}
    if listed := listed_columns(columns, request, roles, guessed):
        return *listed, {}
    unfit = _unfit_columns(columns, request)
    remaining = partial(remaining_columns, columns, request, guessed=guessed, unfit=unfit)
    # A column that `--keep` copies is a feature too, unless a query has it to spare.
    not_kept = {role: at for role, at in roles.items() if not is_kept(role)}
    features, guessed = remaining(not_kept)
    if like and not_kept != roles and len(features) != like.width:
        features, guessed = remaining(roles)
    if like and not like.feature_names and columns.names is not None:
        check_numbers_ascend(columns, features)
    features, ids = _one_list(columns, features, roles, request)
    dropped = set(map(columns.find, request.drop)) if unfit else set()
    left_out = {at: reason for at, reason in unfit.items() if at not in dropped}
    return features, guessed, left_out | dict.fromkeys(ids, ID)


def _settled_roles(
    columns: SourceColumns,
    request: Request,
    features: Sequence[int],
    roles: dict[str, int],
    guessed: dict[str, int],
) -> dict[str, int]:
    """The roles, once the features are known. An optional role that falls on a feature is one that this
    query lacks. Only an id can be both."""
    roles = {
        role: at
        for role, at in roles.items()
        if role == "id" or role not in request.optional or at not in features
    }
    certain = {at for role, at in roles.items() if not is_kept(role)}
    for role, position in guessed.items():
        at = columns.at(position)
        if at is not None and at not in certain and at not in features:
            roles[role] = at
    return roles


def _unused_ids(
    columns: SourceColumns, request: Request, features: Sequence[int], used: set[int]
) -> tuple[str, ...]:
    """The training columns that are named like ids, and are no features and not `used` by a role. The
    folds of `cv` must follow one that rows share."""
    purpose = request.schema and request.schema.purpose
    if request.like is not None or columns.hints is None or purpose not in ("validate", "import"):
        return ()
    taken = {*features, *used, *columns.lists, *map(columns.find, request.drop)}
    others = (columns.name(at) for at in range(columns.count) if at not in taken)
    return tuple(filter(is_named_like_id, others))


def _unfit_columns(columns: SourceColumns, request: Request) -> dict[int, str]:
    """The columns that are no features unless named, with the reason: row indexes, tags, and those in
    folders' names, which often say only when rows were saved."""
    if request.like is not None or request.schema is None:
        return columns.unfit
    compares_all = request.schema.purpose == "equal" or (request.schema.compares_all and not columns.lists)
    categories = set(map(name_key, request.schema.categories))

    def stays_out(at: int) -> bool:
        if columns.unfit[at] != NAMELESS:
            return not compares_all and name_key(columns.name(at)) not in categories
        return columns.is_row_index(at) or bool(columns.lists)  # Any other nameless column is a doubt.

    return {at: reason for at, reason in columns.unfit.items() if stays_out(at)}


def _read_as_text(
    columns: SourceColumns, request: Request, features: Sequence[int]
) -> tuple[dict[int, tuple[str, ...]], dict[int, Coding]]:
    """The categories with their values, and the coding of each feature that is read as text, by index."""
    categories, codings = dict[int, tuple[str, ...]](), dict[int, Coding]()
    if request.like is not None:
        categories, codings = dict.fromkeys(request.like.categories, ()), dict(request.like.coded)
    for name, verdict in request.schema.verdicts.items() if request.schema and request.like is None else ():
        at = columns.require(name, "--categorical")
        if verdict.kind == "date" or verdict.kind == "key":
            codings[features.index(at)] = verdict.kind
        elif at in features and (verdict.kind == "category" or verdict.values):
            categories[features.index(at)] = verdict.values
        elif verdict.kind == "category":
            raise InputError(
                f"{columns.source}: column {columns.title(at)} is `--categorical`, but it is no feature. "
                "Take it out of `--categorical`, or check `--features`, `--drop` and the roles."
            )
    if categories and any(at in features for at in columns.lists):
        raise InputError(
            f"{columns.source}: a list column cannot be joined to categories. Choose one or the other with "
            "`--features`."
        )
    return dict(sorted(categories.items())), codings | dict.fromkeys(categories, request.category_coding)


def _check_few_enough_to_list(columns: SourceColumns, request: Request) -> None:
    """Refuse to take a column out of very many, since all the others would have to be listed."""
    named = [*request.drop, *(one for role, one in request.roles.items() if role not in request.optional)]
    if columns.count > MAX_FEATURES and not request.features and any(map(columns.has, named)):
        raise InputError(
            f"{columns.source} has {columns.count:,} columns, and some can be taken out only of up to "
            f"{MAX_FEATURES:,}. Save the features alone, and give labels and the like as files of their own."
        )


def _find_roles(columns: SourceColumns, request: Request) -> tuple[dict[str, int], dict[str, int]]:
    """The roles that are certain; and the optional ones that only a training column's position gives."""
    like, roles, guessed = request.like, {}, {}
    for role, reference in request.roles.items():
        if like and role in like.roles and columns.names is not None and as_position(reference) is not None:
            # The position was the training column's, and this table's columns may stand elsewhere.
            name = like.roles[role]
            if as_position(name) is None or (like.feature_names and columns.named(name) is not None):
                reference = name
        if role not in request.optional:
            roles[role] = columns.require(reference, request.option(role))
        elif (at := columns.named(reference)) is not None:
            roles[role] = at
        elif (position := as_position(reference)) is not None:
            guessed[role] = position
    return roles, guessed


def _check_references(columns: SourceColumns, request: Request) -> None:
    """Refuse training rows that lack a column that an option names."""
    for reference in request.features or ():
        columns.require(reference, "--features")
    names_are_the_querys = request.drop_is_shared and columns.names is None
    for reference in request.drop:
        if not names_are_the_querys or as_position(reference) is not None:
            columns.require(reference, "--drop")


def _one_list(
    columns: SourceColumns, features: Sequence[int], roles: dict[str, int], request: Request
) -> tuple[Sequence[int], list[int]]:
    """The features, and the ids that are left out beside a list column.

    An embedding is never joined to other columns unasked. So it must be alone, but for ids and kept columns.
    """
    embeddings = [at for at in sorted(columns.lists) if at in features]
    if not embeddings or len(features) == 1:
        return features, []
    if request.like and len(embeddings) == 1:
        return embeddings, []
    others = [at for at in features if at != embeddings[0] and at not in roles.values()]
    may_leave_out = request.schema is not None and request.schema.purpose != "equal"
    ids = [
        at for at in others if may_leave_out and at not in embeddings and is_named_like_id(columns.name(at))
    ]
    if others == ids:
        return embeddings[:1], ids
    raise InputError(
        f"{columns.source} has the list column {columns.title(embeddings[0])}, and also "
        f"{list_some(columns.title(at) for at in others if at not in ids)}. Say which are the features, "
        f"as in `--features {in_quotes(columns.name(embeddings[0]))}`."
    )


def _check_choice(
    columns: SourceColumns, features: Sequence[int], roles: dict[str, int], request: Request
) -> None:
    """Refuse a choice without features, with text or namesakes among them, or with a role that is one."""
    source, held = columns.source, columns.non_numeric
    for role, at in roles.items():
        if role != "id" and not is_kept(role) and at in features:
            raise InputError(
                f"{source}: column {columns.title(at)} is both the `--{role}` and a feature. "
                "Take it out of `--features`."
            )
        if role == "target" and (at in held or at in columns.lists):
            raise InputError(
                f"{source}: the `--target` column {columns.title(at)} holds {held.get(at, 'lists')}, not "
                "numbers. For classes, use `--label`."
            )
    if not features:
        raise InputError(
            f"{source} has no column left to be a feature. Check `--drop`, `--features` and `--separator`."
        )
    if columns.names is not None:
        ((name, count),) = Counter(map(columns.name, features)).most_common(1)
        if count > 1:
            columns.named(name)  # Which refuses namesakes.
    if request.schema is not None and not any(at in features for at in columns.lists):
        return
    if text := [at for at in features if at in held] if held else []:
        found = list_some(f"{columns.title(at)} ({held[at]})" for at in text)
        raise InputError(
            f"{source}: features must be numbers, and "
            + (f"column {found} is not. " if len(text) == 1 else f"columns {found} are not. ")
            + f"Leave them out with {request.dropping(map(columns.name, text[:100]))}, choose columns with "
            "`--features`, or give one a role with `--label` or `--id`."
        )
