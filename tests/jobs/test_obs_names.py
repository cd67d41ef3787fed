"""An AnnData's ids are its `obs_names`, unless others are named."""

import warnings

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import blobs, summary
from tileknn.storage.readers.arrays.hierarchy import Hierarchy

with warnings.catch_warnings(action="ignore"):
    import anndata

pytestmark = [
    pytest.mark.filterwarnings("ignore:::anndata", "ignore:::zarr"),
    pytest.mark.usefixtures("here"),
]

X, Y = blobs(40, 3)


def cells(prefix, path=None, names=None):
    obs = pd.DataFrame({"kind": Y, "serial": np.arange(40) + 100}, names or named(prefix))
    made = anndata.AnnData(
        X, obs, pd.DataFrame(index=list("abc")), layers={"twice": 2 * X}, obsm={"X_pca": X}
    )
    made.varm["loadings"], made.raw = np.eye(3), made
    if path is not None:
        (made.write_h5ad if path.endswith(".h5ad") else made.write_zarr)(path)
    return path or made


def named(prefix):
    return [f"{prefix}{row}" for row in range(40)]


@pytest.mark.parametrize("suffix", [None, ".h5ad", ".zarr"])
def test_queries_and_neighbors_go_by_their_names(suffix):
    train, query = (cells(prefix, suffix and prefix + suffix) for prefix in "tq")
    for array in (None, "layers/twice", "obsm/X_pca", "raw/X"):
        found = tileknn.search(train, query, k=1, features=array)
        assert (list(found.id), list(found.neighbor_id[:, 0])) == (named("q"), named("t"))
        assert not found.summary["warnings"]
    assert list(tileknn.predict(X, query, label=Y).id) == named("q")
    assert list(tileknn.predict(tileknn.fit(train, label="kind"), query).id) == named("q")


def test_genes_do_not_get_the_names_of_cells():
    assert "id" not in dir(tileknn.search(cells("t", "t.h5ad") + "/varm/loadings", k=1))


def test_ids_that_are_named_win():
    for given in ("serial", np.arange(40) + 100):
        assert list(tileknn.dedup(cells("t"), id=given).id) == list(range(100, 140))
    assert list(tileknn.search(X, cells("q"), query_id=np.arange(40)).id) == list(range(40))


def test_parts_have_names_only_if_all_do():
    assert list(tileknn.dedup([cells("a", "a.h5ad"), cells("b")]).id) == named("a") + named("b")
    assert list(tileknn.dedup([cells("a"), X]).to_pandas().id) == list(range(80))


def test_a_table_of_queries_needs_no_ids():
    query = pd.DataFrame(X, columns=list("abc")).assign(note=named("n"))
    assert list(tileknn.search(cells("t"), query, k=1).neighbor_id[:, 0]) == named("t")


def test_names_that_repeat_change_no_fold():
    twins = cells("", names=[f"cell{row // 2}" for row in range(40)])
    plain, by_default = (tileknn.cross_validate(rows, label=Y, k=1) for rows in (X, twins))
    assert list(by_default.id) == list(twins.obs_names) and list(by_default.fold) == list(plain.fold)
    folds = tileknn.cross_validate(twins, label=Y, k=1, id="obs_names").fold
    assert list(folds[::2]) == list(folds[1::2]) != list(plain.fold[1::2])


def test_a_dataset_keeps_them():
    tileknn.import_data(cells("a", "a.h5ad"), output="rows.zarr")
    rows = tileknn.import_data(cells("b", "b.h5ad"), output="rows.zarr", append=True)
    assert list(rows.id) == named("a") + named("b") and len(tileknn.delete(rows, ["b3"])) == 79


def test_outputs_from_before_they_were_ids_stay_done_and_can_grow(monkeypatch):
    lines = [f"search {cells('a', 'a.h5ad')} -o near.csv", "import a.h5ad -o rows.zarr"]
    with monkeypatch.context() as earlier:
        earlier.setattr(Hierarchy, "obs_names", lambda self, path: None)
        assert not any(summary(line).get("already_done") for line in lines)
    assert all(summary(line)["already_done"] for line in lines)
    grown = tileknn.import_data(cells("b", "b.h5ad"), output="rows.zarr", append=True)
    assert len(grown) == 80 and "id" not in dir(grown)


def test_other_names_make_another_job():
    tileknn.search(cells("a"), output="near.csv")
    with pytest.raises(tileknn.InputError, match="did not come from these inputs"):
        tileknn.search(cells("b"), output="near.csv")
