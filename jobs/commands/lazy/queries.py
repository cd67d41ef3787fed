"""A QUERY of Dask arrays. No value of it is looked at here: a job is opened on a stand-in of its shapes, and
each task of the graph reads one block as the job would read the whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask.array
import numpy as np
import xarray

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import Settings
from tileknn.storage.readers.files.listing import is_name
from tileknn.storage.readers.formats.dask_array import checked_chunk
from tileknn.storage.readers.formats.in_memory import from_array_object, is_instance
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.rows import Array
from tileknn.storage.schema import name_key

Chunks = dict[str, tuple[int, ...]]  # The lengths of the chunks along each axis of the rows.
_XARRAY = (xarray.DataArray, xarray.Dataset, xarray.Variable)
_ROLE_OPTIONS = {"id": "query_id", "group": "query_group", "label": "truth", "target": "truth"}
_STAND_IN_CHUNK_BYTES, _MOST_STAND_IN_CHUNKS = 2**20, 2**16


def stand_ins(settings: Settings, query: Any) -> tuple[Settings, Any]:
    """The settings and the QUERY with which to open the job. Whatever a reader looks at is none of theirs."""
    if is_instance(query, "dask.dataframe", "DataFrame"):
        raise InputError(
            "compute=False needs the lengths of QUERY's chunks, and a Dask frame does not know those of its "
            "partitions. Give numbers as `to_dask_array(lengths=True)`. For a table, `fit` a model, and use "
            "`map_partitions(lambda part: predict(model, part).to_pandas(), meta=...)`."
        )
    if not isinstance(query, (dask.array.Array, *_XARRAY)):
        given = "there is none" if query is None else f"this is a {type(query).__name__}"
        raise InputError(
            f"compute=False needs a QUERY that is a Dask or xarray array, and {given}. Make one, as with "
            "`dask.array.from_array` or `xarray.open_zarr`."
        )
    roles = {option: _stand_in(getattr(settings, option)) for option in _ROLE_OPTIONS.values()}
    return replace(settings, **roles), _stand_in(query)


def _stand_in(given: Any) -> Any:
    """The same kind of object with the same shapes, whose large or lazy arrays are all ones."""
    if isinstance(given, dask.array.Array):
        return _ones_like(given)
    if isinstance(given, xarray.Variable):
        return given if is_at_hand(given) else given.copy(deep=False, data=_ones_like(given))
    if not isinstance(given, xarray.DataArray | xarray.Dataset):
        return given
    others = {
        name: _stand_in(one.variable) for name, one in given.coords.items() if name not in given.xindexes
    }
    if isinstance(given, xarray.DataArray):
        return given.copy(deep=False, data=_stand_in(given.variable).data).assign_coords(others)
    return given.assign({name: _stand_in(one.variable) for name, one in given.items()}).assign_coords(others)


def is_at_hand(variable: xarray.Variable) -> bool:
    """Whether a variable is small and needs no computing, so that the stand-in has it as it is."""
    return variable.chunks is None and variable.ndim < 2


def _ones_like(array: Any) -> Any:
    if not array.ndim:
        return _one(array.dtype)
    if any(map(math.isnan, array.shape)):
        raise InputError(
            "compute=False needs the lengths of QUERY's chunks, and Dask does not know them, as after a "
            "filter. Have it count them first, with `compute_chunk_sizes()`."
        )
    limit = max(_STAND_IN_CHUNK_BYTES, 8 * array.size // _MOST_STAND_IN_CHUNKS)
    chunks = dask.array.core.normalize_chunks("auto" if array.size else -1, array.shape, limit, float)
    return dask.array.broadcast_to(_one(array.dtype), array.shape, chunks)


def _one(dtype: Any) -> Array:
    return np.array("1", object) if dtype.kind == "O" else np.ones((), dtype)


class _Form(NamedTuple):
    """What the chunks of one array are, apart from their values."""

    name: str  # Of the variable, or of the role.
    place: str  # "data" or "coords" of QUERY, or "roles" beside it.
    dims: tuple[str, ...]
    lengths: tuple[int, ...]
    dtype: np.dtype[Any]
    has_gaps: bool  # Whether it is a masked array.
    described: tuple[Mapping[Any, Any], Mapping[Any, Any]] | None  # xarray's attributes and encoding.

    def shape(self, block: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(block.get(*axis) for axis in zip(self.dims, self.lengths, strict=True))

    def holding(self, values: Array) -> Any:
        if self.described is None:
            return values
        return xarray.Variable(self.dims, values, *map(dict, self.described), fastpath=True)


@dataclass(frozen=True)
class BlockOpener:
    """Puts a block's chunks together as a small QUERY of the same kind, and opens that."""

    forms: Sequence[_Form]
    kind: type
    feature_names: Mapping[str, xarray.Variable]  # The coordinates along the axes of the features.
    request: Request

    def open(self, name: str, block: Mapping[str, int], chunks: Sequence[Any]) -> Source:
        """Open the chunks of a block that has these lengths along the axes of the rows."""
        held: dict[str, dict[str, Any]] = {"data": {}, "coords": {**self.feature_names}, "roles": {}}
        for form, chunk in zip(self.forms, chunks, strict=True):
            values = chunk if form.has_gaps else checked_chunk(chunk, name, form.dtype, form.shape(block))
            held[form.place][form.name] = form.holding(values)
        piece, coords = held["data"].get(""), xarray.Coordinates(held["coords"], indexes={})
        if self.kind is xarray.Dataset:
            piece = xarray.Dataset(held["data"], coords)
        elif self.kind is xarray.DataArray:
            piece = xarray.DataArray(piece, coords)
            piece.encoding = held["data"][""].encoding
        source = open_source(piece, replace(self.request, roles={**self.request.roles, **held["roles"]}))
        source.name = name
        return source

    def example(self, axes: Sequence[str]) -> Source:
        """Open one made-up row, which shows the types of the columns."""
        block = dict.fromkeys(axes, 1)
        ones = (np.broadcast_to(_one(form.dtype), form.shape(block)) for form in self.forms)
        chunks = [
            np.ma.MaskedArray(values, form.dtype.kind != "O") if form.has_gaps else values
            for form, values in zip(self.forms, ones, strict=True)
        ]
        return replace(self, request=replace(self.request, skip_bad_rows=True)).open("QUERY", block, chunks)


class LazyQueries:
    """The arrays that a job would read of a QUERY and of the roles beside it, as Dask arrays."""

    def __init__(self, query: Any, settings: Settings, opened: Input) -> None:
        """`opened` is the stand-in, which tells what those arrays are."""
        layout, request, variables = opened.layout, opened.request, _variables(query)
        named = {role: given for role, given in request.roles.items() if is_name(given)}
        roles = sorted({str(named[role]) for role in layout.roles if role in named} & variables.keys())
        if layout.array_path in variables:
            features = [layout.array_path]
        else:  # Each band is a variable.
            wanted = set(map(name_key, [*(layout.feature_names or ()), *layout.roles.values()]))
            features = [
                str(name) for name in query.data_vars if name_key(name) in wanted and name not in roles
            ]
        if (pixels_of := opened.source.map) is not None:
            self.axes = pixels_of.axes
        else:
            self.axes = {
                (layout.dimensions or _dims(variables[features[0]]))[0]: opened.source.estimate_rows()
            }
        self._is_cube, self._forms, self._arrays = pixels_of is not None, list[_Form](), list[Any]()
        for name in features:
            self._add(name, "data", variables[name], _dims(variables[name]))
        widest = max(range(len(features)), key=lambda at: self._arrays[at].ndim)
        own = dict(zip(self._forms[widest].dims, self._arrays[widest].chunks, strict=True))
        self.chunks: Chunks = {axis: own[axis] for axis in self.axes}
        for name in roles:
            self._add(name, "coords", *self._along_rows(variables[name]))
        for role in sorted(request.roles.keys() - named.keys()):
            self._add(role, "roles", *self._along_rows(_as_array(getattr(settings, _ROLE_OPTIONS[role]))))
        names = {axis: variables[axis] for axis in own if axis in variables and axis not in self.axes}
        self.opener = BlockOpener(self._forms, type(query), names, replace(request, roles=named))

    def _along_rows(self, values: Any) -> tuple[Any, tuple[str, ...]]:
        """A role's values, and their axes among those of the rows. Beside a cube, they may lack some."""
        if self._is_cube and isinstance(values, xarray.Variable) and set(_dims(values)) <= self.axes.keys():
            return values, _dims(values)
        dims, shape = tuple(self.axes), tuple(self.axes.values())
        if not isinstance(values, xarray.Variable):
            return values.reshape(shape), dims
        return xarray.Variable(dims, values.data.reshape(shape), values.attrs, values.encoding, True), dims

    def _add(self, name: str, place: str, given: Any, dims: tuple[str, ...]) -> None:
        described, array = None, given
        if isinstance(given, xarray.Variable):
            described, array = (given.attrs, given.encoding), given.data if given.chunks else None
            if array is None:
                chunks = {one: "auto" if one in self.axes and place == "data" else -1 for one in given.dims}
                array = xarray.DataArray(given.to_base_variable()).chunk(chunks if given.size else -1).data
        elif not isinstance(given, dask.array.Array):
            array = dask.array.from_array(given, -1, asarray=False)
        has_gaps = isinstance(given, np.ma.MaskedArray)
        self._forms.append(_Form(name, place, dims, array.shape, array.dtype, has_gaps, described))
        self._arrays.append(array)

    def in_blocks(self, blocks: Chunks) -> list[tuple[tuple[str, ...], Any]]:
        """Each array with its axes, and with one chunk for each of these blocks."""
        cut = []
        for form, array in zip(self._forms, self._arrays, strict=True):
            # First the rows are cut, so that no task joins the features of a whole chunk.
            array = rechunked(
                array, {at: blocks[axis] for at, axis in enumerate(form.dims) if axis in blocks}
            )
            whole = {at: -1 for at, axis in enumerate(form.dims) if axis not in blocks}
            cut.append((form.dims, rechunked(array, whole)))
        return cut


def rechunked(array: dask.array.Array, chunks: Mapping[int, Any]) -> dask.array.Array:
    """Rechunk by plain tasks. A cluster would otherwise shuffle all of it, whichever chunks are asked for."""
    cut: dask.array.Array = array.rechunk(dict(chunks), method="tasks")
    return cut


def _variables(query: Any) -> dict[str, Any]:
    """A QUERY's arrays by name. One that is the QUERY itself has the empty name."""
    if isinstance(query, xarray.Dataset):
        return {str(name): one for name, one in query.variables.items()}
    if isinstance(query, xarray.DataArray):
        return {str(name): one for name, one in query.coords.variables.items()} | {"": query.variable}
    return {"": query}


def _dims(array: Any) -> tuple[str, ...]:
    return tuple(map(str, getattr(array, "dims", range(array.ndim))))


def _as_array(values: Any) -> Any:
    """A role's values as a variable, a Dask array, or a NumPy array that is masked if any are missing."""
    if isinstance(values, xarray.Dataset):
        (values,) = values.data_vars.values()
    if isinstance(values, xarray.DataArray | xarray.Variable | dask.array.Array):
        return getattr(values, "variable", values)
    return from_array_object(values, "the values").whole()
