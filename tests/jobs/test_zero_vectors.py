"""Under cosine, the estimators put a zero vector at distance 1 from every row, as scikit-learn does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import neighbors
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import tileknn
from tests import oracle
from tileknn.jobs.estimators import kept


def true_distances(train, queries):
    asked = train if queries is None else queries
    distances, used = np.ones((len(asked), len(train))), (asked.any(axis=1), train.any(axis=1))
    distances[np.ix_(*used)] = oracle.all_distances(train[used[1]], asked[used[0]], "cosine")
    if queries is None:
        np.fill_diagonal(distances, np.nan)
    return distances


SHARES = st.sampled_from([0, 0.3, 1])


@given(st.integers(0, 2**32), SHARES, st.none() | SHARES, st.integers(1, 11), st.booleans())
@settings(max_examples=40)
def test_the_lists_are_those_of_that_definition(seed, zero_rows, zero_queries, k, is_sparse):
    random, form = np.random.default_rng(seed), csr_array if is_sparse else np.array

    def rows(count, share):
        return random.integers(-1, 2, (count, 4)) * (random.random((count, 1)) >= share) * 1.0

    train, queries = rows(12, zero_rows), None if zero_queries is None else rows(7, zero_queries)
    distances, asked = true_distances(train, queries), None if queries is None else form(queries)
    order = np.argsort(distances, kind="stable")
    distances = np.take_along_axis(distances, order, 1)
    fitted = tileknn.NearestNeighbors(k, metric="cosine").fit(form(train))
    np.testing.assert_equal(fitted.kneighbors(asked), (distances[:, :k], order[:, :k]))
    for radius in (1.0, random.choice([0.5, 1, np.inf], len(order))):
        is_near = distances <= np.reshape(radius, (-1, 1))
        for found, right in zip(fitted.radius_neighbors(asked, radius), (distances, order), strict=True):
            assert list(map(list, found)) == [
                list(one[near]) for one, near in zip(right, is_near, strict=True)
            ]


TEXTS = ["red apple", "green apple", "?", "fast car", "red car", "slow green car", "!", "sweet apple pie"]
LABELS = ["food", "food", "none", "car", "car", "car", "none", "food"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("KNeighborsClassifier", {"n_neighbors": 8, "weights": "distance"}),
        ("RadiusNeighborsClassifier", {"radius": 0.9, "outlier_label": "none"}),
        ("RadiusNeighborsClassifier", {"radius": 1.01, "weights": "distance"}),
    ],
)
def test_a_text_without_a_known_word_gets_scikit_learns_answer(name, options):
    ours, theirs = (
        make_pipeline(TfidfVectorizer(), getattr(library, name)(metric="cosine", **options)).fit(
            TEXTS, LABELS
        )
        for library in (tileknn, neighbors)
    )
    for texts in (["apple", "unheard of", "car", ""], ["unheard of"]):
        assert ours.predict_proba(texts) == pytest.approx(theirs.predict_proba(texts))


def test_each_row_is_left_out_of_its_own_vote_in_every_batch(monkeypatch):
    monkeypatch.setattr(kept, "_MOST_PAIRS_AT_ONCE", 40)
    rows, targets = TfidfVectorizer().fit_transform(TEXTS), np.arange(8.0)
    fitted = tileknn.RadiusNeighborsRegressor(2, metric="cosine").fit(rows, targets)
    assert fitted.predict(None) == pytest.approx((targets.sum() - targets) / 7)


def test_an_absurd_number_of_ties_is_refused():
    fitted = tileknn.NearestNeighbors(metric="cosine").fit(np.zeros((20_000, 2)))
    with pytest.raises(tileknn.InputError, match=r"400,000,000 pairs.* Use a radius below 1\.$"):
        fitted.radius_neighbors()
