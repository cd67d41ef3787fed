"""Upserts and deletions leave a dataset that serves as a fresh import of its live rows would."""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.commands import chunks, cli, contents, names, refusal, summary
from tests.end_to_end.deaths import small_chunks
from tests.jobs.questions import assert_flat, assert_padded, fail_once, tied
from tileknn.jobs.commands import delete
from tileknn.pipeline.search.top_k import NearestTasks
from tileknn.storage.layout import Layout
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store import ids as stored_ids
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.ids import later_ids, match_ids
from tileknn.storage.workspace.commit import Commit

pytestmark = pytest.mark.usefixtures("here")
IMPORT = "import rows.csv --id name --label kind --group shop --drop note --keep note -o data.zarr"


def people(count=40, seed=0, first=0):
    random = np.random.default_rng(seed)
    numbers = np.arange(first, first + count)
    return pd.DataFrame(
        {
            "name": [f"person-{number:03}" for number in numbers],
            "a": random.normal(size=count).round(9),
            "b": random.normal(size=count).round(9),
            "kind": random.choice(["cat", "dog"], count),
            "shop": [f"shop-{number % 3}" for number in numbers],
            "note": [f"note {number} of {seed}" for number in numbers],
        }
    )


@pytest.fixture
def rows():
    (table := people()).to_csv("rows.csv", index=False)
    with small_chunks():
        cli(IMPORT)
        yield table


def every_byte():
    return b"".join(content for name, content in contents(".").items() if ".zarr" in name)


def test_each_job_writes_the_table_that_the_live_rows_would_give(rows):
    changed = pd.concat([people(3, seed=1, first=5), people(2, seed=1, first=90)])
    changed.to_csv("changed.csv", index=False)
    assert summary("import changed.csv --upsert -o data.zarr").items() >= {"replaced": 3, "rows": 42}.items()
    Path("gone.txt").write_text("person-000\nperson-039\nperson-090\n")
    assert summary("delete data.zarr gone.txt").items() >= {"deleted": 3, "rows": 39}.items()
    live = pd.concat([rows, changed]).drop_duplicates("name", keep="last")
    live[~live.name.isin(Path("gone.txt").read_text().split())].to_csv("rows.csv", index=False)
    cli(IMPORT.replace("data.zarr", "fresh.zarr"))
    for data in ("data", "fresh"):
        cli(f"fit {data}.zarr --scale none -o {data}-model.zarr")
    for line in (
        "search {}.zarr -k 3 --keep note,neighbor.note",
        "search {}.zarr --radius 0.7 --include-self",
        "search {}.zarr --features a --among same-group -k 2",
        "search rows.csv {}.zarr --features a,b --id name",
        "predict {}-model.zarr changed.csv --proba",
        "predict {0}.zarr {0}.zarr --scale none --max-unanswered 0",
        "dedup {}.zarr --radius 0.5",
    ):
        found = [summary(f"{line.format(data)} -o {data}.csv --overwrite") for data in ("data", "fresh")]
        assert Path("data.csv").read_text() == Path("fresh.csv").read_text(), line
        for key in ("rows", "unanswered", "statuses", "scores", "duplicates"):
            assert found[0].get(key) == found[1].get(key), line
        assert len(found[0]["warnings"]) == len(found[1]["warnings"]), line
    validated = summary("cv data.zarr -k 3 --folds 3 -o cv.zarr --report cv.html")
    assert validated["scores"]["rows"] == validated["rows"] == 39 and not validated["unanswered"]
    assert tileknn.dedup("data.zarr").keep.sum() == 39
    cli("import data.zarr -o compact.zarr")
    for name, values in xarray.open_zarr("fresh.zarr").items():
        np.testing.assert_array_equal(xarray.open_zarr("compact.zarr")[name], values)


@pytest.mark.parametrize("how", ["delete data.zarr one.csv", "import one.csv --upsert -o data.zarr"])
@pytest.mark.parametrize("row", [3, 38])
def test_no_byte_of_a_row_stays(how, row):
    table = people(39).assign(color="red", price=1.5, day="2024-01-01")
    table.iloc[[row]].to_csv("one.csv", index=False)
    secrets = {"kind": "rare-kind", "shop": "rare-shop", "note": "rare-note", "color": "rare-color"}
    table.loc[row, [*secrets, "a"]] = [*secrets.values(), 0.123456789]
    table.to_csv("rows.csv", index=False)
    traces = [b"rare-", np.float64(0.123456789).tobytes()] + [table.name[row].encode()] * ("delete" in how)
    with small_chunks():
        cli(f"{IMPORT} --time day --categorical color")
        assert all(trace in every_byte() for trace in traces)
        cli(how)
    assert not any(trace in every_byte() for trace in traces)
    assert names() == ["data.zarr", "one.csv", "rows.csv"]
    assert summary("info data.zarr --verify").items() >= {"format_version": 3, "deleted_rows": 1}.items()
    assert tileknn.predict("data.zarr", "one.csv", proba=True).classes.tolist() == ["cat", "dog"]


def test_sparse_rows_are_erased_across_chunks():
    dense = np.random.default_rng(0).random((30, 90)) * (np.random.default_rng(1).random((30, 90)) < 0.1)
    with small_chunks():
        tileknn.import_data(scipy.sparse.csr_array(dense), id=np.arange(30), output="data.zarr")
        left = tileknn.delete("data.zarr", [0, 7, 8, 29])
    is_live = ~np.isin(np.arange(30), [0, 7, 8, 29])
    stored = scipy.sparse.csr_array(
        (left.features_values, left.features_columns, left.features_starts), (30, 90)
    )
    np.testing.assert_array_equal(stored.toarray(), dense * is_live[:, None])
    assert_padded(tileknn.search("data.zarr", dense, k=3), oracle.lists(dense, dense, k=3, where=is_live))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_what_is_made_before_the_erasure_holds_no_deleted_row(form, monkeypatch):
    values = np.random.default_rng(0).random((30, 90)) * (np.random.default_rng(1).random((30, 90)) < 0.1)
    values[[1, 9]] = 0
    gone, lines = people(30).name[[0, 7, 8, 29]], ("fit", "search --keep 3")
    with small_chunks():
        tileknn.import_data(form(values), id=people(30).name, output="data.zarr")
        fail_once(monkeypatch, Commit, "_erase", at=1)
        with pytest.raises(KeyboardInterrupt):
            tileknn.delete("data.zarr", gone)
        for when in ("early", "late"):
            for number, line in enumerate(lines):
                cli(f"{line} data.zarr -o {when}-{number}.zarr")
            assert (b"person-007" in b"".join(contents("data.zarr").values())) == (when == "early")
            tileknn.delete("data.zarr", gone)
    for number in range(len(lines)):
        assert contents(f"early-{number}.zarr") == contents(f"late-{number}.zarr")


def test_only_the_chunks_that_change_are_written(rows):
    def stamps():
        return {file.name: file.stat().st_ino for file in Path("data.zarr/features").glob("c.*")}

    before = stamps()
    tileknn.delete("data.zarr", ["person-009"])
    assert {name for name, inode in stamps().items() if inode != before[name]} == {"c.1.0"}


@pytest.mark.parametrize(
    "text",
    [
        "7\n9\n",
        "key\n7\n\n9",
        "\ufeffKey\r\n7.0\r\n 9\r\n9\r\n",
        "why,key\nasked,7\nasked,9\n",
        "key;why\n7;a\n9;b\n;\n;\n",
        "key,why\n7,asked\n9,\n",
    ],
)
def test_ids_as_people_save_them(text):
    tileknn.import_data(pd.DataFrame({"key": range(12), "x": 0.5}), id="key", output="data.zarr")
    Path("gone.csv").write_text(text, newline="")
    assert summary("delete data.zarr gone.csv").items() >= {"deleted": 2, "unknown_ids": 0}.items()
    assert np.flatnonzero(xarray.open_zarr("data.zarr").status_code).tolist() == [7, 9]


@pytest.mark.parametrize(
    "ids",
    [
        [7, 9],
        {"7", "9"},
        range(7, 10, 2),
        np.array([7.0, 9.0]),
        pd.Series([9, 7]),
        pd.DataFrame({"why": "asked", "id": [7, 9]}),
        pa.table({"why": [1, 2], "id": [7, 9]}),
    ],
)
@pytest.mark.parametrize("stored", [np.arange(12), np.arange(12).astype(str)])
def test_ids_in_python(ids, stored):
    dataset = tileknn.import_data(np.ones((12, 1)), id=stored, output="data.zarr")
    assert np.flatnonzero(tileknn.delete(dataset, ids).status_code).tolist() == [7, 9]


def test_no_more_ids_are_looked_for_at_once_than_memory_holds(monkeypatch):
    tileknn.import_data(np.ones((12, 1)), id=np.arange(12).astype(str), output="data.zarr")
    monkeypatch.setattr(delete, "ids_to_hold", lambda *_: 4)
    passes = fail_once(monkeypatch, stored_ids, "_places", at=0)
    assert tileknn.delete("data.zarr", np.arange(3, 13)).summary["deleted"] == 9
    assert [len(wanted) for _, wanted in passes] == [4, 4, 2]


@pytest.mark.parametrize("text", ["7.0", " 7"])
def test_a_number_that_is_written_another_way_is_not_taken_for_a_new_id(text):
    tileknn.import_data(pd.DataFrame({"key": range(12), "x": 0.5}), id="key", output="data.zarr")
    Path("changed.csv").write_text(f"key,x\n{text},0.5\n")
    assert f"changed.csv has the id '{text}'" in refusal("import changed.csv --upsert -o data.zarr")
    Path("changed.csv").write_text("key,x\n7,0.5\nv1.0,0.5\n")
    assert summary("import changed.csv --upsert -o data.zarr").items() >= {"replaced": 1, "rows": 13}.items()


def test_a_kept_column_serves_in_a_role_as_it_would_in_its_file():
    days = pd.date_range("2024-01-01", periods=40)[::-1]
    table = people().assign(price=np.arange(40) / 4, day=days, shop=["NA"] + ["x", "y", "z"] * 13)
    table.to_csv("rows.csv", index=False)
    cli("import rows.csv --id name --features a,b --keep price,day,note,shop -o data.zarr")
    assert "row 0" in refusal("cv data.zarr --label shop")
    tileknn.delete("data.zarr", ["person-000"])
    table[1:].to_csv("live.csv", index=False)
    for data in ("data.zarr", "live.csv"):
        cli(f"cv {data} --id name --features a,b --target price --time day --scale none -k 1 -o {data}.csv")
    assert Path("data.zarr.csv").read_text() == Path("live.csv.csv").read_text()
    assert "row 1, column 'note'" in refusal("cv data.zarr --target price --time note")


def test_a_dataset_as_query_gives_its_ids_though_it_has_features_to_spare(rows):
    assert tileknn.search("data.zarr", "data.zarr", features="a").id.tolist() == rows.name.tolist()


@pytest.mark.parametrize(("step", "zone"), [("D", None), ("h", "Europe/Oslo"), ("ms", None), ("ns", None)])
def test_a_timestamp_is_the_same_id_however_it_is_written(step, zone):
    times = pd.date_range("2024-01-05", periods=6, freq=step, tz=zone)
    frame = pd.DataFrame({"at": times, "x": 0.5})
    tileknn.import_data(frame, id="at", output="data.zarr")
    for ids in (frame[:2], frame["at"][:2], list(times[:2]), [time.isoformat() for time in times[:2]]):
        assert tileknn.delete("data.zarr", ids, dry_run=True).summary["deleted"] == 2
    frame[1:3].to_csv("changed.csv", index=False)
    assert summary("import changed.csv --upsert -o data.zarr").items() >= {"replaced": 2, "rows": 6}.items()
    assert np.flatnonzero(tileknn.delete("data.zarr", frame[:2]).status_code).tolist() == [0, 1, 2, 6]


def test_an_accent_in_another_form_is_the_same_id():
    tileknn.import_data(np.eye(3), id=["é", "o\u0308", "e"], output="data.zarr")
    assert tileknn.delete("data.zarr", ["e\u0301", "ö"]).id.tolist() == ["", "", "e"]


def test_a_repeat_changes_nothing_and_unknown_ids_are_counted(rows):
    rows[:2].to_parquet("gone.parquet")
    people(2, seed=1, first=9).to_csv("changed.csv", index=False)
    Path("job.toml").write_text('command = "delete"\ndataset = "data.zarr"\nids = "gone.parquet/name"')
    Path("up.toml").write_text(
        'command = "import"\nsource = "changed.csv"\noutput = "data.zarr"\nupsert = true'
    )
    before = contents("data.zarr")
    assert "Would delete 2 rows" in cli("run job.toml --dry-run").stdout and contents("data.zarr") == before
    assert "2 of them replaced" in cli("run up.toml").stdout
    assert "Deleted 2 rows" in cli("run job.toml").stdout
    before = contents("data.zarr")
    assert summary("run up.toml")["skipped"] == 1
    (again,) = summary("run job.toml")["files"]
    assert (again["deleted"], again["unknown_ids"]) == (0, 2) and "2 ids" in again["warnings"][0]
    assert contents("data.zarr") == before and "person" not in Path("job.log.jsonl").read_text()
    assert tileknn.delete("data.zarr", []).summary["deleted"] == 0


def test_a_file_that_was_taken_in_brings_no_row_back_unless_it_has_changed_back(rows):
    def upsert(seed):
        people(1, seed=seed).to_csv("changed.csv", index=False)
        return summary("import changed.csv --upsert -o data.zarr")

    assert [upsert(seed)["appended"] for seed in (1, 2, 1, 1)] == [1, 1, 1, 0]
    tileknn.delete("data.zarr", ["person-000"])
    assert upsert(1)["rows"] == 39 and "passed over" in upsert(1)["warnings"][0]


def test_ids_that_are_not_unique_are_refused(rows):
    pd.concat([people(2, seed=1), people(1, seed=2)]).to_csv("twice.csv", index=False)
    before = contents("data.zarr")
    assert "several rows have 'person-000'" in refusal("import twice.csv --upsert -o data.zarr")
    assert contents("data.zarr") == before
    people(2, seed=3).to_csv("again.csv", index=False)
    assert "--upsert" in summary("import again.csv --append -o data.zarr")["warnings"][0]
    people(1, seed=4).to_csv("later.csv", index=False)
    for line in ("delete data.zarr later.csv", "import later.csv --upsert -o data.zarr"):
        assert "data.zarr are not unique" in refusal(line)
    assert summary("import again.csv --upsert -o data.zarr")["rows"] == 40
    assert summary("delete data.zarr later.csv")["deleted"] == 1


def test_a_bad_row_can_be_corrected_and_replaces_nothing():
    people().assign(a=lambda table: table.a.mask(table.index == 4)).to_csv("rows.csv", index=False)
    cli(f"{IMPORT} --bad-rows skip")
    cli(update := "search data.zarr --among same-group -k 2 -o graph.zarr --update")
    people(2, seed=1, first=4).assign(b=[1, None]).to_csv("changed.csv", index=False)
    changed = summary("import changed.csv --upsert --bad-rows skip -o data.zarr")
    assert (changed["replaced"], changed["skipped"]) == (1, 1)
    assert summary(update)["skipped_training_rows"]["rows"] == [41]
    cli("search data.zarr --among same-group -k 2 -o fresh.zarr")
    assert contents("graph.zarr") == contents("fresh.zarr")


def test_what_cannot_be_changed_is_refused(rows):
    cli("fit data.zarr -o model.zarr")
    cli("import rows.csv --features a,b -o nameless.zarr")
    assert "not a dataset" in refusal("delete model.zarr rows.csv")
    assert "--id" in refusal("delete nameless.zarr rows.csv")
    assert "--id" in refusal("import rows.csv --upsert -o nameless.zarr")
    with pytest.raises(tileknn.InputError, match="None"):
        tileknn.delete("data.zarr", None)
    assert "does not exist" in refusal("delete data.zarr absent.txt")
    assert "--memory" in refusal("delete data.zarr rows.csv --memory 50MB")
    assert "--keep" in refusal("import rows.csv --upsert --keep a -o data.zarr")
    assert summary("delete data.zarr rows.csv")["rows"] == 0
    assert "no usable rows" in refusal("search data.zarr -o near.csv")
    people(9, seed=1).to_csv("new.csv", index=False)
    cli("import new.csv --upsert -o data.zarr")
    assert summary("predict data.zarr new.csv -o near.csv")["scores"]["rows"] == 9


@given(
    st.lists(st.integers(0, 9), max_size=12), st.lists(st.integers(0, 12), max_size=9, unique=True), st.data()
)
def test_ids_are_matched_as_a_list_would(earlier, new, data):
    ids = np.array(earlier + new, np.int64)
    ids = ids.astype(str).astype(object) if data.draw(st.booleans()) else ids
    dataset = Dataset("", Layout(1, ids.dtype), MemoryRows(ids), {"id": MemoryRows(ids, chunk_rows=4)})
    marks = MemoryRows(np.zeros(len(ids), bool))
    found = match_ids(
        dataset, later_ids(dataset, len(earlier), data.draw(st.integers(1, 5))), len(earlier), marks
    )
    assert marks.values.tolist() == [one in new for one in earlier] + [False] * len(new)
    assert (found.found, found.unknown) == (len({*earlier} & {*new}), len({*new} - {*earlier}))
    assert bool(found.shared) == any(earlier.count(one) > 1 for one in new) and not found.repeated


@settings(max_examples=30, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_an_update_after_any_changes_gives_the_oracles_bits_and_a_fresh_runs_bytes(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    values, ids, queries = tied(150, seed=seed), np.arange(150), pick(None, None, tied(60, seed=1))
    k, radius = pick((1, None), (6, None), (None, 1.5), (3, 1.5))
    among = pick(None, None, "same-group", "other-groups") if queries is None else None
    question = {"k": k, "radius": radius, "among": among, "rows": pick(None, None, "20:")}
    question |= {"where": pick(None, "id < 120"), "block_rows": pick(None, 32), "span_rows": pick(None, 50)}
    is_live = np.ones(150, bool)
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        pytest.MonkeyPatch.context() as patch,
        small_chunks(32),
    ):
        if pick(False, True):
            force_cells(patch.setattr, arranged_queries=pick(False, True), piece_bytes=2**16)
        tileknn.import_data(values, id=ids, group=ids % 4, output="data.zarr")
        for _ in range(2):
            tileknn.search("data.zarr", queries, **question, output="graph.zarr", update=True)
            for _ in range(pick(1, 2)):
                some = random.choice(180, pick(1, 8, 30), replace=False)
                is_live &= ~np.isin(ids, some)
                if pick(False, True):
                    tileknn.delete("data.zarr", some)
                    continue
                new = tied(len(some), seed=random.integers(2**32))
                tileknn.import_data(new, id=some, group=some % 4, output="data.zarr", upsert=True)
                values, ids, is_live = np.r_[values, new], np.r_[ids, some], np.r_[is_live, some >= 0]
        found = tileknn.search("data.zarr", queries, **question, output="graph.zarr", update=True)
        tileknn.search("data.zarr", queries, **question, output="fresh.zarr")
        assert contents("graph.zarr") == contents("fresh.zarr")
        where = is_live & (ids < (120 if question["where"] else 999))
        lists = oracle.lists(
            values, queries, k=k, radius=radius or np.inf, among=among, groups=(ids % 4,) * 2, where=where
        )
        for row in np.flatnonzero(~is_live) if queries is None else ():
            lists[row] = np.empty(0), np.empty(0, int)
        (assert_padded if radius is None else assert_flat)(found, lists[20 if question["rows"] else 0 :])


def test_an_update_searches_anew_only_the_lists_that_lost_a_neighbor_and_resumes(monkeypatch):
    values = np.random.default_rng(0).random((3000, 20))
    tileknn.import_data(values, id=np.arange(3000), output="data.zarr")
    job = {"k": 4, "output": "graph.zarr", "update": True, "workers": 1, "block_rows": 256}
    lost = np.isin(tileknn.search("data.zarr", **job).indices[10:], range(10)).any(axis=1).sum()
    tileknn.delete("data.zarr", range(10))
    scans = fail_once(monkeypatch, NearestTasks, "scan", at=0)
    fail_once(monkeypatch, NearestTasks, "seed", at=2)
    with pytest.raises(KeyboardInterrupt):
        tileknn.search("data.zarr", **job)
    tileknn.search("data.zarr", **job)
    assert sum(block.rows * span.rows for _, block, span, *_ in scans) == lost * 3000 > 0
    tileknn.search("data.zarr", k=4, output="fresh.zarr")
    assert chunks("graph.zarr") == chunks("fresh.zarr")
    assert (
        json.loads(Path("graph.zarr/zarr.json").read_text())["attributes"]["tileknn"]["format_version"] == 3
    )
