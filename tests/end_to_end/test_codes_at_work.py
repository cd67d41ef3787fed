"""A model's codes and bundles under kills, on a cluster and an object store, and under a small ceiling."""

import random
from collections import Counter

import numpy as np
import pytest
import zarr

import tileknn
from benchmarks import process
from tests.cells import force_codes
from tests.commands import cli, contents, refusal, summary
from tests.end_to_end.deaths import KILLED, Child
from tests.end_to_end.servers import scheduler, worker
from tests.jobs.test_codes import assert_nearest, correlated
from tests.oracle import nearest

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("kills", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_the_same_fit_after_a_kill_gives_the_undisturbed_files(kills, monkeypatch):
    force_codes(monkeypatch.setattr, chunk_rows=40)
    np.save("rows.npy", correlated(500))
    np.save("groups.npy", (np.arange(500) % 7).astype(str))
    line = "fit rows.npy --group groups.npy -o"
    assert {"code", "bundle"} <= set(summary(f"{line} whole.zarr")["stages"])
    changes = Child(lambda: cli(f"{line} counted.zarr")).changes
    for at in random.Random(0).sample(range(changes * 9 // 10), kills):
        assert Child(lambda at=at: cli(f"{line} {at}.zarr"), at).code == KILLED
        cli(f"{line} {at}.zarr --workers {1 + at % 2}")
        assert contents(f"{at}.zarr") == contents("whole.zarr"), at


@pytest.mark.slow
def test_on_an_object_store_no_row_has_a_request_of_its_own(prefix, s3_proxy):
    rows, queries, model = correlated(32_768, 256), correlated(200, 256, seed=1), f"{prefix}/model.zarr"
    tileknn.fit(rows, group=np.arange(len(rows)) % 8, output=model)
    requests = Counter()

    def count(request):
        requests[request.key.split("/")[-2]] += request.method == "GET"
        return request.send()

    s3_proxy.quirk, megabytes = count, rows.nbytes // 2**20
    for asked, route in ((queries[:6], "model codes"), (queries, "every row")):
        assert tileknn.search(model, asked, dry_run=True).summary["plan"]["route"] == route
        requests.clear()
        assert_nearest(tileknn.search(model, asked, workers=1), rows, asked)
        assert requests["features"] <= megabytes and requests["code_rows"] == 4 * (route == "model codes")
    requests.clear()
    found = tileknn.search(model, queries, among="same-group", query_group=np.full(200, 3), workers=1)
    assert np.array_equal(found.indices, 3 + 8 * nearest(rows[3::8], queries, 5)[1])
    assert 0 < requests["bundle_rows"] <= megabytes // 8 + 3 and not requests["code_rows"]


@pytest.mark.slow
def test_a_cluster_makes_and_searches_them(tmp_path):
    rows, queries = correlated(40_000, 128), correlated(300, 128, seed=1)
    with scheduler(tmp_path) as address, worker(address, tmp_path), worker(address, tmp_path):
        tileknn.fit(rows, group=np.arange(len(rows)) % 8, output="model.zarr", cluster=address)
        found = tileknn.search("model.zarr", queries, output="near.zarr", cluster=address)
    assert_nearest(found, rows, queries)
    assert all(name.startswith("stored") for name in found.summary["kernels"])


@pytest.mark.slow
def test_fitting_and_searching_keep_to_the_ceiling():
    np.save("rows.npy", rows := correlated(400_000, 256, rank=40))
    np.save("groups.npy", np.arange(len(rows)) % 50)
    queries = correlated(3000, 256, seed=1, rank=40)
    queries[:50] *= 1e6  # Their pairs fill the room for those that wait.
    np.save("queries.npy", queries)
    line = "fit rows.npy --group groups.npy -o model.zarr"
    least = refusal(f"{line} --memory 350MB").split("--memory ")[-1].split("MB")[0]
    assert process.tileknn(*line.split(), "--memory", f"{least}MB").peak <= int(least) * 1e6
    run = process.tileknn("search", "model.zarr", "queries.npy", "-o", "near.zarr", "--memory", "600MB")
    assert run.peak <= 6e8 and any(name.startswith("stored") for name in run.summary["kernels"])
    assert np.array_equal(zarr.open_group("near.zarr")["indices"][49:51], nearest(rows, queries[49:51], 5)[1])
