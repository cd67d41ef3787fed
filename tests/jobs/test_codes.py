"""A model keeps codes and bundles of its groups. They change what a search reads, and never its answer."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray

import tileknn
from tests import oracle
from tests.cells import force_cells, force_codes
from tests.commands import chunks
from tests.end_to_end.deaths import small_chunks
from tests.jobs.questions import assert_flat, assert_padded, fail_once
from tileknn.errors import DamagedChunkError
from tileknn.jobs.commands import query
from tileknn.pipeline.codes import making
from tileknn.pipeline.view import Mask
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.chunks import ChunkedRows

pytestmark = pytest.mark.usefixtures("here")


def correlated(rows, width=64, seed=0, rank=8):
    random = np.random.default_rng(seed)
    mixing = np.random.default_rng(9).standard_normal((rank, width))
    return (
        random.standard_normal((rows, rank)) @ mixing + 0.05 * random.standard_normal((rows, width))
    ).astype("f4")


ROWS, QUERIES = correlated(3000), correlated(150, seed=1)
GROUPS = np.random.default_rng(2).integers(0, 10, len(ROWS))


@pytest.fixture
def forced(monkeypatch):
    force_codes(monkeypatch.setattr, chunk_rows=200)
    with small_chunks(100):
        yield


@pytest.fixture
def read(monkeypatch):
    """The bytes that are read of each array."""
    counts = Counter()
    for name, method in [(name, getattr(ChunkedRows, name)) for name in ("_checked_content", "read_runs")]:

        def counted(rows, *given, read=method):
            counts[rows.location.name] += (values := read(rows, *given)).nbytes
            return values

        monkeypatch.setattr(ChunkedRows, name, counted)
    return counts


def route(*inputs, **options):
    return tileknn.search(*inputs, **options, dry_run=True).summary["plan"]["route"]


def assert_nearest(found, rows, queries, k=5, metric="euclidean"):
    np.testing.assert_equal((found.distances, found.indices), tuple(oracle.nearest(rows, queries, k, metric)))


def test_a_small_batch_on_a_large_model_reads_about_a_quarter_of_it(read):
    rows, queries = correlated(49_152, 256), correlated(3, 256, seed=1)
    tileknn.fit(rows, metric="cosine", output="model.zarr")
    assert route("model.zarr", queries) == "model codes"
    read.clear()
    # One task, since each reads the check words, which are a small model's only chunk of them.
    assert_nearest(tileknn.search("model.zarr", queries, workers=1), rows, queries, metric="cosine")
    assert read["features"] < 0.005 * rows.nbytes and read.total() < 0.29 * rows.nbytes
    assert route("model.zarr", queries, metric="euclidean") == "every row"
    assert_nearest(tileknn.search("model.zarr", queries, metric="euclidean"), rows, queries)


@pytest.mark.parametrize("options", [{}, {"metric": "manhattan"}])
def test_a_model_without_codes_keeps_the_earlier_format(options, monkeypatch):
    if options:
        force_codes(monkeypatch.setattr)
    tileknn.fit(ROWS, output="model.zarr", **options)
    assert xarray.open_zarr("model.zarr").attrs["tileknn"]["format_version"] == 2
    assert route("model.zarr", QUERIES) == "every row"


@pytest.mark.usefixtures("forced")
class TestWithCodes:
    @pytest.mark.parametrize("output", [None, "model.zarr"])
    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
    def test_many_queries_are_tested_on_the_projection(self, dtype, output):
        rows = (100 * ROWS).astype(dtype)
        found = tileknn.search(tileknn.fit(rows, output=output), 100 * QUERIES, k=2, workers=1)
        assert_nearest(found, rows, 100 * QUERIES, 2)
        assert any("stored projection" in name for name in found.summary["kernels"])
        assert all(name.startswith("stored") for name in found.summary["kernels"])

    def test_the_store_opens_in_xarray_and_has_the_documented_records(self):
        tileknn.fit(ROWS, group=GROUPS.astype(str), output="model.zarr")
        model = xarray.open_zarr("model.zarr", mask_and_scale=False)
        assert model.attrs["tileknn"]["format_version"] == 3
        records = model["code_rows"].values
        steps, residuals = records[:, -16:-8].copy().view("<f4").T
        vectors = model["code_gain"].values * (ROWS - model["code_center"].values)
        misses = np.linalg.norm(vectors - steps[:, None] * (records[:, :64] - 128.0), axis=1)
        assert (misses <= residuals).all() and (residuals < 1.1 * misses).all()

    @pytest.mark.parametrize("factor", [1e-30, 1e3, 1e30])
    def test_queries_far_outside_the_rows(self, factor):
        queries = np.vstack([QUERIES * factor, QUERIES[:5] + factor])
        found = tileknn.search(tileknn.fit(ROWS, output="model.zarr"), queries)
        assert_nearest(found, ROWS, queries)

    def test_rows_that_codes_cannot_tell_apart_are_left_to_an_ordinary_scan(self):
        rows, queries = (np.where(one[:, :1] > 0, 1, -1) + 1e-5 * one for one in (ROWS, QUERIES))
        found = tileknn.search(tileknn.fit(rows), queries, workers=1)
        assert_nearest(found, rows, queries)
        assert {name.startswith("stored") for name in found.summary["kernels"]} == {True, False}
        radius = float(np.median(found.distances))
        assert_flat(
            tileknn.search(tileknn.fit(rows), queries, radius=radius),
            oracle.lists(rows, queries, radius=radius),
        )

    @pytest.mark.parametrize("options", [{"scale": "standard"}, {"scale": "standard", "pca": 6}])
    def test_rows_are_fetched_through_the_encoding_and_the_transform(self, options):
        table = (
            pd.DataFrame(ROWS[:, :9].astype("f8")).add_prefix("x").assign(kind=np.where(GROUPS > 3, "a", "b"))
        )
        table.loc[::7, "x1"] = np.nan
        options = options | {"impute": "median", "categorical": ["kind"]}
        tileknn.fit(table, output="model.zarr", **options)
        found, expected = (
            tileknn.search("model.zarr", table[:20]),
            tileknn.search(table, table[:20], **options),
        )
        assert any(name.startswith("stored") for name in found.summary["kernels"])
        np.testing.assert_equal((found.distances, found.indices), (expected.distances, expected.indices))

    @pytest.mark.parametrize(
        "array", ["features", "code_rows", "code_projected", "code_checks", "code_center"]
    )
    def test_damage_is_an_error(self, array):
        tileknn.fit(ROWS, output="model.zarr")
        for chunk in Path("model.zarr", array).glob("c.*"):
            content = np.fromfile(chunk, np.uint8)
            content[::256] ^= 1
            content.tofile(chunk)
        with pytest.raises(DamagedChunkError, match=r"fails? (its|their) check"):
            tileknn.search("model.zarr", QUERIES, workers=1)

    @pytest.mark.parametrize(("fitted", "asked"), [(5, 1), (5, 32), (40, 7)])
    def test_another_k_is_judged_by_the_same_typical_distances_without_a_search(self, fitted, asked, read):
        tileknn.fit(ROWS, k=fitted, output="model.zarr")
        read.clear()
        tileknn.search("model.zarr", QUERIES[:1], k=asked, output="near.zarr", workers=1)
        assert read["code_rows"] == 80 * len(ROWS)
        own = tileknn.fit(ROWS, k=asked, output="own.zarr")
        tileknn.search(own, QUERIES[:1], output="own-near.zarr")
        ours, theirs = (xarray.open_zarr(name).attrs["tileknn"] for name in ("near.zarr", "own-near.zarr"))
        assert ours["typical_distances"] == theirs["typical_distances"]
        means = oracle.nearest(ROWS, ROWS[:600], asked + 1)[0][:, 1:].mean(axis=1)
        assert ours["typical_distances"][50] == pytest.approx(np.median(means), rel=0.05)

    def test_a_fit_resumes_after_the_blocks_that_it_has_coded(self, monkeypatch):
        tileknn.fit(ROWS, output="whole.zarr", workers=2)
        fail_once(monkeypatch, making, "_code", 3)
        with pytest.raises(KeyboardInterrupt):
            tileknn.fit(ROWS, output="model.zarr", workers=1)
        coded, code = [], making._code
        monkeypatch.setattr(making, "_code", lambda *given: coded.append(given[-1]) or code(*given))
        tileknn.fit(ROWS, output="model.zarr", workers=1)
        assert 0 < len(coded) < 4 and chunks("model.zarr") == chunks("whole.zarr")

    @pytest.mark.parametrize("kinds", [(int, int), (str, str), (int, str), (str, int)])
    def test_a_search_within_groups_reads_only_those(self, kinds, read):
        tileknn.fit(ROWS, group=GROUPS.astype(kinds[0]), output="model.zarr")
        asked = np.array([3, 3, 77])
        options = {"among": "same-group", "query_group": asked.astype(kinds[1])}
        assert route("model.zarr", QUERIES[:3], **options) == "model bundles"
        read.clear()
        found = tileknn.search("model.zarr", QUERIES[:3], **options, output="near.zarr")
        assert_padded(found, oracle.lists(ROWS, QUERIES[:3], k=5, among="same-group", groups=(GROUPS, asked)))
        assert read["bundle_rows"] == ROWS[GROUPS == 3].nbytes
        assert not read["code_rows"] and not read["bundle_numbers"] and read["features"] < 1000

    @pytest.mark.parametrize("name", ["model codes", "model bundles", "model cells"])
    @pytest.mark.parametrize("question", [{"k": 5}, {"radius": 15.0}])
    def test_only_the_rows_that_a_mask_passes_are_searched(self, name, question, monkeypatch, read):
        if name == "model cells":
            force_cells(monkeypatch.setattr, arranged_queries=False, piece_bytes=2**18)
        tileknn.fit(ROWS, group=GROUPS, output="model.zarr")
        passes = (np.arange(len(ROWS)) >= 2000) & (np.arange(len(ROWS)) % 3 > 0) & (GROUPS != 5)
        mask, plain = Mask(MemoryRows(passes.astype(int)), 1, inside=True), query._question

        def masked(job, training, rows, queries):
            return plain(job, training, replace(rows, mask=mask), queries)

        monkeypatch.setattr(query, "_question", masked)
        among, asked = "same-group" if name == "model bundles" else None, GROUPS[: len(QUERIES)]
        options = question | ({"among": among, "query_group": asked} if among else {})
        assert route("model.zarr", QUERIES, **options) == name
        read.clear()
        found = tileknn.search("model.zarr", QUERIES, **options, workers=1)
        lists = oracle.lists(ROWS[passes], QUERIES, **question, among=among, groups=(GROUPS[passes], asked))
        lists = [(distances, np.flatnonzero(passes)[places]) for distances, places in lists]
        (assert_padded if "k" in question else assert_flat)(found, lists)
        assert read["code_rows"] <= 1000 * 80 and read["bundle_rows"] <= ROWS[passes].nbytes

    @pytest.mark.parametrize("name", ["model codes", "model bundles"])
    @pytest.mark.parametrize("question", [{"k": 5}, {"radius": 15.0}])
    def test_rows_that_were_deleted_before_the_fit_are_left_out(self, name, question):
        numbers, asked = np.arange(len(ROWS)), GROUPS[::20]
        is_live = (numbers >= 450) & (numbers % 40 > 0) & (GROUPS != 5)  # Whole chunks and a group go too.
        tileknn.import_data(ROWS, id=numbers, group=GROUPS, output="rows.zarr")
        tileknn.delete("rows.zarr", numbers[~is_live])
        tileknn.fit("rows.zarr", output="model.zarr")
        # A deleted row is blanked, so the origin would find it, as would its own copy.
        queries, among = np.vstack([0 * ROWS[:1], ROWS[20::20]]), "same-group" if "bundles" in name else None
        options = question | ({"among": among, "query_group": asked} if among else {})
        assert route("model.zarr", queries, **options) == name
        lists = oracle.lists(ROWS[is_live], queries, **question, among=among, groups=(GROUPS[is_live], asked))
        lists = [(distances, numbers[is_live][places]) for distances, places in lists]
        found = tileknn.search("model.zarr", queries, **options)
        (assert_padded if "k" in question else assert_flat)(found, lists)

    def test_a_fitted_estimator_keeps_its_codes(self, monkeypatch):
        made, make = [], making.make_codes
        monkeypatch.setattr(making, "make_codes", lambda *given: made.append(given) or make(*given))
        fitted = tileknn.NearestNeighbors(metric="cosine").fit(ROWS)
        for queries, k, count in ((QUERIES, 5, 0), (QUERIES, 5, 1), (QUERIES[:1], 2, 1)):
            np.testing.assert_equal(
                fitted.kneighbors(queries, k), tuple(oracle.nearest(ROWS, queries, k, "cosine"))
            )
            assert len(made) == count
