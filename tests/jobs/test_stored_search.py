"""`search --update` and `predict --from` write what a fresh job would, or say why they cannot."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.commands import cli, contents, refusal, summary
from tests.jobs.questions import fail_once, features, tied, write_tables
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.search.sink import Sink

pytestmark = pytest.mark.usefixtures("here")
IMPORT = "--id name --features a,b,c --group g --bad-rows skip -o rows.zarr"


@pytest.fixture
def pairs_met(monkeypatch):
    met, scan = [], Finds.scan

    def counted(finds, *given):
        before = finds.pairs
        scan(finds, *given)
        met.append(finds.pairs - before)

    monkeypatch.setattr(Finds, "scan", counted)
    return met


@pytest.fixture
def dataset(here):
    train, *_ = write_tables([("train", 1100), ("query", 150), ("more", 20), ("most", 9)])
    train.loc[::200, "a"] = np.nan
    train.to_parquet("train.parquet")
    cli(f"import train.parquet {IMPORT}")


@pytest.mark.usefixtures("dataset")
@pytest.mark.parametrize(
    "options",
    [
        "-k 6",
        "-k 3 --include-self --rows 30:",
        "query.parquet -k 40 --among other-groups",
        "-k 30 --among same-group",
        "--radius 1 --include-self",
        "query.parquet --radius 1",
        "--radius 1 -k 4 --include-self",
    ],
)
def test_an_update_is_a_fresh_run_that_meets_only_new_pairs(options, pairs_met):
    line = f"search rows.zarr {options}"
    cli(f"{line} -o near.zarr --update")
    for name in ("more", "most"):
        cli(f"import {name}.parquet --append --bad-rows skip -o rows.zarr")
    assert "--overwrite" in refusal(f"{line} -o near.zarr")
    pairs_met.clear()
    cli(f"{line} -o near.zarr --update")
    assert sum(pairs_met) < 0.12 * 1129 * (150 if "query" in options else 1129)
    cli(f"{line} -o fresh.zarr")
    assert contents("near.zarr") == contents("fresh.zarr")
    assert summary(f"{line} -o near.zarr --update")["already_done"]


@pytest.mark.usefixtures("dataset")
def test_an_interrupted_update_leaves_the_old_result_and_resumes(monkeypatch):
    cli("search rows.zarr -o near.zarr")
    old = contents("near.zarr")
    cli("import more.parquet --append -o rows.zarr")
    fail_once(monkeypatch, Sink, "write_block", 3)
    cli("search rows.zarr -o near.zarr --update --block-rows 200 --workers 1", 130)
    assert contents("near.zarr") == old
    cli("search rows.zarr -o near.zarr --update")
    cli("search rows.zarr -o fresh.zarr")
    assert contents("near.zarr") == contents("fresh.zarr")


@pytest.mark.usefixtures("dataset")
def test_an_update_stops_if_anything_else_has_changed():
    for options in ("query.parquet -o near.zarr", "--scale standard -o scaled.zarr"):
        cli(f"search rows.zarr {options}")
    before = contents("near.zarr")
    cli("import more.parquet --append -o rows.zarr")
    cli("import more.parquet train.parquet " + IMPORT.replace("rows.", "other."))
    for options, words in {
        "rows.zarr query.parquet -k 4 -o near.zarr": "made with -k 5",
        "rows.zarr most.parquet -o near.zarr": "than QUERY's",
        "other.zarr query.parquet -o near.zarr": "imported anew",
        "rows.zarr --scale standard -o scaled.zarr": "fitted scale",
        "rows.zarr -o other.zarr": "it is a dataset",
        "rows.zarr -o near.csv": "needs a .zarr output",
    }.items():
        assert words in refusal(f"search {options} --update")
    np.save("rows.npy", tied(30))
    cli("search rows.npy -o file.zarr")
    np.save("rows.npy", tied(40))
    assert "no dataset" in refusal("search rows.npy -o file.zarr --update")
    assert contents("near.zarr") == before


@pytest.mark.parametrize("among", ["", "--among same-group"])
def test_one_search_serves_several_votes(among, pairs_met, monkeypatch):
    write_tables()
    shared = (
        f"train.parquet query.parquet --id name --group g {among}"
        if among
        else "train.parquet query.parquet --id name"
    )
    cli(f"search {shared} --features a,b,c --metric manhattan -k 9 -o near.zarr")
    votes = [
        "--label y -k 3 --proba",
        "--label z --weights distance --class-weight balanced -k 9",
        "--target t -k 4",
    ]
    for number, vote in enumerate(votes):
        cli(f"predict {shared} --features a,b,c --metric manhattan {vote} -o fresh{number}.zarr")
    force_cells(monkeypatch.setattr, piece_bytes=2**15)  # For the join of labels.
    pairs_met.clear()
    for number, vote in enumerate(votes):
        assert (
            summary(f"predict train.parquet query.parquet --from near.zarr {vote} -o {number}.zarr")[
                "kernels"
            ]
            == []
        )
        assert contents(f"{number}.zarr") == contents(f"fresh{number}.zarr")
    assert not pairs_met


def test_what_was_no_feature_stays_none_and_a_graph_votes_without_the_row_itself():
    train, _ = write_tables()
    cli("search train.parquet --id name --label y --drop z,t,g -k 3 --include-self -o graph.zarr")
    Path("job.toml").write_text(
        'train = "train.parquet"\nfrom = "graph.zarr"\ntarget = "t"\noutput = "out.csv"\n'
    )
    cli("run job.toml")
    means = [train.t[rows].mean() for _, rows in oracle.lists(features(train), k=3)]
    assert np.allclose(np.genfromtxt("out.csv", delimiter=",", skip_header=1, usecols=1), means)


def test_rows_in_memory_are_known_without_their_labels():
    rows, labels = tied(200), np.arange(200) % 3
    near = tileknn.search(rows, rows[:50] + 0.1, id=np.arange(200) + 7, output="near.zarr")
    found = tileknn.predict(rows, rows[:50] + 0.1, label=labels, from_=near)
    assert np.array_equal(found.prediction, tileknn.predict(rows, rows[:50] + 0.1, label=labels).prediction)
    rows[199, 2] += 1
    with pytest.raises(tileknn.InputError, match="other rows"):
        tileknn.predict(rows, rows[:50] + 0.1, label=labels, from_=near)


def test_a_search_of_anything_else_is_refused():
    train, _ = write_tables()
    train.loc[4, "z"] = None
    train.to_parquet("train.parquet")
    shutil.copy("query.parquet", "copy.parquet")
    search = "search train.parquet query.parquet --id name --bad-rows skip"
    cli(f"{search} --features a,b,c -o near.zarr")
    cli(f"{search} --drop z,t,g -o leaky.zarr")
    cli(f"{search} --features a,b,c --radius 1 -o flat.zarr")
    cli("predict train.parquet copy.parquet --label y --from near.zarr -o copy.csv")
    for options, words in {
        "query.parquet query.parquet --label y --from near.zarr": "other rows",
        "train.parquet train.parquet --label y --from near.zarr": "other rows",
        "train.parquet --label y --from near.zarr": "a search without a QUERY",
        "train.parquet query.parquet --label y --from leaky.zarr": "other features",
        "train.parquet query.parquet --label z --from near.zarr": "other training rows",
        "train.parquet query.parquet --label y --from near.zarr -k 6": "only 5 neighbors",
        "train.parquet query.parquet --label y --from near.zarr --metric cosine": "--metric euclidean",
        "train.parquet query.parquet --label y --from flat.zarr": "--radius",
        "train.parquet query.parquet --label y --from copy.csv": ".zarr output of a search",
    }.items():
        assert words in refusal(f"predict {options} -o out.csv"), options


def test_ground_truth_is_written_as_big_ann_reads_it():
    np.save("rows.npy", rows := tied(70))
    cli("search rows.npy rows.npy --rows 0:20 -k 4 -o truth.ibin")
    words, (distances, indices) = np.fromfile("truth.ibin", "<i4"), oracle.nearest(rows, rows[:20], 4)
    assert words[:82].tolist() == [20, 4, *indices.ravel()]
    assert np.array_equal(words[82:].view("<f4"), distances.ravel().astype("f4"))


def test_an_update_tells_two_arrays_of_one_file_apart():
    rows = np.random.default_rng(0).random((60, 3))
    np.savez("queries.npz", a=rows[:10], b=rows[10:20])
    tileknn.import_data(rows[20:], output="rows.zarr")
    cli("search rows.zarr queries.npz/a -o near.zarr")
    assert "than QUERY's" in refusal("search rows.zarr queries.npz/b -o near.zarr --update")


def test_a_vote_refuses_other_groups_than_those_searched_among():
    rows = np.arange(30)
    np.savez("rows.npz", x=rows[:, None] * [1.0, 2], a=rows % 2, b=rows // 15, y=rows % 3)
    cli("search rows.npz --among same-group --group a -o near.zarr")
    line = "predict rows.npz --from near.zarr --label y -o out.zarr --group"
    assert "among other groups than TRAIN has" in refusal(f"{line} b")
    cli(f"{line} a")
