"""Finds the arrays that a request names: the features, and each role's."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace

from tileknn.errors import InputError
from tileknn.marks import as_typed
from tileknn.storage.layout import Layout, query_option
from tileknn.storage.location import Location, redact
from tileknn.storage.map import Map
from tileknn.storage.readers.arrays.anndata_layout import OBS_NAMES
from tileknn.storage.readers.arrays.array_source import ArraySource
from tileknn.storage.readers.arrays.cube import (
    advice_on_bands,
    find_cube,
    only_raster,
    refuse_cube_as_rows,
    role_on_map,
)
from tileknn.storage.readers.arrays.raw_array import Container, RawArray
from tileknn.storage.readers.arrays.role_arrays import WithColumns, memory_for
from tileknn.storage.readers.columns.matching import check_vector
from tileknn.storage.readers.columns.source_columns import as_position
from tileknn.storage.readers.files import paths
from tileknn.storage.readers.formats import DELIMITED, STORED, WORKBOOK, ZARR
from tileknn.storage.readers.roles.text_column import TextColumn
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.readers.tables.text_file import TextFile
from tileknn.storage.schema import name_key
from tileknn.storage.wording import suggestion


def open_in_container(container: Container, inner: str, request: Request) -> Source:
    """Open the features in a container, with the roles that are its arrays or the features' columns."""
    named, onto, warnings = None, None, list[str]()
    if (cube := find_cube(container, inner, request)) is not None:
        features, onto, path, _, request = cube
    else:
        named, request = _named_path(container, inner, request)
        path, warnings = (named, []) if named is not None else _unnamed_path(container, inner, request)
        refuse_cube_as_rows(container, path, request.like)
        features = container.features(path, request.like)
    columns, positions = {}, {}
    for role, given in request.roles.items():
        array = find_beside(container, path, str(given), onto)
        if array is None and (as_position(given) is not None or _has_column(features, given)):
            positions[role] = given
        elif array is None:
            if role not in request.optional:
                raise _unknown_role(container, request.option(role), str(given))
        elif role not in request.optional:
            columns[role] = array
        elif array.shape[:1] != features.shape[:1]:  # Training and query rows often share one file.
            warnings.append(f"{array.name} differs in length from {features.name}, so it is not its {role}.")
        elif _is_the_training_sets(container, path, str(given), array, request):
            warnings.append(
                f"{array.name} is the training set's {role}, so it is not taken for that of {features.name}. "
                f"Name the query's own with `{query_option(role)}`."
            )
        else:
            columns[role] = array
    names = {role: str(request.roles[role]) for role in columns}
    if request.takes_obs_names and "id" not in {*columns, *positions} and (ids := container.obs_names(path)):
        columns["id"], names["id"] = ids, OBS_NAMES
    memory = request.memory - memory_for(columns, request.memory)
    source: Source = ArraySource(features, replace(request, roles=positions, memory=memory), onto)
    source.warnings = tuple(warnings)
    if cube is None or cube.is_one_array:
        source.layout = replace(source.layout, array_path=path, features_were_named=bool(named))
    return WithColumns(source, columns, names, request) if columns else source


def _has_column(array: RawArray, name: object) -> bool:
    return name_key(name) in map(name_key, array.column_names or ())


def _is_the_training_sets(
    container: Container, path: str, name: str, array: RawArray, request: Request
) -> bool:
    training = request.like.array_path if request.like else ""
    if name == OBS_NAMES or training in ("", path) or container.array(training) is None:
        return False
    theirs = find_beside(container, training, name)
    return theirs is not None and theirs.name == array.name


def find_beside(
    container: Container, features_path: str, name: str, onto: Map | None = None
) -> RawArray | None:
    """The array of this name: next to the features, in a group above them, or in anndata's `obs`. Beside a
    cube, it is read `onto` its map."""
    name = name.strip("/")
    if {"", ".", ".."} & {*name.split("/")}:
        return None
    if name == OBS_NAMES and (ids := container.obs_names(features_path)):
        return ids
    groups = features_path.split("/") if features_path else []
    beside = ["/".join([*groups[:depth], name]) for depth in range(len(groups), -1, -1)]
    found = (_role(container, path, onto) for path in [*beside, f"obs/{name}"])
    return next(filter(None, found), None)


def _role(container: Container, path: str, onto: Map | None) -> RawArray | None:
    return container.role(path) if onto is None else role_on_map(container, path, onto)


def _named_path(container: Container, inner: str, request: Request) -> tuple[str | None, Request]:
    """Return the features' path if the user has named it, for these rows or for those that they must match,
    and the request. If `--features` gave the path, the request no longer has that option."""
    if container.array(inner) is not None:
        return inner, request
    prefix, like = f"{inner}/" if inner else "", request.like
    if request.features and len(request.features) == 1:
        (given,), main = request.features, None if inner else container.main
        path = prefix + str(given).strip("/")
        if container.array(path) is not None:
            return path, replace(request, features=None)
        # A store of an earlier release shows only by this option that its array was chosen.
        is_needed = like is None or (container.main and not like.features_were_named)
        if (
            is_needed
            and as_position(given) is None
            and not (main and _has_column(container.features(main, None), given))
        ):
            return path, request  # Opening it names the typo.
    if like is None or not like.features_were_named or len(like.vector_names) != 1:
        return None, request
    if (trained := _trained_path(container, inner, like)) is None:
        other = _default_path(container, inner, request)
        if container.array(other) is not None:
            raise InputError(
                f"{container.name} holds no array '{prefix}{like.vector_names[0]}', which the rows that it "
                f"must match were read from. It holds: {container.listing()}. If another means the same, "
                f"name it, as in {container.name}/{other}."
            )
    return trained, request


def _unnamed_path(container: Container, inner: str, request: Request) -> tuple[str, list[str]]:
    """The path of the features that nobody has named; and a warning if the rows to match had another."""
    if request.like and (trained := _trained_path(container, inner, request.like)):
        return trained, []
    path = _default_path(container, inner, request)
    return path, list(check_vector(container.name, [path] if path else [], request.like, is_column=False))


def _trained_path(container: Container, inner: str, like: Layout) -> str | None:
    """The path of the array that has the name of the training rows' array, in this group or in theirs."""
    if len(like.vector_names) != 1:
        return None
    (trained,) = like.vector_names
    own_name = re.sub(r"^(?:[^/]+/)*?((?:layers|obsm|raw)/.+|[^/]+)$", r"\1", trained)
    paths = (posixpath.join(inner, one) for one in (trained, own_name))
    return next((path for path in paths if container.array(path) is not None), None)


def _default_path(container: Container, inner: str, request: Request) -> str:
    if not inner and container.main is not None:
        return container.main
    taken = {posixpath.join(inner, str(given)) for given in request.roles.values()}
    return _only_choice(container, inner, taken, "--features NAME", wide=True)


def _only_choice(container: Container, inner: str, taken: set[str], option: str, *, wide: bool) -> str:
    """The path of the one array that can be meant: `wide` ones for features, single columns for a role."""
    prefix = f"{inner}/" if inner else ""
    shapes = {path: shape for path, shape in container.shapes().items() if path.startswith(prefix) and shape}
    if inner and not shapes:
        return inner  # Opening it names the typo.
    free = [path for path in shapes if path not in taken]
    choices = [path for path in free if any(length > 1 for length in shapes[path][1:]) == wide] or free
    if len(choices) != 1:
        example = f"{container.name}/{choices[0] if choices else 'NAME'}"
        raise InputError(
            f"Say which array of {container.name} you mean, as in {example} or with `{option}`. "
            f"It holds: {container.listing()}.{advice_on_bands(container, inner) * wide}"
        )
    return choices[0]


def _unknown_role(container: Container, option: str, given: str) -> InputError:
    names = [path.removeprefix("obs/") for path in container.shapes()]
    hint = suggestion(given, names) or paths.near_name(Location.of(given))
    return InputError(
        f"`{option} {as_typed(redact(given))}`: there is no such file, and no such array in "
        f"{container.name}.{hint} Give an array's name, a file, or a column position such as -1. It holds: "
        f"{container.listing()}."
    )


def open_role_file(
    part: paths.FilePart,
    role: str,
    request: Request,
    rows: int | None,
    count_rows: Callable[[], int] | None,
    onto: Map | None = None,
) -> RawArray:
    """Open one role's values in a file. `rows` and `count_rows` are those of `TextColumn.align`.
    Without the latter, the values stand beside no rows."""
    if part.format in (DELIMITED, WORKBOOK):
        if part.format == WORKBOOK:
            from tileknn.storage.readers.formats.workbook import SheetText

            text: TextFile = (sheet := SheetText(part.location, part.inner, request))
            column = sheet.rest
        else:
            text, column = TextFile(part.location, request), part.inner
        if not column and not (lines := TextColumn(text, role, request)).has_columns:
            if count_rows is None:
                lines.take_every_line()
            else:
                lines.align(rows, count_rows)
            return lines
        from tileknn.storage.readers.roles.table_column import open_delimited_column

        return open_delimited_column(text, column, role, request)
    if not part.format.holds_arrays and part.format != STORED:
        from tileknn.storage.readers.roles.table_column import open_column

        return open_column(part, role, request)
    container: Container = (ZARR if part.format == STORED else part.format).open(part.location, request)
    return role_array(container, part.inner, request.option(role), onto)


def role_array(container: Container, inner: str, option: str, onto: Map | None = None) -> RawArray:
    if container.array(inner) is None:
        raster = onto and only_raster(container, inner)
        inner = raster or _only_choice(container, inner, set(), f"{option} FILE/NAME", wide=bool(onto))
    return _role(container, inner, onto) or container.named(inner)
