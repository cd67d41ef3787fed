"""`--where` narrows who may be a neighbor, and `--keep neighbor.A` shows what the neighbors hold."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.commands import cli, refusal, summary
from tests.end_to_end.deaths import small_chunks
from tests.jobs.questions import assert_padded, features, tied
from tileknn.pipeline.condition import parse_condition

pytestmark = pytest.mark.usefixtures("here")
READ = {"features": "a,b,c", "id": "name", "label": "kind"}
RECENT = "year >= 2024 and lang in ['de', 'fr']"


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    table = pd.DataFrame(tied(200), columns=list("abc")).assign(
        name=[f"doc-{number}" for number in range(200)],
        kind=random.choice(list("pqr"), 200),
        year=random.integers(2020, 2027, 200),
        lang=random.choice(["de", "fr", "en", "=1+1"], 200),
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 99, 200), "D"),
        price=np.where(random.random(200) < 0.1, np.nan, random.integers(0, 30, 200) / 10),
    )
    table.to_csv("rows.csv", index=False)
    table.to_parquet("rows.parquet")
    return table


def training(source, table):
    if source in ("dataset", "model"):
        make = tileknn.import_data if source == "dataset" else tileknn.fit
        unscaled = {"scale": "none"} if source == "model" else {}
        make("rows.parquet", **READ, **unscaled, keep="year,lang,day,price", output="stored.zarr")
        return "stored.zarr", {}
    return table if source == "frame" else source, READ


@pytest.mark.parametrize("source", ["rows.csv", "rows.parquet", "frame", "dataset", "model"])
def test_any_column_of_any_source(source, table):
    train, read = training(source, table)
    for where in (RECENT, "a > 0 or not kind == 'p'", "'2024-02-01' <= day < '2024-03-01'", "price != 0.1"):
        found = tileknn.search(train, **read, where=where, k=4)
        assert_padded(found, oracle.lists(features(table), k=4, where=table.eval(where).to_numpy()))
    assert set(tileknn.search(train, **read, where="name in ['doc-1', 'doc-2']", k=1).indices.flat) == {1, 2}


@pytest.mark.parametrize("source", ["rows.csv", "dataset", "model"])
@pytest.mark.parametrize("has_cells", [False, True])
def test_a_prediction_is_that_of_the_rows_that_pass(source, has_cells, table, monkeypatch):
    if has_cells:
        force_cells(monkeypatch.setattr)
    (train, read), job = training(source, table), {"scale": "none", "weights": "distance"}
    found = tileknn.predict(train, table, **read, **job, where=RECENT)
    expected = tileknn.predict(table.query(RECENT), table, **READ, **job)
    for name in ("prediction", "confidence", "neighbor_id", "distances"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def test_transforms_stay_those_of_all_the_rows(table):
    scaled = tileknn.search(table, **READ, scale="standard", k=199)
    found = tileknn.search(table, **READ, scale="standard", k=1, where=RECENT)
    nearest = table.eval(RECENT).to_numpy()[scaled.indices].argmax(axis=1)
    np.testing.assert_array_equal(found.distances[:, 0], scaled.distances[np.arange(200), nearest])


@pytest.mark.parametrize("folds", [3, "loo"])
def test_cv_validates_every_row_on_those_that_pass(folds, table):
    found = tileknn.cross_validate(table, **READ, scale="none", folds=folds, where=RECENT)
    passes, k = table.eval(RECENT).to_numpy(), found.indices.shape[1]
    assert found.summary["scores"]["rows"] == 200
    for row, fold in enumerate(found.fold):
        others = passes & (np.arange(200) != row if folds == "loo" else found.fold != fold)
        ((_, expected),) = oracle.lists(features(table), features(table)[[row]], k=k, where=others)
        assert found.indices[row].tolist() == expected.tolist()


def test_roles_from_files_go_by_their_own_words():
    np.save("x.npy", values := tied(50))
    np.save("y.npy", labels := np.arange(50) % 5)
    found = tileknn.search("x.npy", label="y.npy", where="label == 3", keep="label,neighbor.label", k=2)
    assert_padded(found, oracle.lists(values, k=2, where=labels == 3))
    assert found.label.tolist() == labels.tolist() and (getattr(found, "neighbor.label") == 3).all()


def test_chunks_without_a_passing_row_are_not_read(table):
    with small_chunks():
        tileknn.import_data(features(table), id=np.arange(200), output="data.zarr")
    for chunk in set(range(25)) - {5, 6}:
        Path(f"data.zarr/features/c.{chunk}.0").unlink()
    found = tileknn.search("data.zarr", features(table), where="40 <= id < 56", output="near.zarr")
    assert_padded(
        found,
        oracle.lists(features(table), features(table), k=5, where=np.isin(np.arange(200), range(40, 56))),
    )


def test_a_stored_search_keeps_its_condition(table):
    line = f'rows.csv rows.csv --features a,b,c --id name --where "{RECENT}"'
    cli(f"search {line} -o near.zarr")
    cli("predict rows.csv rows.csv --from near.zarr --label kind -o voted.csv")
    cli(f"predict {line} --label kind --scale none -o fresh.csv")
    assert Path("voted.csv").read_text() == Path("fresh.csv").read_text()
    assert "--where" in refusal(
        "predict rows.csv rows.csv --from near.zarr --label kind --where a>0 -o x.csv"
    )
    assert "--overwrite" in refusal("search rows.csv rows.csv --features a,b,c --id name -o near.zarr")


def test_an_update_is_refused_if_other_rows_meet_the_condition_now():
    tileknn.import_data(values := tied(50), id=np.arange(50), output="data.zarr")
    job = {"label": "y.npy", "where": "label == 1", "output": "near.zarr", "update": True}
    np.save("y.npy", np.arange(50) % 2)
    tileknn.search("data.zarr", values, **job)
    tileknn.import_data(values[:5], id=np.arange(50, 55), output="data.zarr", append=True)
    np.save("y.npy", np.arange(1, 56) % 2)
    with pytest.raises(tileknn.InputError, match="other training rows met"):
        tileknn.search("data.zarr", values, **job)
    np.save("y.npy", labels := np.arange(55) % 2)
    expected = oracle.lists(np.r_[values, values[:5]], values, k=5, where=labels == 1)
    assert_padded(tileknn.search("data.zarr", values, **job), expected)


def test_an_update_is_refused_if_an_upsert_has_widened_what_the_condition_compares():
    table = pd.DataFrame({"key": range(30), "a": np.arange(30, dtype=np.float32) / 10})
    tileknn.import_data(table, id="key", output="data.zarr")
    cli(update := 'search data.zarr --where "a <= 1.1" -o near.zarr --update')
    tileknn.import_data(pd.DataFrame({"key": [29], "a": [2.9]}), output="data.zarr", upsert=True)
    assert "widened" in refusal(update)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("yaer > 1", "'yaer'.*year"),
        ("year > 3000", "met by 0 rows"),
        ("lang > 3", "but it holds"),
        ("lang == de", "in quotes"),
        ("year + 1 > 3", "must compare"),
        ("a# > 3", "backticks"),
        ("day > 2024-01-01", "in quotes"),
        ("__import__('os').mkdir('ran')", "must compare"),
        ("year in [open('ran', 'w')]", "must compare"),
        ("(" * 999 + "a > 0" + ")" * 999, "must compare"),
    ],
)
def test_a_bad_condition_is_refused(where, message, table):
    for train, read in (("rows.csv", READ), training("dataset", table)):
        with pytest.raises(tileknn.InputError, match=message):
            tileknn.search(train, **read, where=where)
    assert not Path("ran").exists()


def test_a_files_own_way_of_writing_numbers_and_dates():
    lines = [
        "x;price;zip;day",
        "0,5;1.200;007;02.01.2024",
        "1,5;1,5;008;01.02.2024",
        "2,5;1.300,5;9;31.01.2024",
    ]
    Path("rows.csv").write_text("\n".join(lines))
    cli("import rows.csv --features x --keep price,zip,day -o data.zarr")
    for train in ("rows.csv", "data.zarr"):
        job = {"features": "x", "radius": 9, "include_self": True, "keep": "price,zip"}
        found = tileknn.search(
            train, **job, where="price > 1000 and day < '2024-01-30'", output=f"{train}.tsv"
        )
        assert found.indices.tolist() == [0, 1, 0, 2, 0] and "007" in Path(f"{train}.tsv").read_text()
    assert "1.300,5" in Path("rows.csv.tsv").read_text()


NUMBERS = st.sampled_from([-1, 0, 1.5, 2, 2**53 + 1])
WORDS = st.sampled_from(["", "a", "b", "a and b"])
COMPARISONS = st.one_of(
    st.builds("x {} {}".format, st.sampled_from(["<", "<=", "==", "!=", ">", ">="]), NUMBERS),
    st.builds("{} < x <= {}".format, NUMBERS, NUMBERS),
    st.builds("x {} {}".format, st.sampled_from(["in", "not in"]), st.lists(NUMBERS, max_size=3)),
    st.builds("y {} {!r}".format, st.sampled_from(["==", "!="]), WORDS),
    st.builds("y in {}".format, st.lists(WORDS, max_size=3)),
)


def joined(parts):
    return st.builds("not ({})".format, parts) | st.builds(
        "({} {} {})".format, parts, st.sampled_from(["and", "or"]), parts
    )


@given(st.recursive(COMPARISONS, joined), st.lists(st.tuples(NUMBERS | st.just(np.nan), WORDS), max_size=9))
def test_a_condition_means_what_it_does_in_python(condition, rows):
    cells = {"x": [str(x) if x == x else "" for x, _ in rows], "y": [y for _, y in rows]}
    found = parse_condition(condition).holds({name: np.array(one, object) for name, one in cells.items()})
    assert found.tolist() == [eval(condition, {"x": x, "y": y}) for x, y in rows]


@pytest.mark.parametrize(
    "where",
    ["`the class` = 'é' AND NOT flag", "`The Class` <> 'b' and flag == false", 'from.x in ("C:\\n",)'],
)
def test_a_condition_as_people_type_it(where):
    table = pd.DataFrame({"x": range(4), "the class": [" e\u0301", "é", "b", "b"], "flag": [False, True] * 2})
    table = table.assign(**{"from.x": ["C:\\n", "", "", ""]})
    assert tileknn.search(table, table, features="x", where=where, k=1).indices.ravel().tolist() == [0] * 4


@pytest.mark.parametrize("source", ["rows.csv", "rows.parquet", "dataset", "model"])
@pytest.mark.parametrize(
    "question", [{"k": 3}, {"radius": 1.0}, {"k": 3, "radius": 0.5, "include_self": True}]
)
def test_a_neighbors_columns_are_those_of_a_join(source, question, table):
    (train, read), wanted = training(source, table), ["year", "lang", "price", "kind", "b"]
    job = read | question | {"keep": ["year", *(f"neighbor.{name}" for name in wanted)]}
    found = tileknn.search(train, **job, output="near.zarr")
    years = xarray.open_zarr("near.zarr")["neighbor.year"]
    assert years.dims == xarray.open_zarr("near.zarr").indices.dims
    np.testing.assert_array_equal(years, table.year.to_numpy()[found.indices])
    cli("export near.zarr -o near.parquet")
    tileknn.search(train, **job, output="near.csv", raw_text=True)
    for lines in (pd.read_parquet("near.parquet"), pd.read_csv("near.csv")):
        by_name = table.set_index("name")
        assert lines.year.tolist() == by_name.year[lines.id].tolist()
        for name in wanted:
            np.testing.assert_array_equal(lines[f"neighbor.{name}"], by_name[name][lines.neighbor])


@pytest.mark.parametrize("joins", [False, True])
def test_short_lists_and_the_table_of_neighbors(joins, table, monkeypatch):
    if joins:
        force_cells(monkeypatch.setattr)
    table[:30].assign(year=table.year[:30].replace(2020, 1900)).to_csv("new.csv", index=False)
    line = "rows.csv new.csv --features a,b,c --id name --group year --among same-group -k 40"
    line += " --keep neighbor.lang,neighbor.year"
    cli(f"search {line} -o near.csv")
    cli(f"predict {line} --label kind -o scored.csv --neighbors why.csv")
    assert "neighbor.lang" not in pd.read_csv("scored.csv")
    for lines in map(pd.read_csv, ("near.csv", "why.csv")):
        expected = table.set_index("name").reindex(lines.neighbor)
        assert lines.neighbor.isna().any()
        np.testing.assert_array_equal(lines["neighbor.year"], expected.year)
        assert (
            lines["neighbor.lang"].fillna("").tolist()
            == expected.lang.replace("=1+1", "'=1+1").fillna("").tolist()
        )
    assert "--neighbors" in refusal(f"predict {line} --label kind -o scored.csv")


def test_kept_columns_go_on_through_appends_and_fits(table):
    table[:150].to_parquet("first.parquet")
    table[150:].iloc[:, ::-1].to_csv("second.csv", index=False)
    cli("import first.parquet --features a,b,c --id name --keep lang,year -o data.zarr")
    cli("import second.csv --append -o data.zarr")
    cli("fit data.zarr -o model.zarr")
    cli("fit data.zarr --keep year -o lean.zarr")
    assert tileknn.search("model.zarr", keep="lang,a").lang.tolist() == table.lang.tolist()
    assert "lang" in refusal("search lean.zarr --where \"lang == 'de'\" -o near.csv")
    assert summary("search lean.zarr --where year>2023 --keep neighbor.year -o near.csv --dry-run")["plan"]
    assert summary("cv data.zarr --label lang -k 1 --folds 2")["scores"]["rows"] == 200
