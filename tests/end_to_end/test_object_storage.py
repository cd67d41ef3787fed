"""Inputs and outputs on a real S3 server: SeaweedFS where it is installed, and otherwise moto's."""

import json
import uuid
from pathlib import Path

import pytest
import zarr

from tests.commands import chunks, cli, contents, process, refusal, start, summary, wait_for, write_blobs


def download(server, url):
    folder = Path(uuid.uuid4().hex)
    server.get(url, str(folder), recursive=True)
    return folder


@pytest.mark.slow
def test_from_s3_to_s3_through_a_kill_on_a_cluster(job, server, prefix):
    for name in ("train", "query"):
        cli(f"import {name}.zarr -o {prefix}/{name}.zarr")
    line = f"predict {prefix}/train.zarr {prefix}/query.zarr -o {prefix}/out.zarr"
    with start(f"{line} --block-rows 64 --span-rows 5000") as killed:
        receipts = f"{prefix}/.out.zarr.tileknn/*/*/receipts/*"
        wait_for(lambda: killed.poll() is not None or server.glob(receipts))
        killed.kill()
    assert not server.exists(f"{prefix}/out.zarr")
    out, errors = process(f"{line} --cluster local --json")
    result = download(server, f"{prefix}/out.zarr")
    assert json.loads(out)["blocks"]["reused"] and chunks(result) == job.expected
    # SeaweedFS may go on listing empty folders.
    left = server.find(f"{prefix}/.out.zarr.tileknn", detail=True).values()
    assert summary(line)["already_done"] and not [entry for entry in left if entry["type"] == "file"]
    assert "dummy-" not in out + errors + str(contents(result))
    assert "--overwrite" in refusal(f"{line} -k 1 --rows :10")
    cli(f"{line} -k 1 --rows :10 --overwrite")
    assert zarr.open_array(download(server, f"{prefix}/out.zarr") / "indices", mode="r").shape == (10, 1)
    server.rm(f"{prefix}/train.zarr/features/c.0.0")
    assert "features/c.0.0 is missing" in refusal(f"info {prefix}/train.zarr --verify")


@pytest.mark.parametrize("suffix", ["csv", "zarr"])
def test_an_inbox_and_its_held_outputs(here, server, prefix, suffix):
    write_blobs("train.csv", 100)
    write_blobs("inbox/good.csv", 40, seed=1)
    write_blobs("inbox/cents.csv", 40, seed=2, price=lambda dollars: dollars * 100)
    cli("fit train.csv --label kind -o model.zarr")
    server.put("inbox", f"{prefix}/inbox", recursive=True)
    Path("job.toml").write_text(
        f'train = "model.zarr"\nquery = "{prefix}/inbox/*.csv"\nmax_drift = 1\n'
        f'output = "{prefix}/scored/{{stem}}.{suffix}"'
    )

    def run(code, options=""):
        done = summary(f"run job.toml {options}", code)
        server.invalidate_cache()
        found = (path.partition("/scored/")[2].partition(".")[0] for path in server.find(f"{prefix}/scored"))
        return done["done"], sorted(set(found) - {"", "_held/"})

    assert run(3) == (2, ["_held/cents", "good"])
    cli("fit train.csv --label kind -k 1 -o model.zarr --overwrite")
    assert run(3) == (0, ["_held/cents", "good"])
    assert run(0, "--accept cents.csv") == (1, ["cents", "good"])
    server.rm(f"{prefix}/scored/good.{suffix}", recursive=True)
    assert run(0) == (1, ["cents", "good"]) and run(0)[0] == 0
    assert run(3, "--rescore") == (1, ["_held/cents", "cents", "good"])
    server.put("inbox/good.csv", f"{prefix}/inbox/cents.csv")
    assert run(0) == (1, ["cents", "good"])
