"""`--coverage` gives the oracle's intervals and sets, and they hold the truth as often as was asked."""

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests import oracle
from tests.commands import blobs, chunks, cli, refusal, summary, write_blobs
from tests.jobs.questions import fail_once, features, write_tables
from tests.jobs.report_pages import page_of
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.prepare import calibration, prepared
from tileknn.pipeline.prepare.sample_search import SampleSearch

pytestmark = pytest.mark.usefixtures("here")
TABLES = "train.parquet", "query.parquet"


@pytest.mark.parametrize(
    ("options", "among"),
    [
        ({}, None),
        ({"k": 1}, None),
        ({"where": "z == 'on'"}, None),
        ({"group": "g"}, "other-groups"),
        ({"group": "g", "among": "other-groups"}, "other-groups"),
        ({"group": "g", "among": "same-group"}, "same-group"),
    ],
)
def test_the_answers_are_the_oracles(options, among):
    train, query = write_tables()
    options = {"features": "a,b,c", "scale": "none", "k": 4, "coverage": 0.8} | options
    where = (train.z == "on").to_numpy() | ("where" not in options)
    shared = {"k": options["k"], "where": where}
    own = oracle.lists(features(train), among=among, groups=[train.g] * 2, k=len(train), where=where)
    own = {row: found for row, found in enumerate(own) if where[row] and len(found[1])}
    asked = oracle.lists(
        features(train), features(query), among=options.get("among"), groups=[train.g, query.g], **shared
    )
    has_any = np.array([len(rows) > 0 for _, rows in asked])
    asked = [found for found in asked if len(found[1])]

    result = tileknn.predict(*TABLES, target="t", **options)
    lower, upper = oracle.intervals(own, asked, train.t.to_numpy(), 0.8, options["k"])
    np.testing.assert_allclose([result.lower[has_any], result.upper[has_any]], [lower, upper], atol=1e-9)
    assert np.isnan(result.lower[~has_any]).all()
    assert result.summary["coverage"] == {
        "asked": 0.8,
        "calibration_rows": len(own),
        "mean_width": pytest.approx(np.mean(upper - lower)),
        "reached": ((lower <= query.t[has_any]) & (query.t[has_any] <= upper)).mean(),
        "rows": has_any.sum(),
    }
    result, sets = (
        tileknn.predict(*TABLES, label="y", **options),
        oracle.class_sets(own, asked, train.y.to_numpy(), 0.8, options["k"]),
    )
    assert result.prediction_set[has_any].tolist() == list(map("|".join, sets))
    assert result.summary["coverage"]["mean_size"] == np.mean(list(map(len, sets)))
    assert result.summary["coverage"]["reached"] == np.mean(
        list(map(list.__contains__, sets, query.y[has_any]))
    )


@pytest.mark.parametrize(
    "vote", [{}, {"weights": "distance"}, {"class_weight": "balanced", "min_confidence": 0.7}]
)
@pytest.mark.parametrize("coverage", [0.5, 0.95])
def test_sets_hold_the_truth_as_often_as_asked(vote, coverage):
    (rows, labels), (queries, truth) = blobs(12_000), blobs(4000, seed=1)
    found = tileknn.predict(rows, queries, label=labels > 0, truth=truth > 0, coverage=coverage, **vote)
    held = [
        str(one).lower() in text.lower().split("|")
        for one, text in zip(truth > 0, found.prediction_set, strict=True)
    ]
    assert found.summary["coverage"]["reached"] == np.mean(held) == pytest.approx(coverage, abs=0.025)


def noisy(count, seed, rounded=0.0):
    """Rows and their targets. A share of them are rounded, and so have equals, and less noise."""
    random = np.random.default_rng(seed)
    rows, is_rounded = random.normal(size=(count, 3)), random.random(count) < rounded
    rows[is_rounded] = rows[is_rounded].round()
    return rows, rows[:, 0] + random.normal(size=count) * np.where(is_rounded, 0.1, 0.5)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("outcome", ["target", "label"])
@pytest.mark.parametrize(("copies", "of_highest"), [(2, 2), (6, 6), (1, 6), (1, 40)])
def test_copies_that_the_queries_lack_keep_the_coverage(copies, of_highest, outcome, weights):
    (rows, known), (queries, truth) = noisy(1500, 0), noisy(3000, 1)
    taken = np.repeat(np.arange(1500), np.where(known > 1.5, of_highest, copies))
    known, truth = (known, truth) if outcome == "target" else (known > 0, truth > 0)
    job = {outcome: known[taken], "truth": truth, "weights": weights, "scale": "none", "coverage": 0.9}
    reached = tileknn.predict(rows[taken], queries, **job).summary["coverage"]["reached"]
    assert reached == pytest.approx(0.9, abs=0.03)


def test_queries_with_and_without_equal_rows_each_have_their_coverage_also_from_a_model():
    (rows, targets), (queries, truth) = noisy(4000, 0, 0.6), noisy(4000, 1, 0.6)
    job = {"target": targets, "scale": "none", "coverage": 0.9}
    found = tileknn.predict(rows, queries, **job)
    held, has_equal = (found.lower <= truth) & (truth <= found.upper), found.distances[:, 0] == 0
    assert [held[has_equal].mean(), held[~has_equal].mean()] == pytest.approx([0.9, 0.9], abs=0.03)
    tileknn.fit(rows, **job, output="model.zarr")
    np.testing.assert_array_equal(tileknn.predict("model.zarr", queries).upper, found.upper)


@pytest.mark.parametrize(("count", "copies", "sampled"), [(60, 3, 8000), (12, 40, 8000), (30, 40, 300)])
def test_rows_are_scored_past_their_copies_as_the_oracle_does(count, copies, sampled, monkeypatch):
    monkeypatch.setattr(calibration, "_SAMPLED_ROWS", sampled)
    (rows, targets), (queries, _) = noisy(count, 0), noisy(20, 1)
    rows, targets = np.repeat(rows, copies, axis=0), np.repeat(targets, copies)
    own = dict(enumerate(oracle.lists(rows, k=copies + 5)))
    expected = oracle.intervals(own, oracle.lists(rows, queries, k=5), targets, 0.8, 5)
    found = tileknn.predict(rows, queries, target=targets, k=5, scale="none", coverage=0.8)
    np.testing.assert_allclose([found.lower, found.upper], expected, atol=1e-9)


def test_too_few_distinct_rows_give_their_worst_error():
    rows, targets = np.repeat([[0.0], [1], [3]], 20, axis=0), np.repeat([0.0, 1, 5], 20)
    found = tileknn.predict(rows, np.array([[1.0], [1.1]]), target=targets, scale="none", coverage=0.9)
    np.testing.assert_allclose([found.lower, found.upper], [[1, -3], [1, 5]])


def test_sets_of_very_many_classes_are_refused_only_for_queries_that_need_them():
    rows, labels = np.tile(np.arange(50.0), 6)[:, None], np.tile(np.arange(50), 6)
    model = tileknn.fit(rows, label=labels, scale="none", coverage=0.9)
    assert tileknn.predict(model, rows[:2]).prediction_set.tolist() == ["0", "1"]
    with pytest.raises(tileknn.InputError, match="list all 50 classes"):
        tileknn.predict(model, rows[:2] - 9)


def test_intervals_are_wider_where_the_neighbors_disagree():
    random = np.random.default_rng(0)
    rows = random.random((6000, 1))
    targets = random.normal(size=6000) * np.where(is_noisy := rows[:, 0] > 0.5, 10, 1)
    found = tileknn.predict(
        rows[:3000], rows[3000:], target=targets[:3000], truth=targets[3000:], coverage=0.9
    )
    widths = found.upper - found.lower
    assert widths[is_noisy[3000:]].mean() > 2 * widths[~is_noisy[3000:]].mean()
    assert found.summary["coverage"]["reached"] == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("outcome", "column"), [({"label": "y"}, "prediction_set"), ({"target": "t"}, "upper")]
)
def test_a_model_keeps_its_calibration_only_where_that_holds(outcome, column, monkeypatch):
    write_tables()
    read = {"features": "a,b,c", "scale": "none", **outcome}
    tileknn.fit("train.parquet", **read, keep="z", coverage=0.7, output="model.zarr")
    assert summary("info model.zarr")["summary"]["coverage"] == {"asked": 0.7, "calibration_rows": 500}
    calls = fail_once(monkeypatch, SampleSearch, "run", 0)
    others = [{"k": 9}, {"weights": "distance"}, {"metric": "manhattan"}, {"where": "z == 'on'"}]
    for change in [{}, {"coverage": 0.6}, *others, *[{"class_weight": "balanced"}] * ("label" in outcome)]:
        direct = tileknn.predict(*TABLES, **read, **{"coverage": 0.7} | change)
        calls.clear()
        found = tileknn.predict("model.zarr", "query.parquet", **change)
        np.testing.assert_array_equal(getattr(found, column), getattr(direct, column))
        assert bool(calls) == bool(change.keys() - {"coverage"})


def test_one_search_serves_the_typical_distances_too(monkeypatch):
    rows, labels = blobs(11_000)
    plain = tileknn.fit(rows, label=labels)
    calls = fail_once(monkeypatch, prepared, "typical_distances", 0)
    np.testing.assert_array_equal(
        tileknn.fit(rows, label=labels, coverage=0.9).typical_distance, plain.typical_distance
    )
    tileknn.predict(rows, rows[:5], label=labels, coverage=0.9, max_distance_quantile=0.9)
    assert not calls


def test_few_rows_that_meet_a_condition_are_all_used(monkeypatch):
    train, _ = write_tables()
    monkeypatch.setattr(calibration, "_SAMPLED_ROWS", 200)
    monkeypatch.setattr(calibration, "_READ_AT_ONCE", 64)
    found = tileknn.predict(*TABLES, features="a,b,c", target="t", coverage=0.9, where="y == 'p'")
    assert found.summary["coverage"]["calibration_rows"] == (train.y == "p").sum()


def test_no_plan_no_interruption_and_no_stored_search_shows(monkeypatch):
    write_tables()
    read = "train.parquet query.parquet --features a,b,c --scale none"
    line = f"predict {read} --target t --coverage 0.9"
    plain = summary(f"{line} -o plain.zarr")
    assert [one["name"] for one in summary(f"{line} --dry-run")["plan"]["stages"]] == plain["stages"][:-1]
    fail_once(monkeypatch, Predictor, "misfits", 3)
    cli(f"{line} -o other.zarr --workers 1 --block-rows 64 --span-rows 70", 130)
    assert summary(f"{line} -o other.zarr")["coverage"] == plain["coverage"]
    cli(f"search {read} -k 8 -o near.zarr")
    cli(f"{line} -k 5 --from near.zarr -o voted.zarr")
    assert chunks("other.zarr") == chunks("voted.zarr") == chunks("plain.zarr")


def test_tables_show_sets_for_withheld_rows_and_none_for_bad_ones():
    kinds = {"kind": lambda kind: np.where(kind == "y", "y|\\", kind)}
    write_blobs("train.csv", 200, **kinds)
    write_blobs("new.csv", 60, seed=1, a=lambda a: np.r_[np.nan, a[1:]], **kinds)
    options = {"label": "kind", "coverage": 0.95, "min_confidence": 0.9, "bad_rows": "skip"}
    result, page = page_of(tileknn.predict, "train.csv", "new.csv", output="out.parquet", **options)
    table = pd.read_parquet("out.parquet")
    assert table.prediction_set.isna().tolist() == [True] + [False] * 59 and table.prediction.isna().sum() > 5
    assert "x|y\\|\\\\" in result.prediction_set
    assert page.headlines["Coverage"] == f"{result.summary['coverage']['reached']:.1%}"
    assert "95% asked" in cli("predict train.csv train.csv --label kind --coverage 0.95 -o out.csv").stdout


def test_what_cannot_be_calibrated_is_refused():
    write_blobs("rows.csv", 40, b=np.zeros_like)
    line = "rows.csv --target price --drop kind -o out.zarr --coverage"
    assert "at least 99 training rows" in refusal(f"fit {line} 0.99")
    assert "from other groups, and there are 0" in refusal(f"predict rows.csv {line} 0.9 --group b")
    assert "at most 0.999" in refusal(f"fit {line} 90")
    with pytest.raises(tileknn.InputError, match="list all 50 classes"):
        tileknn.fit(blobs(200)[0], label=np.arange(200) % 50, coverage=0.9)


def test_learned_weights_narrow_the_intervals_and_keep_the_coverage():
    rows = np.random.default_rng(0).normal(size=(4000, 9))
    targets = 3 * rows[:, 0] + rows[:, 8]
    job = {"target": targets[:1000], "truth": targets[1000:], "coverage": 0.9}
    plain, weighed = (
        tileknn.predict(rows[:1000, :8], rows[1000:, :8], column_weights=weights, **job).summary["coverage"]
        for weights in (None, "auto")
    )
    assert weighed["mean_width"] < 0.9 * plain["mean_width"]
    assert weighed["reached"] == pytest.approx(0.9, abs=0.03)
