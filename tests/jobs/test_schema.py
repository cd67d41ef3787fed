"""A table's columns are declared, certain or asked about, alike in every format."""

import json
import logging
import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.feather
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests.commands import cli, refusal, summary

pytestmark = pytest.mark.usefixtures("here")
ROWS = 60
FORMS = ["csv", "jsonl", "parquet", "xlsx"]
ROW, Y = np.arange(ROWS), np.resize(["elm", "oak", "oak", "fir", "elm"], ROWS)
SHUFFLED = np.random.default_rng(0).permutation(ROWS)


def table(rows=ROWS, **columns):
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"a": random.normal(size=ROWS).round(3), "b": random.normal(size=ROWS).round(3)})
    return frame.assign(**columns, y=Y)[:rows]


def saved(frame, form="csv", name="t"):
    path = f"{name}.{form}"
    if form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{'excel' if form == 'xlsx' else form}")(path, index=False)
    return path


def uses(line):
    return {one["name"]: one["use"] for one in summary(f"{line} -o o.zarr --dry-run")["schema"]}


def followed(line):
    """The command with the options that its refusal ends in, in place of any of the same names."""
    advice = re.search(r"with (--.*?)(, and take out.*| and no --categorical)?\.$", refusal(line))[1]
    options = dict(zip(words := shlex.split(advice), words[1:], strict=False))
    given = shlex.split(line)
    kept = [
        word
        for before, word in zip(["", *given], given, strict=False)
        if not {before, word} & set(words[::2])
    ]
    return shlex.join([*kept, *(word for flag in words[::2] for word in (flag, options[flag]))])


COLUMNS = {
    "customer_id": (SHUFFLED + 500, "left out"),
    "order id": ([f"o{row // 2}" for row in SHUFFLED], "left out"),
    "id_verified": (SHUFFLED % 2, "number"),
    "has_id": (SHUFFLED % 2 > 0, "number"),
    "id_score": (SHUFFLED, "number"),
    "store_id": (SHUFFLED % 4, "category"),
    "No.": (ROW + 1, "left out"),
    "row_number": (ROW + 7000, "left out"),
    "rownames": (3 * SHUFFLED + 1, "left out"),
    "index": (SHUFFLED, "left out"),
    "price_index": (SHUFFLED, "number"),
    "idx": (SHUFFLED / 7, "number"),
    "row": (SHUFFLED % 30, "number"),
    "remark": ([f"said {row}" for row in SHUFFLED], "left out"),
    "margin": (["a note", "another", *[None] * (ROWS - 2)], "left out"),
    "day": ([f"202401{row % 9 + 10}T000000" for row in SHUFFLED], "left out"),
    "month": (np.array(["Jan-2024", "Feb-2024"])[SHUFFLED % 2], "left out"),
    "zip": (np.array(["01111", "22222", "30333"])[SHUFFLED % 3], "category"),
    "hour": (np.array(["01", "02", "13"])[SHUFFLED % 3], "number"),
    "size": (np.array(["38", "M", "L"])[SHUFFLED % 3], "category"),
    "code": (pd.Series(Y).map({"elm": 2, "oak": 7, "fir": 4}), "left out"),
    "latin": (pd.Series(Y).map({"elm": "ulmus", "oak": "quercus"}), "left out"),
    "is_oak": (Y == "oak", "number"),
}


@pytest.mark.parametrize("form", FORMS)
def test_what_is_certain(form):
    path = saved(table(**{name: values for name, (values, _) in COLUMNS.items()}), form)
    expected = {name: use for name, (_, use) in COLUMNS.items()}
    assert uses(f"fit {path} --label y") == expected | {"a": "number", "b": "number", "y": "label"}


@pytest.mark.parametrize(("rows", "use"), [(9, "number"), (10, "left out")])
def test_patterns_count_from_ten_rows_on(rows, use):
    found = uses(f"search {saved(table(rows, no=ROW + 1, code=COLUMNS['code'][0]))} --label y")
    assert (found["no"], found["code"]) == (use, use)


def test_a_copy_of_the_target_is_left_out_and_a_cause_is_not():
    price = SHUFFLED % 6 * 12.25
    frame = table(
        price=price, again=price.astype("f4"), rooms=price / 12.25, word=[f"w{one}" for one in price]
    )
    found = uses(f"fit {saved(frame.drop(columns='y'), 'parquet')} --target price")
    assert [found[name] for name in ("again", "rooms", "word")] == ["left out", "number", "left out"]


@pytest.mark.parametrize("library", [pd.DataFrame, polars.from_pandas])
@pytest.mark.parametrize("role", ["label", "target", "id", "group"])
def test_a_series_of_the_frame_is_its_column(library, role):
    frame = library(table(8, x=SHUFFLED % 3))  # Too few rows for a copy to be certain.
    found = tileknn.import_data(frame, **{role: frame["x"]})
    assert found.summary["features"] == tileknn.import_data(frame, **{role: "x"}).summary["features"]
    assert "x" in tileknn.import_data(frame, **{role: frame["x"] + 1}).summary["features"]["numbers"]


@pytest.mark.parametrize("form", ["frame", "parquet", "arrow"])
def test_a_typed_categorical_is_a_category(form):
    frame = pd.DataFrame({"shop": pd.Categorical([10, 11, 90] * 2), "x": [0.0] * 3 + [5.0] * 3})
    pyarrow.feather.write_feather(pa.table(frame), "t.arrow")
    source = {"frame": frame, "arrow": "t.arrow"}.get(form, saved(frame, "parquet"))
    assert tileknn.search(source, k=2).indices[0].tolist() == [1, 2]


DOUBTS = {
    "age": (ROW, "number"),
    "child, ren": (np.array(["0", "1", "2", "3+"])[SHUFFLED % 4], "category"),
    "income": ([f"{row * 900}" if row % 9 < 4 else "unknown" for row in SHUFFLED], None),
    "it's $5": ([f"${row}" for row in SHUFFLED], None),
    "signup_date": (SHUFFLED + 45000, None),
    "empty": ([None] * ROWS, None),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("names", [*([name] for name in DOUBTS), list(DOUBTS), list(DOUBTS)[1:]], ids=str)
def test_one_command_settles_all_doubts_and_loses_no_option(form, names):
    columns = {name.replace("$", ""): DOUBTS[name] for name in names}  # shlex is no shell.
    frame = table(noise=SHUFFLED, plan=SHUFFLED % 3, **{name: one[0] for name, one in columns.items()})
    line = f"fit {saved(frame, form)} --label y --drop noise --categorical plan -o m.zarr"
    assert all(repr(name) in refusal(line) for name in columns)
    found = summary(followed(line))["features"]
    for kind, always in (("number", ["a", "b"]), ("category", ["plan"])):
        expected = always + [name for name, (_, use) in columns.items() if use == kind]
        assert found["numbers" if kind == "number" else "categories"] == expected


def test_a_nameless_column_is_an_index_only_in_front():
    table().to_csv("t.csv")
    assert uses("search t.csv --label y")["0"] == "left out"
    Path("t.csv").write_text(Path(saved(table(c=SHUFFLED))).read_text().replace(",c,", ",,"))
    assert summary(followed("search t.csv --label y -o o.zarr"))["features"]["numbers"] == ["a", "b"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y%m%dT000000", "%d.%m.%Y", "%b %d, %Y", None])
def test_a_date_that_is_named_is_a_number_of_days(form, spelling):
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(SHUFFLED**2, "D"))
    if spelling is None and form == "jsonl":
        spelling = "%Y-%m-%dT%H:%M:%S.000"
    path = saved(table(day=days.dt.strftime(spelling) if spelling else days), form)
    tileknn.fit(path, features="day", k=1, output="m.zarr")
    found = tileknn.search("m.zarr", pd.DataFrame({"day": ["2024-01-07", "7 January 2024"]}), report="r.html")
    assert found.distances.ravel().tolist() == [2, 2] and "2024-01-05" in Path("r.html").read_text()
    for cell in ("45000", "01/07/2024"):
        Path("q.csv").write_text(f"day,x\n{cell},1\n")
        assert f"line 2, column 'day' ('{cell}'): not a date" in refusal("search m.zarr q.csv -o o.csv")


def test_dates_that_could_be_read_two_ways_are_asked_about():
    line = f"search {saved(table(day=[f'0{row % 9 + 1}/02/2024' for row in SHUFFLED]))} -o o.csv"
    assert "'01/02/2024', which must be written as" in refusal(f"{line} --features a,day")


@pytest.mark.parametrize("day", ["01.13.2024", "45.01.02", "01-Feb-55", "2024-01-01 10:00+99:00"])
def test_a_date_in_another_order_or_an_unclear_century_is_asked_about(day):
    line = f"search {saved(table(day=['01.02.2024', '03.02.2024', day] * (ROWS // 3)))} -o o.csv"
    assert f"'{day}', which must be written as" in refusal(f"{line} --features a,day")


def test_a_year_of_two_digits_does_not_depend_on_the_current_year():
    short = pd.DataFrame({"day": ["01-Feb-69", "01-Feb-75", "31.12.99", "31.01.00", "1 Feb 49"]})
    full = pd.DataFrame({"day": ["1969-02-01", "1975-02-01", "1999-12-31", "2000-01-31", "2049-02-01"]})
    assert not tileknn.search(full, short, features="day", k=1).distances.any()


def test_a_query_with_dates_where_training_has_numbers_names_the_training_column():
    saved(table(joined="2024-01-01"), name="q")
    line = f"predict {saved(table(joined=SHUFFLED + 45000))} q.csv --label y -o o.csv"
    assert summary(followed(line))["features"]["numbers"] == ["a", "b"]


def test_the_columns_that_a_query_lacks_are_named_for_dropping():
    saved(table(), name="q")
    line = f"predict {saved(table(note='checked', c=SHUFFLED))} q.csv --label y --drop c -o o.csv"
    assert summary(followed(line))["features"]["count"] == 2


def advised(line):
    """The command of its own that a refusal ends in."""
    return refusal(line).rpartition(" tileknn ")[2].removesuffix(".")


def test_naming_the_features_loses_no_category_and_no_group():
    columns = {"age": ROW + 20, "store_id": SHUFFLED % 4, "customer_id": SHUFFLED // 2}
    done = summary(followed(f"cv {saved(table(**columns))} --label y -k 1"))
    assert done["features"]["numbers"] == ["a", "b", "age"] and done["features"]["categories"] == ["store_id"]
    assert "--group customer_id" in followed("cv t.csv --label y")
    assert "--group" not in followed("search t.csv --label y -o o.csv")


def test_a_declared_category_can_be_dropped_as_advised():
    saved(table(size=ROW % 2, shop=ROW % 3, c=SHUFFLED))
    saved(table(size=ROW % 2), name="q")
    line = "predict t.csv q.csv --label y --drop c -o o.csv --categorical"
    assert summary(followed(f"{line} size,shop"))["features"]["categories"] == ["size"]
    assert refusal(f"{line} shop").endswith("with --drop c,shop and no --categorical.")


def test_a_store_is_rid_of_a_column_as_advised():
    saved(table(shop=ROW % 3, c=SHUFFLED))
    saved(table(), name="q")
    options = "t.csv --label y --drop c --categorical shop"
    cli(f"import {options} -o 'my data.zarr'")
    assert summary(followed("predict 'my data.zarr' q.csv -o a.csv"))["features"]["count"] == 2
    cli(advised("import q.csv --append -o 'my data.zarr'"))
    assert summary("import q.csv --append -o NEW.zarr")["rows"] == 2 * ROWS
    cli(f"fit {options} -k 3 -o model.zarr")
    cli(advised("predict model.zarr q.csv -o b.csv") + " --overwrite")
    cli("predict NEW.zarr q.csv -o b.csv")
    cli("predict t.csv q.csv --label y --features a,b -k 3 --scale standard -o c.csv")
    assert Path("b.csv").read_text() == Path("c.csv").read_text()


@pytest.mark.parametrize("option", ["--features a,b,day", "--time day"])
def test_a_column_that_the_import_left_out_is_brought_back_as_advised(option):
    days = pd.date_range("2024-01-01", periods=ROWS).astype(str)
    cli(f"import {saved(table(day=days, c=SHUFFLED))} --label y --drop c -o d.zarr")
    line = f"cv d.zarr -k 1 {option}"
    cli(advised(line))
    assert summary(line)["features"]["count"] == 2 + option.startswith("--features")


def test_advice_to_import_again_spares_a_model():
    cli(f"fit {saved(table(customer_id=SHUFFLED // 2))} --label y -o m.zarr")
    cli(advised("cv m.zarr"))
    assert [summary(f"info {name}.zarr")["kind"] for name in ("m", "NEW")] == ["model", "dataset"]
    cli("cv NEW.zarr -k 1")


def test_advice_in_python_runs_too():
    model = tileknn.fit(table(c=SHUFFLED), label="y")
    with pytest.raises(tileknn.InputError, match=re.escape('tileknn.fit(model, drop=["c"])')):
        tileknn.predict(model, table())
    assert tileknn.predict(tileknn.fit(model, drop=["c"]), table()).summary["features"]["count"] == 2
    cli(f"import {saved(table(customer_id=SHUFFLED // 2))} --label y -o d.zarr")
    with pytest.raises(tileknn.InputError, match=r"t.csv --label y --group customer_id -o \S+ --overwrite$"):
        tileknn.cross_validate("d.zarr")


def test_cv_warns_of_an_id_with_few_values():
    line = f"cv {saved(table(patient_id=SHUFFLED % 12))} --label y -k 1"
    assert any("--group patient_id" in one for one in summary(line)["warnings"])
    for option in ("--group", "--categorical"):
        assert not any("patient_id" in one for one in summary(f"{line} {option} patient_id")["warnings"])


def test_training_rows_that_are_only_a_header_get_the_blame():
    saved(table(day="2024-01-01"), name="q")
    assert "t.csv has no usable rows" in refusal(f"search {saved(table(0, day=''))} q.csv -o o.csv")


def test_a_report_lists_the_keys():
    cli(f"dedup {saved(table(remark=[f'said {row}' for row in ROW]))} -o o.csv --report o.html")
    assert "<dt>keys</dt><dd>remark</dd>" in Path("o.html").read_text()


def nearest_value(train, query, form="csv", **options):
    """For each of the query's values, the training value that it matches; None where there is none."""
    frames = (pd.DataFrame({"v": values, "x": 0.5}) for values in (train, query))
    found = tileknn.search(*map(saved, frames, ("csv", form), "tq"), categorical="v", k=1, **options)
    return [
        None if far else train[at] for at, far in zip(found.indices[:, 0], found.distances[:, 0], strict=True)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_a_categorys_values_are_compared_as_labels_are(form):
    assert nearest_value(["1.1", "1.10", "007", "7"], ["1.10", "1.1", "7", "007"], form) == [
        "1.10",
        "1.1",
        "7",
        "007",
    ]
    assert nearest_value(["", "NA", "EU"], ["NA", ""], form, na_is_text=True) == ["NA", ""]
    assert nearest_value(["plus", "Oslo", "OSLO"], ["PLUS ", "oslo", "OSLO"], form) == ["plus", None, "OSLO"]
    assert nearest_value(["1.0", "01111", "NA"], [1, 1111, None, 2], form) == ["1.0", "01111", "NA", None]


def test_an_array_or_a_dataset_as_the_query_is_matched_too():
    train = saved(pd.DataFrame({"v": ["1.0", "2.50", "PLUS"], "x": 0.5}))
    query = tileknn.import_data(pd.DataFrame({"v": ["plus", "2.5", "one"], "x": 0.5}))
    for rows, expected in ((np.array([[2.5, 0.5], [1, 0.5]]), [1, 0]), (query, [2, 1])):
        found = tileknn.search(train, rows, categorical="v", k=1)
        assert found.indices[:2, 0].tolist() == expected and not found.distances[:2].any()


def test_only_a_store_that_needs_it_has_format_version_3():
    for columns, version in (({}, 2), ({"c": np.array(["p", "q"])[SHUFFLED % 2]}, 3)):
        cli(f"import {saved(table(**columns))} --label y -o d.zarr --overwrite")
        assert summary("info d.zarr --verify")["format_version"] == version


CELLS = {
    "customer_id": st.sampled_from(["c1", "c2", "c3"]),
    "big_id": st.sampled_from([2**60, 2**60 + 1]),
    "post": st.sampled_from([7, 2**60, 2**60 + 1]),
    "day": st.sampled_from(["2024-01-01", "2024-01-02", None]),
    "amount": st.sampled_from([0.0, 1e-20, 2e-20, 5.0, None]),
    "mixed": st.sampled_from(["1", "2", "3+"]),
}


@settings(max_examples=25)
@given(st.lists(st.fixed_dictionaries(CELLS), min_size=1, max_size=14), st.sampled_from(["csv", "parquet"]))
def test_dedup_at_radius_0_is_pandas_duplicated(rows, form):
    frame = pd.DataFrame([*rows, *rows[::2]]).assign(
        text=lambda frame: [f"t{n % len(rows)}" for n in frame.index]
    )
    for columns in (list(frame), list(CELLS)[1:]):
        found = tileknn.dedup(saved(frame[columns], form))
        assert found.keep.tolist() == (~frame.duplicated(columns)).tolist()


@pytest.mark.parametrize("name", ["word", "word_id"])
def test_dedup_compares_typed_text_just_as_it_is(name):
    words = ["x", "x ", "true", "True", "1", "NA", None, "", "\u00e9", "e\u0301"]
    frame = pd.DataFrame({name: words + [f"w{n}" for n in range(20 * (name != "word"))], "amount": 1.5})
    Path("parts").mkdir()
    for part in "ab":
        saved(frame, "parquet", name=f"parts/{part}")
    for source in (pd.concat([frame, frame], ignore_index=True), "parts"):
        assert tileknn.dedup(source).keep.tolist() == [True] * len(frame) + [False] * len(frame)


@pytest.mark.parametrize("form", ["csv", "nameless", "parquet"])
def test_dedup_tells_apart_texts_that_share_52_bits_of_a_hash(form):
    twins = ["doc 4263943155534449", "doc 288987546808221"]
    assert len({xxhash.xxh3_64_intdigest(text.encode()) >> 12 for text in twins}) == 1
    Path("parts").mkdir()
    for part, twin in enumerate(twins):
        frame = pd.DataFrame({"text": [twin] + [f"doc {n}" for n in range(30)], "amount": 1.5})
        if form == "nameless":
            frame.to_csv(f"parts/{part}.csv", index=False, header=False)
        else:
            saved(frame, form, name=f"parts/{part}")
    found = tileknn.dedup("parts", output="o.zarr")
    assert found.keep.tolist() == [True] * 32 + [False] * 30
    features = found.summary["features"]
    assert (features["count"], len(features["keys"]), len(features["numbers"])) == (2, 1, 1)


def test_dedup_takes_no_rows_for_equal_that_differ_in_a_late_key():
    rows = [{"v": [row, 1.5]} for row in range(300)] + [{"v": [0, 1.5], "late": 5}]
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "'late'" in refusal("dedup t.jsonl -o o.csv")
    assert summary("dedup t.jsonl --features v -o o.csv")["duplicates"] == 1


@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_an_empty_row_shifts_no_position(form):
    whole = table(12)[["a", "b"]]
    gapped = whole.drop(index=[3, 7]).reindex(range(13))
    train, query = saved(whole), saved(gapped, form, name="q")
    assert "line 5" in refusal(f"search {train} {query} -k 1 -o o.csv")
    found = tileknn.search(train, query, k=1, bad_rows="skip")
    assert found.indices[:, 0].tolist() == [0, 1, 2, -1, 4, 5, 6, -1, 8, 9, 10, 11]
    assert tileknn.dedup(query).keep.tolist() == (~gapped[:12].duplicated()).tolist()


def test_dedup_leaves_out_nothing_but_a_row_index():
    frame = table(no=ROW + 1).assign(a=ROW % 2, b=1.5, y="x")
    frame.to_csv("t.csv")
    assert summary("dedup t.csv -o a.csv")["duplicates"] == 0
    assert summary("dedup t.csv --id no -o b.csv --report b.html")["duplicates"] == ROWS - 2
    cli("import t.csv -o t.zarr")
    for number, line in enumerate(["t.csv --radius 0.1", "t.csv --metric cosine", "t.zarr"]):
        assert summary(followed(f"dedup {line} -o {number}.csv"))["duplicates"] == ROWS - 2
    for day in "12":
        Path(f"days/day={day}").mkdir(parents=True)
        saved(table(), name=f"days/day={day}/part")
    assert [
        summary(f"dedup days {drop} -o d{len(drop)}.csv")["duplicates"] for drop in ("", "--drop day")
    ] == [0, ROWS]


def test_beside_one_vector_only_equal_rows_need_the_ids():
    path = saved(pd.DataFrame({"doc_id": ["a", "b"], "v": [[1.0, 2], [1.0, 2]]}), "parquet")
    assert summary(f"dedup {path} --radius 0.1 -o a.csv")["duplicates"] == 1
    assert '--features "v"' in refusal(f"dedup {path} -o b.csv")


def test_a_radius_that_looks_like_a_similarity_is_named():
    found = tileknn.dedup(np.eye(4) + 1, metric="cosine", radius=0.95)
    assert "use radius=0.05" in found.summary["warnings"][0]


def panel(**more):
    random = np.random.default_rng(0)
    person = np.arange(600) // 10
    values = random.normal(size=(60, 3))[person] + random.normal(size=(600, 3)) / 50
    frame = pd.DataFrame(values, columns=list("abc")).assign(y=random.choice(["p", "q"], 60)[person])
    return frame.assign(customer_id=[f"c{one}" for one in person], **more)


@pytest.mark.parametrize("options", ["", "--id customer_id", "--id customer_id --folds loo --scale none"])
def test_rows_that_share_an_id_stay_in_one_fold(options):
    line = f"cv {saved(panel())} --label y -k 1 --weights uniform"
    found = summary(f"{line} {options}")
    grouped = summary(f"{line} {options.replace('--id', '--group') or '--group customer_id'}")
    assert found["results"] == grouped["results"] and found["best"]["mean"] < 0.7
    assert any("kept in one fold" in warning for warning in found["warnings"])


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize("options", ["--features a,b,c", "--drop a,b,c", "--features v"])
def test_shared_ids_are_followed_beside_named_features_and_vectors(form, options):
    frame = panel(row_id=np.arange(600))
    path = saved(frame.assign(v=frame[list("abc")].to_numpy().tolist()), form)
    line = f"cv {path} --label y -k 1 --weights uniform --scale none {options}"
    found = summary(line)
    assert (
        found["results"] == summary(f"{line} --group customer_id")["results"] and found["best"]["mean"] < 0.7
    )
    cli(f"import {path} --label y {options} -o t.zarr")
    cli(refusal("cv t.zarr").partition(": tileknn ")[2])
    assert summary("cv t.zarr -k 1")["best"]["mean"] < 0.7
    assert summary(f"predict t.zarr {path} -k 1 -o o.csv")["scores"]["accuracy"] == 1


def test_shared_ids_that_cannot_be_followed_are_asked_about():
    cli(f"import {saved(panel())} --label y -o t.zarr")
    message = refusal("cv t.zarr")
    assert summary(f"cv t.zarr {re.search('use (--drop customer_id)', message)[1]}")["best"]["mean"] == 1
    cli(message.partition(": tileknn ")[2])
    assert summary("cv t.zarr")["best"]["mean"] < 0.7
    assert "--group customer_id" in refusal(f"cv {saved(panel(item_id=np.arange(600) % 70))} --label y")


def test_rows_without_an_id_share_none():
    frame = panel().assign(customer_id=[None] * 599 + ["c"])
    line = f"cv {saved(frame)} --label y -k 1"
    assert summary(f"{line} --id customer_id")["results"] == summary(f"{line} --drop customer_id")["results"]


def plots(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({name: random.integers(0, 10**5, rows) for name in ("plot", "next_plot")})
    frame["rooms"] = random.integers(1, 9, rows)
    return frame.assign(price=100 * frame.rooms + random.integers(0, 10, rows))


def test_the_scale_is_tried_on_a_table_and_chosen_alike_on_any_plan(caplog):
    train, query = plots(9000, 0).sort_values("price"), saved(plots(50, 1), name="q")
    with caplog.at_level(logging.WARNING, "tileknn"):
        found = tileknn.predict(train.assign(no=range(9000)), query, target="price").summary
    assert found["scale"] == "standard" and found["scores"]["r2"] > 0.9
    unscaled, scaled = re.search(
        r"is (\S+) with none and (\S+) with standard", found["scale_reason"]
    ).groups()
    assert float(scaled) < float(unscaled)
    assert 'Chose scale="standard"' in caplog.text and "Left out: no (a row counter)" in caplog.text
    cli(f"import {saved(train)} --target price -o t.zarr")
    for source in ("t.csv --memory 480MB --workers 1", saved(train, "parquet"), "t.zarr"):
        done = summary(f"fit {source} --target price -o m.zarr --overwrite")
        assert done["scale_reason"] == found["scale_reason"]
    assert summary("info m.zarr")["settings"]["scale"] == "standard"
    assert summary("fit t.zarr --scale standard -o m.zarr --target price")["already_done"]


def test_the_scale_is_chosen_for_a_repeated_table_as_for_a_clean_one():
    clean, repeated = (tileknn.fit(pd.concat([plots(300, 0)] * times), target="price") for times in (1, 6))
    assert repeated.summary["scale"] == "standard"
    assert repeated.summary["scale_reason"] == clean.summary["scale_reason"]


def test_the_default_stays_unless_the_other_is_clearly_better():
    assert summary(f"fit {saved(table())} --label y -o a.zarr")["scale"] == "none"
    assert "too few" in summary(f"fit {saved(plots(15, 0))} --target price -o b.zarr")["scale_reason"]
    frame = plots(300, 0)
    rows, target = frame.drop(columns="price"), frame.price.to_numpy()
    for found in (
        tileknn.fit(rows.to_numpy(), target=target),
        tileknn.fit(frame, target="price", scale="none"),
    ):
        assert "scale" not in found.summary and found.store.settings["scale"] == "none"
    assert tileknn.KNeighborsRegressor().fit(rows[:250], target[:250]).score(rows[250:], target[250:]) < 0.5


@pytest.mark.parametrize("command", ["fit", "cv"])
def test_a_scaling_that_has_lost_is_not_advised(command):
    frame = plots(300, 0).assign(price=lambda frame: frame["plot"] / 7, side=np.resize(["n", "s"], 300))
    line = f"{command} {saved(frame)} --target price --drop next_plot -k 3 -o o.zarr"
    found = summary(line + " --scale none,standard" * (command == "cv"))
    (warning,) = (one for one in found["warnings"] if "dominates" in one)
    assert "--column-weights auto" in warning and "--scale standard" not in warning
    assert found.get("best", found)["scale"] == "none"


def test_a_search_names_the_columns_that_have_no_say():
    frame = plots(100, 0).drop(columns="price").assign(third=lambda frame: frame["plot"][::-1].to_numpy())
    (warning,) = tileknn.search(frame).summary["warnings"]
    assert "column 'rooms' has no say" in warning


@pytest.mark.parametrize(("factor", "code"), [(100, 3), (10, 3), (0.1, 3), (3, 0)])
def test_an_inbox_holds_a_file_whose_unit_has_changed(factor, code):
    cli(f"fit {saved(plots(300, 0))} --target price -o m.zarr")
    Path("in").mkdir()
    batch = plots(200, 1)
    saved(batch.assign(rooms=batch.rooms * factor), name="in/new")
    job = 'command = "predict"\ntrain = "m.zarr"\nquery = "in/*.csv"\noutput = "out/{stem}.csv"\n'
    Path("job.toml").write_text(job)
    for _ in range(2):
        assert summary("run job.toml", code)["held"] == bool(code)
    assert Path("out/new.csv").exists() != bool(code)
    Path("job.toml").write_text(f"{job}max_drift = 1000\n")
    assert summary("run job.toml")["held"] == 0 and Path("out/new.csv").exists()


def test_floats_beside_bytes_of_another_range_are_named():
    floats = np.random.default_rng(0).normal(size=(50, 16)) / 4
    quantized = (floats * 100).astype(np.int8)
    for train, query in ((quantized, floats), (floats, quantized)):
        assert "seems to be quantized" in tileknn.search(train, query).summary["warnings"][0]
    assert not tileknn.search(quantized, floats * 100).summary["warnings"]
    tileknn.import_data(quantized, output="d.zarr")
    with pytest.raises(tileknn.InputError, match="Nothing was appended"):
        tileknn.import_data(floats, output="d.zarr", append=True)
    assert summary("info d.zarr")["rows"] == 50


@pytest.mark.parametrize("output", [None, "o.zarr", "o.csv"])
def test_no_answer_is_not_false(output):
    found = tileknn.predict(
        [[0.0], [9]], [[0.0], [np.nan]], label=[False, True], k=1, bad_rows="skip", output=output
    )
    assert found.prediction.tolist() == [False, None]


@pytest.mark.parametrize("spelling", ["({})", "tensor([{}], dtype=torch.float16)", "array([{}])", "bare"])
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_vectors_as_other_programs_print_them(spelling, form):
    rows = np.random.default_rng(0).normal(size=(24, 4)).round(3)
    items = [", ".join(map(str, row)) for row in rows]
    cells = [one.replace(",", "") if spelling == "bare" else spelling.format(one) for one in items]
    path = saved(pd.DataFrame({"words": SHUFFLED[:24], "embedding": cells}), form)
    assert '--features "embedding"' in refusal(f"search {path} -o o.csv")
    assert np.array_equal(
        tileknn.search(path, features="embedding").distances, tileknn.search(rows).distances
    )


def test_x_and_y_are_longitude_and_latitude():
    places = saved(pd.DataFrame({"x": [24.9, 24.902], "y": [60.2, 60.2]}))
    line = f"search {places} --metric haversine -k 1 -o o.csv"
    cli(f"{line} {re.search('--features y,x', refusal(line))[0]}")
    assert pd.read_csv("o.csv").distance[0] == pytest.approx(0.1105, abs=1e-4)


def test_the_only_sheet_with_the_columns_is_read_with_the_mark_of_its_text():
    book = openpyxl.Workbook()
    book.active.append(["About this book"])
    sheet = book.create_sheet("My data")
    for row in [["a", "b", "y"], *([str(a).replace(".", ","), b, y] for a, b, y in table().to_numpy())]:
        sheet.append(row)
    book.save("t.xlsx")
    expected = tileknn.predict(table(), query := saved(table(5), name="q"), label="y").distances
    for decimal in (None, "comma"):
        assert np.array_equal(
            tileknn.predict("t.xlsx", query, label="y", decimal=decimal).distances, expected
        )
    assert (
        summary(f"search {re.search('as in (.*)[.]$', refusal('search t.xlsx -o o.csv'))[1]} -o o.csv")[
            "rows"
        ]
        == ROWS
    )


def test_a_header_may_lack_the_name_of_a_first_column_of_words():
    Path("t.csv").write_text("a,b\n" + table(20)[["y", "a", "b"]].to_csv(index=False, header=False))
    found = summary("cv t.csv --label 0")
    assert (found["rows"], found["features"]["numbers"]) == (20, ["a", "b"])


@pytest.mark.parametrize("rows", range(12, 40, 3))
def test_a_larger_k_is_advised_only_as_far_as_it_can_go(rows):
    frame = table(rows).assign(y=np.where(ROW[:rows] % 4, "p", "q"))
    line = f"cv {saved(frame)} --label y --folds 3 --weights uniform --scale none"
    for advice in re.findall(r"Try (-k [\d,]+)", json.dumps(summary(f"{line} -k 1,7")["warnings"])):
        assert summary(f"{line} {advice}")["rows"] == rows


def test_an_output_that_took_other_columns_is_not_done(monkeypatch):
    line = f"search {saved(table(no=ROW + 1))} --label y -o o.csv"
    with monkeypatch.context() as patch:
        patch.setattr("tileknn.storage.readers.columns.verdicts.LEAST_ROWS", 100)
        assert "no" in summary(line)["features"]["numbers"]
    assert "--overwrite" in refusal(line)
    assert "no" in summary(f"{line} --overwrite")["features"]["left_out"] and summary(line)["already_done"]
