"""An AnnData object gives what its file gives."""

import warnings

import dask.array
import numpy as np
import pandas
import pytest
import scipy.sparse

import tileknn
from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal_on_opening

with warnings.catch_warnings(action="ignore"):
    import anndata

X = counting(4, 3)
ROLES = {"label": "kind", "target": "count", "id": "_index"}

pytestmark = pytest.mark.filterwarnings("ignore:::anndata")


def make(matrix=X):
    columns = {
        "kind": pandas.Categorical(["T", "B", None, "T"]),
        "count": pandas.array([5, None, 7, 8], "Int64"),
    }
    return anndata.AnnData(
        matrix,
        pandas.DataFrame(columns, list("abcd")),
        pandas.DataFrame(index=["g1", "g2", "g3"]),
        obsm={"X_pca": X[:, :2] + 1},
        layers={"counts": X * 2},
    )


@pytest.mark.parametrize("form", ["held", "view", "dask", "backed"])
def test_an_object_gives_what_its_file_gives(tmp_path, form):
    make().write_h5ad(path := tmp_path / "a.h5ad")
    cells = {
        "held": make,
        "view": lambda: make()[[0, 1, 2, 3]],
        "dask": lambda: make(dask.array.from_array(X, (3, 3))),
        "backed": lambda: anndata.read_h5ad(path, backed="r"),
    }[form]()
    for features in (None, ("obsm/X_pca",), ("layers/counts",), ("g3", "g1")):
        found, expected = (
            read(one, roles=ROLES, features=features, skip_bad_rows=True) for one in (cells, path)
        )
        assert_rows(found.features, expected.features)
        assert (found.columns, found.bad_rows) == (expected.columns, expected.bad_rows) and found.bad_rows
        assert found.source.layout == expected.source.layout
    cells.file.close()


def test_genes_are_matched_by_name_and_a_list_is_joined():
    cells = make()[[0, 3]]
    found = tileknn.predict([cells, cells], make()[[3, 0], ::-1], label="kind", id="_index", k=1)
    assert found.prediction.tolist() == ["T", "T"] and found.id.tolist() == ["d", "a"]
    assert tileknn.search(make(), make()[:, ::-1], k=1).distances.max() == 0


def test_an_embedding_beside_a_sparse_x():
    cells = make(scipy.sparse.csr_matrix(X))
    assert tileknn.search(cells, features="obsm/X_pca", k=1).indices.ravel().tolist() == [1, 0, 1, 2]
    assert "Did you mean 'kind'?" in refusal_on_opening(make(), roles={"label": "kinds"})
    assert_rows(read(anndata.AnnData(obs=cells.obs, obsm={"only": np.eye(4)})).features, np.eye(4))
