"""A cloudy scene from Zarr to a map, under a ceiling of 1 GB, beside scikit-learn under `apply_ufunc`."""

import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

from benchmarks import process, timing

CEILING, CLOUDY, K = 10**9, 0.25, 5
COVERS = np.array(["water", "forest", "grass", "crops", "bare soil", "built-up"])
_FIELD_PIXELS, _TRIED_PIXELS = 25, 40_000
_PEER_CHUNK_SIDES = 250, 1000
# The script that a user of scikit-learn would write. It passes over masked pixels.
_SCRIPT = """
import sys
import numpy as np, pandas as pd, xarray as xr
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

folder, scene, k, cores, algorithm, leaf_size, side = sys.argv[1:]
table = pd.read_parquet(f"{folder}/samples.parquet")
codes, _ = pd.factorize(table.pop("cover"), sort=True)
model = KNeighborsClassifier(int(k), algorithm=algorithm, leaf_size=int(leaf_size))
model.fit(table.to_numpy(np.float32), codes)

def classify(block):
    pixels = block.reshape(-1, block.shape[-1])
    found, is_clear = np.full(len(pixels), -1, np.int16), ~np.isnan(pixels).any(axis=1)
    if is_clear.any():
        found[is_clear] = model.predict(pixels[is_clear])
    return found.reshape(block.shape[:-1])

cube = xr.open_dataset(scene, chunks={}).reflectance.sel(band=list(table))
cube = cube.chunk({name: {"band": -1, "time": 1}.get(name, int(side)) for name in cube.dims})
found = xr.apply_ufunc(classify, cube, input_core_dims=[["band"]], dask="parallelized", output_dtypes=["i2"])
with threadpool_limits(1):  # Dask has a thread on each core.
    found.to_dataset(name="prediction").to_zarr(f"{folder}/theirs.zarr", mode="w", compute=False).compute(
        num_workers=int(cores)
    )
"""


class Shape(NamedTuple):
    """A scene's axes in their stored order, each with its length and its chunks, and the training rows."""

    axes: dict[str, tuple[int, int]]
    samples: int
    file: str = "scene.zarr"


SHAPES = {
    "scene": Shape({"band": (8, 1), "y": (4000, 1000), "x": (4000, 1000)}, 5000),
    "series": Shape({"time": (12, 12), "band": (4, 1), "y": (500, 128), "x": (700, 128)}, 1000),
    "spectra": Shape({"y": (600, 100), "x": (800, 800), "band": (60, 60)}, 10_000),
    "netcdf": Shape({"band": (6, 6), "y": (1500, 1500), "x": (1100, 1100)}, 20_000, "scene.nc"),
}


def write_scene(folder: Path, shape: Shape, cut: int) -> Path:
    """Fields of a few covers, whose spectra mix at their edges, under varying light, noise and clouds."""
    shrink = {"y": cut**0.5, "x": cut**0.5}
    sizes = {name: int(length / shrink.get(name, 1)) for name, (length, _) in shape.axes.items()}
    rng, plane = np.random.default_rng(0), (sizes["y"], sizes["x"])

    def smooth(pixels: int) -> Any:
        coarse = rng.standard_normal([length // pixels + 2 for length in plane], np.float32)
        return ndimage.zoom(coarse, pixels, order=1)[: plane[0], : plane[1]]

    shares = np.stack([np.exp(6 * (smooth(_FIELD_PIXELS) + 2 * smooth(16 * _FIELD_PIXELS))) for _ in COVERS])
    shares /= shares.sum(axis=0)
    spectra = 3000 + np.cumsum(rng.normal(0, 1200 / sizes["band"] ** 0.5, (sizes["band"], len(COVERS))), 0)
    values = np.empty((sizes.get("time", 1), sizes["band"], *plane), np.uint16)
    for scene in values:
        light, haze = 1 + 0.08 * smooth(5), smooth(8 * _FIELD_PIXELS) + 0.3 * smooth(_FIELD_PIXELS)
        is_clear = haze > np.quantile(haze[::5, ::5], CLOUDY)
        for band, spectrum in zip(scene, spectra.astype(np.float32), strict=True):
            noise = 80 * rng.standard_normal(plane, np.float32)
            band[...] = (light * np.tensordot(spectrum, shares, 1) + noise).clip(1) * is_clear
    names = np.array([f"B{number + 1}" for number in range(sizes["band"])], object)
    y, x = (rng.integers(0, length, 2 * shape.samples) for length in plane)
    table = pd.DataFrame(values[0, :, y, x], columns=names).assign(cover=COVERS[shares[:, y, x].argmax(0)])
    table[table.B1 > 0][: shape.samples].to_parquet(folder / "samples.parquet", index=False)
    coords = {"band": names, "y": 5e6 - 10.0 * np.arange(plane[0]), "x": 4e5 + 10.0 * np.arange(plane[1])}
    cube = xr.DataArray(values, coords, ("time", "band", "y", "x"), name="reflectance")
    cube = (cube if "time" in sizes else cube.squeeze("time")).transpose(*sizes)
    cube.attrs["_FillValue"] = 0
    if (path := folder / shape.file).suffix == ".nc":
        cube.to_netcdf(path, engine="h5netcdf")
    else:
        cube.chunk({name: chunk for name, (_, chunk) in shape.axes.items()}).to_zarr(path)
    return path


def best_peer(folder: Path, scene: Path) -> tuple[str, int]:
    """The algorithm and the leaf size with which scikit-learn classifies some of the pixels soonest."""
    table, cube = pd.read_parquet(folder / "samples.parquet"), xr.open_dataset(scene).reflectance
    step = max(1, cube.sizes["y"] * cube.sizes["x"] // _TRIED_PIXELS)
    part = cube.isel(y=slice(None, None, step), time=0, missing_dims="ignore")
    pixels = part.transpose(..., "band").values.reshape(-1, cube.sizes["band"])
    pixels = pixels[~np.isnan(pixels).any(axis=1)]

    def seconds(way: tuple[str, int]) -> float:
        model = KNeighborsClassifier(K, algorithm=way[0], leaf_size=way[1])
        model.fit(table.drop(columns="cover").to_numpy(np.float32), pd.factorize(table.cover)[0])
        start = time.process_time()
        model.predict(pixels)
        return time.process_time() - start

    with threadpool_limits(1):
        return min(
            [("brute", 30), ("ball_tree", 30), *(("kd_tree", n) for n in (16, 32, 64, 128))], key=seconds
        )


def race(name: str, folder: Path, cut: int, runs: int, picture: Path | None) -> None:
    """scikit-learn takes long, so it is timed once with each size of chunk, and the faster counts."""
    scene, output = write_scene(folder, SHAPES[name], cut), folder / "ours.zarr"
    job = "predict", folder / "samples.parquet", scene, "--label", "cover", "--feature-dim", "band", "-k", K
    options = "--scale", "none", "--ties", "lowest", "--memory", CEILING, "--workers", timing.CORES
    ours = []
    for _ in range(runs):
        shutil.rmtree(output, ignore_errors=True)
        ours.append(process.tileknn(*job, *options, "-o", output))
    way, peak = best_peer(folder, scene), max(one.peak for one in ours)
    script = sys.executable, "-c", _SCRIPT, folder, scene, K, timing.CORES, *way
    theirs = min((process.measure(*script, side) for side in _PEER_CHUNK_SIDES), key=lambda one: one.seconds)
    found, expected = xr.open_zarr(output).prediction, xr.open_zarr(folder / "theirs.zarr").prediction
    same, seconds = (
        float((found.fillna(-1) == expected).mean()),
        statistics.median(one.seconds for one in ours),
    )
    sizes = " × ".join(
        f"{length:,} {axis}" for axis, length in xr.open_dataset(scene).reflectance.sizes.items()
    )
    print(
        f"| {sizes} | {SHAPES[name].samples:,} | {seconds:.1f} s | {peak / 1e6:.0f} MB "
        f"| {theirs.seconds:.1f} s ({way[0]}, {way[1]}) | {theirs.peak / 1e6:.0f} MB "
        f"| {theirs.seconds / seconds:.1f}× | {same:.2%} |",
        flush=True,
    )
    if picture is not None:
        found.isel(time=0, missing_dims="ignore").plot(cmap="tab10", size=7).figure.savefig(
            picture / f"{name}.png"
        )


def main() -> None:
    parser = timing.option_parser("maps", __doc__)
    parser.add_argument("--only", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="plot each map into this folder")
    options = parser.parse_args()
    timing.hold_to_cores()
    warnings.simplefilter("ignore")  # Zarr warns that consolidated metadata is not in its standard yet.
    print("| Scene | Samples | tileknn | Peak | scikit-learn | Peak | Ratio | Same |\n" + "| --- " * 8 + "|")
    for name in options.only:
        with process.scratch(6e9 / options.cut) as folder:
            race(name, folder, options.cut, options.runs, options.pictures)


if __name__ == "__main__":
    main()
