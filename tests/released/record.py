"""Record stores of every kind, and the answers that they gave, for the releases to come.

    python tests/released/record.py FOLDER ARCHIVE.tar.xz

Run it with the release to be pinned installed. Manifests name their inputs by absolute path, so FOLDER
should be a neutral one, such as /srv/example. It must not exist yet.
"""

import json
import os
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
import zarr

STORED = [
    "import train.csv --label species --id sample --group site -o table.zarr",
    "import train.csv --target mass --id sample --drop species,site -o targets.zarr",
    "import dirty.csv --label species --id sample --drop site --bad-rows skip -o skipped.zarr",
    "import comma.csv --label 3 --no-header --decimal comma --encoding cp1252 -o comma.zarr",
    "import images.npy --label digits.npy -o images.zarr",
    "import long.parquet --id key --label flag -o long.zarr",
    "import grown.npy -o grown.zarr",
    "import more.npy --append -o grown.zarr",
    "fit table.zarr -k 3 --weights distance --scale standard --class-weight balanced -o scaled-model.zarr",
    "fit targets.zarr -k 4 --metric minkowski -p 3 --scale minmax -o target-model.zarr",
    "fit skipped.zarr --metric cosine --bad-rows skip --max-distance-quantile 0.9 -o cosine-model.zarr",
    "fit images.zarr --pca 5 --min-variance 0 --weights softmax --temperature 50 -o pca-model.zarr",
    "fit comma.zarr -k 1 --metric minkowski -p inf -o comma-model.zarr",
    "fit grown.zarr -k 2 --metric hamming -o search-model.zarr",
    "search table.zarr -k 3 -o search.zarr",
    "predict scaled-model.zarr query.csv --proba -o classes.zarr",
    "predict target-model.zarr query.csv -o numbers.zarr",
    "predict table.zarr dirty.csv --bad-rows skip --rows 1:30 -o gaps.zarr",
    "cv table.zarr -k 1,3,5 --folds 3 -o cv.zarr",
    "predict scaled-model.zarr query.csv -o scored.csv --report scored.html",
    "search table.zarr query.csv -k 2 -o near.parquet",
    "run job.toml",
    "import counts.npz --label digits.npy -o sparse.zarr",
    "fit sparse.zarr --metric cosine -o sparse-model.zarr",
    "fit dirty.csv --target mass --id sample --impute median --categorical site -o mixed-model.zarr",
    "fit line.npy -k 2 -o cells-model.zarr",
    "search table.zarr --radius 300 --among other-groups -o radius.zarr",
    "dedup sparse.zarr --metric jaccard --radius 0.8 -o dedup.zarr",
    "import train.csv --label species --id sample --keep site -o living.zarr",
    "import corrections.csv --upsert -o living.zarr",
    "delete living.zarr withdrawn.csv",
    "fit living.zarr --scale standard --column-weights a=3,mass=0.5 --coverage 0.8 -o weighted-model.zarr",
    "fit targets.zarr --scale standard --coverage 0.9 -o interval-model.zarr",
    "fit images.zarr --metric correlation -o correlation-model.zarr",
    "fit wide.npy --metric cosine -o codes-model.zarr",
    "search living.zarr query.csv -k 2 --where 'site < 5' --keep neighbor.site -o filtered.zarr",
    "predict weighted-model.zarr query.csv -o sets.zarr",
    "predict interval-model.zarr query.csv -o intervals.zarr",
    "outliers table.zarr -k 5 -o outliers.zarr",
    "predict scaled-model.zarr scene.nc --feature-dim band -o map.zarr",
]
# Asked again of each later release, with `-o` added.
QUESTIONS = [
    "predict scaled-model.zarr query.csv --proba",
    "predict target-model.zarr query.csv",
    "predict cosine-model.zarr query.csv",
    "predict pca-model.zarr images.npy",
    "predict comma-model.zarr comma.csv",
    "search search-model.zarr more.npy",
    "predict table.zarr query.csv -k 7",
    "predict long.zarr long.parquet --rows 4090:4100",
    "cv targets.zarr -k 1,4 --folds 3",
    "predict sparse-model.zarr counts.npz",
    "search sparse.zarr --metric manhattan",
    "predict mixed-model.zarr query.csv",
    "search cells-model.zarr more.npy",
    "predict table.zarr --from search.zarr -k 2",
    "search living.zarr query.csv --where 'site < 5'",
    "predict weighted-model.zarr query.csv",
    "predict interval-model.zarr query.csv",
    "predict correlation-model.zarr images.npy",
    "search codes-model.zarr wide.npy --rows 0:3",
    "search scaled-model.zarr query.csv --among same-group",
]
# Even a small model keeps cells, codes and bundles, since no archive can pack those of a large one.
TILEKNN = """
from tileknn.jobs.cli.app import main
from tileknn.pipeline import planner
from tileknn.pipeline.codes import sizes

planner.FEWEST_MODEL_ROWS = sizes.FEWEST_CODED_VALUES = 0
main()
"""
JOB = 'train = "scaled-model.zarr"\nquery = "inbox/*.csv"\noutput = "scored/{stem}.csv"\n'


def write_inputs():
    rng = np.random.default_rng(0)
    kinds = rng.integers(0, 3, 120)
    table = pd.DataFrame((rng.normal(size=(120, 3)) + kinds[:, None]).round(3), columns=["a", "b", "c"])
    table["mass"] = (rng.normal(4000, 300, 120) + 500 * kinds).round(1)
    table["species"] = np.array(["adélie", "gentoo", "chinstrap"])[kinds]
    table["sample"] = [f"s{row:03}" for row in range(120)]
    table["site"] = rng.integers(0, 9, 120)
    train, query = table[:90], table[90:]
    Path("inbox").mkdir()
    for name, rows in (("train", train), ("query", query), ("inbox/monday", query)):
        rows.to_csv(f"{name}.csv", index=False)
    train.assign(b=train["b"].mask(train.index % 20 == 3)).to_csv("dirty.csv", index=False)
    european = {"sep": ";", "decimal": ",", "encoding": "cp1252"}
    train[["a", "b", "c", "species"]].to_csv("comma.csv", index=False, header=False, **european)
    np.save("images.npy", rng.integers(0, 256, (60, 4, 4), np.uint8))
    np.save("digits.npy", rng.integers(0, 10, 60))
    # More rows than a chunk holds, so that an append meets whole chunks.
    rows = np.arange(5000)
    long = {"key": [f"k{row}" for row in rows], "flag": rows % 3 == 0, "x": rows % 97 / 4}
    pd.DataFrame(long).to_parquet("long.parquet")
    np.save("grown.npy", (np.arange(2 * 270_000) % 251).astype(np.uint8).reshape(-1, 2))
    np.save("more.npy", rng.integers(0, 256, (7, 2), np.uint8))
    scipy.sparse.save_npz("counts.npz", scipy.sparse.csr_array(rng.poisson(0.03, (60, 500))))
    np.save("line.npy", np.repeat(np.arange(256, dtype=np.uint8), 128).reshape(-1, 2))
    train[5:8].assign(a=0.5).to_csv("corrections.csv", index=False)
    train[20:24][["sample"]].to_csv("withdrawn.csv", index=False)
    np.save("wide.npy", rng.integers(-4, 5, (300, 48)).astype(np.float32))
    bands = query[["a", "b", "c", "mass"]]
    pixels = bands.mask(bands["a"] < 0).to_numpy().T.reshape(4, 5, 6)
    axes = {"band": list(bands), "y": np.arange(5.0), "x": np.arange(6.0)}
    xr.DataArray(pixels, axes, name="scene").to_netcdf("scene.nc", engine="h5netcdf")
    Path("job.toml").write_text(JOB)


def run(line):
    command = [sys.executable, "-c", TILEKNN, *shlex.split(line), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def record():
    write_inputs()
    for line in STORED:
        run(line)
    Path("answers").mkdir()
    for number, line in enumerate(QUESTIONS):
        run(f"{line} -o answers/{number}.zarr")
    for line in STORED:
        output = Path(line.split()[-1])
        if output.suffix == ".zarr" and not line.startswith(("import", "fit")):
            run(f"export {output} -o answers/{output.stem}.csv")
    stores = {path.name: sorted(zarr.open_group(path, mode="r")) for path in sorted(Path().glob("*.zarr"))}
    index = {"stored": STORED, "questions": QUESTIONS, "stores": stores}
    Path("index.json").write_text(json.dumps(index, indent=1))
    Path("job.log.jsonl").unlink()


if __name__ == "__main__":
    folder, archive = (Path(argument).absolute() for argument in sys.argv[1:])
    folder.mkdir(parents=True)
    os.chdir(folder)
    record()
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".")
