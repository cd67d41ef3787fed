"""What counts as one class, as no class, and as a row's id."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import cli, refusal, summary, write_table
from tileknn.errors import InputError

pytestmark = pytest.mark.usefixtures("here")


def as_csv(labels):
    write_table("t.csv", x=range(len(labels)), y=labels)
    return "t.csv", "y"


def as_parquet(labels):
    pd.DataFrame({"x": range(len(labels)), "y": labels}).to_parquet("t.parquet")
    return "t.parquet", "y"


def as_file(labels):
    Path("y.txt").write_text("\n".join(map(str, ["y", *labels])), "utf-8")
    return np.arange(len(labels)), "y.txt"


def as_values(labels):
    return np.arange(len(labels)), labels


def predicted(form, labels, **options):
    rows, label = form(labels)
    return tileknn.predict(rows, np.arange(len(labels)), label=label, k=1, **options)


@pytest.mark.parametrize("form", [as_csv, as_parquet, as_file, as_values])
def test_labels_are_trimmed_and_normalized(form):
    found = predicted(form, ["Adélie", " Adélie\u00a0", "Ade\u0301lie", "Gentoo"])
    assert found.prediction.tolist() == ["Adélie"] * 3 + ["Gentoo"] and not found.summary["warnings"]


@pytest.mark.parametrize("twin", ["ADELIE", "Adelie.", "Ａｄｅｌｉｅ", "Adélie"])
def test_near_twins_are_named_and_stay_apart(twin):
    found = predicted(as_csv, ["Adelie", twin])
    assert found.prediction.tolist() == ["Adelie", twin]
    assert f"'Adelie' and '{twin}'" in found.summary["warnings"][0]
    found = predicted(as_csv, ["Adelie", "Gentoo"], truth=[twin, "Gentoo"])
    assert f"'{twin}' is taken for 'Adelie'" in found.summary["warnings"][0]
    assert found.summary["scores"]["accuracy"] == 1
    found = predicted(as_csv, ["Adelie", "adelie"], truth=[twin, "adelie"])  # It could mean either.
    assert f"the training set lacks: '{twin}'" in found.summary["warnings"][1]


def test_signs_make_no_twins():
    assert not predicted(as_csv, ["A+", "A-", "A", "C", "C++", "-1", "1", "1.5", "15", ".5", "5"]).summary[
        "warnings"
    ]


@pytest.mark.parametrize("form", [as_csv, as_file])
@pytest.mark.parametrize("marker", ["NA", "N/A", "NaN", "null", " ?"])
def test_markers_in_text_files_are_missing(form, marker):
    labels = ["T", "T", marker, "Na", "None"]
    with pytest.raises(InputError, match=r"line 4.*na_is_text=True: missing value"):
        predicted(form, labels)
    assert predicted(form, labels, bad_rows="skip").prediction.tolist() == ["T", "T", "T", "Na", "None"]
    assert predicted(form, labels, na_is_text=True).prediction[2] == marker.strip()


def test_a_marker_is_an_unknown_truth_unless_the_model_knows_it():
    write_table("query.csv", x=[0, 1], y=["T", "NA"])
    as_csv(["T", "B"])
    assert summary("predict t.csv query.csv --label y -k 1 -o a.csv")["scores"]["accuracy"] == 1
    cli("fit t.csv --label y -k 1 --na-is-text -o model.zarr")
    assert summary("predict model.zarr query.csv -o b.csv")["scores"]["accuracy"] == 0.5
    assert predicted(as_parquet, ["NA", "EU"]).prediction.tolist() == ["NA", "EU"]


def test_booleans_match_however_they_are_written():
    as_parquet([True, False, True]), as_csv(["true", "false", "TRUE"])
    assert summary("predict t.parquet t.csv --label y -k 1 -o a.csv")["scores"]["accuracy"] == 1
    cli("import t.parquet --label y -o all.zarr")
    assert summary("import t.csv --append -o all.zarr")["classes"] == 2
    as_csv(["true", "false", "true"])
    assert summary("predict t.csv t.parquet --label y -k 1 -o b.csv")["scores"]["accuracy"] == 1


@pytest.mark.parametrize("form", [as_csv, as_parquet, as_values])
def test_prices_are_no_classes(form):
    with pytest.raises(InputError, match="use target="):
        predicted(form, (100 + 1.37 * np.arange(12)).round(2))
    stars = [0.5, 1.0, 1.5] * 4
    assert list(map(float, predicted(form, stars).prediction)) == stars
    assert "target=" in predicted(form, 1000 * np.arange(12)).summary["warnings"][0]


@pytest.mark.parametrize(("name", "form"), [("SalePrice", "{}"), ("monthly_rent", "{}"), ("y", "${}")])
def test_whole_prices_are_no_classes_where_something_shows_it(name, form):
    prices = 1000 * np.arange(12)
    write_table("t.csv", x=range(12), **{name: list(map(form.format, prices))})
    assert "use --target" in refusal(f"predict t.csv t.csv --label {name} -k 1 -o out.csv")
    write_table("t.csv", x=range(12), price_code=prices)
    assert tileknn.predict("t.csv", "t.csv", label="price_code", k=1).prediction.tolist() == prices.tolist()


@pytest.mark.parametrize("last", ["-9223372036854775807", "007", "+7", "7.0", "", "9223372036854775808"])
def test_ids_are_numbers_only_if_all_are_plain(last):
    ids = [*map(str, range(1, 40_000)), last]  # Several batches.
    write_table("t.csv", key=ids, x=range(len(ids)))
    found = tileknn.import_data("t.csv", id="key", output="t.zarr").id
    assert found.tolist() == (list(map(int, ids)) if last.startswith("-") else ids)


def test_ids_join_and_take_appends():
    for name, ids in {"a": [5, 7], "b": [8, 9], "c": ["007", 11]}.items():
        write_table(f"{name}.csv", key=ids, x=[0, 1])
    cli("search a.csv b.csv --id key -k 1 -o near.parquet")
    assert pd.read_parquet("near.parquet")[["id", "neighbor"]].values.tolist() == [[8, 5], [9, 7]]
    cli("import a.csv --id key -o all.zarr")
    assert tileknn.import_data("b.csv", output="all.zarr", append=True).id.tolist() == [5, 7, 8, 9]
    found = tileknn.import_data("c.csv", output="all.zarr", append=True)
    assert found.id.tolist() == ["5", "7", "8", "9", "007", "11"]
    cli("info all.zarr --verify")


def test_ids_that_went_missing_are_not_replaced_in_silence():
    write_table("t.csv", cust=[5, 7], x=[0, 1], y=["a", "b"])
    write_table("renamed.csv", note=["p", "q"], customer_id=[8, 9], x=[0, 1])
    write_table("bare.csv", x=[0, 1], y=["a", "b"])
    cli("fit t.csv --id cust --label y -k 1 -o model.zarr")
    assert '--query-id "customer_id"' in refusal("predict model.zarr renamed.csv -o a.csv")
    assert "positions stand for them" in summary("predict model.zarr bare.csv -o a.csv")["warnings"][0]
    assert not tileknn.predict("model.zarr", np.array([[0.0], [1.0]])).summary["warnings"]
    assert "'why' for --truth" in refusal("predict model.zarr bare.csv --truth why -o b.csv")


def test_a_position_may_be_a_numpy_integer():
    np.save("rows.npy", np.arange(12).reshape(4, 3))
    tileknn.import_data("rows.npy", label=np.int64(0), output="rows.zarr")
    assert tileknn.import_data("rows.npy", label=0, output="rows.zarr").summary["already_done"]
    with pytest.raises(InputError, match="did not come from these"):
        tileknn.import_data("rows.npy", label=np.int64(2), output="rows.zarr")


def test_whole_ids_with_a_gap_in_only_one_file(here):
    (here / "parts").mkdir()
    for part, ids in enumerate(([1, 2], [3, None], [5, 6])):
        pd.DataFrame({"key": pd.array(ids, "Int64"), "x": [part, part + 0.25]}).to_parquet(
            f"parts/{part}.parquet"
        )
    assert tileknn.search("parts", id="key", k=1).id.tolist() == ["1", "2", "3", "", "5", "6"]
