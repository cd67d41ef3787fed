"""Each layout that anndata writes means the same, and one that tileknn does not know is refused."""

import shlex
import warnings
from importlib.metadata import version

import h5py
import numpy as np
import pandas
import pytest
import scipy.sparse

import tileknn
from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal, refusal_on_opening

with warnings.catch_warnings(action="ignore"):
    import anndata

X = counting(4, 3)
GENES, CELLS = ["g1", "g2", "g3"], list("abcd")
needs_014 = pytest.mark.skipif(
    tuple(map(int, version("anndata").split(".")[:2])) < (0, 14), reason=".ci/check-anndata has anndata 0.14"
)

pytestmark = [pytest.mark.filterwarnings("ignore:::anndata"), pytest.mark.usefixtures("here")]


def make(frame=None):
    # `column_0` and `keys` are also what the numbered layout calls its own arrays.
    columns = {"kind": pandas.Categorical(list("TBBT")), "column_0": pandas.array([5, 6, 7, 8], "Int64")}
    cells = anndata.AnnData(
        scipy.sparse.csr_matrix(X),
        pandas.DataFrame(columns, pandas.Index(CELLS, name="barcode")),
        pandas.DataFrame(index=GENES),
        obsm={
            "X_emb": pandas.DataFrame(frame or {"p": X[:, 0], "q": np.int8([1, 2, 3, 4])}, CELLS).rename_axis(
                "barcode"
            )
        },
        layers={"counts": X * 2, "keys": X * 3},
    )
    cells.raw = anndata.AnnData(X * 4, var=cells.var)
    return cells


@pytest.fixture(
    params=[
        "object",
        "h5ad",
        "zarr",
        pytest.param("h5ad 0.14", marks=needs_014),
        pytest.param("zarr 0.14", marks=needs_014),
    ]
)
def saved(request):
    def save(cells, name="a"):
        suffix, *compat = request.param.split()
        if suffix == "object":
            return cells
        with warnings.catch_warnings(action="ignore"):
            getattr(cells.copy(), f"write_{suffix}")(
                f"{name}.{suffix}", **({"compat": compat[0]} if compat else {})
            )
        return f"{name}.{suffix}"

    return save


def test_arrays_and_columns_go_by_their_names(saved):
    given = saved(make())
    for name, factor in {"X": 1, "layers/counts": 2, "layers/keys": 3, "raw/X": 4}.items():
        found = read(given, features=(name,), roles={"label": "kind", "target": "column_0"})
        assert_rows(found.features, X * factor)
        assert found.source.layout.feature_names == tuple(GENES)
        assert found.columns == {"label": list("TBBT"), "target": [5, 6, 7, 8]}
    for name in ("obs_names", "_index", "barcode"):
        assert read(given, roles={"id": name}).columns == {"id": CELLS}
    message = refusal_on_opening(given, features=("layers/count",))
    assert "Did you mean 'layers/counts'" in message and "obsm/X_emb (4 × 2)" in message


def test_genes_in_another_order_are_matched(saved):
    found = tileknn.search(saved(make()), saved(make()[::-1, ::-1], "b"), k=1, id="obs_names")
    assert found.indices[:, 0].tolist() == [3, 2, 1, 0] and found.distances.max() == 0


def test_a_data_frame_in_obsm_is_a_matrix_with_named_columns(saved):
    found = read(saved(make()), features=("obsm/X_emb",))
    assert found.features.tolist() == [[0, 1], [3, 2], [6, 3], [9, 4]]
    query = saved(make({"q": [4, 3, 2, 1], "p": pandas.array([9, 6, None, 0], "Int64")}), "b")
    matched = read(query, like=found.source.layout, skip_bad_rows=True)
    assert matched.features[[0, 1, 3]].tolist() == [[9, 4], [6, 3], [0, 1]]
    assert matched.bad_rows == [(2, "missing value")]


@pytest.mark.parametrize(
    ("values", "cause"), [(list("wxyz"), "'q' is not one number"), ([2**53 + 1] * 4, "beyond 2^53")]
)
def test_a_data_frame_in_obsm_that_is_no_matrix(saved, values, cause):
    assert cause in refusal(saved(make({"p": X[:, 0], "q": values})), features=("obsm/X_emb",))


@needs_014
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_a_numbered_member_may_have_a_slash_in_its_name(suffix):
    cells = make()
    cells.obs["CD4/CD8"], cells.layers["a/b"] = cells.obs["kind"], X * 5
    getattr(cells, f"write_{suffix}")(f"a.{suffix}", compat="0.14")
    found = read(f"a.{suffix}/layers/a/b", roles={"label": "CD4/CD8"})
    assert_rows(found.features, X * 5)
    assert found.columns == {"label": list("TBBT")} and found.source.layout.feature_names == tuple(GENES)


def restate(key, attribute, value):
    with h5py.File("a.h5ad", "r+") as file:
        earlier, file[key].attrs[attribute] = file[key].attrs[attribute], value
    return earlier


@pytest.mark.parametrize(
    "key", ["/", "layers", "layers/counts", "var", "var/_index", "obs", "obs/kind/codes"]
)
def test_an_unknown_version_or_kind_is_refused_wherever_it_bears_on_the_rows(key):
    make().write_h5ad("a.h5ad")
    restate(key, "encoding-version", "0.9.0")
    assert "0.9.0), which tileknn does not read" in refusal("a.h5ad/layers/counts", roles={"label": "kind"})
    restate(key, "encoding-type", "novel")
    assert "encoding-type 'novel'" in refusal("a.h5ad/layers/counts", roles={"label": "kind"})


def test_an_unknown_version_elsewhere_does_no_harm():
    make().write_h5ad("a.h5ad")
    restate("layers", "encoding-version", "0.9.0")
    assert_rows(read("a.h5ad", roles={"label": "kind"}).features, X)
    assert "Did you mean 'kind'" in refusal_on_opening("a.h5ad", roles={"label": "kinds"})


@needs_014
def test_the_command_for_a_later_layout_writes_a_known_one():
    make().write_h5ad("a.h5ad")
    known = restate("var", "encoding-version", "0.9.0")
    *_, code = shlex.split(refusal_on_opening("a.h5ad").partition(" with: ")[2])
    restate("var", "encoding-version", known)  # No anndata that reads that version exists yet.
    exec(code, {})
    assert_rows(read("a-converted.h5ad").features, X)
