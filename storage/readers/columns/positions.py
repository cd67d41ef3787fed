"""Finds the features where options give positions, which may mean other columns in a query.

A query may lack the label. If that was the last column, positions that count from the end move by one.
A `guessed` role is one that a query may lack, and that only the training column's position gives.
"""

from collections.abc import Collection, Sequence

from tileknn.errors import InputError
from tileknn.storage.readers.columns.source_columns import SourceColumns
from tileknn.storage.readers.source import Request


def listed_columns(
    columns: SourceColumns, request: Request, roles: dict[str, int], guessed: dict[str, int]
) -> tuple[Sequence[int], dict[str, int]] | None:
    """The columns that --features names, and the positions of the `guessed` roles. None in a query that lacks
    one of them, or in which they may have moved."""
    like, references, drop = request.like, request.features or (), request.drop
    positions = [at for at in map(columns.position, references) if at is not None]
    if positions and like and like.source_columns and columns.count < like.source_columns:
        truth = guessed.get("label", guessed.get("target"))
        if truth in (-1, columns.count) and columns.count == like.source_columns - 1:
            references, drop = _moved_up(columns, references), _moved_up(columns, drop)
            guessed = {role: at + (at < 0) for role, at in guessed.items() if at != truth}
        elif columns.count != like.width and (guessed or set(positions) != set(range(len(references)))):
            return None
    if not references or not all(map(columns.has, references)):
        return None
    listed = list(dict.fromkeys(columns.require(one, "--features") for one in references))
    if like and len(listed) < len(set(references)):
        return None
    # An id among the features, where the other columns are just enough to be the features instead.
    is_own_id = like and like.roles.get("id") != str(request.roles.get("id")) and roles.get("id") in listed
    if positions and like and is_own_id and columns.count - len(roles) == like.width:
        raise _unclear_positions(columns)
    return _without(listed, set(map(columns.find, drop))), guessed


def _moved_up(columns: SourceColumns, references: Sequence[str]) -> tuple[str, ...]:
    """The references to the same columns, once the last one is gone."""
    pairs = zip(references, map(columns.position, references), strict=True)
    return tuple(str(at + 1) if at is not None and at < -1 else one for one, at in pairs)


def _unclear_positions(columns: SourceColumns) -> InputError:
    return InputError(
        f"{columns.source} has other columns than the rows that it must match, so the positions given for "
        "those may mean other columns here. Give it the same columns in the same order, or only the "
        "features (with ids in a file of their own), or give both files a header."
    )


def remaining_columns(
    columns: SourceColumns,
    request: Request,
    roles: dict[str, int],
    guessed: dict[str, int],
    unfit: Collection[int],
) -> tuple[Sequence[int], dict[str, int]]:
    """The columns that nothing else claims, and the positions of the `guessed` roles that are there."""
    width = request.like.width if request.like and not columns.lists else None
    taken = {*unfit, *roles.values(), *map(columns.named, request.drop)}
    free = _without(range(columns.count), taken)
    if folders := [at for at in columns.folder_cells if at not in taken]:
        free = [*free, *folders]
    if len(free) == width and (request.optional or not roles):
        return free, guessed  # No column to spare, so the training set's positions do not apply.
    positions = {*guessed.values(), *(at for at in map(columns.position, request.drop) if at is not None)}
    truth = guessed.get("label", guessed.get("target"))
    expected = request.like.source_columns if request.like else None
    if truth in (-1, columns.count):
        # Only a last column can go missing and leave the others where they were, counted from the start.
        others = {at + (at < 0) for at in positions - {truth}}
        if len(_without(free, set(map(columns.at, others)))) == width:
            positions, guessed = others, {role: at + (at < 0) for role, at in guessed.items() if at != truth}
            expected = expected and expected - 1
    claimed = set(map(columns.at, positions))
    if width is not None and (None in claimed or len(claimed) < len(positions)):
        return free, {}  # Some other column is missing, and nothing shows which. The width is refused.
    features = _without(free, claimed)
    if expected and columns.count != expected and len(features) == width:
        # A column that is gone may have stood anywhere. One that is new moves those counted past it.
        new = [at for at in taken - claimed if at is not None and at < columns.count]
        moved = (one < at if at >= 0 else one > columns.count + at for at in positions for one in new)
        if (positions and columns.count < expected) or any(moved):
            raise _unclear_positions(columns)
    return features, guessed


def _without(positions: Sequence[int], taken: set[int | None]) -> Sequence[int]:
    # An array's million columns stay a range where nothing is taken.
    return [at for at in positions if at not in taken] if taken - {None} else positions
