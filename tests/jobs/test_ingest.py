"""Staging by tasks gives the bytes, the warnings and the errors of one pass."""

import gzip
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np
import pandas
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from benchmarks.ceiling import folder_bytes
from tests.commands import chunks, cli, contents, names, summary, write_table
from tests.jobs.sections import table, tiny, write_parquet
from tileknn.errors import InputChangedError, InputError
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request
from tileknn.storage.staging_tasks import FeatureWriter
from tileknn.storage.workspace.commit import Commit
from tileknn.storage.workspace.folder import DiskFolder

TABLE = {"label": "kind", "id": "id"}
slow = pytest.mark.slow


def one_parquet():
    columns = table(300)
    columns["a"][[5, 140, 141, 299]] = np.nan
    columns["kind"][77] = ""
    write_parquet("rows.parquet", columns)
    return "rows.parquet", TABLE | {"bad_rows": "skip"}


def parquet_folder():
    for number, rows in enumerate([3, 120, 0, 2, 1, 90, 11]):
        columns = table(rows, number, 1000 * number)
        columns["b"] = columns["b"].astype(np.float64 if number == 5 else np.float32)
        if not rows:
            columns["kind"] = columns["kind"].astype(str)
        write_parquet(f"parts/{number}.parquet", columns | {"when": np.arange(rows) * 1.5})
    return "parts", TABLE | {"time": "when"}


def text_files():
    """The ids turn to text in the last file."""
    for number, rows in enumerate([40, 3, 70, 25, 30]):
        columns = table(rows, number, 1000 * number)
        columns["id"] = columns["id"].astype(str if number < 4 else object)
        columns["id"][-1] = f"x{number}" if number == 4 else columns["id"][-1]
        write_table(f"days/{number}.csv", **columns)
    with open("days/2.csv", "a") as file:
        file.write('\n,,,,\n7,1,2,red,"two\nlines"\n8,1\n9,oops,2,red,k0\n')
    Path("days/1b.csv").touch()
    Path("days/_SUCCESS").touch()
    Path("days/3.csv.gz").write_bytes(gzip.compress(Path("days/3.csv").read_bytes()))
    os.remove("days/3.csv")
    return "days", TABLE | {"bad_rows": "skip"}


def npy_with_labels():
    values = np.random.default_rng(0).normal(size=(403, 2, 3)).astype(">f4")
    values[[0, 200], 1, 1] = np.inf
    np.save("x.npy", values)
    Path("y.txt").write_text("".join("NA\n" if row == 300 else f"{row * 7 % 50}\n" for row in range(403)))
    return "x.npy", {"label": "y.txt", "bad_rows": "skip"}


def fortran_npy():
    np.save("x.npy", np.asfortranarray(np.random.default_rng(0).integers(0, 9, (301, 5))))
    return "x.npy", {"label": -1, "categorical": 0}


def containers():
    for number in range(4):
        rng = np.random.default_rng(number)
        np.savez(
            f"{number}.npz",
            x=rng.integers(0, 9, (45, 3), np.uint8 if number else np.int16),
            y=rng.integers(0, 9, 45),
        )
    return "*.npz", {"features": "x", "label": "y"}


def partitions(suffix, save):
    for number, rows in enumerate([40, 3, 70, 25]):
        os.makedirs(folder := f"parts/day={number}")
        save(pandas.DataFrame(table(rows, number, 1000 * number)), f"{folder}/rows.{suffix}")
    return "parts", TABLE | {"group": "day"}


def arrow_files():
    return partitions("arrow", pandas.DataFrame.to_feather)


def json_lines():
    return partitions("json", lambda frame, path: frame.to_json(path, orient="records", lines=True))


def workbooks():
    return partitions("xlsx", lambda frame, path: frame.to_excel(path, index=False))


SOURCES = [one_parquet, parquet_folder, text_files, npy_with_labels, fortran_npy, containers]


def imported(source, output, section_bytes, **options):
    with tiny(section_bytes):
        return tileknn.import_data(source, output=output, **options).summary


@pytest.mark.parametrize(
    "make", [*SOURCES, *(pytest.param(make, marks=slow) for make in (arrow_files, json_lines, workbooks))]
)
def test_tasks_store_what_one_pass_stores(here, make):
    source, options = make()
    expected = imported(source, "one.zarr", None, **options)
    for size, workers in ((1500, 3), (600, 1)):
        found = imported(source, f"{size}.zarr", size, workers=workers, **options)
        assert found["blocks"]["total"] > 2 and found["warnings"] == expected["warnings"]
        assert contents(f"{size}.zarr") == contents("one.zarr")


def test_a_later_files_warning_comes_through_its_task(here):
    for number in range(3):
        write_table(f"days/{number}.csv", **table(60, number, 100 * number))
    with open("days/2.csv", "a") as file:
        file.write(",,,,\n")
    found = [imported("days", f"{size}.zarr", size, label="kind", workers=3) for size in (None, 600)]
    assert found[0]["warnings"] == found[1]["warnings"] and found[1]["blocks"]["total"] == 3
    assert any("2.csv: lines with only separators" in one for one in found[1]["warnings"])


def test_tasks_that_together_fill_no_chunk(here):
    source, options = text_files()
    for output, size in (("one.zarr", None), ("tasks.zarr", 1500)):
        with tiny(size, chunk_rows=1024):
            tileknn.import_data(source, output=output, workers=3, **options)
    assert contents("tasks.zarr") == contents("one.zarr")


@pytest.mark.parametrize(
    ("earlier_rows", "earlier_type"),
    [(43, np.float64), *(pytest.param(*one, marks=slow) for one in [(5, np.float64), (48, np.float32)])],
)
def test_an_append_by_tasks_stores_what_one_pass_stores(here, earlier_rows, earlier_type):
    """It brings new classes, and either new categories or a wider type."""
    drop = ["color"] if earlier_type is np.float32 else None
    write_parquet("first.parquet", table(earlier_rows))
    for number in (1, 2):
        later = table(100, number, 100 * number)
        later["a"] = np.where(np.arange(100) == 9, np.nan, later["a"].astype(np.float64))
        later["color"][9] = "unseen"
        write_parquet(f"later/{number}.parquet", later)
    for output, size in (("one.zarr", None), ("tasks.zarr", 1500)):
        imported("first.parquet", output, None, drop=drop, bad_rows="skip", **TABLE)
        found = imported("later", output, size, append=True, bad_rows="skip", workers=2)
    assert found["blocks"]["total"] > 2 and found["skipped"] == 2
    assert contents("tasks.zarr") == contents("one.zarr")


@pytest.mark.parametrize("make", [one_parquet, text_files, npy_with_labels])
def test_the_first_bad_row_is_named_and_nothing_is_left(here, make):
    source, options = make()
    before, messages = names(), []
    for size in (None, 600):
        with pytest.raises(InputError) as raised:
            imported(source, "out.zarr", size, workers=3, **options | {"bad_rows": "fail"})
        messages.append(str(raised.value))
    assert messages[0] == messages[1] and names() == before


def test_a_bad_label_is_named_before_a_later_bad_feature(here):
    values, targets = np.ones((400, 4)), np.ones(400)
    values[350], targets[100] = np.nan, np.nan
    np.save("x.npy", values)
    np.save("y.npy", targets)
    threads = set(threading.enumerate())
    with pytest.raises(InputError, match=r"y\.npy, row 100"):
        imported("x.npy", "out.zarr", 1500, target="y.npy", workers=3)
    assert names() == ["x.npy", "y.npy"]
    assert set(threading.enumerate()) <= threads  # No task goes on.


@slow
def test_a_job_stages_both_inputs_by_tasks(here):
    write_parquet("train.parquet", table(300))
    write_parquet("query.parquet", table(120, seed=2))
    for output, size in (("one.zarr", None), ("tasks.zarr", 1500)):
        with (
            tiny(size),
            mock.patch.object(
                FeatureWriter, "finish", autospec=True, side_effect=FeatureWriter.finish
            ) as ended,
        ):
            tileknn.predict("train.parquet", "query.parquet", keep="b", output=output, workers=2, **TABLE)
            tileknn.fit("train.parquet", output=f"model-{output}", workers=2, **TABLE)
    assert ended.call_count > 20
    assert contents("tasks.zarr") == contents("one.zarr")
    assert contents("model-tasks.zarr") == contents("model-one.zarr")


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x[:90], x[90:]], lambda x: xr.DataArray(x, dims=["row", "x"])]
)
def test_a_dask_array_is_known_by_its_rows_under_any_plan(here, wrap):
    values, labels = np.random.default_rng(0).normal(size=(300, 4)), np.arange(300) % 7
    lazy = wrap(da.from_array(values, ((7, 100, 0, 33, 160), 3)) + 0)
    imported(lazy, "one.zarr", None, label=labels)
    assert (
        imported(lazy, "tasks.zarr", 1500, label=da.from_array(labels, 50), workers=2)["blocks"]["total"] > 2
    )
    assert chunks("tasks.zarr") == chunks("one.zarr")
    assert imported(lazy, "tasks.zarr", 1500, label=labels, workers=1, memory="470MB")["already_done"]
    values[299, 0] += 1
    for source, label in (
        (lazy, labels[::-1]),
        (wrap(da.from_array(values, ((7, 100, 0, 33, 160), 3))), labels),
    ):
        with pytest.raises(InputError, match="did not come from these inputs"):
            imported(source, "tasks.zarr", 1500, label=label, workers=2)


@pytest.mark.parametrize("changing", ["features", "label"])
def test_a_dask_array_that_computes_other_rows_each_time_is_refused(here, changing):
    rng = np.random.default_rng(0)
    arrays = {"features": da.ones((300, 4), chunks=50), "label": da.ones(300, chunks=50)}
    arrays[changing] = arrays[changing].map_blocks(
        lambda block: rng.integers(0, 9, block.shape) * 1.0, dtype=float
    )
    with pytest.raises(InputChangedError):
        imported(arrays["features"], "out.zarr", 1500, label=arrays["label"], workers=2)
    assert not Path("out.zarr").exists()


def after_some_tasks(action, tasks=3):
    """Have `action` happen when that many tasks have written their features."""
    finish, left = FeatureWriter.finish, [*[None] * tasks, action]

    def finish_then(writer):
        if left and (due := left.pop(0)):
            due()
        return finish(writer)

    return mock.patch.object(FeatureWriter, "finish", finish_then)


@pytest.mark.parametrize("workers", [1, 2])
def test_rows_of_another_version_leave_no_checkpoint(here, workers):
    values = np.random.default_rng(0).normal(size=(1000, 4))
    np.save("x.npy", values)
    np.save("other.npy", -values)
    imported("x.npy", "one.zarr", None)
    with after_some_tasks(lambda: os.replace("other.npy", "x.npy")), pytest.raises(InputChangedError):
        imported("x.npy", "out.zarr", 1500, workers=workers)
    np.save("x.npy", values)
    assert imported("x.npy", "out.zarr", 1500, workers=3 - workers)["blocks"]["reused"] >= 3
    assert contents("out.zarr") == contents("one.zarr")


def test_new_permissions_are_no_change(here):
    source, options = one_parquet()
    imported(source, "one.zarr", None, **options)
    with after_some_tasks(lambda: os.chmod(source, 0o600)):
        imported(source, "out.zarr", 1500, workers=2, **options)
    assert contents("out.zarr") == contents("one.zarr")


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "pattern", ["sections/*.edge", "sections/*.columns", "sections/*.done", "source/features/c.*"]
)
def test_damaged_checkpoints_are_made_again(here, pattern):
    source, options = one_parquet()
    imported(source, "one.zarr", None, **options)
    with after_some_tasks(interrupt, 6), pytest.raises(KeyboardInterrupt):
        imported(source, "out.zarr", 1500, workers=1, **options)
    damaged = min(here.glob(f".out.zarr.tileknn/*/*/{pattern}"), key=lambda file: file.stat().st_mtime_ns)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert imported(source, "out.zarr", 1500, workers=2, **options)["blocks"]["reused"] == 5
    assert contents("out.zarr") == contents("one.zarr")


def test_a_dry_run_allows_for_the_checkpoints_of_the_tasks(here):
    source, options = one_parquet()
    alone, by_tasks = (
        imported(source, "out.zarr", size, dry_run=True, **options)["plan"] for size in (None, 1500)
    )
    assert by_tasks["tasks"] > alone["tasks"] == 1
    assert alone["bytes_to_write"] < by_tasks["bytes_to_write"] < 4 * alone["bytes_to_write"]


def test_an_interrupted_append_starts_again_after_other_rows(here):
    """The dataset is made again meanwhile, and the append's checkpoints are put back."""
    for name, seed in (("a", 0), ("b", 1), ("later", 2)):
        np.save(f"{name}.npy", np.random.default_rng(seed).normal(size=(300 if seed == 2 else 21, 4)))
    imported("a.npy", "out.zarr", None)
    with after_some_tasks(interrupt), pytest.raises(KeyboardInterrupt):
        imported("later.npy", "out.zarr", 1500, append=True, workers=1)
    shutil.copytree(".out.zarr.tileknn", "kept")
    imported("b.npy", "out.zarr", None, overwrite=True)
    shutil.copytree("kept", ".out.zarr.tileknn", dirs_exist_ok=True)
    assert imported("later.npy", "out.zarr", 1500, append=True, workers=2)["blocks"]["reused"] == 0
    imported("b.npy", "one.zarr", None)
    imported("later.npy", "one.zarr", None, append=True)
    assert contents("out.zarr") == contents("one.zarr")


@slow
@pytest.mark.parametrize(
    "line",
    [
        "import rows.parquet --id name --label kind -o out/rows.zarr",
        "import more.parquet --append -o out/old.zarr",
        "search rows.parquet more.parquet --rows :5 --id name --drop kind -k 1 -o out/near.parquet/",
    ],
)
def test_the_disk_is_as_planned_with_the_checkpoints(here, monkeypatch, line):
    """Long ids, and row groups that fill few chunks, make the checkpoints as large as the dataset."""
    for seed, file in enumerate(("rows.parquet", "more.parquet")):
        values = np.random.default_rng(seed).normal(size=(12, 3000))
        ids = [f"{row + 3000 * seed:x>100}" for row in range(3000)]
        columns = {f"f{at}": column for at, column in enumerate(values)}
        write_parquet(file, columns | {"name": ids, "kind": np.arange(3000) % 3}, 750)
    seen = []

    def looking(action):
        return lambda *given, **named: seen.append(folder_bytes("out")) or action(*given, **named)

    with tiny(150_000, 512):
        cli("import rows.parquet --id name --label kind -o out/old.zarr")
        before, planned = folder_bytes("out"), summary(f"{line} --dry-run")["plan"]["bytes_to_write"]
        monkeypatch.setattr(DiskFolder, "clear", looking(DiskFolder.clear))
        monkeypatch.setattr(DiskFolder, "remove", looking(DiskFolder.remove))
        monkeypatch.setattr(Commit, "transit", looking(Commit.transit))
        cli(line)
    assert planned * 0.6 <= max(seen) - before <= planned * 1.1


CELLS = ["1", "", " ", "2.5", '"3"', '""', '"a\nb"', '"a,b"', 'x"y', '"q""r"', '"s"t', "\u00a0", "é"]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.sampled_from(CELLS), max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([",", "\t", " "]),
)
def test_a_text_files_count_is_the_rows_that_it_gives(tmp_path, lines, end, separator):
    lines = [["x", "y"], ["1", "2"], ["3", "4"], *lines]
    (tmp_path / "rows.csv").write_bytes("".join(separator.join(line) + end for line in lines).encode())
    try:
        request = Request({"id": "y"}, skip_bad_rows=True, separator=separator, header=True)
        source = open_source(tmp_path / "rows.csv", request)
        rows = sum(batch.rows for batch in source.batches())
    except InputError:
        return
    assert source.count_rows() == rows
