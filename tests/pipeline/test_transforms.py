"""Scaling, the variance limit, PCA and regression, at the edges of floating point."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg

import tileknn
from tests.oracle import nearest
from tileknn.errors import InputError
from tileknn.pipeline.prepare.principal_axes import ORDERED_WIDTH

SINGLE = float(np.float32(0.3))


def prediction(low, high, query, dtype, **options):
    """The first column says `a`. The second says `b`, if it counts."""
    rows = np.array([[0, low], [1, low], [10, high], [11, high]], dtype)
    return tileknn.predict(
        rows, np.array([[4, query]], dtype), label=list("aabb"), k=1, **options
    ).prediction[0]


@pytest.mark.parametrize("scale", ["standard", "minmax"])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0.3, 0.1 + 0.2, "f8"),
        (1 - 2.0**-52, 1 + 2.0**-51, "f8"),
        (-3.0000000000000004e-200, -3e-200, "f8"),
        (SINGLE, SINGLE + 2.0**-25, "f4"),
        (SINGLE, SINGLE + 2.0**-25, "f8"),
    ],
)
def test_rounding_noise_is_not_scaled_up(scale, low, high, dtype):
    assert low < high and prediction(low, high, high + 1e-7 * abs(high), dtype, scale=scale) == "a"


@pytest.mark.parametrize("scale", ["standard", "minmax"])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (1e-30, 2e-30, "f8"),
        (1e-30, 2e-30, "f4"),
        (1e-320, 2e-320, "f8"),
        (1.7e15, 1.7e15 + 1, "f8"),
        (1.7e15, 1.7e15 + 1, "i8"),
        (1.7e9, 1.7e9 + 1e-3, "f8"),
        (1.7e9, 1.7e9 + 128, "f4"),
        (1e6, 1e6 + 0.25, "f4"),
        (40.7128, 40.7129, "f4"),
    ],
)
def test_real_differences_are_scaled_however_small(scale, low, high, dtype):
    assert prediction(low, high, high, dtype, scale=scale) == "b"


@pytest.mark.parametrize(
    ("column", "limit", "kept"),
    [
        ([0, 0, 0, 1], 0.1875, False),
        ([0, 0, 0, 1], 0.18749999, True),
        ([0, 1, 1, 1, 1], 0.16, False),
        ([0.1, 0.3], 0.01, False),
        ([0.3, 0.1 + 0.2], 0, False),
        ([0, 1e-200], 0, True),
    ],
)
def test_a_variance_must_be_above_the_limit(column, limit, kept):
    rows = np.column_stack([np.tile(column, 7), np.arange(7 * len(column))])
    assert tileknn.fit(rows, min_variance=limit).store.whole("feature_kept").tolist() == [kept, True]


def svd_axes(rows, count):
    """Jacobi's SVD, which is exact for columns of any sizes."""
    centered = np.pad(rows - rows.mean(axis=0), ((0, max(0, rows.shape[1] - len(rows))), (0, 0)))
    return scipy.linalg.lapack.dgejsv(centered)[2][:, :count]


@pytest.mark.parametrize(("count", "width"), [(600, 10), (600, ORDERED_WIDTH + 20), (80, 300)])
@pytest.mark.parametrize("times", ["one", "start and end"])
def test_pca_finds_the_small_axes_beside_epoch_milliseconds(count, width, times):
    rng = np.random.default_rng(0)
    start = 1.7e12 + rng.integers(0, 3 * 10**10, count)
    extra = [start] if times == "one" else [start, start + rng.integers(0, 10, count)]
    rows = np.column_stack([rng.normal(size=(count, width)) * np.linspace(1, 2, width), *extra])
    basis = tileknn.fit(rows, pca=4).store.whole("basis")
    np.testing.assert_allclose(np.abs(basis.T @ svd_axes(rows, 4)), np.eye(4), atol=1e-4)


@pytest.mark.parametrize("width", [10, ORDERED_WIDTH + 20, 410])
@pytest.mark.parametrize("factor", [1, 2.0**-560, 2.0**500])
def test_pca_gives_an_svds_neighbors_at_any_magnitude(width, factor):
    rows, queries = np.split(np.random.default_rng(0).normal(size=(500, width)), [400])
    axes = svd_axes(rows, 4)
    found = tileknn.search(rows * factor, queries * factor, k=3, pca=4)
    assert np.array_equal(found.indices, nearest(rows @ axes, queries @ axes, 3)[1])


def test_pca_of_columns_that_repeat_or_never_vary_keeps_the_distances():
    rows = np.random.default_rng(0).normal(size=(50, 2))[:, [0, 1, 0, 1, 1]] * [1, 1, 3, 1, 0]
    found = tileknn.search(rows, rows + 0.5, k=3, pca=5)
    assert found.distances == pytest.approx(nearest(rows, rows + 0.5, 3)[0])


@pytest.mark.parametrize("rank", [0, 2, 20])
def test_pca_of_few_wide_rows_gives_orthonormal_axes_beyond_their_rank(rank):
    random = np.random.default_rng(0)
    rows = random.normal(size=(20, rank)) @ random.normal(size=(rank, 300))
    basis = tileknn.fit(rows, pca=20).store.whole("basis")
    np.testing.assert_allclose(basis.T @ basis, np.eye(20), atol=1e-12)
    assert nearest(rows @ basis, rows @ basis, 20)[0] == pytest.approx(nearest(rows, rows, 20)[0])


def test_pca_of_few_wide_rows_needs_no_room_for_a_scatter_matrix():
    rows = np.random.default_rng(0).normal(size=(30, 50_000))
    found = tileknn.search(np.vstack([rows, rows[:1] * np.nan]), rows, pca=3, bad_rows="skip", memory="1GB")
    assert np.array_equal(found.distances, tileknn.search(rows, rows, pca=3, workers=1).distances)


def test_pca_has_the_same_bits_under_another_blas_kernel():
    rows = np.random.default_rng(0).integers(1, 6, (3000, 8))
    script = (
        "import numpy, tileknn; rows = numpy.random.default_rng(0).integers(1, 6, (3000, 8));"
        "print(tileknn.fit(rows, pca=8).store.whole('basis').tobytes().hex())"
    )
    environment = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}
    other = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert other.stdout.strip() == tileknn.fit(rows, pca=8).store.whole("basis").tobytes().hex(), other.stderr


@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax"])
def test_the_mean_of_huge_targets_does_not_overflow(weights):
    assert tileknn.predict([0, 1, 2], [0.6], target=[1e308] * 3, k=3, weights=weights).prediction[0] == 1e308
    mixed = tileknn.predict([-1, -1, 1, 1], [0], target=[1e308, 1e308, -1e308, 0.0], k=4, weights=weights)
    assert mixed.prediction[0] == pytest.approx(2.5e307)


def test_huge_targets_are_scored():
    result = tileknn.predict([0, 1, 2], [0, 1, 2], target=[1e308] * 3, truth=[1e308] * 3, k=3)
    assert result.summary["scores"]["rmse"] == 0


@pytest.mark.parametrize(
    ("rows", "query", "options", "message"),
    [
        ([[0, 1], [1, 1e308]], [0, 0], {"scale": "standard"}, "Column 1 .* so large that .* would overflow"),
        ([[0, 0], [0, 1]], [0, 1e200], {"min_variance": 0}, "column 1: 1e.200 is so large that euclidean"),
        ([[0, 0], [1, 1]], [0, 1e200], {"pca": 1}, "a principal component is so large that euclidean"),
        ([[0, 0], [1, 1]], [0, 0], {"min_variance": 1}, "every column .* the largest variance is 0.25"),
        ([[0, 0, 0], [1, 2, 3]], [0, 0, 0], {"pca": 3}, "only 3 features and 2 training rows"),
    ],
)
def test_what_cannot_be_transformed_is_refused(rows, query, options, message):
    with pytest.raises(InputError, match=message):
        tileknn.search(np.array(rows, float), np.array([query], float), k=1, **options)


def test_a_stretch_of_only_bad_rows_counts_for_nothing_in_the_scale():
    rows, bad = np.random.default_rng(0).normal(size=(50, 2)) * [1, 100], np.full((2**15, 2), np.nan)
    expected = tileknn.search(rows, rows[:5], k=3, scale="standard")
    found = tileknn.search(np.vstack([bad, rows]), rows[:5], k=3, scale="standard", bad_rows="skip")
    assert np.array_equal(found.distances, expected.distances)


def test_targets_whose_errors_overflow_are_refused():
    rows = np.arange(10.0)[:, None]
    with pytest.raises(InputError, match="so large that their errors overflow"):
        tileknn.cross_validate(rows, target=np.tile([1e200, -1e200], 5), k=1)
