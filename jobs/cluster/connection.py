"""Connect to the dask.distributed cluster that a job names, or start one on this machine."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import dask.config
from distributed import Client, LocalCluster, Security

from tileknn.errors import RunError, SetupError
from tileknn.jobs.cluster.executor import Cluster
from tileknn.jobs.settings.options import Settings
from tileknn.marks import as_typed
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.storage.location import redact

_LOCAL_CONFIG = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,  # It slows large allocations.
    # These watchers feed the dashboard, and would share their cores with the workers.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def local_cluster(processes: int) -> Iterator[LocalCluster]:
    """Start worker processes on 127.0.0.1. Dask's defaults would serve a dashboard on every interface."""
    with (
        dask.config.set(_LOCAL_CONFIG),
        LocalCluster(
            n_workers=processes,
            threads_per_worker=1,
            memory_limit=0,  # The plan keeps to the ceiling; Dask's monitor would pause workers below it.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            local_directory=tempfile.gettempdir(),
        ) as cluster,
    ):
        yield cluster


@contextmanager
def connect(settings: Settings, local: Capacity) -> Iterator[Cluster]:
    """Connect to the cluster that the settings name. For `--cluster local`, start one of the size `local`."""
    with ExitStack() as stack:
        client, ceiling = settings.client, None
        if client is None and settings.cluster == "local":
            cluster = stack.enter_context(local_cluster(local.processes))
            client, ceiling = stack.enter_context(Client(cluster, set_as_default=False)), local.ceiling
        elif client is None:
            client = stack.enter_context(_join(str(settings.cluster)))
        yield stack.enter_context(closing(Cluster(client, settings, ceiling)))


def _join(where: str) -> Client:
    is_file = os.path.isfile(where)
    if not is_file and not where.rpartition(":")[2].isdigit():
        raise SetupError(
            f"`--cluster {as_typed(redact(where))}` is neither 'local', an address like tcp://host:8786, nor "
            "a scheduler file that exists."
        )
    try:
        # A client that fails for want of a certificate takes a minute to close.
        if where.startswith("tls://") and Security().get_connection_args("client")["ssl_context"] is None:
            raise ValueError("No certificate is configured.")
        return Client(**{"scheduler_file" if is_file else "address": where}, set_as_default=False)
    except OSError as error:
        raise RunError(f"Cannot reach the Dask scheduler at {redact(where)}: {redact(str(error))}") from None
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise SetupError(
            f"`--cluster {as_typed(redact(where))}`: {error} Check the address and Dask's TLS configuration."
        ) from None
