"""A prediction's ROC AUC and curves are scikit-learn's, and balanced shares come with a warning."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

import tileknn
from tests.commands import blobs, cli, write_blobs
from tests.jobs.report_pages import page_of
from tileknn.jobs.report.curves import at_thresholds
from tileknn.pipeline.validate import roc_auc

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(("classes", "true_classes"), [(2, 2), (4, 4), (2, 3), (4, 3)])
@pytest.mark.parametrize("more", [{}, {"weights": "distance", "min_confidence": 0.6, "rows": "70:"}])
def test_the_area_is_that_of_the_scored_rows(classes, true_classes, more, monkeypatch):
    monkeypatch.setattr(roc_auc, "_BATCH_ROWS", 100)
    (rows, labels), (queries, truth) = blobs(300, 2, classes), blobs(400, 2, true_classes, seed=1)
    found = tileknn.predict(rows, queries, label=labels, truth=truth, proba=True, **more)
    shares, truth = np.pad(found.proba[found.correct >= 0], [(0, 0), (0, 1)]), found.truth[found.correct >= 0]
    expected = np.mean([roc_auc_score(truth == one, shares[:, one]) for one in range(true_classes)])
    assert found.summary["scores"]["roc_auc"] == pytest.approx(expected, abs=1e-12)


def test_there_is_no_area_without_shares_or_with_one_true_class():
    rows, labels = blobs(60)
    assert "roc_auc" not in tileknn.predict(rows, rows, label=labels, truth=labels).summary["scores"]
    found, page = page_of(tileknn.predict, rows, rows, label=labels, truth=0 * labels, proba=True)
    assert "roc_auc" not in found.summary["scores"] and "curves" not in page.sections
    assert "scores" not in tileknn.predict(rows, rows[:0], label=labels, truth=labels[:0], proba=True).summary


def test_the_curves_have_a_point_for_each_threshold():
    random = np.random.default_rng(0)
    shares = random.integers(0, 8, 200) / 7
    found, false = at_thresholds(shares, is_true := random.random(200) < shares)
    expected = roc_curve(is_true, shares, drop_intermediate=False)
    np.testing.assert_allclose([false / false[-1], found / found[-1]], np.array(expected[:2])[:, 1:])


def test_the_report_draws_the_rarer_of_two_classes():
    for seed, name in enumerate(("train.csv", "new.csv")):
        write_blobs(name, 200, seed, kind=lambda kind: np.where(kind == "x", "fraud", "usual"))
    found, page = page_of(tileknn.predict, "train.csv", "new.csv", label="kind", proba=True)
    assert page.headlines["ROC AUC"] == f"{found.summary['scores']['roc_auc']:.4f}"
    assert "fraud" in page.text("curves") and "usual" not in page.text("curves")
    assert {"ROC", "Precision and recall", "Calibration"} <= set(page.plot_words("curves"))


@pytest.mark.parametrize("line", ["predict rows.csv rows.csv", "cv rows.csv -k 3 --scoring macro_f1"])
def test_balanced_shares_come_with_a_warning(line):
    write_blobs("rows.csv", 60)
    assert "no probabilities" in cli(f"{line} --label kind --class-weight balanced -o out.csv --json").output
    assert "probabilities" not in cli(f"{line} --label kind -o plain.csv --json").output
