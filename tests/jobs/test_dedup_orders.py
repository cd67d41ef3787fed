"""`dedup` at radius 0, in an order of preference, within groups, and under a mask."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.commands import cli, contents, refusal, summary
from tests.jobs.questions import fail_once, tied
from tileknn.pipeline.dedup import copies, decisions, ranked, ranks, records
from tileknn.pipeline.kernels import thinning
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.pipeline.stages import leaves

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def small_pieces(monkeypatch):
    """A few hundred rows take many buckets, passes and leaves, and many rows that differ share a key."""
    monkeypatch.setattr(SIZES, "piece_bytes", 2**12)
    monkeypatch.setattr(SIZES, "most_slices", 4)
    monkeypatch.setattr(copies, "_BUCKET_KEYS", 4)
    monkeypatch.setattr(ranks, "_CHUNK_ROWS", 64)
    monkeypatch.setattr(leaves, "_MOST_LEAF_ROWS", 64)
    monkeypatch.setattr(thinning, "_ONE_BY_ONE_ROWS", 16)


def assert_decided(found, expected):
    assert np.array_equal(found.duplicate_of, expected[1])
    assert np.array_equal(found.distance, expected[0], equal_nan=True)


def widely_spread(rows):
    """The rows as sparse ones that are too wide to be filled, and so stay sparse."""
    narrow = scipy.sparse.csr_array(rows)
    return scipy.sparse.csr_array((narrow.data, narrow.indices, narrow.indptr), (len(rows), 2**21))


@pytest.mark.usefixtures("small_pieces")
@settings(max_examples=30)
@given(st.integers(1, 250), st.sampled_from([0, 1]), *[st.booleans()] * 4)
def test_the_decisions_are_the_oracles(count, radius, prefers, has_groups, is_masked, is_sparse):
    random, rows = np.random.default_rng(count), tied(count, 2, count)
    prefer = [None if value == 0 else value - 3 for value in random.integers(0, 6, count).tolist()]
    groups, inside = random.choice(["a", "b", "c"], count), random.random(count) < 0.7
    options = {"prefer": np.array(prefer, float)} if prefers else {}
    options |= {"group": groups, "among": "same-group"} if has_groups else {}
    inside[0], data = True, widely_spread(rows) if is_sparse else rows
    if is_masked:
        options |= {"target": inside.astype(float), "where": "target > 0"}
    found = tileknn.dedup(data, radius=radius, **options)
    asked = (prefer, prefers), (groups, has_groups), (inside, is_masked)
    expected = oracle.duplicates(
        rows, radius, "euclidean", None, *(one if is_so else None for one, is_so in asked)
    )
    assert_decided(found, expected)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("metric", "values", "is_sparse"),
    [
        *((name, [0.0, -0.0, 5e-324, 1e-200, 1], False) for name in ("euclidean", "hamming", "jaccard")),
        ("cosine", [0.0, -0.0, 1, 2, 3, 6], False),
        ("cosine", [0.0, 1, 2, 3, 6], True),
        ("cosine", [0.0, 1e-200, 2e-200, 1], False),
        ("jaccard", [0, 1, 2], True),
        ("haversine", [0.0, 1e-300, 45, 90], False),
        ("haversine", [0.0, 45, 90, -90], False),
    ],
)
def test_copies_are_the_rows_at_distance_0_equal_or_not(metric, values, is_sparse):
    rows = np.random.default_rng(0).choice(np.array(values, float), (200, 2 if metric == "haversine" else 3))
    rows = rows[rows.any(axis=1)]
    found = tileknn.dedup(widely_spread(rows) if is_sparse else rows, metric=metric)
    assert_decided(found, oracle.duplicates(rows, 0, metric))
    is_too_fine = metric in ("cosine", "haversine") and 0 < values[1] < 1e-100
    assert ("hashes" in found.summary["kernels"]) != is_too_fine


def test_a_byte_is_the_same_with_and_without_its_sign():
    found = tileknn.dedup([[255, 1], [-1, 1], [127, 1]], metric="hamming", packed_bits=True)
    assert found.duplicate_of.tolist() == [-1, 0, -1]


@pytest.mark.usefixtures("small_pieces")
def test_very_many_copies_are_never_held_at_once(monkeypatch):
    held, firsts = [], copies._firsts
    monkeypatch.setattr(copies, "_firsts", lambda kind, batch: held.append(len(batch)) or firsts(kind, batch))
    found = tileknn.dedup(np.ones((2000, 2)), prefer=np.arange(2000) % 1500)
    assert found.duplicate_of.tolist() == [1499] * 1499 + [-1] + [1499] * 500 and max(held) < 100


@pytest.mark.usefixtures("small_pieces")
def test_the_longest_sparse_rows_may_all_come_first(monkeypatch):
    sizes, save = [], ranked.save_part
    monkeypatch.setattr(ranked, "save_part", lambda *given: sizes.append(given[1].nbytes) or save(*given))
    rows = np.zeros((300, 60))
    rows[:, :2], rows[::15, 2:] = tied(300, 2, 0), 1
    lengths = np.count_nonzero(rows, axis=1)
    found = tileknn.dedup(widely_spread(rows), radius=1, prefer=lengths)
    assert_decided(found, oracle.duplicates(rows, 1, prefer=lengths.tolist()))
    assert max(sizes) < 1.25 * SIZES.piece_bytes


@pytest.mark.parametrize(
    "cells",
    [
        ["", "-inf", "9", "1e1"],
        ["NA", "False", "True", "true"],
        ["0", str(2**62), str(2**62 + 1), str(2**62 + 2)],
        ["", "1969-12-31", "2024-03-01T12:00+02:00", "2024-03-01 11:00"],
        ["-", "0,5", "1,25", "1.000,5"],
    ],
)
def test_each_kind_of_value_has_its_order(cells):
    """The cells ascend, and each pair of them stands on equal rows, the better one last."""
    lines = [f"{number};{cell}\n" for number in range(3) for cell in cells[number : number + 2]]
    Path("rows.csv").write_text("".join(["x;worth\n", *lines]))
    found = tileknn.dedup("rows.csv", prefer="worth", decimal="comma" if "0,5" in cells else None)
    assert found.duplicate_of.tolist() == [1, -1, 3, -1, *([-1, 4] if "true" in cells else [5, -1])]


def write_table(count=300):
    random = np.random.default_rng(0)
    table = pd.DataFrame(tied(count, 2, 0), columns=["a", "b"])
    table["worth"], table["shop"] = random.integers(0, 9, count), random.choice(["x", "y"], count)
    table["day"] = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(table.worth, "D")
    table.to_parquet("rows.parquet")
    return table


def test_the_column_may_come_from_anywhere():
    table = write_table()
    rows, expected = table[["a", "b"]], oracle.duplicates(table[["a", "b"]], 0, prefer=table.worth.tolist())
    np.save("worth.npy", table.worth)
    cli("import rows.parquet --target worth --time day --features a,b -o rows.zarr")
    cli("import rows.parquet --features a,b,worth -o wide.zarr")
    cli("import rows.parquet --features a,b --keep shop,day -o kept.zarr")
    cli("fit rows.zarr --scale none -o model.zarr")
    for data, options in [
        (table, {"prefer": table.worth, "drop": "shop,day"}),
        (table, {"prefer": "worth", "target": "worth", "keep": "worth", "drop": "shop,day"}),
        ("rows.parquet", {"prefer": "day", "drop": "shop,worth"}),
        (rows.to_numpy(), {"prefer": "worth.npy"}),
        (rows.to_numpy(), {"prefer": "rows.parquet/day"}),
        ("rows.zarr", {"prefer": "worth"}),
        ("rows.zarr", {"prefer": "day"}),
        ("wide.zarr", {"prefer": "worth"}),
        ("kept.zarr", {"prefer": "day", "keep": "shop"}),
        ("model.zarr", {"prefer": "worth"}),
    ]:
        assert_decided(tileknn.dedup(data, **options), expected)
    job = 'command = "dedup"\ndata = "rows.parquet"\nprefer = "day"\ngroup = "shop"\namong = "same-group"\n'
    Path("job.toml").write_text(f'{job}output = "out.zarr"\n')
    cli("run job.toml")
    cli("report out.zarr -o page.html")
    assert "a preferred kept row of its group" in Path("page.html").read_text()


@pytest.mark.parametrize("radius", [0, 1])
def test_deleted_rows_and_those_that_fail_a_condition_take_no_part(radius):
    table = write_table()
    tileknn.import_data(table, features="a,b", id=np.arange(300), keep="worth,shop", output="rows.zarr")
    tileknn.delete("rows.zarr", gone := np.flatnonzero(table.worth == 8))
    found = tileknn.dedup("rows.zarr", radius=radius, prefer="worth", where="shop == 'x'")
    inside = (table.shop == "x") & (table.worth < 8)
    expected = oracle.duplicates(table[["a", "b"]], radius, prefer=table.worth.tolist(), inside=inside)
    assert_decided(found, expected)
    assert not found.keep[gone].any() and found.keep[(table.shop == "y") & (table.worth < 8)].all()


def test_what_has_no_order_is_refused():
    write_table()
    line = "dedup rows.parquet --features a,b -o out.csv"
    assert "row 0 (counting from 0): --prefer takes numbers or ISO dates" in refusal(f"{line} --prefer shop")
    assert "both the --prefer and a feature" in refusal(f"{line} --prefer a")
    assert "only --among same-group" in refusal(f"{line} --group shop --among other-groups")
    with pytest.raises(tileknn.InputError, match="a number in row 0 and a date in row 2"):
        tileknn.dedup(np.ones((3, 1)), prefer=["7", "", "2024-01-01"])


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("radius", "owner", "step"),
    [
        (0, decisions, "_read_block"),
        (0, records.RowRecords, "groups"),
        (1, ranked, "save_part"),
        (1, leaves._Leaves, "decide"),
    ],
)
def test_no_interruption_and_no_damage_changes_a_byte(radius, owner, step, here, monkeypatch):
    table = write_table()
    table.loc[[3, 200], "a"] = np.nan
    table.to_parquet("rows.parquet")
    line = "dedup rows.parquet --features a,b --prefer day --group shop --among same-group --bad-rows skip"
    line += f" --radius {radius}"
    assert summary(f"{line} -o whole.zarr")["unanswered"] == 2
    fail_once(monkeypatch, owner, step, 3)
    cli(f"{line} -o out.zarr", 130)
    next(here.glob(".out*/*/dedup-*/preference/ranks/c.*")).write_bytes(b"damaged")
    next(here.glob(".out*/*/dedup-*/**/*.piece")).write_bytes(b"damaged")
    assert summary(f"{line} -o out.zarr")["blocks"]["reused"]
    assert contents("out.zarr") == contents("whole.zarr")
