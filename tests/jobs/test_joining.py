"""Results that join: columns copied with --keep, and the table of --neighbors."""

from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray

import tileknn
from tests.commands import blobs, chunks, cli, names, refusal, summary, write_blobs, write_table

PREDICT = "predict train.csv query.csv --label kind -k 3"
TYPED = {
    "small": pa.array([1, -2, 3], pa.int8()),
    "huge": pa.array([2**62 + 1, None, 0]),
    "value": pa.array([0.1, None, -1e30], pa.float32()),
    "flag": pa.array([True, False, True]),
    "maybe": pa.array([True, None, False]),
    "digits": pa.array(["1", "2", None]),
    "a/b: ü": pa.array(["=1+1", "x,\ny", "NA"]),
    "day": pa.array([date(2020, 2, 29), None, date(1900, 1, 1)]),
    "moment": pa.array([datetime(2021, 6, 1, 1, 2, 3, 4, UTC)] * 3, pa.timestamp("ns", "Europe/Oslo")),
    "money": pa.array([Decimal("1.50"), None, Decimal("-0.01")]),
}


def as_text(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.mark.parametrize("command", ["search", "predict"])
def test_kept_columns_have_their_types_and_bad_rows_have_them_too(here, command):
    write_table("train.csv", a=[0.5, 1.5, 7.5], kind="xxy")
    pq.write_table(pa.table({"a": [0.25, None, 8.0], **TYPED}), "query.parquet")
    options = {"label": "kind", "k": 1, "keep": list(TYPED), "bad_rows": "skip"}
    for output in ("out.parquet", "out.zarr", "out.csv"):
        getattr(tileknn, command)("train.csv", "query.parquet", **options, output=output)
    assert pq.read_table("out.parquet", columns=list(TYPED)).equals(pa.table(TYPED))
    assert as_text("out.csv")["a/b: ü"].tolist() == ["'=1+1", "x,\ny", "NA"]
    stored = xarray.open_zarr("out.zarr")
    assert [stored[name].dtype for name in ("small", "kept_value", "flag")] == ["int8", "float32", "bool"]
    for suffix in ("parquet", "csv"):
        cli(f"export out.zarr -o again.{suffix}")
        assert Path(f"again.{suffix}").read_bytes() == Path(f"out.{suffix}").read_bytes()


def test_text_is_copied_as_typed_and_numbers_in_it_are_numbers(here):
    kept = {"zip": ["007", "1", "2"], "n": ["1", "NA", "-3"], "cost": ["1.50", "", "2"], "Status": "abc"}
    write_table("train.csv", a=[0.5, 1.5, 7.5], cost=[900, 0, 0], kind="xxy")
    write_table("query.csv", a=[0.25, 3.5, 8.5], **kept)
    line = "search train.csv query.csv --label kind -k 2 --keep zip,n,cost,status --drop cost"
    done = summary(f"{line} -o out.csv --report page.html")
    assert done["features"]["numbers"] == ["a"]
    assert any("'Status' is called 'kept_Status'" in warning for warning in done["warnings"])
    assert as_text("out.csv").iloc[::2, 4:].to_numpy().T.tolist() == list(map(list, kept.values()))
    cli(f"{line} -o out.parquet --rows 1:")
    assert pq.read_table("out.parquet").take([0, 2]).select([4, 5, 6]).to_pydict() == {
        "zip": ["1", "2"],
        "n": [None, -3],
        "cost": [None, 2.0],
    }
    cli(f"{line} -o out.zarr")
    assert xarray.open_zarr("out.zarr").zip.values.tolist() == kept["zip"]
    assert (
        "inputs have gone" not in cli("report out.zarr -o again.html").stdout + Path("again.html").read_text()
    )
    assert "no column 'nope' for --keep" in refusal(f"{PREDICT} --keep cost,nope -o nope.csv")
    assert "output with columns" in refusal(f"{line} -o out.npz")


def test_keeping_a_column_changes_no_feature(here):
    write_blobs("train.csv", 60)
    write_blobs("query.csv", 9, seed=1)
    query, options = (
        pd.read_csv("query.csv", float_precision="round_trip"),
        {"label": "kind", "keep": "price,kind"},
    )
    model, dataset = (make("train.csv", label="kind") for make in (tileknn.fit, tileknn.import_data))
    every, fewer = (tileknn.predict("train.csv", query, label="kind", drop=drop) for drop in (None, "price"))
    cases = [("train.csv", {}, every), (dataset, {}, every), (model, {}, every)]
    for train, more, expected in [*cases, ("train.csv", {"drop": "price"}, fewer)]:
        result = tileknn.predict(train, "query.csv", **options, **more)
        assert np.array_equal(result.distances, expected.distances) and "scores" in result.summary
        assert np.array_equal(result.price, query.price) and np.array_equal(result.kind, query.kind)


def test_cv_and_a_self_search_keep_columns_of_the_training_rows(here):
    write_blobs("train.csv", 60)
    cli("import train.csv --label kind -o rows.zarr")
    for train in ("train.csv", "rows.zarr"):
        cli(f"cv {train} --label kind -k 3 --keep price,kind -o cv.csv --save-model model.zarr --overwrite")
        assert as_text("cv.csv")[["price", "kind"]].equals(as_text("train.csv")[["price", "kind"]])
        assert summary("info model.zarr")["feature_names"] == ["a", "b", "price"]
    rows = np.arange(12).reshape(4, 3) ** 2
    result = tileknn.search(rows, keep=0, k=1)
    assert np.array_equal(result.kept_0, rows[:, 0])
    assert np.array_equal(result.distances, tileknn.search(rows, k=1).distances)
    spare = tileknn.search(rows[:, 1:], rows, keep=0, k=1)  # The query has it beside the features.
    assert np.array_equal(spare.kept_0, rows[:, 0]) and not spare.distances.any()


@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax"])
@pytest.mark.parametrize("role", ["label", "target"])
def test_the_neighbors_add_up_to_the_prediction(here, role, weights):
    rows, labels = blobs(80)
    y, queries = labels if role == "label" else rows[:, 0], np.vstack([rows[:1], rows[1:20] + 0.1])
    options = {role: y, "id": np.arange(80) + 500, "k": 4, "weights": weights}
    options |= {"class_weight": "balanced", "proba": True} if role == "label" else {}
    result = tileknn.predict(rows, queries, **options, neighbors="why.parquet")
    table = pd.read_parquet("why.parquet")
    assert list(table) == ["id", "rank", "neighbor", "distance", "weight", role]
    assert np.array_equal(table.neighbor, result.indices.ravel() + 500)
    assert np.array_equal(table.distance, result.distances.ravel())
    assert np.array_equal(table[role], y[result.indices.ravel()])
    if role == "label":
        shares = table.pivot_table("weight", "id", "label", "sum", fill_value=0)
        assert shares.to_numpy() == pytest.approx(result.proba)
    else:
        assert (table.weight * table.target).groupby(table.id).sum().to_numpy() == pytest.approx(
            result.prediction
        )


def test_the_neighbors_are_committed_like_an_output(here):
    write_blobs("train.csv", 60, kind=lambda kinds: ["=" + kind for kind in kinds])
    write_table("query.csv", a=[0.5, "", 2.5], b=[0.5, 1, 2], price=[10, 11, 12])
    line = f"{PREDICT} --bad-rows skip -o out.zarr"
    cli(line)
    before, done = chunks("out.zarr"), summary(f"{line} --neighbors why.csv")
    assert done["neighbors"] == "why.csv" and "why.csv, 6 cells" in done["warnings"][-1]
    table, content = as_text("why.csv"), Path("why.csv").read_bytes()
    assert table.iloc[3].tolist() == ["1", "", "", "", "", "", "empty cell"] and table.label[0][:2] == "'="
    assert summary(f"{line} --neighbors why.csv")["already_done"]
    Path("why.csv").unlink()
    cli(f"{line} --neighbors why.csv --block-rows 1 --span-rows 7")
    assert Path("why.csv").read_bytes() == content and chunks("out.zarr") == before
    other = f"{PREDICT} --bad-rows skip --weights distance -o other.csv --neighbors"
    assert "why.csv exists" in refusal(f"{other} why.csv")
    assert "overwrite or alter" in refusal(f"{other} query.csv --overwrite")
    assert "overwrite or alter" in refusal(f"{other} other.csv")
    assert "use -k" in refusal(f"{other} 5")
    assert ".parquet" in refusal(f"{other} why.zarr")
    assert summary("info why.csv")["kind"] == "neighbors"


def test_in_an_inbox_the_neighbors_go_with_their_output(here):
    write_blobs("train.csv", 60)
    write_blobs("inbox/good.csv", 20, seed=1)
    write_blobs("inbox/odd.csv", 20, seed=2, kind=lambda kinds: ["w"] * 20)
    job = 'train = "train.csv"\nlabel = "kind"\nquery = "inbox/*.csv"\nmin_accuracy = 0.2\nkeep = ["price"]\n'
    job += 'output = "scored/{stem}.csv"\nneighbors = "scored/%s.why.csv"\n'
    Path("job.toml").write_text(job % "all")
    assert "neighbors file needs it too" in refusal("run job.toml")
    Path("job.toml").write_text(job % "{stem}")

    def files(folder):
        return [name for name in names(folder) if name.endswith(".csv")]

    cli("run job.toml", 3)
    assert files("scored") == ["good.csv", "good.why.csv"] and files("scored/_held") == [
        "odd.csv",
        "odd.why.csv",
    ]
    assert as_text("scored/good.csv").price.equals(as_text("inbox/good.csv").price)
    content = Path("scored/good.why.csv").read_bytes()
    Path("scored/good.why.csv").unlink()
    cli("run job.toml --accept odd.csv")
    assert Path("scored/good.why.csv").read_bytes() == content
    assert len(as_text("scored/odd.why.csv")) == 100 and files("scored/_held") == []
    Path("scored/odd.why.csv").unlink()
    cli("run job.toml")
    assert len(as_text("scored/odd.why.csv")) == 100
