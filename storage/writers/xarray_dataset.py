"""A store's arrays as an xarray dataset, with the dimensions and coordinates that its Zarr metadata gives."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.storage.rows import Array, Rows
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.store.metadata import coordinate_arrays, dimension_names

if TYPE_CHECKING:
    import xarray


def as_xarray(arrays: Mapping[str, Any]) -> "xarray.Dataset":
    """Give a store's arrays, as NumPy or Dask arrays by name, the form that `xarray.open_zarr` would."""
    import xarray

    # Without `fastpath`, xarray would have pandas guess at the type of text.
    variables = {
        name: xarray.Variable(dimension_names(name, values.ndim), values, fastpath=True)
        for name, values in arrays.items()
    }
    return xarray.Dataset(variables).set_coords(coordinate_arrays(arrays))


def as_dask(store: Store, name: str) -> Any:
    """Make a Dask array of a stored one. Unlike Zarr, its tasks fail on a lost chunk or a replaced store."""
    import dask.array

    rows = store.arrays[name]
    return dask.array.map_blocks(
        partial(_read_chunk, rows),
        name=f"{name}-{digest_of([str(store.location), store.manifest.version_id])}",
        chunks=dask.array.core.normalize_chunks((rows.chunk_rows, *rows.shape[1:]), rows.shape),
        meta=dask_meta(rows.dtype, len(rows.shape)),
    )


def dask_meta(dtype: np.dtype[Any], dimensions: int) -> Array:
    """Describe a Dask array's chunks. Text is marked as such, or xarray would load it all to save it."""
    marked = np.dtype(object, metadata={"element_type": str}) if dtype.kind == "O" else dtype
    return np.empty((0,) * dimensions, marked)


def _read_chunk(rows: Rows, block_id: tuple[int, ...]) -> Array:
    start = block_id[0] * rows.chunk_rows
    return rows.read(start, min(start + rows.chunk_rows, rows.shape[0]))
