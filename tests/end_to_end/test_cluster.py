"""dask.distributed, with schedulers and workers that are processes in other working directories."""

import datetime
import json
import os
import shutil

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client

import tileknn
from tests.commands import blobs, chunks, cli, names, process, refusal, start, summary, wait_for
from tests.end_to_end.servers import listening, scheduler, worker


@pytest.fixture
def elsewhere(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture
def address(elsewhere):
    with scheduler(elsewhere) as address:
        yield address


def test_a_local_cluster_listens_on_loopback_only_and_gives_the_same_bytes(job):
    addresses = set()
    with start(f"{job.plain} --cluster local --workers 2 --span-rows 3000 --quiet") as running:
        while running.poll() is None:
            addresses |= listening(running.pid)
        errors = running.communicate()[1]
    assert (running.returncode, errors, addresses) == (0, "", {"127.0.0.1"})
    assert chunks("out.zarr") == job.expected


def test_workers_join_and_die_mid_run(job, address, elsewhere):
    with start(
        f"{job.plain} --block-rows 128 --span-rows 2000 --cluster {elsewhere}/scheduler.json --json"
    ) as running:
        with worker(address, elsewhere):
            wait_for(job.receipts)
        before = len(job.receipts())
        with worker(address, elsewhere, "--nthreads", "2"):
            with worker(address, elsewhere):
                wait_for(lambda: len(job.receipts()) > before + 1 or running.poll() is not None)
            out, errors = running.communicate()
    assert running.returncode == 0, errors
    assert chunks("out.zarr") == job.expected and json.loads(out)["scores"] == job.scores


def test_a_killed_clients_workers_do_not_harm_a_run_with_other_settings(job, address, elsewhere):
    with worker(address, elsewhere):
        with start(f"{job.line} -k 2 --cluster {address}") as running:
            wait_for(job.partials)
            running.kill()
        cli(f"{job.plain} --cluster {address}")
    assert chunks("out.zarr") == job.expected and ".out.zarr.tileknn" not in names()


def test_a_client_with_arrays_folds_and_bad_input(here, address, elsewhere):
    rows, labels = blobs(300)
    options = {"label": labels, "scale": "standard", "pca": 2, "k": [1, 5]}
    with worker(address, elsewhere), Client(address) as client:
        remote, local = (
            tileknn.cross_validate(rows, client=client, scratch=here, **options),
            tileknn.cross_validate(rows, **options),
        )
        assert remote.summary["results"] == local.summary["results"] and np.array_equal(
            remote.distances, local.distances
        )
        with pytest.raises(tileknn.InputError, match=r"row 0.*zero vector"):
            tileknn.search(rows, np.zeros((1, 4)), metric="cosine", client=client, scratch=here)
        assert client.status == "running"
    assert names() == []


def test_memory_comes_from_the_workers_limits(job, address, elsewhere):
    with worker(address, elsewhere, "--memory-limit", "300MB"):
        assert "--memory-limit" in refusal(f"{job.plain} --cluster {address}")
    with worker(address, elsewhere, "--memory-limit", "700MB"), Client(address) as client:
        wait_for(
            lambda: [one["memory_limit"] for one in client.scheduler_info()["workers"].values()] == [7e8]
        )
        plan = summary(f"{job.plain} --cluster {address} --dry-run")["plan"]
    assert plan["projected_memory"] < plan["memory_ceiling"] == 7e8


def test_a_worker_with_another_version(job, address, elsewhere):
    older = "import tileknn.version; tileknn.version.__version__ = '0.0.1'"
    with worker(address, elsewhere, "--preload", older):
        assert "runs tileknn version 0.0.1" in refusal(f"{job.plain} --cluster {address}")


def test_an_endless_recursion_on_a_worker_ends_the_job(job, address, elsewhere):
    broken = "from tileknn.storage.location import Location; Location.exists = lambda self: self.exists()"
    with (
        worker(address, elsewhere, "--preload", broken),
        Client(address) as client,
        pytest.raises(RecursionError),
    ):
        tileknn.predict("train.zarr", "query.zarr", output="out.zarr", client=client)


@pytest.mark.parametrize("unseen", ["input", "output"])
def test_a_worker_that_cannot_see_the_store(job, address, elsewhere, unseen):
    # This path leads each process to its own working directory, as a node's local disk would.
    line = job.plain.replace("train.zarr" if unseen == "input" else "out.zarr", "/proc/self/cwd/private.zarr")
    if unseen == "input":
        shutil.copytree("train.zarr", "private.zarr")
    with worker(address, elsewhere):
        assert "cannot see /proc/self/cwd" in refusal(f"{line} --cluster {address}")


def test_a_cluster_without_workers_fails_in_the_end(job, address):
    assert "no workers" in cli(f"{job.plain} --cluster {address} --worker-wait 0.3", 1).stderr


def write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=tileknn-test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    path.write_bytes(
        certificate.public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


@pytest.mark.slow
def test_tls(job, elsewhere):
    write_certificate(pem := elsewhere / "tls.pem")
    keys = ("CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT")
    env = os.environ | {f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(pem) for key in keys}
    env["DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"] = "True"
    with (
        scheduler(elsewhere, "tls", env=env) as address,
        worker(address, elsewhere, "--protocol", "tls", env=env),
    ):
        assert "TLS" in process(f"{job.plain} --cluster {address}", 2)[1]
        process(f"{job.plain} --cluster {address}", env=env)
    assert chunks("out.zarr") == job.expected
