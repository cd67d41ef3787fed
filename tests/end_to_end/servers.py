"""Real servers on loopback, ended by their process ids."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.commands import wait_for


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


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
def scheduler(folder, protocol="tcp", **options):
    """Yields its address, and leaves `scheduler.json` in `folder`."""
    (port,) = free_ports(1)
    command = [
        sys.executable,
        "-m",
        "dask",
        "scheduler",
        "--host",
        "127.0.0.1",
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
        yield f"{protocol}://127.0.0.1:{port}"


def worker(address, folder, *more, **options):
    command = [
        sys.executable,
        "-m",
        "dask",
        "worker",
        address,
        "--host",
        "127.0.0.1",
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
    return running([*command, *more], cwd=folder, **options)
