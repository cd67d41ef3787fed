"""Real servers, ended by their process ids. `host` is loopback, or an address in a test's own network."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import psutil

from tests.commands import wait_for

AZURE_ACCOUNT, AZURE_KEY = "dummy", base64.b64encode(b"dummy-secret").decode()


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def accepts(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def listening(pid):
    """The addresses on which a process and its children listen."""
    try:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return {
            one.laddr.ip for member in family for one in member.net_connections() if one.status == "LISTEN"
        }
    except psutil.Error:
        return set()


@contextmanager
def running(command, **options):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def scheduler(folder, protocol="tcp", *, host="127.0.0.1", **options):
    """Yields its address, and leaves `scheduler.json` in `folder`."""
    (port,) = free_ports(1)
    command = [
        sys.executable,
        "-m",
        "dask",
        "scheduler",
        "--host",
        host,
        "--port",
        port,
        "--protocol",
        protocol,
    ]
    command += [
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        folder / "scheduler.json",
    ]
    with running(command, cwd=folder, **options):
        wait_for((folder / "scheduler.json").exists)
        yield f"{protocol}://{host}:{port}"


def worker(address, folder, *more, host="127.0.0.1", within=(), **options):
    """`within` is a command that runs it on another host."""
    command = [
        sys.executable,
        "-m",
        "dask",
        "worker",
        address,
        "--host",
        host,
        "--no-nanny",
        "--nthreads",
        "1",
    ]
    command += [
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--memory-limit",
        "1GB",
        "--local-directory",
        folder,
    ]
    return running([*within, *command, *more], cwd=folder, **options)


def seaweed_command(folder, port, host="127.0.0.1"):
    credentials = [
        {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    ]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    numbers = dict(zip(ports, free_ports(len(ports)), strict=True)) | {"-s3.port": port}
    command = [
        "weed",
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        f"-s3.ip.bind={host}",
    ]
    command += [f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.peers=none"]
    return command + [f"{flag}={number}" for flag, number in numbers.items()]


@contextmanager
def s3_server(folder, host="127.0.0.1"):
    """SeaweedFS where it is installed, and otherwise moto's server. Meanwhile s3://tests is its bucket."""
    import s3fs

    (port,) = free_ports(1)
    moto = [sys.executable, "-m", "moto.server", "-H", host, "-p", port]
    with (
        running(seaweed_command(folder, port, host) if shutil.which("weed") else moto, cwd=folder),
        mock.patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://{host}:{port}", no_proxy=host),
    ):
        wait_for(lambda: accepts(port, host))
        s3fs.S3FileSystem.clear_instance_cache()
        s3 = s3fs.S3FileSystem(use_listings_cache=False)
        s3.mkdir("tests")
        yield s3


@contextmanager
def azure_server(folder):
    """Azurite, Microsoft's emulator of Blob Storage, with the container `tests`. Yields its URL."""
    from azure.storage.blob import BlobServiceClient

    (port,) = free_ports(1)
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with running(command, cwd=folder, env=os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}):
        wait_for(lambda: accepts(port))
        with BlobServiceClient.from_connection_string(
            azure_connection(url := f"http://127.0.0.1:{port}")
        ) as client:
            client.create_container("tests")
        yield url


def azure_connection(url):
    return f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={url}/{AZURE_ACCOUNT}"
