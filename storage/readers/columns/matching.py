"""Finds the training rows' columns by name in a query or a later file, and says what that lacks."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.layout import Layout
from tileknn.storage.readers.columns.names import is_named_like_id
from tileknn.storage.readers.columns.source_columns import SourceColumns, as_position
from tileknn.storage.readers.source import Request
from tileknn.storage.schema import name_key
from tileknn.storage.wording import list_some


def match_names(columns: SourceColumns, wanted: Sequence[str], request: Request) -> Sequence[int]:
    """The position of each wanted column. If some are not there, the error says what can be done."""
    names, ignored = columns.names or [], set()
    if len(set(names)) < len(names):  # Positions in --drop are how one of two namesakes is chosen.
        ignored = {columns.find(one) for one in request.drop if as_position(one) is not None}
    found = [columns.named(name, ignored) for name in wanted]
    if lacking := [name for name, at in zip(wanted, found, strict=True) if at is None]:
        missing = list(map(repr, lacking))
        if columns.are_genes:
            raise InputError(
                f"{columns.source} lacks {len(missing):,} of the {len(wanted):,} training genes: "
                f"{list_some(missing, 5)}. If they go by other names, rename them. Or else train on the "
                "shared ones, `train[:, train.var_names.isin(query.var_names)]`. If they were measured and "
                'never seen, add them as zeros with `anndata.concat([query, train[:0]], join="outer")`.'
            )
        drop = f", or leave them out of the training rows with {request.dropping(lacking)}"
        raise InputError(
            f"{columns.source} lacks the training column{'s' * (len(missing) > 1)} {list_some(missing)}. "
            f"{columns.describe()} Add or rename columns{drop * (len(lacking) < min(len(wanted), 100))}."
        )
    return [at for at in found if at is not None]


def is_named_by(like: Layout | None, names: Sequence[str]) -> bool:
    """Whether the rows to match have names for their columns, and all of those are among `names`."""
    return like is not None and bool(like.feature_names) and set(like.feature_names or ()) <= set(names)


def check_numbers_ascend(columns: SourceColumns, features: Sequence[int]) -> None:
    """Refuse columns that are named 0, 1, 2… in another order, where the rows to match have no names. Those
    may have had the same order, or their own."""
    numbers = [as_position(columns.name(at)) for at in features]
    if numbers != list(range(len(numbers))) and set(numbers) == set(range(len(numbers))):
        raise InputError(
            f"{columns.source} has its columns numbered {list_some(map(str, numbers))}, and the rows that it "
            "must match have no names. To match them by those numbers, sort the columns. To match them as "
            "they stand, give a plain array."
        )


def trained_vector(columns: SourceColumns, like: Layout | None) -> list[int]:
    """The columns that are named as the training rows' vector was, if all are there."""
    found = [columns.named(name) for name in like.vector_names] if like and columns.lists else []
    present = [at for at in found if at is not None]
    return present if present == found and any(at in columns.lists for at in present) else []


def check_vector(
    source: str, names: Sequence[str], like: Layout | None, *, is_column: bool = True
) -> tuple[str, ...]:
    """Compare what a source calls its vector with what the rows to match do. Two columns must have the
    same name, since another embedding may well have the same length. For arrays it is only a warning."""
    trained = like.vector_names if like and names else ()
    if not like or not trained or list(map(name_key, names)) == list(map(name_key, trained)):
        return ()
    fault = (
        f"{source} has {list_some(map(repr, names))}, but the rows that it must match were read from "
        f"{list_some(map(repr, trained))}."
    )
    if is_column and like.vector_columns:
        raise InputError(f"{fault} If they mean the same, rename the column in its table.")
    return (f"{fault} They are taken to mean the same.",)


def check_ids_are_absent(columns: SourceColumns, request: Request, used: set[int]) -> None:
    """Refuse a query whose ids may only have been renamed: positions would join to the wrong rows."""
    assert request.like is not None
    wanted, taken = request.like.roles["id"], {*used, *map(columns.named, request.drop)}
    taken |= columns.folder_cells.keys()
    same = [name for name in columns.not_imported if name_key(name) == name_key(wanted)]
    if lost := same or list(filter(is_named_like_id, columns.not_imported)):
        raise InputError(
            f"{columns.source} lacks the id column {wanted!r}, and its import left out {lost[0]!r}. Import "
            f"it again: {columns.import_again(id=lost[0])}"
        )
    if columns.names and (spare := [at for at in range(len(columns.names)) if at not in taken]):
        likely = max(
            spare, key=lambda at: SequenceMatcher(None, name_key(columns.name(at)), name_key(wanted)).ratio()
        )
        raise InputError(
            f"{columns.source} lacks the id column {wanted!r}, and has "
            f"{list_some(map(columns.title, spare))} to spare. Say which holds its ids, as in "
            f"`--query-id {in_quotes(columns.name(likely))}`; or, for positions as ids, give it only the "
            "training columns."
        )
