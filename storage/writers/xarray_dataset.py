"""A store's arrays as an xarray dataset, with the dimensions and coordinates that its Zarr metadata gives."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.storage.rows import Array, Rows
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import MapRecord, digest_of
from tileknn.storage.store.map_chunks import CLASS_CODES, PixelRows
from tileknn.storage.store.maps import axes_of, class_codes, described, prediction_attributes
from tileknn.storage.store.metadata import coordinate_arrays, dimension_names

if TYPE_CHECKING:
    import xarray


def as_xarray(arrays: Mapping[str, Any], record: MapRecord | None = None) -> "xarray.Dataset":
    """Give a store's arrays, as NumPy or Dask arrays by name, the form that `xarray.open_zarr` would. Those
    of a map come with its axes already, and with the labels themselves as the prediction."""
    import xarray

    variables = {}
    for name, values in arrays.items():
        # As rows, it would have so many axes. The lists within a radius are flat.
        rank = 1 if record is None or "offsets" in arrays else values.ndim + 1 - len(record["shape"])
        if record is None or axes_of(record, name, rank) is None:
            dimensions, attributes = dimension_names(name, values.ndim), dict[str, Any]()
        else:
            dimensions, attributes = described(record, name, rank)
        # Without `fastpath`, xarray would have pandas guess at the type of text.
        variables[name] = xarray.Variable(dimensions, values, attributes, fastpath=values.ndim > 0)
    if record is not None and "classes" in arrays and "prediction" in arrays:
        attributes = variables["prediction"].attrs | prediction_attributes(
            classes := np.asarray(arrays["classes"])
        )
        if CLASS_CODES in attributes:
            code = partial(class_codes, classes=classes)
            types = [code(classes[:0], classes[:0].astype(object)).dtype]
            both = variables["prediction"], variables["status"]
            variables["prediction"] = xarray.apply_ufunc(
                code, *both, dask="parallelized", output_dtypes=types
            )
        variables["prediction"].attrs = attributes
    dataset = xarray.Dataset(variables).set_coords(coordinate_arrays(arrays))
    return dataset if record is None else xarray.decode_cf(dataset)


def as_dask(store: Store, name: str) -> Any:
    """Make a Dask array of a stored one. Unlike Zarr, its tasks fail on a lost chunk or a replaced store."""
    import dask.array

    rows = store.arrays[name]
    axes, strip = (
        (rows.form.axes, rows.form.strip)
        if isinstance(rows, PixelRows)
        else (rows.shape[:1], (rows.chunk_rows,))
    )
    if not axes:
        return store.whole(name).reshape(())
    return dask.array.map_blocks(
        partial(_read_chunk, rows, axes, strip),
        name=f"{name}-{digest_of([str(store.location), store.manifest.version_id])}",
        chunks=dask.array.core.normalize_chunks((*strip, *rows.shape[1:]), (*axes, *rows.shape[1:])),
        meta=dask_meta(rows.dtype, len(axes) + len(rows.shape) - 1),
    )


def dask_meta(dtype: np.dtype[Any], dimensions: int) -> Array:
    """Describe a Dask array's chunks. Text is marked as such, or xarray would load it all to save it."""
    marked = np.dtype(object, metadata={"element_type": str}) if dtype.kind == "O" else dtype
    return np.empty((0,) * dimensions, marked)


def _read_chunk(
    rows: Rows, axes: tuple[int, ...], strip: tuple[int, ...], block_id: tuple[int, ...]
) -> Array:
    first = np.multiply(block_id[: len(axes)], strip)
    shape = np.minimum(strip, axes - first).tolist()
    start = int(np.ravel_multi_index(tuple(first), axes)) if rows.shape[0] else 0
    return rows.read(start, start + math.prod(shape)).reshape(*shape, *rows.shape[1:])
