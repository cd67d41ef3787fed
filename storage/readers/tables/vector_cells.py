"""A whole vector in one cell: as text such as `[1,2,3]`, or as Spark's struct."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.errors import InputError
from tileknn.storage.layout import is_kept
from tileknn.storage.readers.bad_rows import MISSING, NOT_A_NUMBER, RAGGED, parse_numbers
from tileknn.storage.readers.columns.source_columns import SourceColumns
from tileknn.storage.readers.source import BadRow, Request
from tileknn.storage.readers.tables.arrow_values import is_list, is_string, plain_type, plain_values
from tileknn.storage.readers.values.numerals import MISSING_WORDS, PLAIN, is_number, is_text
from tileknn.storage.rows import Array
from tileknn.storage.schema import name_key
from tileknn.storage.wording import quoted

_WRAPPING = "[]{}() \t\r\n"
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # How a list of NumPy's numbers prints.
_QUOTED_ITEM = re.compile(r"""(["'])([^"',\s]*)\1""")  # Some writers quote every number.
_CALL = re.compile(r"(?:tensor|array)\((\[.*\])[^\[\]]*\)", re.DOTALL)  # How PyTorch and NumPy print one.
_LEAST_BARE_WHOLE_NUMBERS = 8  # Fewer may be a telephone number.
_SPARK_FIELDS = {"type", "size", "indices", "values"}


def _items(cell: str) -> list[str] | None:
    """Split what stands between a cell's brackets at commas, or at spaces as NumPy prints it. Numbers with
    only spaces between them need no brackets."""
    cell = call[1] if (call := _CALL.fullmatch(cell := cell.strip())) else cell
    if not (cell.startswith(("[", "{", "(")) and cell.endswith(("]", "}", ")"))):
        items = cell.split()
        is_bare = len(items) >= (2 if "." in cell else _LEAST_BARE_WHOLE_NUMBERS) and not is_number(cell)
        return items if is_bare and all(map(is_number, items[:8] + items[-1:])) else None
    if cell.startswith("(") and "," not in cell:  # An accountant's negative number.
        return None
    inside = (_NUMPY_SCALAR.sub(r"\1", cell) if "np." in cell else cell).strip(_WRAPPING)
    inside = _QUOTED_ITEM.sub(r"\2", inside) if '"' in inside or "'" in inside else inside
    return inside.split(",") if "," in inside else inside.split()


def is_vector(cell: str, *, may_be_bare: bool = False) -> bool:
    if not may_be_bare and not cell.rstrip().endswith(("]", "}", ")")):
        return False
    items = [item for item in (_items(cell) or ())[:8] if item.strip() != "..."]
    return any(map(is_number, items)) and not any(map(is_text, items))


def add_vector_columns(
    columns: SourceColumns,
    request: Request,
    texts: Iterable[int],
    first_cells: Callable[[int], Sequence[str]],
) -> set[int]:
    """Find which of the columns in `texts` hold vectors and could be wanted for that, and make them lists."""
    like, found, blank = request.like, set(), []
    trained = set(map(name_key, like.feature_names or ())) if like else set()
    if (like and like.categories) or not trained.isdisjoint(map(name_key, columns.names or ())):
        return set()
    taken = _keys([name for role, name in request.roles.items() if not is_kept(role)], request.drop)
    categories = _keys(request.schema.categories if request.schema else ())
    listed = _keys(request.features or ())
    for at in texts:
        keys = {name_key(columns.name(at))} if columns.names else set()
        # A position among the training columns may mean another column of a query.
        keys.update(() if like else (str(at), str(at - columns.count)))
        if keys & categories or (not keys & listed and (keys & taken or (listed and not like))):
            continue
        cells = [cell for cell in first_cells(at)[:32] if cell.strip().lower() not in MISSING_WORDS]
        vectors = [cell for cell in cells if is_vector(cell, may_be_bare=True)]
        if vectors and 2 * len(vectors) >= len(cells):
            if any("..." in cell for cell in vectors):
                raise InputError(
                    f"{columns.source}: the vectors in column {columns.title(at)} were cut short with '...' "
                    "when they were printed. Save them again as lists (`tolist()`), or as Parquet."
                )
            found.add(at)
        elif not cells and (keys & listed or not listed):
            blank.append(at)
    is_too_narrow = like and not like.feature_names and columns.names and columns.count < like.width
    if is_too_narrow and not (found or columns.lists):
        found.update(blank[-1:])  # A query without rows, whose columns are too few to be the features.
    columns.lists = {*columns.lists, *found}
    columns.non_numeric = {at: held for at, held in columns.non_numeric.items() if at not in found}
    return found


def _keys(*references: Iterable[object]) -> set[str]:
    return {name_key(one) for some in references for one in some if isinstance(one, str | int)}


def usual_length(columns: SourceColumns, at: int, first_vectors: pa.Array) -> int:
    """The commonest of the first rows' lengths."""
    lengths = vector_lengths(first_vectors)
    found, first, counts = np.unique(lengths[lengths > 0], return_index=True, return_counts=True)
    if not len(found):
        raise InputError(
            f"{columns.source}: the first rows of column {columns.title(at)} hold no list with a number "
            "in it, so the number of features is unknown. Choose another column with `--features`."
        )
    return int(found[np.lexsort((first, -counts))[0]])


def inner_shape(columns: SourceColumns, at: int, first_vectors: pa.Array) -> tuple[int, ...]:
    """The usual length of the lists within lists, at each depth."""
    if not is_list(first_vectors.type) or not is_list(plain_type(first_vectors.type.value_type)):
        return ()
    inner = plain_values(first_vectors.flatten())
    return usual_length(columns, at, inner) if len(inner) else 1, *inner_shape(columns, at, inner)


def uneven_rows(column: pa.Array, shape: tuple[int, ...]) -> Array:
    """Which rows hold a list that departs from this inner shape."""
    uneven, owners = np.zeros(len(column), bool), np.arange(len(column))
    for length in shape:
        owners, column = owners.repeat(np.maximum(vector_lengths(column), 0)), plain_values(column.flatten())
        uneven[owners[vector_lengths(column) != length]] = True
    return uneven


def wrong_length(place: str, found: int, length: int) -> str:
    return f"{place} (a list of {found} where {length} are needed)"


def parse_vector(
    cell: str, length: int, place: str, keep_missing: bool
) -> tuple[list[float], Iterator[BadRow]]:
    """Parse the `length` numbers in one cell. Returns what `parse_numbers` does."""
    items = _items(cell)
    if items is not None and len(items) == length:
        return parse_numbers(items, PLAIN, lambda at: f"{place} ({quoted(items[at].strip())})", keep_missing)
    if items is not None:
        fault = BadRow(0, RAGGED, wrong_length(place, len(items), length))
    elif cell.strip().lower() in MISSING_WORDS:
        fault = BadRow(0, MISSING, place)
    else:
        fault = BadRow(0, NOT_A_NUMBER, f"{place} ({quoted(cell)}, where a vector in brackets belongs)")
    return [0.0] * length, iter([fault])


def quick_vectors(column: pa.Array, length: int) -> Array:
    """Convert texts, or lists of floats, to a matrix. Rows that need `parse_vector` are infinite."""
    if not pa.types.is_list(column.type):
        cells = pc.ascii_trim_whitespace(column)
        opens = reduce(pc.or_, (pc.starts_with(cells, bracket) for bracket in "[{("))
        closes = reduce(pc.or_, (pc.ends_with(cells, bracket) for bracket in "]})"))
        is_bare = pc.invert(reduce(pc.or_, (opens, closes, pc.match_substring(cells, ","))))
        is_whole = pc.or_(pc.and_(opens, closes), pc.and_(is_bare, length >= _LEAST_BARE_WHOLE_NUMBERS))
        inside = pc.ascii_trim(pc.if_else(is_whole, cells, None), _WRAPPING)
        has_commas = pc.any(pc.match_substring(inside, ",")).as_py()
        column = pc.split_pattern(inside, ",") if has_commas else pc.ascii_split_whitespace(inside)
    right = pc.list_value_length(column).fill_null(-1).to_numpy() == length
    values = (column if right.all() else column.filter(right)).flatten()
    matrix = np.full((len(column), length), np.inf)
    with suppress(pa.ArrowInvalid):
        numbers = values if pa.types.is_floating(values.type) else pc.ascii_trim_whitespace(values)
        matrix[right] = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False).reshape(-1, length)
    return matrix


def is_spark_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and {field.name for field in kind} == _SPARK_FIELDS


def _spark_field(column: pa.Array, name: str) -> pa.Array:
    kind = {"indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}.get(name, pa.int64())
    return pc.struct_field(column, name).cast(kind)


def vector_lengths(column: pa.Array) -> Array:
    """The length of each text, list or Spark's vector, or -1 for a null. Spark's type 1 is dense."""
    if is_string(column.type):
        return np.array([len(_items(cell) or ()) for cell in column.to_pylist()], np.int64)
    if not is_spark_vector(column.type):
        return np.asarray(pc.list_value_length(column).fill_null(-1))
    listed = pc.list_value_length(_spark_field(column, "values")).cast(pa.int64())
    is_dense = pc.equal(_spark_field(column, "type"), 1)
    return np.asarray(pc.if_else(is_dense, listed, _spark_field(column, "size")).fill_null(-1))


def spark_vectors(column: pa.Array, length: int) -> tuple[Array, Array]:
    """A matrix of the vectors that have this length; and which rows' indices do not fit their values."""
    right, matrix = vector_lengths(column) == length, np.zeros((len(column), length))
    is_dense = np.asarray(_spark_field(column, "type").fill_null(0)) == 1
    indices, values = _spark_field(column, "indices"), _spark_field(column, "values")
    matrix[right & is_dense] = np.asarray(values.filter(right & is_dense).flatten()).reshape(-1, length)
    counts = np.asarray(pc.list_value_length(indices).fill_null(-1))
    broken = right & ~is_dense & (counts != np.asarray(pc.list_value_length(values).fill_null(-2)))
    chosen = right & ~is_dense & ~broken
    rows = np.repeat(np.flatnonzero(chosen), counts[chosen])
    places = np.asarray(indices.filter(chosen).flatten().fill_null(-1))
    inside = (places >= 0) & (places < length)
    broken[rows[~inside]] = True
    matrix[rows[inside], places[inside]] = np.asarray(values.filter(chosen).flatten())[inside]
    return matrix, broken
