"""Sparse matrices in every container give the rows of their dense twins, within the reader's memory."""

import shlex
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from tests.storage.readers.array_helpers import assert_rows, read, refusal, refusal_on_opening, seeded
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request
from tileknn.storage.sparse_matrix import SparseMatrix, dense, stack
from tileknn.storage.sparse_rows import (
    SparseRows,
    pieces_to_hold,
    pieces_to_read,
    stacked_features,
    take_features,
)

SMALL_MEMORY = 2**21
X = np.float32([[0, 2, 0, 1], [0, 0, 0, 0], [5, 0, 0, 7], [0, 0, 3, 0], [0, 0, 0, 0]])


def uneven(rows, width, seed=0, dtype=np.float32):
    """Empty rows, full ones, and all between."""
    random = np.random.default_rng(seed)
    return (
        random.integers(1, 9, (rows, width)) * (random.random((rows, width)) < random.random((rows, 1)) ** 4)
    ).astype(dtype)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_format_in_memory(layout, kind):
    found = read(getattr(scipy.sparse, f"{layout}_{kind}")(X))
    assert_rows(found.features, X)
    assert found.source.layout.is_sparse


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize(
    ("dtype", "compressed"), [("f8", True), ("bool", False), ("u1", True), ("i8", False)]
)
def test_npz_in_many_batches(tmp_path, layout, dtype, compressed):
    rows = uneven(2000, 90, dtype=dtype)
    matrix = scipy.sparse.coo_array(rows)
    order = np.random.default_rng(0).permutation(matrix.nnz)
    matrix = scipy.sparse.coo_array((matrix.data[order], (matrix.row[order], matrix.col[order])), rows.shape)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix.asformat(layout), compressed)
    found = read(tmp_path / "a.npz", memory=SMALL_MEMORY)
    assert_rows(found.features, rows)
    assert len(list(found.source.batches())) > 3


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_reading_keeps_to_its_memory(tmp_path, layout):
    random, shape = np.random.default_rng(0), (40_000, 2**20)
    rows, columns = random.integers(0, shape, (32 * shape[0], 2), np.int32).T
    matrix = scipy.sparse.csr_array((random.random(len(rows)), (rows, columns)), shape).asformat(layout)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix, compressed=False)
    source = open_source(tmp_path / "a.npz", Request(memory=(memory := 2**23)))
    tracemalloc.start()
    nonzeros = sum(len(batch.features.values) for batch in source.batches())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert nonzeros == matrix.nnz and peak < memory < 12 * nonzeros


def test_untidy_rows_are_tidied_and_left_as_they_were():
    parts = np.float32([1, 2, 0, 4, -4, 3, 4]), np.int32([3, 1, 2, 0, 0, 2, 2]), np.int32([0, 3, 3, 7])
    matrix = scipy.sparse.csr_array(tuple(part.copy() for part in parts), (3, 4))
    source = open_source(matrix, Request())
    (batch,) = source.batches()
    assert (batch.features.columns.tolist(), batch.features.values.tolist()) == ([1, 3, 2], [2, 1, 7])
    assert source.in_place is None
    assert all(map(np.array_equal, (matrix.data, matrix.indices, matrix.indptr), parts))


def test_tidy_rows_are_not_copied():
    matrix = scipy.sparse.csr_array(X)
    assert np.shares_memory(open_source(matrix, Request()).in_place.read(0, 5).values, matrix.data)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("place", ["memory", "h5ad", "zarr", "backed", "view"])
@pytest.mark.filterwarnings("ignore")
def test_anndata(tmp_path, layout, place):
    matrix = scipy.sparse.csr_matrix(X).asformat(layout)
    obs, var = pd.DataFrame({"kind": list("abaab")}, list("vwxyz")), pd.DataFrame(index=list("ABCD"))
    given = cells = anndata.AnnData(matrix, obs, var, layers={"twice": 2 * matrix})
    if place in ("h5ad", "backed"):
        cells.write_h5ad(given := tmp_path / "a.h5ad")
    if place == "zarr":
        cells.write_zarr(given := tmp_path / "a.zarr")
    given = (
        anndata.read_h5ad(given, backed="r")
        if place == "backed"
        else cells[:, :]
        if place == "view"
        else given
    )
    found = read(given, roles={"label": "kind"})
    assert_rows(found.features, X)
    assert (found.source.layout.feature_names, found.columns["label"]) == (tuple("ABCD"), list("abaab"))
    assert_rows(read(given, features=("layers/twice",)).features, 2 * X)
    picked = read(given, features=("D", "A"), roles={"target": "B"})
    assert_rows(picked.features, X[:, [3, 0]])
    assert picked.source.layout.is_sparse and picked.columns["target"] == X[:, 1].tolist()


def test_the_columns_of_anndata_06(tmp_path):
    matrix = scipy.sparse.csc_array(X)
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X/data"], file["X/indices"], file["X/indptr"] = (
            matrix.data.astype("f2"),
            matrix.indices,
            matrix.indptr,
        )
        file["X"].attrs.update(h5sparse_format="csc", h5sparse_shape=X.shape)
    assert_rows(read(tmp_path / "old.h5ad").features, X.astype("f2"))


def test_bad_values_are_named_by_row_and_column():
    rows = X.copy()
    rows[2, 3], rows[3, 2] = np.nan, np.inf
    matrix = scipy.sparse.csr_array(rows)
    assert "row 2, column 3: NaN or infinity" in refusal(matrix)
    found = read(matrix, skip_bad_rows=True)
    assert [row for row, _ in found.bad_rows] == [2, 3] and not found.features[2:].any()
    assert "row 2, column 3: 63050394783186944 is beyond 2^53" in refusal(
        scipy.sparse.csr_array(X.astype(int) * 2**53)
    )


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        ({"indices": [0, 1, 9]}, "values outside its"),
        ({"indices": [0, -1, 1]}, "values outside its"),
        ({"indices": [0.0, 1.0, 1.0]}, "not whole numbers"),
        ({"indices": [0, 1]}, "differ in length"),
        ({"indptr": [0, 4, 3]}, "does not rise"),
        ({"indptr": [1, 2, 3]}, "does not rise"),
        ({"indptr": [0, 1, 2]}, "does not rise"),
        ({"indptr": [0, 3]}, "does not fit its shape"),
        ({"shape": [2]}, "not that of rows × features"),
        ({"format": "other"}, "in the format 'other'"),
    ],
)
def test_a_malformed_matrix_is_refused(tmp_path, layout, changed, fault):
    sound = {"format": layout, "shape": [2, 2], "data": [1, 2, 3], "indices": [0, 1, 1], "indptr": [0, 2, 3]}
    np.savez(tmp_path / "a.npz", **sound | changed)
    assert fault in refusal(tmp_path / "a.npz")


def test_limits():
    def wide(width):
        return scipy.sparse.csr_array(([1.0], [width - 1], [0, 1]), (1, width))

    assert open_source(wide(2**31 - 1), Request()).layout.width == 2**31 - 1
    assert "takes 1 to 2,147,483,647" in refusal_on_opening(wide(2**31))
    assert "as files of their own" in refusal_on_opening(wide(2**24), roles={"label": -1})
    assert read(wide(2**24), features=("-1", "0")).features.tolist() == [[1, 0]]
    assert "too large for the memory" in refusal(
        scipy.sparse.csr_array(np.ones((1, 2**17))), memory=SMALL_MEMORY
    )


@pytest.mark.parametrize("name", ["blocks.npz", "rows.txt"])
def test_the_advised_conversion_keeps_the_rows_sparse(here, name):
    scipy.sparse.save_npz("blocks.npz", scipy.sparse.bsr_array(X[[0, 2]].astype(float)))
    (here / "rows.txt").write_text("1 2:2 4:1\n-1 1:5 4:7\n")
    subprocess.run(
        [sys.executable, *shlex.split(refusal_on_opening(name).partition("with: python")[2])], check=True
    )
    found = read(f"{name.split('.')[0]}-converted.npz", roles={"label": "y"} if name == "rows.txt" else {})
    assert found.source.layout.is_sparse and found.features.tolist() == X[[0, 2]].tolist()
    assert found.columns == ({"label": [1, -1]} if name == "rows.txt" else {})


@seeded(60)
@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 12))
def test_picking_and_stacking_match_numpy(seed, count, width):
    random, rows = np.random.default_rng(seed), uneven(count, width, seed)
    matrix, (start, stop) = SparseMatrix.of(rows), sorted(random.integers(0, count + 1, 2))
    positions, columns = random.integers(0, count, 9), random.permutation(width)[: width // 2 + 1]
    for which in (slice(start, stop), positions, random.random(count) < 0.5):
        assert_rows(dense(matrix[which]), rows[which])
    assert_rows(dense(picked := matrix.take(columns, axis=1)), rows[:, columns])
    assert np.array_equal(picked.columns, SparseMatrix.of(rows[:, columns]).columns)
    assert_rows(dense(stack([matrix[:start], rows[start:]])), rows)
    whole = stacked_features([SparseRows.of(part) for part in (matrix[:start], matrix[start:]) if len(part)])
    assert_rows(dense(whole.read(start, stop)), rows[start:stop])
    assert_rows(dense(take_features(whole, positions)), rows[positions])


@seeded(60)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 40, 3000, 400_000]), st.integers(1, 3000)), min_size=1, max_size=5
    ),
    st.integers(1, 50),
    st.sampled_from([1, 16, 4096]),
)
def test_parts_of_very_uneven_rows_fit_their_plan_and_are_few(runs, stride, planned):
    lengths = np.repeat(*np.transpose(runs))
    starts = np.r_[0, lengths.cumsum()]
    values = np.broadcast_to(np.float32(1), starts[-1:])
    rows, positions = (
        SparseRows.of(SparseMatrix(starts, values, values, 2**20)),
        np.arange(0, len(lengths), stride),
    )

    def assert_fit(parts, sizes, planned):
        assert np.array_equal(np.concatenate(parts), positions)
        assert max(sizes) <= planned * rows.nonzeros.allowance + rows.nonzeros.excess
        assert len(parts) <= 1 + starts[-1] / (planned * rows.nonzeros.allowance)

    held = [positions[part] for part in pieces_to_hold(rows, positions)]
    assert_fit(held, [lengths[part].sum() for part in held], len(positions))
    read = pieces_to_read(rows, positions, planned)
    assert_fit(read, [starts[part[-1] + 1] - starts[part[0]] for part in read], planned)
    whole = pieces_to_read(rows, positions, planned, unit=planned)
    assert all(before[-1] // planned < after[0] // planned for before, after in pairwise(whole))
