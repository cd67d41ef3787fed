"""A dry run says what the run then does: its stages, its route and cells, its memory and its disk."""

import os
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from benchmarks.ceiling import DISK_FACTOR, folder_bytes
from benchmarks.process import tileknn
from tests.cells import force_cells
from tests.commands import blobs, cli, contents, summary
from tests.jobs.questions import clustered, on_a_grid

PLAIN = ("every row", "trees")
CELLS, MODEL_CELLS, BUNDLES, STORED = ("cells",), ("model cells",), ("bundles",), ("stored neighbors",)
NAMED = "--id name --drop kind,site"
SIDE_FILES = "--neighbors out/near.csv --report out/page.html"
# Each command, with the routes that it may take. `import` and `fit` need name none.
JOBS = {
    "import rows.csv --id name --label kind --group site -o out/rows.zarr": None,
    "import rows.parquet --label name --drop kind,site -o out/rows.zarr": None,
    "import few.csv --append -o out/grown.zarr": None,
    "fit rows.parquet --id name --label kind --drop site -o out/model.zarr": None,
    "fit rows.zarr --scale standard --pca 2 -o out/model.zarr": None,
    "search rows.npy few.npy -k 200 --span-rows 500 --block-rows 128 --workers 2 -o out/near.zarr": PLAIN,
    f"search rows.parquet {NAMED} -k 5 -o out/near.csv": PLAIN,
    "search rows.npy -k 20 -o out/near.parquet": PLAIN,
    "search rows.npy few.npy -o out/near.parquet/": PLAIN,
    "search sparse.npz --metric cosine -o out/near.npz": ("every row",),
    "search few.npy -o out/old.csv --overwrite": PLAIN,
    "search rows.npy --radius 1.2 -o out/near.zarr": PLAIN,
    f"search rows.csv few.csv {NAMED} --radius 1 -k 3 -o out/near.csv": PLAIN,
    "search rows.zarr --among same-group -o out/near.zarr": ("own group",),
    "search rows.zarr few.csv --among other-groups -o out/near.zarr": PLAIN,
    "search model.zarr few.csv -o out/near.zarr": MODEL_CELLS,
    "search model.zarr few.csv --radius 0.7 -o out/near.zarr": MODEL_CELLS,
    "search model.zarr few.csv --metric manhattan -o out/near.zarr": PLAIN,
    "search model.zarr few.csv --among other-groups -o out/near.zarr": PLAIN,
    "search model.zarr few.csv --among same-group -o out/near.zarr": ("own group",),
    "search rows.zarr --update -o out/new.zarr": PLAIN,
    "search rows.zarr --update -o out/nearest.zarr": PLAIN,
    "search rows.zarr --radius 0.5 --update -o out/within.zarr": PLAIN,
    "predict rows.parquet rows.parquet --id name --label kind --drop site --proba -o out/kinds.csv": PLAIN,
    f"predict rows.csv few.csv --id name --label kind --drop site -o out/kinds.zarr {SIDE_FILES}": PLAIN,
    "predict model.zarr few.csv --max-distance-quantile 0.9 -o out/kinds.csv": MODEL_CELLS,
    "predict rows.zarr --from near.zarr -k 3 -o out/kinds.zarr": STORED,
    "cv rows.csv --drop name,site --label kind -k 20 --pca 2 -o out/a.zarr --save-model out/b.zarr": PLAIN,
    "cv rows.parquet --label name --drop kind,site -k 1 --folds 2 --scale none -o out/cv.csv": PLAIN,
    f"dedup rows.csv {NAMED} --radius 0.3 -o out/dedup.csv": PLAIN,
    "dedup rows.npy -o out/dedup.zarr": ("hashes",),
    "dedup rows.zarr --radius 0.3 --prefer a --among same-group -o out/dedup.zarr": ("own group",),
}
# The same, where cells always pay.
JOBS_WITH_CELLS = {
    "search rows.npy -o out/near.zarr": CELLS,
    f"search rows.csv {NAMED} -o out/near.csv": CELLS,
    "search rows.zarr --radius 0.5 -o out/near.zarr": CELLS,
    "search rows.zarr --among other-groups -o out/near.zarr": CELLS,
    "search rows.zarr --among same-group -o out/near.zarr": BUNDLES,
    "search model.zarr few.csv --among other-groups -o out/near.zarr": CELLS,
    "search rows.zarr --update -o out/new.zarr": CELLS,
    "search rows.zarr --update -o out/nearest.zarr": PLAIN,
    "predict rows.zarr few.csv --scale standard -o out/kinds.csv": CELLS,
    "predict rows.zarr --from near.zarr -o out/kinds.zarr": STORED,
    "cv rows.zarr -k 3 --folds 2 --scale none -o out/cv.zarr": CELLS,
    "fit rows.npy -o out/model.zarr": None,
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Tables with long ids, a dataset, a model with cells, and outputs from before the last append."""
    with chdir(folder := tmp_path_factory.mktemp("inputs")):
        values, labels = blobs(4000, classes=30)
        np.save("rows.npy", values)
        np.save("few.npy", values[:500])
        scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(np.eye(200)[labels] + np.eye(200)[-1]))
        table = pd.DataFrame(values, columns=list("abcd"))
        table = table.assign(name=[f"{row:x>100}" for row in table.index], kind=labels, site=table.index % 9)
        table.to_parquet("rows.parquet")
        for name, rows in (
            ("rows", table),
            ("first", table[:3900]),
            ("last", table[3900:]),
            ("few", table[:500]),
        ):
            rows.to_csv(f"{name}.csv", index=False)
        cli("import first.csv --id name --label kind --group site -o rows.zarr")
        shutil.copytree("rows.zarr", "old/grown.zarr")
        cli("search rows.zarr -o old/nearest.zarr")
        cli("search rows.zarr --radius 0.5 -o old/within.zarr")
        Path("old/old.csv").write_bytes(bytes(10**6))
        cli("import last.csv --append -o rows.zarr")
        cli("search rows.zarr -o near.zarr")
        with pytest.MonkeyPatch.context() as patch:
            force_cells(patch.setattr, piece_bytes=2**18)
            cli("fit rows.zarr -o model.zarr")
    return folder


@pytest.fixture
def line(request, inputs, here):
    """A command, whose inputs and whose old output, if it has one, are in the working folder."""
    for path in inputs.iterdir():
        Path(path.name).symlink_to(path)
    Path("out").mkdir()
    for old in (inputs / "old").iterdir():
        if f"out/{old.name}" in request.param.split():
            (shutil.copytree if old.is_dir() else shutil.copy)(old, f"out/{old.name}")
    return request.param


def run_and_watch_the_disk(line):
    """The summary, and the peak of the folder `out`, which is at the end or just before a file goes."""
    seen = []

    def looking(action, frees_room):
        def look(*paths, **options):
            if frees_room(*paths, **options):
                seen.append(folder_bytes("out"))
            return action(*paths, **options)

        return look

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "rmtree", looking(shutil.rmtree, lambda *_, **__: True))
        for name in ("remove", "unlink"):  # With `dir_fd` it is part of an `rmtree`.
            patch.setattr(os, name, looking(getattr(os, name), lambda _, dir_fd=None: dir_fd is None))
        patch.setattr(os, "replace", looking(os.replace, lambda _, target: os.path.exists(target)))
        done = summary(line)
    return done, max([*seen, folder_bytes("out")])


def check_plan(line, routes, *, least_disk_share=0):
    before = contents("out")
    plan = summary(f"{line} --dry-run")["plan"]
    assert contents("out") == before
    done, disk = run_and_watch_the_disk(line)
    disk -= sum(map(len, before.values())) * ("--append" in line)  # Those rows stay where they are.
    assert least_disk_share * plan["bytes_to_write"] <= disk <= DISK_FACTOR * plan["bytes_to_write"]
    assert ("cells" in plan) == ("cells" in done)
    if "cells" in plan:
        # Of rows that have yet to be staged, scaled or dealt into folds, the plan sees only a likeness.
        leeway = 2 if routes == CELLS and re.search(r"rows\.csv|--scale", line) else 1
        assert 1 / leeway <= done["cells"]["count"] / plan["cells"]["count"] <= leeway
    assert done["stages"] and [stage["name"] for stage in plan["stages"]] == done["stages"]
    assert plan.get("route") == done.get("route")
    if routes is not None:
        assert done["route"] in routes
        assert ("cells" in done) == (done["route"] in ("cells", "model cells", "bundles"))
    for stage in plan["stages"]:
        assert stage.keys() == {"name", "does", "tasks", "memory", "disk"} and stage["does"]
        assert stage["disk"] <= plan["bytes_to_write"]
        assert line.startswith("import") or stage["memory"] <= plan["projected_memory"]


@pytest.mark.parametrize(("line", "routes"), JOBS.items(), indirect=["line"], ids=JOBS)
def test_the_run_goes_the_planned_way(line, routes):
    check_plan(line, routes, least_disk_share=0.5)


@pytest.mark.parametrize(("line", "routes"), JOBS_WITH_CELLS.items(), indirect=["line"], ids=JOBS_WITH_CELLS)
def test_the_run_goes_the_planned_way_with_cells(line, routes, monkeypatch):
    force_cells(monkeypatch.setattr, piece_bytes=2**18, most_slices=64)
    check_plan(line, routes)


@pytest.mark.slow
@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("rows", "options", "route"),
    [
        (lambda: on_a_grid(1_200_000, 2, 4096), "--memory 4GB", "one tree"),
        (lambda: on_a_grid(1_200_000, 2, 4096), "--memory 4GB --block-rows 300000", "trees"),
        (lambda: on_a_grid(1_200_000, 2, 4096), "--memory 600MB", "cells"),
        (lambda: clustered(100_000), "", "cells"),
        (lambda: on_a_grid(1_200_000, 2, 128), "--memory 600MB --among same-group --group 0.npy", "bundles"),
        (lambda: on_a_grid(150_000, 2, 128), "--among same-group --group 0.npy", "own group"),
    ],
    ids=["one tree", "trees", "boxes", "centers", "bundles", "own group"],
)
def test_a_large_run_goes_the_planned_way(rows, options, route):
    # Only of rows that need no staging does the plan count the cells exactly.
    np.save("rows.npy", values := rows())
    cli("import rows.npy -o rows.zarr")
    np.save("0.npy", np.random.default_rng(1).integers(0, 2000, len(values)))
    check_plan(f"search rows.zarr -k 2 --workers 2 {options} -o out/near.zarr", (route,))


@pytest.mark.parametrize(
    "line", ["predict rows.csv few.csv --id name --label kind -o out/a.csv"], indirect=True
)
def test_the_stages_are_printed_a_line_each(line):
    stages = summary(f"{line} --dry-run")["plan"]["stages"]
    printed = iter(cli(f"{line} --dry-run").stdout.splitlines())
    assert len(stages) > 1
    for stage in stages:  # In their order.
        assert any(stage["name"] in text and stage["does"][:12] in text for text in printed), stage


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    "job",
    [
        "search rows.npy few.npy -k 300 -o out.zarr",
        *(
            pytest.param(job, marks=pytest.mark.slow)
            for job in (
                "fit rows.npy --pca 8 -o out.zarr",
                "search rows.npy few.npy --radius 8 -o out.parquet",
                "search rows.npy --group labels.npy --among same-group -o out.zarr",
                "predict rows.npy few.npy --label labels.npy --proba --scale standard -o out.csv",
                "cv rows.npy --label labels.npy --sample 20000 --folds 2 -k 1,9",
                "dedup few.npy --radius 8 -o out.zarr",
            )
        ),
    ],
)
def test_the_memory_is_as_planned(job):
    """The projection is an upper bound."""
    np.save("rows.npy", rows := clustered(100_000))
    np.save("few.npy", rows[:5000])
    np.save("labels.npy", np.arange(len(rows)) % 200)
    line = f"{job} --workers 2 --memory 1GB"
    planned = summary(f"{line} --dry-run")["plan"]["projected_memory"]
    assert tileknn(*line.split()).peak <= planned <= 10**9
