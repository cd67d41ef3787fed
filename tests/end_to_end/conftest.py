import errno
import os
import uuid
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fsspec.config
import numpy as np
import pytest
import s3fs

import tileknn
from tests.commands import chunks
from tests.end_to_end import store_proxy
from tests.end_to_end.deaths import failing, plain_file_system, warm_s3_clients, without_flock
from tests.end_to_end.servers import azure_connection, azure_server, s3_server

# Kinds of `place`, besides disk, s3 and azure.
VOLUMES = {
    "plain": plain_file_system,
    "flock 524": partial(without_flock, failing(524)),
    "flock for all": partial(without_flock, lambda *_: None),
    "no chmod": partial(mock.patch.object, os, "chmod", failing(errno.EPERM)),
}
S3_QUIRKS = {
    "one etag": store_proxy.one_etag,
    "new etags": store_proxy.new_etag_for_each_upload,
    "no checksums": store_proxy.no_checksums,
    "no quoted if-match": store_proxy.no_if_match,
    "no if-match": partial(store_proxy.no_if_match, ""),
}
AZURE_QUIRKS = {"pending copies": store_proxy.pending_copies}


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    for name, rows in (("train", 40_000), ("query", 1024)):
        tileknn.import_data(
            rng.integers(0, 4, (rows, 32), np.uint8),
            label=rng.integers(0, 5, rows),
            output=folder / f"{name}.zarr",
        )
    expected = tileknn.predict(folder / "train.zarr", folder / "query.zarr", output=folder / "expected.zarr")
    return folder, expected.summary["scores"]


@pytest.fixture
def job(inputs, here):
    """A job of thousands of short tasks, so that there is time to break it. Its paths are relative."""
    folder, scores = inputs
    for name in ("train.zarr", "query.zarr"):
        Path(name).symlink_to(folder / name)
    return SimpleNamespace(
        plain="predict train.zarr query.zarr -o out.zarr",
        line="predict train.zarr query.zarr -o out.zarr --block-rows 128 --span-rows 400",
        expected=chunks(folder / "expected.zarr"),
        scores=scores,
        receipts=lambda: _found(here, "receipts", ".done"),
        partials=lambda: _found(here, "partials", ".topk"),
    )


def _found(here, folder, suffix):
    try:
        return sorted(here.glob(f".out.*.tileknn/*/*/{folder}/*{suffix}"))
    except FileNotFoundError:  # Removed while being listed.
        return []


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with warm_s3_clients(), s3_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture
def prefix(server):
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def s3_proxy(server, monkeypatch):
    """Meanwhile s3:// goes through this proxy."""
    with store_proxy.proxy_to(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": proxy.url})
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy


@pytest.fixture(scope="package")
def azurite(tmp_path_factory):
    with azure_server(tmp_path_factory.mktemp("azure")) as url:
        yield url


@pytest.fixture
def container(azurite, monkeypatch):
    """An empty folder on Azure."""
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": azure_connection(azurite)})
    return f"abfs://tests/{uuid.uuid4().hex}"


@pytest.fixture
def azure_proxy(azurite, container, monkeypatch):
    """Meanwhile abfs:// goes through this proxy."""
    with store_proxy.proxy_to(azurite) as proxy:
        monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": azure_connection(proxy.url)})
        yield proxy


@pytest.fixture
def place(kind, here, request, monkeypatch):
    """An empty folder on a store of the test's `kind`."""
    if kind == "no checksums":  # As the message says.
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    for name, quirks, proxy, folder in [
        ("s3", S3_QUIRKS, "s3_proxy", "prefix"),
        ("azure", AZURE_QUIRKS, "azure_proxy", "container"),
    ]:
        if kind in quirks:
            request.getfixturevalue(proxy).quirk = quirks[kind]()
        if kind in (name, *quirks):
            yield request.getfixturevalue(folder)
            return
    (here / "out").mkdir()
    with VOLUMES.get(kind, nullcontext)():
        yield str(here / "out")
