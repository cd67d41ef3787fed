"""A table in Hive's folders gives what the whole table gives, wherever its partition columns are named."""

import os
from pathlib import Path

import numpy as np
import pandas
import pytest

import tileknn
from tests.commands import contents, summary
from tests.storage.readers.array_helpers import read, refusal

pytestmark = pytest.mark.usefixtures("here")

WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "arrow": lambda frame, path: frame.reset_index(drop=True).to_feather(path),
}
TABLE = pandas.DataFrame(
    {
        "a": np.random.default_rng(0).integers(0, 999, 24) / 8,
        "kind": list("pq") * 12,
        "region": np.repeat([3, 10], 12),
        "town": np.tile(np.repeat(["Oslo", "São/P"], 6), 2),
    }
)


def write(folder, table=TABLE, suffix="parquet"):
    for (region, town), rows in table.groupby(["region", "town"]):
        path = Path(folder, f"region={region}", f"town={town.replace('/', '%2F')}", f"part-0.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        WRITERS[suffix](rows.drop(columns=["region", "town"]), path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_as_roles(suffix):
    write("t", suffix=suffix)
    roles = {"label": "Town", "target": "region", "id": "-1"}
    for given in ("t", f"t/**/*.{suffix}"):
        found = read(given, roles=roles)
        assert found.features.ravel().tolist() == TABLE.a.tolist()
        assert found.columns == {
            "label": list(TABLE.town),
            "target": list(TABLE.region),
            "id": list(TABLE.kind),
        }


@pytest.mark.parametrize("suffix", ["parquet", "csv", "json"])
@pytest.mark.parametrize(
    "options", [{"features": ["a", "region", "town"]}, {"categorical": ["region", "town"]}]
)
@pytest.mark.slow
def test_as_features_on_either_side(suffix, options):
    write("t", suffix=suffix)
    expected = tileknn.predict(TABLE, TABLE, label="kind", k=9, **options)
    for train, query in (("t", TABLE), (TABLE, "t")):
        found = tileknn.predict(train, query, label="kind", k=9, **options)
        np.testing.assert_array_equal(found.distances, expected.distances)
        assert found.summary["features"] == expected.summary["features"]


def test_unasked_they_are_named_and_change_nothing():
    write("t")
    found = tileknn.predict("t", "t", label="region", id="kind", k=1, keep=["town"], output="out.csv")
    assert found.summary["features"]["numbers"] == ["a"]
    assert pandas.read_csv("out.csv").town.tolist() == list(TABLE.town)
    found = tileknn.predict("t", TABLE, label="region", drop=["kind"], k=1)
    assert found.summary["features"]["left_out"] == {"town": "in a folder's name"}
    assert found.prediction.tolist() == list(TABLE.region)
    # Nor do they pass for a query's ids under another name.
    Path("day=1").mkdir()
    TABLE[["a"]].to_csv("day=1/q.csv", index=False)
    assert tileknn.search(TABLE[["a", "kind"]], "day=1/q.csv", id="kind", k=1).distances.max() == 0


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_null_is_missing_and_the_files_own_column_wins(suffix):
    os.makedirs(folder := "t/a=9/region=__HIVE_DEFAULT_PARTITION__")
    WRITERS[suffix](TABLE[["a"]], f"{folder}/0.{suffix}")
    assert read("t", features=("a",)).features.ravel().tolist() == TABLE.a.tolist()
    for options in (
        {"roles": {"label": "region"}},
        {"roles": {"target": "region"}},
        {"features": ("region",)},
    ):
        assert "column 'region'" in (message := refusal("t", **options)) and "empty cell" in message


def test_a_folders_value_makes_no_row_of_a_line_of_separators():
    os.makedirs("t/region=3")
    Path("t/region=3/0.csv").write_text("a,b,id\n1,2,x\n,,\n5,6,y\n")
    found = read("t", features=("a", "b", "region"), roles={"id": "id"}, keep_missing=True)
    assert found.features.tolist() == [[1, 2, 3], [5, 6, 3]]


def test_a_value_that_is_read_is_part_of_the_content():
    same = pandas.DataFrame({"a": [1.5], "region": 1, "town": "x"})
    write("t", same)
    for output, options in {"named.zarr": {"label": "region"}, "plain.zarr": {}}.items():
        tileknn.import_data("t", output=output, **options)
    os.rename("t/region=1", "t/region=2")
    assert tileknn.import_data("t", output="plain.zarr").summary["already_done"]
    with pytest.raises(ValueError, match="overwrite"):
        tileknn.import_data("t", output="named.zarr", label="region")
    write("t", same)
    for _ in range(2):
        tileknn.import_data("t", output="named.zarr", append=True)
    assert tileknn.predict("named.zarr", [[0]], k=2).classes.tolist() == [1, 2]
    assert len(read("named.zarr").features) == 2


def test_files_that_repeat_their_partition_are_appended_once():
    for region in (1, 2):
        os.makedirs(f"t/region={region}")
        TABLE[["a"]].assign(region=region).to_parquet(f"t/region={region}/0.parquet")
        tileknn.import_data("t", output="all.zarr", append=region > 1)
    assert len(read("all.zarr").features) == 2 * len(TABLE)


@pytest.mark.slow
def test_an_inbox_keeps_a_partition_and_scores_each_file_once():
    write("inbox", suffix="csv")
    TABLE[["a", "kind"]].to_csv("train.csv", index=False)
    Path("job.toml").write_text(
        'command = "predict"\ntrain = "train.csv"\nquery = "inbox/region=3/*/*.csv"\nlabel = "kind"\n'
        'keep = ["town"]\noutput = "scored/{parent}.csv"\n'
    )
    summary("run job.toml")
    assert set(pandas.read_csv("scored/town=Oslo.csv").town) == {"Oslo"}
    TABLE[["a", "kind"]][1:].to_csv("train.csv", index=False)  # Only the earlier output can now say "done".
    os.utime("inbox/region=3/town=Oslo/part-0.csv", (0, 0))
    before = contents("scored")["town=Oslo.csv"], os.stat("scored/town=Oslo.csv").st_mtime_ns
    summary("run job.toml")
    assert (contents("scored")["town=Oslo.csv"], os.stat("scored/town=Oslo.csv").st_mtime_ns) == before
