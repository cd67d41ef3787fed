"""Whether a table's column is a number, a category, or no feature."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import cli, process, refusal, summary, write_table
from tests.jobs.customers import close, customers, found_by, reference
from tileknn.storage.readers.columns import survey
from tileknn.storage.readers.columns.names import is_named_like_id

pytestmark = pytest.mark.usefixtures("here")


def test_an_imported_query_keeps_what_only_its_own_rows_make_look_like_free_text():
    towns = [f"town {number}" for number in range(30)]
    train, queries = customers(300, 0, towns), customers(30, 1).assign(city=towns)
    imported = tileknn.import_data(queries, output="q.zarr", impute="median", categorical="plan")
    assert imported.summary["features"]["left_out"]["city"] == "free text"
    found = tileknn.search(train, "q.zarr", label="churn", impute="median")
    close(found.distances, reference(train, queries))


def test_words_in_an_imported_query_are_never_taken_for_numbers():
    tileknn.import_data(pd.DataFrame({"x": ["low", "high"]}), output="q.zarr")
    with pytest.raises(tileknn.InputError, match="column 'x': not a number"):
        tileknn.search(pd.DataFrame({"x": [1.5, 2.5]}), "q.zarr", k=1)


@pytest.mark.parametrize("form", ["array", "masked", "headerless", "dataset"])
def test_numbers_as_categories(form):
    rows = np.array([[0.5, 10], [1.5, 20], [2.5, 30], [4.5, np.nan]])
    np.savetxt("rows.csv", rows, delimiter=",")
    train = {"array": rows, "masked": np.ma.masked_invalid(rows), "headerless": "rows.csv"}.get(form)
    if train is None:
        train = tileknn.import_data(rows, output="rows.zarr", impute="median")
    found = tileknn.search(train, np.array([[0.5, 30], [4.5, 40]]), k=4, categorical=1, scale="none")
    close(found.distances**2, [[2, 3, 4, 18], [1, 5, 10, 17]])
    assert found.summary["unseen"] == {"1": 1}


@pytest.mark.parametrize(("suffix", "memory"), [("csv", None), ("csv", "480MB"), ("parquet", None)])
def test_the_last_rows_of_a_sorted_table_count_too(suffix, memory):
    rows = 60_000
    counted = np.arange(rows)
    frame = pd.DataFrame(
        {
            "counter": counted + 1,
            "few_at_first": [f"v{max(0, row - rows + 2000)}" for row in counted],
            "words_at_first": ["n.d." if row < 300 else str(row % 97) for row in counted],
            "twin_at_first": np.array(["a", "b"])[(counted + (counted == rows - 1)) % 2],
            "y": counted % 2,
        }
    )
    getattr(frame, f"to_{suffix}")(f"t.{suffix}", index=False)
    line = f"import t.{suffix} --label y --bad-rows skip -o t.zarr"
    assert "'few_at_first' has over 1,000 different words" in refusal(line)
    line += " --drop few_at_first"
    found = summary(line) if memory is None else json.loads(process(f"{line} --memory {memory} --json")[0])
    assert found["skipped"] == 300
    assert found["features"] == {
        "count": 2,
        "numbers": ["words_at_first"],
        "categories": ["twin_at_first"],
        "left_out": {"counter": "a row counter"},
    }


def test_numbers_in_the_first_rows_of_a_category():
    write_table("t.csv", x=np.arange(900) % 7, size=["38"] * 300 + ["M", "L"] * 300)
    assert found_by("search t.csv")["features"]["categories"] == ["size"]


@pytest.mark.parametrize(
    "columns",
    [
        {"x": range(8), "name": list("abcdefgh"), "twin": list("pq") * 4},
        {"x": range(100)},
        {"id": range(100)},
        {"twin": list("pq") * 50},
        {"year": np.arange(70) // 2 + 1950, "hour": np.arange(70) % 24},
    ],
)
def test_small_and_one_column_tables_keep_their_columns(columns):
    write_table("t.csv", **columns, y=np.arange(len(next(iter(columns.values())))) % 2)
    features = found_by("search t.csv --label y")["features"]
    assert (features["count"], features["left_out"]) == (len(columns), {})


def test_names_of_ids():
    assert all(map(is_named_like_id, ["Id", "ID", "User ID", "customer_id", "customerID", "userid", "id_no"]))
    assert not any(map(is_named_like_id, ["paid", "GRID", "Valid", "ID1", "id_score", "idle time", "acid"]))


def test_a_column_that_is_partly_text():
    tickets = ["A-7" if row % 4 == 0 else 1000 + row for row in range(20)]
    write_table("t.csv", x=np.arange(20) % 7, ticket=tickets, y=np.arange(20) % 2)
    message = refusal("cv t.csv --label y")
    assert "'ticket' is partly text" in message and "--bad-rows" not in message
    assert message.endswith("with --categorical ticket.")
    write_table("t.csv", ticket=[*range(19), "12o"], y=np.arange(20) % 2)
    assert "line 21, column 'ticket' ('12o'): not a number" in refusal("cv t.csv --label y --impute median")


def test_numbers_stored_as_text_take_the_decimal_mark_that_the_refusal_names():
    pd.DataFrame({"x": ["1,5", "2,25", "4"]}).to_parquet("t.parquet")
    assert "--decimal" in refusal("search t.parquet -k 1 -o out.zarr")
    close(tileknn.search("t.parquet", k=1, decimal="comma").distances[:, 0], [0.75, 0.75, 1.75])


def test_values_that_look_alike_are_named():
    write_table("t.csv", city=["Oslo", "OSLO", "Ko\u0308ln", "Köln ", "Oslo"], y=[0, 1] * 2 + [0])
    found = tileknn.search("t.csv", label="y", k=1)
    close(found.distances[:, 0] ** 2, [0, 2, 0, 0, 0])
    assert "'OSLO' and 'Oslo'" in found.summary["warnings"][0]


def test_a_large_tables_survey_is_remembered_for_its_content_and_options(here, monkeypatch):
    monkeypatch.setattr("tileknn.storage.snapshot.files._SMALL_BYTES", 0)
    surveys, run = [], survey.Survey.run
    monkeypatch.setattr(survey.Survey, "run", lambda *given: surveys.append(1) or run(*given))

    def categories(colors, *options):
        write_table("rows.csv", x=np.arange(60) % 7, color=np.resize(colors, 60)) if colors else None
        done = summary(" ".join(["search rows.csv -o out.zarr --overwrite", *options]))
        return list(done["features"]["categories"]), done.get("already_done", False), len(surveys)

    assert categories(["red", "blue"]) == (["color"], False, 1)
    assert categories(None) == (["color"], True, 1)
    assert categories(None, "--categorical x") == (["x", "color"], False, 2)
    assert categories([1.5, 2.5]) == ([], False, 3)


def votes(rows):
    """Only words, with a later row that has more different ones than the first."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: rng.choice(["yes", "no", "away"], rows) for name in ("tax", "farms", "roads")}
    )
    frame.iloc[0] = "no"
    return frame.assign(party=rng.choice(["left", "right"], rows))


@pytest.mark.parametrize("header", [True, False])
def test_a_table_of_only_words_keeps_every_row(header):
    votes(40).to_csv("train.csv", index=False, header=header)
    assert summary("fit train.csv --label -1 -o model.zarr")["rows"] == 40
    for rows in (1, 40):
        votes(40).iloc[:rows, :3].to_csv("new.csv", index=False, header=False)
        assert summary(f"predict model.zarr new.csv -o {rows}.csv")["rows"] == rows


def test_a_first_line_that_is_half_values_is_in_doubt():
    Path("train.csv").write_text("red,a\nblue,a\ngreen,b\nblue,b\n")
    assert "--header or --no-header" in refusal("fit train.csv --label 1 -k 1 -o model.zarr")
    assert summary("fit train.csv --label 1 -k 1 -o model.zarr --no-header")["rows"] == 4


@pytest.mark.parametrize("form", ["${:.0f}", "${:,.2f}", "{:.1f}%", "{:.0f} kg", "{:.0f} €"])
def test_amounts_with_a_unit_are_no_category_unasked(form):
    frame = customers(200)[["age", "income", "churn"]]
    frame.assign(age=frame.age.map(form.format)).to_csv("train.csv", index=False)
    fit = "fit train.csv --label churn --impute median -o model.zarr --overwrite"
    assert "'age' holds numbers with a unit" in refusal(fit)
    assert summary(f"{fit} --drop age")["features"]["count"] == 1
    assert summary(f"{fit} --categorical age")["features"]["categories"] == ["age"]


def test_a_column_without_values_is_named():
    customers(40)[["age", "churn"]].fillna(40).assign(note=None).to_csv("train.csv", index=False)
    fit = "fit train.csv --label churn -o model.zarr --overwrite"
    assert "--drop note" in refusal(fit) and "--drop note" in refusal(f"{fit} --bad-rows skip")
    cli(f"{fit} --drop note")
    cli(f"{fit} --impute median")


def test_ids_that_an_import_left_out_are_not_replaced_by_positions():
    customers(40)[["Customer ID", "age", "churn"]].fillna(40).to_csv("rows.csv", index=False)
    cli("fit rows.csv --label churn --id 'Customer ID' -o model.zarr")
    cli("import rows.csv --label churn -o rows.zarr")
    cli(refusal("predict model.zarr rows.zarr -o out.csv").partition(": tileknn ")[2])
    assert summary("info rows.zarr")["roles"] == {"label": "churn", "id": "Customer ID"}
    cli("predict model.zarr rows.zarr -o out.csv")
    assert list(pd.read_csv("out.csv").id) == list(pd.read_csv("rows.csv")["Customer ID"])


def test_info_describes_a_table_that_a_job_would_refuse():
    write_table("train.csv", x=range(30, 0, -1), ticket=[7, 8, "A-7"] * 10, note=[""] * 30, y=[1, 2] * 15)
    uses = {one["name"]: one["use"] for one in summary("info train.csv")["schema"]}
    assert uses == {"x": "number", "ticket": "in doubt", "note": "in doubt", "y": "number"}
    assert "partly text" in refusal("info train.csv --verify")


def test_numbers_inside_words_do_not_make_spaces_the_separator():
    write_table("train.csv", term=["36 months", "60 months"] * 6, grade=list("ABC") * 4)
    found = summary("search train.csv -k 1 -o out.csv")
    assert (found["rows"], found["features"]["categories"]) == (12, ["term", "grade"])
