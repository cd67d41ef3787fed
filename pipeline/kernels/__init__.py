"""Arrays in, arrays out: no Dask, no Zarr, no files."""
