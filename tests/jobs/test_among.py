"""`--among` and `--include-self`: who may be a neighbor."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.commands import cli, contents, refusal, summary
from tests.jobs.questions import assert_flat, assert_padded, features, tied, write_tables
from tileknn.pipeline.cells import trial
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.dataset import Dataset

pytestmark = pytest.mark.usefixtures("here")
TABLES = "--id name --features a,b,c --group g"
BOTH = ["same-group", "other-groups"]


@settings(max_examples=30)
@given(
    st.integers(1, 300),
    st.none() | st.integers(1, 150),
    st.sampled_from(BOTH),
    st.integers(1, 40),
    st.integers(1, 30),
    st.booleans(),
)
def test_the_neighbors_are_the_oracles(rows, queries, among, k, count, as_text):
    """Whole numbers match their text."""
    random, train, query = np.random.default_rng(rows), tied(rows), queries and tied(queries, seed=1)
    groups = random.integers(0, count, rows)
    own = groups if query is None else random.integers(0, count + 1, queries)
    options = {"among": among, "group": groups, "block_rows": 64, "span_rows": 70}
    if query is not None:
        options["query_group"] = own.astype(str) if as_text else own
    expected = oracle.lists(train, query, k=k, among=among, groups=(groups, own))
    assert_padded(found := tileknn.search(train, query, k=k, **options), expected)
    assert found.status.tolist() == ["ok" if len(near) else "no neighbor" for near, _ in expected]
    expected = oracle.lists(train, query, radius=1.5, among=among, groups=(groups, own))
    assert_flat(tileknn.search(train, query, radius=1.5, **options), expected)


@pytest.mark.parametrize("among", BOTH)
@pytest.mark.parametrize(
    "job", ["search train.parquet -k 12", "predict train.parquet query.parquet --label y --proba"]
)
def test_cells_change_no_byte(job, among, monkeypatch):
    write_tables()
    line = f"{job} {TABLES} --among {among}"
    cli(f"{line} -o plain.zarr")
    for kind, arranged_queries in (("boxes", True), ("centers", False)):
        force_cells(monkeypatch.setattr, kind, arranged_queries=arranged_queries, piece_bytes=2**15)
        assert summary(f"{line} -o {kind}.zarr --span-rows 200")["cells"]["count"] > 1
        assert contents(f"{kind}.zarr") == contents("plain.zarr")


def test_a_short_list_votes_with_what_it_has():
    train, query = write_tables()
    lists = oracle.lists(features(train), features(query), k=9, among="same-group", groups=(train.g, query.g))
    assert {0, 9} < {len(rows) for _, rows in lists}
    options = {"id": "name", "features": "a,b,c", "group": "g", "among": "same-group", "k": 9}
    votes = tileknn.predict(
        "train.parquet",
        "query.parquet",
        label="y",
        ties="lowest",
        neighbors="why.csv",
        report="page.html",
        **options,
    )
    means = tileknn.predict("train.parquet", "query.parquet", target="t", **options)
    for place, (_, rows) in enumerate(lists):
        counts = Counter(sorted(train.y[rows]))
        assert votes.prediction[place] == max(counts, key=counts.get, default="")
        assert means.prediction[place] == pytest.approx(train.t[rows].mean(), nan_ok=True)
        assert votes.neighbor_id[place].tolist() == [*train.name[rows], *[""] * (9 - len(rows))]
    assert votes.summary["statuses"]["no neighbor"] == sum(not len(rows) for _, rows in lists)
    why = pd.read_csv("why.csv").dropna()
    assert why.label.tolist() == train.y[oracle.flat(lists)[1]].tolist()
    assert np.allclose(why.groupby("id").weight.sum(), 1) and "no neighbor" in Path("page.html").read_text()


def test_a_search_within_groups_meets_only_their_pairs(monkeypatch):
    force_cells(monkeypatch.setattr, piece_bytes=2**20)
    groups = np.random.default_rng(0).integers(0, 50, 5000)
    found = tileknn.search(tied(5000), group=groups, among="same-group")
    assert 1 - found.summary["cells"]["skipped"] == pytest.approx((np.bincount(groups) ** 2).sum() / 5000**2)


def test_cells_are_not_made_where_whole_regions_are_of_one_group():
    points = np.random.default_rng(0).random((50_000, 2))
    dataset = Dataset("points", Layout(2, points.dtype), MemoryRows(points))
    for groups, is_tried in ((np.arange(50_000) // 100, True), ((4 * points[:, 0]).astype(int), False)):
        view = View(dataset, Metric("euclidean"), False, groups=MemoryRows(groups))
        question = Question(view, Consecutive(0, 50_000), view, 4, among="other_groups", exclude_self=True)
        assert bool(trial.try_cells(question, {"boxes": 48}, 50_000)) == is_tried


def test_each_row_is_its_own_first_neighbor_even_among_copies():
    train, _ = write_tables()
    train.loc[3, "a"] = np.nan
    options = {"id": "name", "features": "a,b,c", "bad_rows": "skip", "k": 4, "rows": "2:"}
    others, found = tileknn.search(train, **options), tileknn.search(train, include_self=True, **options)
    assert found.indices[:, 0].tolist() == [2, -1, *range(4, 500)]
    assert found.neighbor_id[:, 0].tolist() == [train.name[2], "", *train.name[4:]]
    assert np.array_equal(found.distances[:, 0], 0 * others.distances[:, 0], equal_nan=True)
    assert np.array_equal(found.indices[:, 1:], others.indices) and (others.distances[:, 0] == 0).any()
    lists = [
        (np.append(0, near), np.append(row, rows))
        for row, (near, rows) in enumerate(oracle.lists(tied(99), radius=1))
    ]
    assert_flat(tileknn.search(tied(99), radius=1, include_self=True), lists)


def test_what_is_missing_or_idle_is_named():
    _, query = write_tables()
    query.drop(columns="g").to_parquet("bare.parquet")
    for options, words in {
        "--among same-group": "with --group",
        "bare.parquet --group g --among same-group": "with --query-group",
        "--group g": "without --among",
        "query.parquet --query-group g": "without --among",
        "query.parquet --include-self": "without a QUERY",
    }.items():
        assert words in refusal(f"search train.parquet {options} --features a,b,c -o near.zarr")
