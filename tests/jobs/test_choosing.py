"""Choosing honestly: the area under the ROC curve, the baseline, folds by time, and a fold for each group."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, PredefinedSplit, TimeSeriesSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tileknn
from tests.commands import blobs, chunks, cli, refusal, summary, write_table
from tileknn.pipeline.answer import Answering
from tileknn.pipeline.validate import fold_scores, folds, roc_auc
from tileknn.pipeline.validate.time_cuts import cut_times, time_keys
from tileknn.storage.rows import MemoryRows

PEER_SCORINGS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced_accuracy",
    "macro_f1": "f1_macro",
    "rmse": "neg_root_mean_squared_error",
    "mae": "neg_mean_absolute_error",
    "r2": "r2",
}


def peer_area(labels, shares):
    return roc_auc_score(labels, shares[:, 1] if shares.shape[1] == 2 else shares, multi_class="ovr")


@pytest.mark.parametrize("classes", [2, 4])
def test_roc_auc_equals_scikit_learns_on_each_fold(classes):
    rows, labels = blobs(300, 2, classes)
    result = tileknn.cross_validate(rows, label=labels, k=[1, 4, 9], scoring="roc_auc", folds=3)
    scoring, split = "roc_auc" if classes == 2 else "roc_auc_ovr", PredefinedSplit(result.fold)
    for row in result.summary["results"]:
        peer = KNeighborsClassifier(row["k"], weights=row["weights"])
        assert row["folds"] == pytest.approx(cross_val_score(peer, rows, labels, cv=split, scoring=scoring))
    assert result.summary["baseline"] == 0.5


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax"])
def test_roc_auc_with_ties_and_in_many_batches(monkeypatch, classes, weights):
    rows, labels = blobs(400, 2, classes)
    rows[5] = np.nan
    options = {"k": 6, "weights": weights, "class_weight": "balanced", "holdout": 0.5, "bad_rows": "skip"}
    options |= {"label": labels, "scoring": "roc_auc", "proba": True}
    whole = tileknn.cross_validate(rows.round(1), **options)
    inside = whole.fold == 0
    best = whole.summary["best"]
    assert best["mean"] == pytest.approx(peer_area(labels[inside], whole.proba[inside]), rel=1e-12)
    parts = [inside & (np.arange(400) % 5 == part) for part in range(5)]
    areas = [peer_area(labels[part], whole.proba[part]) for part in parts]
    assert best["standard_error"] == pytest.approx(np.std(areas, ddof=1) / 5**0.5)
    monkeypatch.setattr(roc_auc, "_BATCH_ROWS", 64)
    monkeypatch.setattr(fold_scores, "result_chunk_rows", lambda *_: 32)
    assert tileknn.cross_validate(rows.round(1), **options, block_rows=1).summary["best"] == best


@pytest.mark.parametrize("scoring", PEER_SCORINGS)
def test_the_baseline_is_a_dummy_fitted_to_the_training_rows(scoring):
    rows, labels = blobs(120)
    regress, sign = scoring in ("rmse", "mae", "r2"), -1 if scoring in ("rmse", "mae") else 1
    y, role, dummy = (
        (rows[:, 0], "target", DummyRegressor()) if regress else (labels, "label", DummyClassifier())
    )
    result = tileknn.cross_validate(rows, k=3, scoring=scoring, group=np.arange(120) // 9, **{role: y})
    expected = cross_val_score(
        dummy, rows, y, cv=PredefinedSplit(result.fold), scoring=PEER_SCORINGS[scoring]
    )
    assert result.summary["baseline"] == pytest.approx(sign * expected.mean())
    train = np.where(np.arange(90)[:, None] < 30, np.nan, rows[:90])
    found = tileknn.predict(train, rows[90:], truth=y[90:], bad_rows="skip", **{role: y[:90]}).summary
    expected = get_scorer(PEER_SCORINGS[scoring])(dummy.fit(rows[30:90], y[30:90]), rows[90:], y[90:])
    assert found["baseline_scores"][scoring] == pytest.approx(sign * expected)


def test_the_headline_says_when_the_best_is_the_baseline(here, caplog):
    noise = np.random.default_rng(0).normal(size=(2, 400))
    write_table("rare.csv", a=noise[0], b=noise[1], kind=np.where(np.arange(400) % 20, "no", "yes"))
    shown = cli("cv rare.csv --label kind -k 21,31 --report page.html").stdout
    said = "no better than the baseline of always answering the commonest class, and never finds the class"
    assert "Baseline: 0.9500" in shown and said in shown
    page = Path("page.html").read_text()
    assert said in caplog.text and page.count(said) == 1
    assert page.index(said) < page.index("baseline 95.00%")
    rows, labels = blobs(100)
    assert "shortfall" not in tileknn.cross_validate(rows, label=labels, k=5).summary


def test_copies_of_training_rows_are_counted_and_the_baseline_is_shown(here, caplog):
    write_table("train.csv", a=[1.5, 2.5, 7.5], kind="xxy")
    write_table("query.csv", a=[1.5, 2.0, 7.5, 2.5], kind=["x", "x", "y", ""])
    done = cli("predict train.csv query.csv --label kind -k 1 -o out.csv --report page.html")
    assert "2 of the 3 scored rows are identical to a training row" in caplog.text
    assert "Baseline (always the commonest class): 66.67%" in done.stdout
    assert "baseline 66.67%" in Path("page.html").read_text()


def test_folds_by_time_equal_a_time_series_split():
    rows, _ = blobs(125)
    times = np.random.default_rng(1).permutation(125) - 60
    rows, order = rows + times[:, None] / 20, np.argsort(times)
    y = rows.sum(axis=1)
    result = tileknn.cross_validate(rows, target=y, time=times, k=[1, 4], scale="standard", folds=4)
    split = [(order[train], order[test]) for train, test in TimeSeriesSplit(4).split(rows)]

    def peer(model):
        return -cross_val_score(model, rows, y, cv=split, scoring=PEER_SCORINGS["rmse"])

    for row in result.summary["results"]:
        model = make_pipeline(StandardScaler(), KNeighborsRegressor(row["k"], weights=row["weights"]))
        assert row["folds"] == pytest.approx(peer(model))
    assert result.summary["baseline"] == pytest.approx(peer(DummyRegressor()).mean())
    assert result.fold[order].tolist() == np.repeat([-1, 0, 1, 2, 3], 25).tolist()
    assert np.array_equal(np.isnan(result.prediction), result.fold < 0)


def test_class_shares_come_from_the_earlier_rows():
    rows, labels = blobs(120, classes=2)
    labels[60:] |= np.arange(60) % 4 > 0
    options = {"k": 7, "weights": "uniform", "class_weight": "balanced", "proba": True}
    result = tileknn.cross_validate(rows, label=labels, time=np.arange(120), folds=2, **options)
    for start in (40, 80):
        alone = tileknn.predict(rows[:start], rows[start : start + 40], label=labels[:start], **options)
        assert np.array_equal(result.proba[start : start + 40], alone.proba)


@given(
    st.lists(
        st.sampled_from([-1e300, -2.5, -0.0, 0.0, 1e-300, 1.0, 1 + 2**-52, 7.0]), min_size=1, max_size=30
    ),
    st.integers(1, 5),
)
def test_cuts_fill_every_fold_if_enough_times_differ(times, count):
    keys = time_keys(np.array(times))
    assert np.array_equal(np.argsort(keys, kind="stable"), np.argsort(times, kind="stable"))
    places = [len(times) * fold // (count + 1) for fold in range(1, count + 1)]
    cuts, wanted = cut_times(MemoryRows(keys), places), np.sort(keys)[places]
    assert (cuts is None) == (len(set(times)) <= count)
    if cuts is not None:
        assert len(set(np.searchsorted(cuts, keys, "right"))) == count + 1
    if len({keys.min(), *wanted}) > count:
        assert np.array_equal(cuts, wanted)


def dated(rows=60):
    values, labels = blobs(rows, 2)
    days = pd.Timestamp("1969-12-20") + pd.to_timedelta(np.random.default_rng(2).integers(0, 25, rows), "D")
    return pd.DataFrame({"a": values[:, 0], "b": values[:, 1], "day": days, "kind": labels})


def test_times_in_every_form_give_the_same_folds(here):
    table, options = dated(), {"label": "kind", "k": 3, "folds": 3}
    first = tileknn.cross_validate(table, time="day", **options, output="first.zarr")
    assert first.summary["features"]["numbers"] == ["a", "b"]
    spans = table.day.groupby(first.fold).agg(["min", "max"])
    assert list(spans.index) == [-1, 0, 1, 2] and (spans["max"].values[:-1] < spans["min"].values[1:]).all()
    plain, numbers = table.drop(columns="day"), (table.day - table.day.min()).dt.days / 4
    zoned = [
        day.tz_localize("UTC").tz_convert(["Asia/Tokyo", "EST"][at % 2]) for at, day in enumerate(table.day)
    ]
    table.to_csv("dates.csv", index=False)
    table.assign(day=[day.isoformat() for day in zoned]).to_csv("zoned.csv", index=False)
    table.assign(day=numbers).to_csv("commas.csv", index=False, sep=";", decimal=",")
    table.assign(day=table.day.dt.date).to_parquet("dates.parquet")
    np.save("days.npy", table.day.to_numpy())
    table[:25].to_parquet("early.parquet")
    table[25:].to_csv("late.csv", index=False)
    cli("import early.parquet --label kind --time day -o rows.zarr")
    cli("import late.csv -o rows.zarr --append")
    forms = [(name, "day") for name in ("dates.csv", "zoned.csv", "commas.csv", "dates.parquet")]
    forms += [(plain, "days.npy"), (plain, "dates.csv/day"), (plain, numbers), ("rows.zarr", None)]
    for source, time in forms:
        assert np.array_equal(tileknn.cross_validate(source, time=time, **options).fold, first.fold), time
    tileknn.cross_validate(table, time="day", **options, output="cut.zarr", block_rows=1, span_rows=7)
    assert chunks("first.zarr") == chunks("cut.zarr")


def test_a_holdout_by_time_is_the_last_share_and_the_model_has_all_rows(here):
    table = dated().assign(day=np.arange(60)[::-1] * 3)
    table.to_csv("rows.csv", index=False)
    cli("cv rows.csv --label kind --time day --holdout 0.25 -o cv.csv --save-model model.zarr")
    assert pd.read_csv("cv.csv").fold.tolist() == [0] * 15 + [-1] * 45
    assert summary("info model.zarr")["rows"] == 60
    table.assign(day="soon").to_csv("odd.csv", index=False)
    table.drop(columns="day").to_csv("timeless.csv", index=False)
    for query in ("odd", "timeless"):
        assert summary(f"predict model.zarr {query}.csv -o {query}.zarr")["unanswered"] == 0


def test_a_time_that_is_none_is_a_bad_row(here):
    table = dated().astype({"day": str})
    table.loc[7, "day"] = "03/04/1970"
    table.to_csv("rows.csv", index=False)
    assert "line 9, column 'day' ('03/04/1970'): not a number or" in refusal(
        "cv rows.csv --label kind --time day"
    )
    assert 7 not in tileknn.cross_validate("rows.csv", label="kind", time="day", bad_rows="skip").indices
    table.loc[7, "day"] = "0"
    table.to_csv("rows.csv", index=False)
    assert "row 7 (counting from 0): --time has a number" in refusal("cv rows.csv --label kind --time day")


def test_groups_are_left_out_one_at_a_time(here, monkeypatch):
    monkeypatch.setattr(folds, "_BUNDLES", 16)  # So that some share a bundle, as a few of 1,000 do.
    rows, labels = blobs(70)
    groups = np.arange(70) % 14
    dataset = tileknn.import_data(rows, label=labels, group=groups, output="rows.zarr")
    expected = cross_val_score(KNeighborsClassifier(1), rows, labels, groups=groups, cv=LeaveOneGroupOut())
    for count in ("loo", 14):
        result = tileknn.cross_validate(dataset, k=1, folds=count)
        assert len(set(zip(groups, result.fold, strict=True))) == 14 == len(set(result.fold))
        assert sorted(result.summary["best"]["folds"]) == pytest.approx(sorted(expected))
    assert "too few groups" in refusal("cv rows.zarr --folds 15")


def test_the_out_of_fold_errors_have_the_same_bits_in_blocks_of_any_size(monkeypatch):
    random = np.random.default_rng(0)
    rows, target = random.standard_normal((1000, 3)), random.lognormal(0, 3, 1000)
    rows[5] = np.nan

    def scores(chunks):
        monkeypatch.setattr(Answering, "block_rows", property(lambda stage: chunks * stage.sink.chunk_rows))
        return tileknn.cross_validate(rows, target=target, k=3, bad_rows="skip").summary["scores"]

    first, *others = map(scores, (1, 3, 7, 16))
    assert first["rows"] == 999
    assert others == [first] * 3
