"""`import`, `info`, and datasets as inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import zarr

import tileknn
from tests.commands import cli, contents, names, refusal, summary, write_table

pytestmark = pytest.mark.usefixtures("here")


def labels_of(path):
    group = zarr.open_group(path, mode="r")
    return group["classes"][...][group["label_code"][...]].tolist()


def test_images_keep_their_dtype_and_shape_and_zero_chunks_are_written():
    images = np.zeros((9000, 28, 28), np.uint8)
    images[-1] = 200
    tileknn.import_data(images, output="data.zarr")
    facts = summary("info data.zarr --verify")
    assert (facts["dtype"], facts["image_shape"], facts["rows"], facts["verified_chunks"]) == (
        "uint8",
        [28, 28],
        9000,
        3,
    )
    assert np.array_equal(zarr.open_array("data.zarr/features", mode="r")[...], images.reshape(9000, -1))


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: None,
        lambda _: b"",
        lambda stored: stored[:-5],
        lambda stored: bytes([stored[0] ^ 4]) + stored[1:],
    ],
)
@pytest.mark.parametrize("chunk", ["features/c.0.0", "id/c.0"])
def test_a_damaged_chunk_is_named(chunk, damage):
    options = {"id": list("abcdef"), "output": "data.zarr"}
    tileknn.import_data(np.eye(6), **options)
    file = Path("data.zarr", chunk)
    damaged = damage(file.read_bytes())
    file.unlink() if damaged is None else file.write_bytes(damaged)
    assert chunk in refusal("info data.zarr --verify")
    zarr.create_array("foreign.zarr", data=np.eye(6))
    assert chunk in refusal("search data.zarr foreign.zarr -o out.zarr --missing-chunks fill")
    with pytest.raises(tileknn.InputError, match="overwrite=True"):
        tileknn.import_data(np.eye(6), **options)
    tileknn.import_data(np.eye(6), overwrite=True, **options)
    cli("info data.zarr --verify")


@pytest.mark.parametrize(("key", "expected"), [("format_version", "Upgrade tileknn"), ("rows", "damaged")])
def test_a_newer_format_and_an_altered_manifest_are_refused(key, expected):
    tileknn.import_data(np.eye(6), output="data.zarr")
    metadata = json.loads(Path("data.zarr/zarr.json").read_text())
    metadata["attributes"]["tileknn"][key] += 2
    Path("data.zarr/zarr.json").write_text(json.dumps(metadata))
    assert expected in refusal("info data.zarr")


def test_append_adds_rows_and_classes_and_a_failed_one_changes_nothing():
    write_table("first.csv", name=["a", "b"], x=[1, 2], z=[0, 0], y=[1, 2])
    write_table("second.csv", y=["cat", 1], z=[7, 7], x=[3.5, 4], name=["c", "d"])
    write_table("bad.csv", name=["e", "f"], x=[5, "oops"], z=[0, 0], y=[1, 1])
    cli("import first.csv --label y --id name -o data.zarr")
    assert labels_of("data.zarr") == [1, 2]
    assert summary("import second.csv --append -o data.zarr")["appended"] == 2
    assert labels_of("data.zarr") == ["1", "2", "cat", "1"]
    assert zarr.open_array("data.zarr/features", mode="r")[...].tolist() == [[1, 0], [2, 0], [3.5, 7], [4, 7]]
    before = contents("data.zarr")
    assert "line 3" in refusal("import bad.csv --append -o data.zarr")
    assert summary("import second.csv --append -o data.zarr")["already_done"]
    assert contents("data.zarr") == before
    cli("import bad.csv --append --bad-rows skip -o data.zarr")
    assert tileknn.search("data.zarr", [[0, 0]], k=5).neighbor_id.tolist() == [["a", "b", "e", "c", "d"]]
    assert names() == ["bad.csv", "data.zarr", "first.csv", "second.csv"]


def test_append_widens_the_dtype_and_keeps_whole_chunks():
    rows = np.random.default_rng(0).integers(0, 256, (9000, 1000), np.uint8)
    tileknn.import_data(rows[:5000], output="data.zarr")
    tileknn.import_data(rows[5000:], output="data.zarr", append=True)
    tileknn.import_data(np.full((1, 1000), -300, np.int16), output="data.zarr", append=True)
    assert np.array_equal(
        zarr.open_array("data.zarr/features", mode="r")[...], np.vstack([rows, [[-300] * 1000]])
    )


def test_a_datasets_columns_can_be_picked_anew_and_are_matched_by_name():
    write_table("train.csv", a=[0, 9], b=[9, 0], noise=[0, 500], y=[4, 5])
    write_table("query.csv", y=[4], noise=[500], b=[8], a=[1])
    for name in ("train", "query"):
        cli(f"import {name}.csv -o {name}.zarr")
    result = tileknn.predict("train.zarr", "query.zarr", label="y", drop="noise", k=1)
    assert result.summary["scores"]["accuracy"] == 1 and result.distances.tolist() == [[2**0.5]]
    assert "no column 'species'" in refusal("predict train.zarr query.zarr --label species -k 1 -o out.csv")


def test_options_repeated_from_the_import_are_not_applied_twice():
    Path("rows.csv").write_text("7,0,0,1\n8,9,9,2\n")
    cli("import rows.csv --label -1 --drop 0 -o data.zarr")
    for options in ({}, {"label": -1, "drop": [0]}):
        result = tileknn.predict("data.zarr", "rows.csv", k=1, **options)
        assert result.prediction.tolist() == [1, 2] and result.summary["scores"]["accuracy"] == 1


def test_a_label_file_is_never_taken_for_the_querys_truth():
    np.save("x.npy", np.eye(6))
    np.save("y.npy", np.arange(6))
    cli("import x.npy -o data.zarr")
    for train in ("x.npy", "data.zarr"):
        assert "scores" not in tileknn.predict(train, "x.npy", label="y.npy").summary
        assert (
            tileknn.predict(train, "x.npy", label="y.npy", truth="y.npy").summary["scores"]["accuracy"] == 1
        )


def test_an_empty_part_among_others_is_passed_over_by_name():
    write_table("parts/part-1.csv", x=[1, 2], y=[3, 4])
    for name in ("part-0.csv", "part-2.csv", "_SUCCESS"):
        Path("parts", name).touch()
    done = summary("import parts -o data.zarr")
    assert done["rows"] == 2 and "part-0.csv" in done["warnings"][0] and "part-2.csv" in done["warnings"][0]
    assert "is empty" in refusal("search data.zarr parts/part-0.csv -k 1 -o out.zarr")


def test_appended_texts_join_whole_ids_only_if_they_spell_such():
    tileknn.import_data([[0.0], [1.0]], id=[5, 6], output="data.zarr")
    tileknn.import_data([[2.0], [3.0]], id=["8", "7"], output="data.zarr", append=True)
    assert zarr.open_array("data.zarr/id")[...].tolist() == [5, 6, 8, 7]
    with pytest.raises(tileknn.InputError, match="earlier rows have whole numbers"):
        tileknn.import_data([[4.0], [5.0]], id=["9", "010"], output="data.zarr", append=True)


@pytest.mark.parametrize(("name", "needs"), [("out.zarr", "a store is"), ("out.parquet/", "parts need")])
def test_an_output_that_is_a_folder_takes_an_empty_one_and_never_a_file(name, needs):
    np.save("rows.npy", np.eye(3))
    Path(name).write_text("mine")
    assert f"{needs} a folder" in refusal(f"search rows.npy -k 1 -o {name} --overwrite")
    Path(name).unlink()
    Path(name).mkdir()
    assert summary(f"search rows.npy -k 1 -o {name}")["rows"] == 3


def test_sparse_files_of_two_types_are_joined_in_the_wider():
    parts = [np.eye(3, dtype=np.uint8), np.eye(3) / 2]
    for name, rows in zip("ab", parts, strict=True):
        scipy.sparse.save_npz(f"{name}.npz", scipy.sparse.csr_array(rows))
    tileknn.import_data(["a.npz", "b.npz"], output="data.zarr")
    assert zarr.open_array("data.zarr/features_values")[...].tolist() == [1, 1, 1, 0.5, 0.5, 0.5]
