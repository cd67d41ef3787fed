"""`--column-weights`, given and learned, and its crossings with the other options."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests.commands import chunks, cli, refusal, summary
from tests.oracle import nearest
from tileknn.errors import InputError
from tileknn.pipeline.prepare import learned_weights
from tileknn.pipeline.prepare.prepared import Prepared

pytestmark = pytest.mark.usefixtures("here")

NUMBERS = ["signal", "noise", "more"]


def table(rows=400, seed=0):
    """`signal` and `shop` decide the outcomes. The other columns only get in the way."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)) * [1, 1000, 0.01], columns=NUMBERS)
    frame.insert(1, "shop", rng.choice(["north", "south", "west"], rows))
    frame["color"] = rng.choice(["red", "green", "blue", "gray"], rows)
    frame["price"] = np.sin(3 * frame.signal) + (frame.shop == "west") + rng.normal(0, 0.05, rows)
    return frame


def classes(rows=400, seed=0):
    frame = table(rows, seed)
    return frame.assign(kind=np.where(frame.pop("price") > 0.3, "dear", "cheap"))


def learned(frame, **options):
    result = tileknn.search(frame, k=1, column_weights="auto", **options)
    return result.summary["column_weights"]


def assert_same(result, expected):
    np.testing.assert_array_equal(result.distances[:], expected[0])
    np.testing.assert_array_equal(result.indices[:], expected[1])


@settings(max_examples=12)
@given(
    st.sampled_from(["euclidean", "manhattan", "chebyshev", "cosine", "ip"]),
    st.dictionaries(st.integers(1, 39), st.sampled_from([0, 1e-200, 0.1, 3, 1e100]), min_size=1),
    st.booleans(),
)
def test_given_weights_are_the_oracles_on_multiplied_rows(metric, weights, is_sparse):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(90, 2000)).astype("f4") * (rng.random((90, 2000)) < 0.005)
    rows[:, :8] = rng.integers(1, 4, (90, 8))
    factors = np.array([weights.get(column, 1.0) for column in range(2000)])
    given = scipy.sparse.csr_array(rows) if is_sparse else rows
    result = tileknn.search(given[:70], given[70:], k=4, metric=metric, column_weights=weights)
    assert_same(result, nearest(rows[:70] * factors, rows[70:] * factors, 4, metric))


def test_sparse_rows_too_wide_to_fill_take_given_weights_and_keep_them_in_a_model():
    rows = np.random.default_rng(0).integers(0, 3, (50, 6)).astype(float)
    wide = scipy.sparse.hstack([scipy.sparse.csr_array((50, 200_000)), rows], "csr")
    tileknn.fit(wide, column_weights={200_001: 4, 200_002: 0}, output="model.zarr")
    weighted = rows * [1, 4, 0, 1, 1, 1]
    result = tileknn.search("model.zarr", wide, k=3)
    assert_same(result, nearest(weighted, weighted, 3))
    with pytest.raises(InputError, match=r'column_weights="auto" needs the rows .* dense'):
        tileknn.search(wide, label=np.arange(50) % 2, column_weights="auto")


def test_weights_follow_the_scaling_and_a_category_has_one():
    frame = table(60).drop(columns=["price", "color"])
    numbers = frame[NUMBERS].to_numpy()
    scaled = (numbers - numbers.min(axis=0)) / np.ptp(numbers, axis=0)
    rows = np.hstack([scaled * [3, 0, 1], pd.get_dummies(frame.shop) * 0.5])
    result = tileknn.search(
        frame, frame, scale="minmax", column_weights={"Signal": 3, "noise": 0, "shop": 0.5}
    )
    np.testing.assert_allclose(result.distances[:], nearest(rows, rows, 5)[0], rtol=1e-14)
    assert list(result.summary["column_weights"].items()) == [("signal", 3), ("shop", 0.5), ("noise", 0)]


def test_variances_are_taken_before_the_weights_and_components_after():
    rows = np.random.default_rng(0).normal(size=(80, 4)) * [1, 2, 0.01, 3]
    found = tileknn.search(rows, min_variance=0.1, pca=2, column_weights={0: 100, 2: 1e6, 3: 0.01})
    expected = tileknn.search(rows[:, [0, 1, 3]] * [100, 1, 0.01], pca=2)
    np.testing.assert_array_equal(found.indices[:], expected.indices[:])
    with pytest.raises(InputError, match=r"no column .* a weight above 0"):
        tileknn.search(rows, min_variance=6, column_weights={3: 0})


def test_positions_are_those_of_the_source():
    rows = np.random.default_rng(0).normal(size=(40, 4))
    weighted = rows[:, 1:] * [1, 1, 9]
    assert_same(tileknn.search(rows, rows, drop=[0], column_weights={3: 9}), nearest(weighted, weighted, 5))


@pytest.mark.parametrize("radius", [0, 1.5])
def test_dedup_takes_rows_for_equal_that_differ_only_where_the_weight_is_0(radius):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 4, (60, 3)) / 2, columns=["a", "b", "c"])
    found = tileknn.dedup(frame, radius=radius, column_weights={"a": 0, "b": 2})
    expected = tileknn.dedup(frame.to_numpy() * [0, 2, 1], radius=radius)
    assert found.summary["duplicates"] == expected.summary["duplicates"] >= 44
    np.testing.assert_array_equal(found.duplicate_of[:], expected.duplicate_of[:])


def test_given_weights_need_no_fitting_so_update_and_loo_take_them():
    frame = classes(120)[[*NUMBERS, "kind"]]
    frame[:80].to_csv("first.csv", index=False)
    frame[80:].to_csv("second.csv", index=False)
    cli("import first.csv --label kind -o rows.zarr")
    search = "search rows.zarr --column-weights noise=0,more=7"
    cli(f"{search} -o near.zarr")
    cli("import second.csv --append -o rows.zarr")
    assert "other --column-weights" in refusal(
        "search rows.zarr --column-weights more=8 --update -o near.zarr"
    )
    cli(f"{search} --update -o near.zarr")
    cli(f"{search} -o fresh.zarr")
    assert chunks("near.zarr") == chunks("fresh.zarr")

    found = summary("cv rows.zarr --folds loo --column-weights noise=0,more=7")
    expected = tileknn.cross_validate(frame[NUMBERS].to_numpy() * [1, 0, 7], label=frame.kind, folds="loo")
    assert found["results"] == expected.summary["results"]
    assert "hint" not in summary("cv rows.zarr --folds loo")

    assert "--column-weights auto would have" in refusal(
        "cv rows.zarr --folds loo --scale none --column-weights auto"
    )
    auto = "search rows.zarr --scale none --column-weights auto -o auto.zarr"
    cli(auto)
    frame[:5].to_csv("third.csv", index=False)
    cli("import third.csv --append -o rows.zarr")
    assert "new rows change the fitted" in refusal(f"{auto} --update")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("singal=2", "names 'singal', which is no feature of"),
        ("singal=2", "Did you mean 'signal'?"),
        ("price=2 --target price", "Its features are signal, shop, noise, more, color."),
        ("signal=2,SIGNAL=3", "names column 'signal' twice"),
        *((bad, "one weight of at least 0") for bad in ("noise=-1", "noise", "3", "noise=nan", "a=1,a=2")),
        ("signal=0 --features signal", "no column"),
        ("noise=1e308 --scale none", "column 'noise'"),
        ("auto", "Name them with --label X or --target X"),
        ("auto --target price --metric ip", "does not apply to --metric ip"),
        *((f"noise=2 --metric {name}", f"--metric {name}, which") for name in ("hamming", "jaccard")),
        ("noise=2 --features noise,more --metric haversine", "takes coordinates as they are"),
    ],
)
def test_refusals(options, expected):
    table(40).to_csv("rows.csv", index=False)
    assert expected in refusal(f"search rows.csv -o out.zarr --column-weights {options}")
    assert not Path("out.zarr").exists()


def test_refusals_for_arrays():
    with pytest.raises(InputError, match="give their positions, from 0 to 2"):
        tileknn.search(np.eye(9, 3), column_weights={"age": 2})
    with pytest.raises(InputError, match=r"such as \{'age': 3"):
        tileknn.search(np.eye(9, 3), column_weights=[1, 2, 3])
    with pytest.raises(InputError, match="at most 4,096 columns"):
        tileknn.search(np.eye(9, 5000), label=np.arange(9), column_weights="auto")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("role", ["target", "label"])
def test_auto_finds_the_columns_that_matter(metric, role):
    frame, outcome = (table(), "price") if role == "target" else (classes(), "kind")
    weights = learned(frame, metric=metric, **{role: outcome})
    assert set(list(weights)[:2]) == {"signal", "shop"}
    assert weights["signal"] > 3 * max(weights["noise"], weights["more"], weights["color"])


def test_auto_makes_up_for_units_where_nothing_is_scaled():
    (train, test), columns = (table(), table(seed=1)), [*NUMBERS, "price"]
    train, test = (one[one.shop != "west"][columns].to_numpy() for one in (train, test))
    found = tileknn.predict(
        train[:, :3], test[:, :3], target=train[:, 3], truth=test[:, 3], column_weights="auto"
    )
    assert found.summary["scores"]["r2"] > 0.9


def test_learned_weights_give_the_same_bits_when_given_or_kept_in_a_model():
    train, test = table().assign(constant=1.0), table(50, seed=1).assign(constant=2.0)
    train.loc[::9, "noise"] = np.nan
    options = {"target": "price", "impute": "median", "features": list(train.columns.drop("price"))}
    auto = tileknn.predict(train, test, column_weights="auto", **options)
    weights = auto.summary["column_weights"]
    assert weights["constant"] == min(weights.values())
    tileknn.fit(train, column_weights="auto", output="model.zarr", **options)
    for result in (
        tileknn.predict(train, test, column_weights=weights, **options),
        tileknn.predict("model.zarr", test),
    ):
        assert_same(result, (auto.distances[:], auto.indices[:]))
        assert result.summary["column_weights"] == weights
    assert "fitted with other --column-weights" in refusal(
        "search model.zarr --column-weights noise=2 -o x.zarr"
    )


def test_only_stores_with_weights_are_closed_to_earlier_releases():
    rows = np.eye(9, 3)
    for name, weights, version in ("plain", None, 2), ("weighted", {0: 2}, 3):
        tileknn.fit(rows, column_weights=weights, output=f"{name}.zarr")
        tileknn.search(rows, column_weights=weights, output=f"{name}-near.zarr")
        for store in f"{name}.zarr", f"{name}-near.zarr":
            found = summary(f"info {store}")
            assert (found["format_version"], "column_weights" in found["settings"]) == (
                version,
                bool(weights),
            )


@pytest.mark.parametrize("outcome", ["random", "constant", "few rows", "one column"])
def test_weights_that_do_not_win_are_not_kept(outcome):
    frame = table(20 if outcome == "few rows" else 400)
    prices = {"random": np.random.default_rng(1).normal(size=len(frame)), "constant": 1.0}
    frame["price"] = prices.get(outcome, frame.price)
    options = {"target": "price", "features": ["signal"] if outcome == "one column" else None}
    options["scale"] = "standard"
    auto, plain = tileknn.search(frame, column_weights="auto", **options), tileknn.search(frame, **options)
    assert set(auto.summary["column_weights"].values()) == {1}
    assert any("every column has the weight 1" in warning for warning in auto.summary["warnings"])
    assert_same(auto, (plain.distances[:], plain.indices[:]))


def test_each_fold_learns_from_its_own_training_rows_alone():
    frame, options = table(), {"target": "price", "k": 3, "weights": "uniform", "column_weights": "auto"}
    found = tileknn.cross_validate(frame, folds=2, **options)
    is_held_out = found.fold[:] == 0
    changed = frame.assign(price=frame.price.where(~is_held_out, frame.noise))
    again = tileknn.cross_validate(changed, folds=2, **options)
    np.testing.assert_array_equal(again.fold[:], found.fold[:])
    np.testing.assert_array_equal(again.distances[:][is_held_out], found.distances[:][is_held_out])
    assert (again.distances[:][~is_held_out] != found.distances[:][~is_held_out]).any()


def test_each_metric_of_a_grid_has_its_own_weights():
    options = {"target": "price", "k": 3, "weights": "uniform", "folds": 2, "column_weights": "auto"}
    both = tileknn.cross_validate(table(), metric=["euclidean", "manhattan"], **options)
    alone = tileknn.cross_validate(table(), metric="manhattan", **options)
    assert both.summary["results"][1:] == alone.summary["results"]


def test_a_column_that_only_tells_groups_apart_wins_nothing():
    rng, groups = np.random.default_rng(0), np.arange(600) % 15
    frame = pd.DataFrame(rng.normal(size=(600, 3)), columns=NUMBERS)
    frame = frame.assign(height=rng.normal(size=15)[groups], price=rng.normal(size=15)[groups])
    assert learned(frame, target="price")["height"] > 1.5
    grouped = tileknn.fit(frame, target="price", group=groups, column_weights="auto", output="model.zarr")
    assert grouped.summary["column_weights"]["height"] < 1.1


def test_from_takes_only_a_search_with_the_same_weights():
    frame = table(200)
    frame.assign(other=frame.noise).to_csv("rows.csv", index=False)
    features = "--features signal,shop,noise,more"
    cli(f"search rows.csv rows.csv {features} --target price --column-weights auto -o near.zarr")
    cli(f"predict rows.csv rows.csv {features} --target price --column-weights auto -o direct.zarr")
    cli("predict rows.csv rows.csv --target price --from near.zarr -o voted.zarr")
    assert chunks("voted.zarr") == chunks("direct.zarr")
    assert "learned from other" in refusal(
        "predict rows.csv rows.csv --target other --from near.zarr -o x.zarr"
    )


def test_cv_names_the_option_shows_the_weights_and_saves_them():
    classes().to_csv("rows.csv", index=False)
    command = "cv rows.csv --label kind -k 5 --folds 2"
    assert "try --column-weights auto." in cli(command).stdout
    shown = cli(f"{command} --column-weights auto --save-model model.zarr --report cv.html").stdout
    assert "Column weights, heaviest first: signal=" in shown and "try --column-weights" not in shown
    assert "Which columns matter" in Path("cv.html").read_text()
    fitted = summary("fit rows.csv --label kind --column-weights auto -o fitted.zarr")
    assert summary("info model.zarr")["summary"]["column_weights"] == fitted["column_weights"]
    assert "Column weights, heaviest first: signal=" in cli("info model.zarr").stdout


def test_auto_learns_from_the_usable_rows_and_the_columns_that_stay():
    frame = table().assign(flat=np.arange(400) % 2 * 1e-3, id=np.arange(400))
    frame.loc[::7, "price"], frame.loc[3::11, "noise"] = np.nan, np.inf
    features = ["signal", "shop", "noise", "flat"]
    tileknn.import_data(
        frame, target="price", id="id", features=features, bad_rows="skip", output="rows.zarr"
    )
    tileknn.delete("rows.zarr", list(range(100, 130)))
    weights = learned("rows.zarr", min_variance=0.01, pca=3, bad_rows="skip")
    assert list(weights) == features and weights["flat"] == 0


def test_a_job_file_takes_a_table_of_weights():
    table(40).to_csv("rows.csv", index=False)
    lines = [
        'command = "search"',
        'train = "rows.csv"',
        'output = "job.zarr"',
        "column-weights = { shop = 2.5 }",
    ]
    Path("job.toml").write_text("\n".join(lines))
    cli("run job.toml")
    assert summary("search rows.csv --column-weights shop=2.5 -o job.zarr")["already_done"]


def test_the_scaling_trial_sees_given_weights():
    frame = table().query("shop != 'west'")[[*NUMBERS, "price"]]
    for weights, scale in (None, "standard"), ({"noise": 1e-6}, "none"):
        assert tileknn.predict(frame, frame, target="price", column_weights=weights).summary["scale"] == scale


def test_a_run_that_fails_later_does_not_learn_again(monkeypatch):
    table().to_csv("rows.csv", index=False)
    options = {"target": "price", "column_weights": "auto"}
    tileknn.fit("rows.csv", output="whole.zarr", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Prepared, "model_arrays", lambda self, _: self.view and _interrupt())
        tileknn.fit("rows.csv", output="resumed.zarr", **options)
    monkeypatch.setattr(learned_weights, "learn", None)
    tileknn.fit("rows.csv", output="resumed.zarr", **options)
    assert chunks("resumed.zarr") == chunks("whole.zarr")


def _interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_a_sample_of_many_rows_gives_the_same_weights_on_any_plan():
    table(60_000).to_parquet("rows.parquet", row_group_size=7000)
    table(20, seed=1).to_csv("new.csv", index=False)
    command = "predict rows.parquet new.csv --target price --column-weights auto"
    for number, plan in enumerate(
        ("--workers 1", "--workers 3 --span-rows 9000", "--cluster local --workers 2")
    ):
        assert next(iter(summary(f"{command} {plan} -o {number}.zarr")["column_weights"])) == "signal"
        assert chunks(f"{number}.zarr") == chunks("0.zarr")


def test_copies_neither_hide_the_column_that_matters_nor_make_noise_matter():
    random = np.random.default_rng(0)
    rows, noise = np.tile(random.normal(size=(400, 6)), (12, 1)), np.tile(random.normal(size=400), 12)
    learned, of_noise = (
        tileknn.fit(rows, target=target, column_weights="auto").summary["column_weights"]
        for target in (rows[:, 0] + noise / 2, noise)
    )
    assert learned.pop("0") > 3 * max(learned.values())
    assert set(of_noise.values()) == {1}
