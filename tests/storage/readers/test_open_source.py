"""From what the user gives to a source: Python objects, folders, globs, lists and URLs."""

import subprocess
import sys

import dask.array
import h5py
import numpy as np
import pandas
import pytest
import scipy.sparse
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal, refusal_on_opening
from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request

X = counting(6, 2)


def save_parts(folder, numbers=(10, 2, 1)):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        np.save(folder / f"part-{number}.npy", np.full((1, 2), number))


def first_column(given, **request):
    return read(given, **request).features[:, 0].tolist()


def test_an_array_is_used_where_it_is_and_loads_no_heavy_library():
    script = """
import sys, numpy
from tileknn.errors import InputError
from tileknn.storage.readers.open_source import open_source
from tileknn.errors import InputError
from tileknn.storage.readers.source import Request
images = numpy.zeros((4, 3, 2))
rows = open_source(images, Request({"label": [1, 2, 3, 4]})).in_place
assert rows.shape == (4, 6) and numpy.shares_memory(rows.read(0, 4), images)
assert not {"zarr", "pyarrow", "h5py", "dask", "pandas", "scipy", "fsspec"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([0.5, 2], np.array([[0.5], [2]])),
        (list(X), X),
        ([X[:2], X[2:]], X),
        (X.astype(">f4"), X),
        (X.astype(object), X.astype(float)),
        (counting(2, 3, 4).transpose(0, 2, 1), counting(2, 3, 4).transpose(0, 2, 1)),
        (X[:0], X[:0]),
    ],
)
def test_python_values(given, expected):
    assert_rows(read(given).features, expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (scipy.sparse.coo_array(X[0]), "sparse array of 1 dimensions"),
        ([[1, 2], [3]], "differ in length"),
        ([[1, None]], "row 0, column 1: missing value"),
        (np.ma.masked_equal(X, 5), "row 2, column 1: missing value"),
        ([[2**70, 1]], "no one NumPy type holds exactly"),
        ({"x": X}, "from a dict"),
    ],
)
def test_python_values_that_are_refused(given, message):
    assert message in refusal(given)


def test_a_dask_array_is_computed_a_part_at_a_time():
    values, computed = counting(4000, 64), []

    def noted(block):
        computed.append(block.size)
        return block

    chunked = dask.array.from_array(values, ((1000, 0, 500, 1000, 1000, 500), 32))
    source = open_source(chunked.map_blocks(noted, meta=values[:0]), Request(memory=2**20))
    assert not computed
    batches = source.batches()
    first = next(batches)
    assert 0 < sum(computed) <= values.size // 2
    assert_rows(np.concatenate([batch.features for batch in (first, *batches)]), values)
    assert sum(computed) == values.size


def test_dask_arrays_of_unknown_length_or_false_dtype():
    chunked = dask.array.from_array(X, (2, 2))
    kept = chunked[chunked[:, 0] > 4]
    found = read(kept, roles={"label": kept[:, 1]})
    assert_rows(found.features, X[3:])
    assert found.columns["label"] == [7, 9, 11]
    assert "promised int32" in refusal(chunked.map_blocks(np.sqrt, meta=np.empty((0, 0), np.int32)))


def test_a_folder_is_read_in_natural_order_without_its_markers(tmp_path):
    save_parts(tmp_path)
    for name in ("_SUCCESS", ".part-1.npy.crc", ".DS_Store"):
        (tmp_path / name).write_text("x")
    save_parts(tmp_path / "_temporary")
    assert first_column(tmp_path) == first_column(tmp_path / "*") == [1, 2, 10]
    assert [one.name for one in Listing.of(tmp_path, Request()).locations()] == [
        f"part-{n}.npy" for n in (1, 2, 10)
    ]


def test_globs_and_lists(tmp_path):
    folder = tmp_path / "run [1]"
    save_parts(folder)
    save_parts(folder / "more", [7])
    assert first_column(folder / "part-?.npy") == [1, 2]
    assert first_column(folder / "**" / "*.npy") == [7, 1, 2, 10]
    assert first_column([folder / "part-10.npy", str(folder / "more"), np.zeros((1, 2), int)]) == [10, 7, 0]
    assert "No file matches" in refusal_on_opening(folder / "*.npz")
    assert "in a sub-folder" in refusal_on_opening(folder)


def test_a_glob_leads_into_containers_and_roles_span_all_parts(tmp_path):
    for number in (1, 2):
        np.savez(tmp_path / f"{number}.npz", a=X + number, b=X, y=np.arange(6, dtype=f"i{number}"))
        np.save(tmp_path / f"ids-{number}.npy", np.arange(6) + 6 * number)
    roles = {"label": "y", "id": str(tmp_path / "ids-*.npy"), "group": list("abcdefghijkl")}
    found = read(tmp_path / "*.npz/a", roles=roles)
    assert_rows(found.features, np.concatenate([X + 1, X + 2]))
    assert found.columns == {"label": [*range(6)] * 2, "id": [*range(6, 18)], "group": list("abcdefghijkl")}
    locations = Listing.of(tmp_path / "*.npz/a", Request(roles)).locations()
    assert [location.name for location in locations] == ["1.npz", "2.npz", "ids-1.npy", "ids-2.npy"]


def test_parts_of_different_types_are_promoted_without_loss(tmp_path):
    np.save(tmp_path / "1.npy", np.uint8([[255], [1], [2]]))
    np.save(tmp_path / "2.npy", np.int32([[2**24 + 1]]))
    np.save(tmp_path / "3.npy", np.float32([[0.5], [1], [np.nan]]))
    found = read(tmp_path, skip_bad_rows=True)
    assert found.features.ravel().tolist() == [255, 1, 2, 2**24 + 1, 0.5, 1, 0]
    assert (found.source.rows, found.bad_rows) == (7, [(6, "NaN or infinity")])


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    np.savez(tmp_path / "1.npz", x=X, y=np.arange(6))
    np.savez(tmp_path / "2.npz", x=X, y=list("abcdef"))
    assert "`--label` is int64 in" in refusal(tmp_path, roles={"label": "y"})
    np.savez(tmp_path / "2.npz", x=X)
    assert "2.npz/x does not" in refusal_on_opening(tmp_path, roles={"label": "y"}, optional={"label"})
    np.savez(tmp_path / "2.npz", x=counting(6, 3))
    assert "2.npz/x has 3 features, but" in refusal_on_opening(tmp_path)
    (tmp_path / "notes.txt").write_text("x")
    assert "holds both .npz (1.npz) and text (notes.txt)" in refusal_on_opening(tmp_path)


def test_a_typo_or_an_empty_folder_is_named(tmp_path):
    assert "holds no data files" in refusal_on_opening(tmp_path)
    np.save(tmp_path / "train.npy", X)
    message = refusal_on_opening(tmp_path / "trian.npy")
    assert message == f"{tmp_path}/trian.npy does not exist. Did you mean 'train.npy'?"
    assert [path.name for path in tmp_path.iterdir()] == ["train.npy"]


def test_locations_are_whole_containers_and_nothing_in_memory(tmp_path):
    zarr.create_group(tmp_path / "a.zarr").create_array("obsm/pca", data=X)
    (tmp_path / "y.txt").write_text("a\n" * 6)
    request = Request({"label": str(tmp_path / "y.txt"), "id": np.arange(6), "group": "-1"})
    expected = [Location.of(tmp_path / name) for name in ("a.zarr", "y.txt")]
    assert Listing.of(tmp_path / "a.zarr/obsm/pca", request).locations() == expected
    assert Listing.of(X, Request({"label": [1] * 6})).locations() == []


def test_urls_are_read_through_passing_failures(tmp_path, monkeypatch):
    save_parts(tmp_path / "parts")
    np.save(tmp_path / "fortran.npy", np.asfortranarray(X))
    np.savez_compressed(tmp_path / "a.npz", x=X)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/x"] = X
    zarr.create_group(tmp_path / "a.zarr").create_array("x", data=X)
    url = f"memory://{tmp_path.name}"
    MemoryFileSystem().put(str(tmp_path), url, recursive=True)
    cat_file, calls = MemoryFileSystem.cat_file, []

    def every_other_fails(filesystem, path, *arguments, **options):
        calls.append(path)
        if len(calls) % 2:
            raise TimeoutError
        return cat_file(filesystem, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", every_other_fails)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert first_column(f"{url}/parts") == first_column(f"{url}/parts/*.npy") == [1, 2, 10]
    assert_rows(read(f"{url}/fortran.npy", memory=100).features, X)
    for name in ("a.npz/x", "a.h5/group/x", "a.zarr", "a.zarr/x"):
        assert_rows(read(f"{url}/{name}").features, X)
    assert "secret" not in refusal_on_opening("memory://key:secret@bucket/a.npy?token=secret")


def test_parquet_folders_include_sub_folders_in_natural_order(tmp_path):
    for day, part, value in ((2, 2, np.float32(0.5)), (2, 10, 2**24 + 1), (10, 1, 0.1)):
        (tmp_path / f"day={day}").mkdir(exist_ok=True)
        pandas.DataFrame({"a": [value]}).to_parquet(tmp_path / f"day={day}/part-{part}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert first_column(tmp_path) == [0.5, 2**24 + 1, 0.1]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "csv.gz"])
def test_a_file_of_zero_bytes_is_lost_unless_spark_finished_its_folder(tmp_path, suffix):
    (tmp_path / f"1.{suffix}").write_text('{"a": 1}' if suffix == "jsonl" else "a\n1\n")
    (tmp_path / f"2.{suffix}").touch()
    for given in (tmp_path, tmp_path / f"*.{suffix}"):
        assert f"zero bytes, as after a failed copy: {tmp_path}/2.{suffix}" in refusal_on_opening(given)
    (tmp_path / "_SUCCESS").touch()
    assert first_column(tmp_path) == [1]


def test_text_that_ends_in_zeros_is_no_bad_row_to_skip(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"a,b\n" + b"1,2\n" * 2000 + bytes(4096))
    with pytest.raises(InputError, match="its last bytes are all zeros"):
        read(tmp_path / "a.csv", skip_bad_rows=True)


def test_later_tables_are_matched_to_the_first_by_name(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n4,0.1\n")
    found = read(tmp_path)
    assert found.features.tolist() == [[1, 2], [0.1, 4]] and found.source.estimate_rows() == 2


@pytest.mark.parametrize("kind", ["csv", "frame"])
def test_tables_take_roles_as_values(tmp_path, kind):
    table = pandas.DataFrame({"key": ["p", "q", "r"], "a": [1.5, 2, 3]})
    if kind == "csv":
        table.to_csv(tmp_path / "a.csv", index=False)
        table = tmp_path / "a.csv"
    found = read(table, roles={"id": "key", "label": ["07", "7", "07"]})
    assert found.columns == {"id": ["p", "q", "r"], "label": ["07", "7", "07"]}
    assert not found.source.layout.untyped
    for labels in ([1, 2], [1, 2, 3, 4]):
        assert f"has {len(labels)} values" in refusal(table, roles={"id": "key", "label": labels})
