"""What the page says about real results."""

import os
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.datasets import load_iris
from sklearn.metrics import confusion_matrix

import tileknn
from tests.commands import process
from tests.jobs.report_pages import Page, page_of
from tileknn.jobs.commands.report import report
from tileknn.jobs.report import wording

pytestmark = pytest.mark.usefixtures("here")


def noise(rows, width=3, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, width))


def signs(rows):
    return np.array(["neither", "one", "both"])[(rows[:, :2] > 0).sum(axis=1)]


TRAIN, QUERY = noise(60), noise(90, seed=1)


def test_classification_shows_its_scores_and_most_confident_mistakes():
    truth = signs(QUERY)
    result, page = page_of(tileknn.predict, TRAIN, QUERY, label=signs(TRAIN), truth=truth, rows="10:90")
    truth = truth[10:]
    assert page.headlines["Accuracy"] == f"{np.mean(result.prediction == truth):.2%}"
    matrix = confusion_matrix(truth, result.prediction)
    assert [[int(cell or 0) for cell in row[1:]] for row in page.table("confusion")] == matrix.tolist()
    assert [row[:4] for row in page.table("classes")] == [
        [name, str(row.sum()), f"{right / column.sum():.1%}", f"{right / row.sum():.1%}"]
        for name, row, column, right in zip(
            np.unique(truth), matrix, matrix.T, matrix.diagonal(), strict=True
        )
    ]
    mistakes = sorted(
        np.flatnonzero(result.prediction != truth),
        key=lambda row: (-result.confidence[row], result.distances[row].mean()),
    )
    assert page.verdicts() == [
        f"row {10 + row} true {truth[row]} predicted {result.prediction[row]} "
        f"{result.confidence[row]:.0%} vote"
        for row in mistakes[:4]
    ]
    own, nearest = page.table("examples")[:2]
    neighbor = result.indices[mistakes[0], 0]
    assert own[1:] == list(map(wording.number, QUERY[10 + mistakes[0]]))
    numbers = result.distances[mistakes[0], 0], *TRAIN[neighbor]
    assert nearest == [f"row {neighbor}", signs(TRAIN)[neighbor], *map(wording.number, numbers)]
    assert "colored by true class" in page.text("scatter")


def test_without_truth_the_page_counts_predictions_and_leaves_out_unknowns():
    result, page = page_of(tileknn.predict, TRAIN, QUERY, label=signs(TRAIN), min_confidence=0.7)
    answered = result.status == "ok"
    assert {row[0]: int(row[1]) for row in page.table("predicted")} == Counter(result.prediction[answered])
    assert page.table("statuses")[0][:2] == ["unknown: split vote", str((~answered).sum())]
    assert page.verdicts()[0].endswith(f"unknown: split vote {result.confidence.min():.0%} vote")
    assert "confusion" not in page.sections


def test_regression_from_a_model_shows_errors_and_drift():
    train = pd.DataFrame(TRAIN, columns=["a", "b", "c"]).assign(y=TRAIN[:, 0])
    query = pd.DataFrame(QUERY + np.array([0, 9, 0]), columns=["a", "b", "c"]).assign(y=QUERY[:, 0])
    result, page = page_of(tileknn.predict, tileknn.fit(train, target="y"), query)
    errors = result.prediction - query.y
    assert float(page.headlines["RMSE"]) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert page.verdicts()[0].startswith(f"row {errors.abs().argmax()} ")
    assert {"True", "Predicted"} <= set(page.plot_words("regression"))
    assert "Training rows" in page.plot_words("distances")
    assert "1 column moved" in page.text("drift")
    assert page.table("drift")[0][0] == "b"
    assert result.summary["warnings"][0] in page.text("warnings")


def test_search_shows_the_farthest_rows_by_their_ids():
    rows = np.vstack([TRAIN, [[50, 0, 0]]])
    result, page = page_of(tileknn.search, rows, id=[f"item-{row}" for row in range(len(rows))], k=2)
    assert page.verdicts()[0] == "item-60"
    assert [row[0] for row in page.table("examples")[1:3]] == result.neighbor_id[60].tolist()


def test_cross_validation_has_a_panel_for_each_space_and_marks_the_best():
    iris = load_iris()
    result, page = page_of(tileknn.cross_validate, iris.data, label=iris.target, k=[1, 9, 41], folds=2)
    best, words = result.summary["best"], page.plot_words("grid")
    assert {"euclidean, unscaled", "uniform weights", "distance weights", f"best: k = {best['k']}"} <= set(
        words
    )
    ranking = page.table("grid")
    assert ranking[0][1:6] == [
        str(best["k"]),
        best["metric"],
        best["weights"],
        best["scale"],
        f"{best['mean']:.2%}",
    ]
    assert len(ranking) == len(result.summary["results"])


def test_the_lowest_error_ranks_first_and_a_holdout_shows_its_standard_error():
    result, page = page_of(
        tileknn.cross_validate, QUERY, target=QUERY[:, 0], k=3, holdout=0.3, scale=["none", "minmax"]
    )
    errors = [float(row[5]) for row in page.table("grid")]
    assert errors == sorted(errors)
    assert page.table("grid")[0][6] == f"± {result.summary['best']['standard_error']:.4g}"
    assert {"euclidean, unscaled", "euclidean, minmax scaling"} <= set(page.plot_words("grid"))


COLOR = np.random.default_rng(2).integers(0, 256, (4, 5, 7, 3), np.uint8)
COLOR[:, 0, 0], COLOR[:, 0, 1] = 0, 255


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (COLOR, COLOR),
        (np.moveaxis(COLOR, 3, 1).astype(np.float32) / 255 - 0.5, COLOR),
        (np.concatenate([COLOR, COLOR[..., :1]], axis=3), COLOR),
        (COLOR[:, None, :, :, 0].astype(np.uint16) * 257, COLOR[..., [0, 0, 0]]),
    ],
    ids=["channels last", "channels first", "with opacity", "gray"],
)
def test_images_are_shown_as_they_are(images, expected):
    result, page = page_of(tileknn.search, images, images[2:3], k=3)
    np.testing.assert_array_equal(page.pictures(), expected[[2, *result.indices[0]]])


def test_large_images_become_thumbnails():
    images = np.zeros((2, 100, 200), np.uint8)
    images[:, :50, 100:] = 9
    picture = page_of(tileknn.search, images, k=1)[1].pictures()[0]
    assert picture.shape == (32, 64, 3)
    assert picture[:16, 32:].min() == 255
    assert picture.sum() == 255 * 16 * 32 * 3


BLANK = np.full((3, 3), np.nan)
CLASSIFIED = {"confusion", "classes", "examples", "distances", "scatter"}


@pytest.mark.parametrize(
    ("train", "query", "options", "sections"),
    [
        (TRAIN, QUERY[:0], {"label": signs(TRAIN)}, set()),
        (TRAIN[:1, :1], TRAIN[:1, :1], {"label": [True], "truth": [True], "k": 1}, CLASSIFIED),
        (
            TRAIN,
            BLANK,
            {"label": signs(TRAIN), "truth": ["one"] * 3, "bad_rows": "skip"},
            {"gates", "statuses"},
        ),
        (
            np.ones((5, 4)),
            np.ones((3, 4)),
            {"target": [7.0] * 5, "truth": [7.0] * 3, "metric": "cosine"},
            {"regression", "examples", "distances", "scatter"},
        ),
        (
            TRAIN * 1e300,
            np.vstack([BLANK, QUERY * 1e300]),
            {"target": np.sign(TRAIN[:, 0]) * 1.7e308, "k": 1, "metric": "chebyshev", "bad_rows": "skip"},
            {"predicted", "examples", "distances", "scatter", "statuses"},
        ),
        (
            TRAIN[:, :2],
            QUERY[:, :2] + 99,
            {"label": signs(TRAIN), "truth": signs(QUERY), "max_distance_quantile": 0.9},
            {"gates", "examples", "distances", "scatter", "statuses"},
        ),
    ],
    ids=["no rows", "one of everything", "all bad", "all equal", "huge numbers", "all unknown"],
)
def test_odd_results_get_the_panels_that_they_can_fill(train, query, options, sections):
    page = page_of(tileknn.predict, train, query, **options)[1]
    assert set(page.sections) - {"warnings", "settings"} == sections
    assert not {"nan", "inf", "None", "nan%"} & set(page.text().split())


def test_the_page_is_the_same_under_any_style_and_leaves_the_style_alone():
    np.save("train.npy", TRAIN)
    first = page_of(tileknn.search, Path("train.npy").resolve(), output="result.zarr")[1]
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black", "svg.fonttype": "path"}):
        before = matplotlib.rcParams.copy()
        report("result.zarr", "again.html", overwrite=False)
        assert dict.__eq__(matplotlib.rcParams, before)
    assert Path("again.html").read_text("utf-8") == first.source
    assert "train.npy" in first.text()
    assert os.getcwd() not in first.source


def test_without_its_inputs_or_a_home_the_page_says_what_is_missing():
    tileknn.predict(TRAIN, QUERY, label=signs(TRAIN), truth=signs(QUERY), output="result.zarr")
    Path("home").write_text("A file, so that no folder can be made in it.")
    errors = process("report result.zarr -o page.html", env={"HOME": os.path.abspath("home")})[1]
    assert "matplotlib" not in errors.lower()
    page = Page(Path("page.html").read_text("utf-8"))
    assert set(page.sections) == {"confusion", "classes", "examples", "distances", "settings"}
    assert "their rows are not shown" in page.text()


def test_rounding_never_claims_all_or_none():
    shares = 0, 1e-7, 0.5, 1 - 1e-7, 1
    assert list(map(wording.percent, shares)) == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]


def test_only_numbers_within_the_list_take_a_class_name():
    names = [wording.class_name(label, ["cat", "dog"]) for label in (1, "0", 1.0, 2, -1, "01", "١")]
    assert names == ["dog", "cat", "dog", "2", "-1", "01", "١"]


def test_headlines_count_the_drifted_columns_and_the_pairs():
    model = tileknn.fit(TRAIN, target=TRAIN[:, 0])
    for shift, drift in ((0, "None"), (9, "3 columns")):
        assert page_of(tileknn.predict, model, QUERY + shift)[1].headlines["Drift"] == drift
    result, page = page_of(tileknn.search, TRAIN, QUERY, radius=0.5)
    assert page.headlines["Pairs"] == f"{len(result.indices):,}"


def test_sparse_rows_show_the_columns_that_they_hold():
    rows = csr_matrix(np.hstack([np.zeros((60, 20)), TRAIN]))
    assert "column 20" in page_of(tileknn.search, rows, k=2)[1].text("examples")
