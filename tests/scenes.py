"""Small scenes with clouds, and the tables that a user would stack from them by hand."""

import warnings

import numpy as np
import pandas as pd
import xarray as xr

BANDS = ["red", "green", "nir"]
CLASSES = np.array(["water", "bare soil", "forest"])


def samples(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(1, 200, (rows, len(BANDS))).astype(float), columns=BANDS)
    return table.assign(cover=CLASSES[table.to_numpy().argmax(axis=1)])


def scene(seed=1, cloudy=0.2, **axes):
    """A cube of (band, ...) with whole numbers, and with NaN in some bands of some pixels."""
    rng, axes = np.random.default_rng(seed), axes or {"y": 7, "x": 9}
    values = rng.integers(1, 200, (len(BANDS), *axes.values())).astype(np.float32)
    values[:, rng.random(values.shape[1:]) < cloudy] = np.nan
    values[rng.random(values.shape) < cloudy / 4] = np.nan
    coords = {name: (name, 30.0 * np.arange(length) + 5, {"units": "m"}) for name, length in axes.items()}
    if "time" in axes:
        coords["time"] = pd.date_range("2024-03-01 10:30", periods=axes["time"], freq="5D")
    return xr.DataArray(values, {"band": BANDS, **coords}, ("band", *axes), name="reflectance")


def placed(cube):
    """The cube with coordinates of every kind."""
    y, x = xr.broadcast(cube.y, cube.x)
    cube = cube.assign_coords(
        lat=(("x", "y"), (50 + y / 1e5 + x / 1e7).values.T, {"units": "degrees_north"}),
        spatial_ref=((), 0, {"crs_wkt": "PROJCS[...]", "semi_major_axis": np.float64(6378137)}),
        id=("time", [f"S2_{number}" for number in range(cube.sizes["time"])]),
        wavelength=("band", [665, 560, 842]),
        sensor="MSI",
    )
    return cube.assign_attrs(grid_mapping="spatial_ref")


def stacked(cube):
    return pd.DataFrame(
        cube.transpose(..., "band").values.reshape(-1, cube.sizes["band"]), columns=cube.band.values
    )


def saved(cube, path, **options):
    dataset = cube.to_dataset() if isinstance(cube, xr.DataArray) else cube
    if str(path).endswith(".nc"):
        dataset.to_netcdf(path, engine="h5netcdf", **options)
    else:
        with warnings.catch_warnings(action="ignore"):  # Zarr v3 has no standard for NumPy's texts.
            dataset.to_zarr(path, consolidated=False, mode="w", **options)
    return str(path)
