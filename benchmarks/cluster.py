"""How busy a cluster is kept: a simulation of up to 1,000 workers, a frozen worker, and many classes."""

import argparse
import math
import shutil
import signal
import statistics
import time
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

import tileknn
from benchmarks.process import scratch
from benchmarks.simulation import STORAGE_SECONDS, DaskCosts, ImaginedSearch, SimulatedCluster
from benchmarks.sleepers import Sleepers, measure_costs, sleeping_cluster
from tests.commands import contents, start, wait_for
from tests.end_to_end.servers import scheduler, worker
from tileknn.jobs.cluster.connection import local_cluster

FAULTS = 0.01


def job_lasting(seconds: float, threads: int) -> ImaginedSearch:
    """As many queries as training rows."""
    rows = int(math.sqrt(seconds * threads / ImaginedSearch(10**7, 10**7).work.costs.pair_seconds))
    return ImaginedSearch(rows, rows)


def check_model(folder: Path, workers: int, seconds: float, tasks: int) -> DaskCosts:
    with sleeping_cluster(folder, workers) as client:
        jobs = {"Many queries": job_lasting(seconds, workers)}
        jobs["Few queries"] = ImaginedSearch(1000, jobs["Many queries"].work.queries ** 2 // 4000)
        costs = measure_costs(client, folder, jobs["Many queries"].search, tasks)
        print(
            f"A task costs Dask's scheduler {costs.scheduler * 1e3:.1f} ms of CPU, and the client "
            f"{costs.client * 1e3:.1f} ms.\n\n"
            f"| {workers} real workers whose tasks sleep | Real | Simulated |\n| --- | --- | --- |"
        )
        for title, job in jobs.items():
            with closing(Sleepers(client, folder, job.imagine)) as real:
                cells = []
                for cluster in (real, SimulatedCluster(job.imagine, workers, 1, costs)):
                    began = cluster.now()
                    job.run_on(cluster)
                    took, usage = cluster.now() - began, cluster.usage
                    cells.append(f"{took:.1f} s, {usage.tasks} tasks, {usage.busy / took / workers:.1%} busy")
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
    return costs


def simulate(costs: DaskCosts, sizes: list[int], seconds: float) -> bool:
    print(
        f"\nA SIMULATION, with those costs and {STORAGE_SECONDS * 1e3:.0f} ms a storage call. Each job is "
        f"{seconds:.0f} s of scanning for each thread.\nBusy is the time in tasks whose result was used, of "
        "what the workers could give; in brackets, that without storage calls.\n"
        f"With faults, {FAULTS:.0%} of tasks fail at their end, and {FAULTS:.0%} of workers (at least one) "
        "are five times slower.\n\n"
        "| Workers × threads | Queries and rows | Tasks | Engine's CPU a task | Busy (90%) |"
        " With faults (85%) |\n| --- | --- | --- | --- | --- | --- |"
    )
    is_met = True
    for workers, threads in product(sizes, (1, 4)):
        job, cells = job_lasting(seconds, workers * threads), []
        for faults, target in ((0.0, 0.9), (FAULTS, 0.85)):
            job.run_on(cluster := SimulatedCluster(job.imagine, workers, threads, costs, faults))
            usage, room = cluster.usage, cluster.now() * cluster.speed
            if not faults:
                cells += [f"{usage.tasks:,}", f"{cluster.engine_seconds / usage.tasks * 1e6:.0f} µs"]
            cells.append(f"{usage.busy / room:.1%} ({usage.scanning / room:.1%})")
            is_met &= usage.busy / room >= target
        print(f"| {workers:,} × {threads} | {job.work.queries:,} | {' | '.join(cells)} |", flush=True)
    return is_met


def _search_once(train: Path) -> None:
    """So that a worker has its kernels loaded."""
    tileknn.search(train, np.ones((256, 128), np.float32))


def frozen_worker(folder: Path, rows: int, queries: int) -> bool:
    rng = np.random.default_rng(0)
    for name, count in (("train", rows), ("query", queries)):
        tileknn.import_data(rng.random((count, 128), np.float32), output=folder / f"{name}.zarr")
    (elsewhere := folder / "cluster").mkdir()
    with ExitStack() as stack:
        address = stack.enter_context(scheduler(elsewhere))
        client = stack.enter_context(Client(address))

        def add_worker() -> Any:
            before = set(client.nthreads())
            added = stack.enter_context(worker(address, elsewhere))
            new = wait_for(lambda: list(set(client.nthreads()) - before))
            client.run(_search_once, folder / "train.zarr", workers=new)
            return added

        def timed(output: str, victim: Any = None) -> float:
            began = time.monotonic()
            with start(
                f"search train.zarr query.zarr -o {output} --cluster {address}", cwd=folder
            ) as running:
                if victim is not None:
                    wait_for(lambda: all(client.processing().values()) or running.poll() is not None)
                    assert running.poll() is None, "The job was too short to freeze a worker in."
                    victim.send_signal(signal.SIGSTOP)
                errors = running.communicate()[1]
            assert running.returncode == 0, errors
            return time.monotonic() - began

        add_worker(), add_worker()
        two = timed("two.zarr")
        three = timed("three.zarr", add_worker())
    assert contents(folder / "two.zarr") == contents(folder / "three.zarr")
    print(
        f"\n{queries:,} × {rows:,} rows take two real workers {two:.1f} s. Three, of which one is "
        f"frozen in its first task and never wakes, take {three:.1f} s for the same bytes "
        f"(at most {1.3 * two + 15:.1f} s)."
    )
    return three <= 1.3 * two + 15


def many_classes(folder: Path, classes: int, queries: int, repeats: int) -> bool:
    rng = np.random.default_rng(0)
    labels = np.array([f"product-{number:07}" for number in range(classes)], object)
    for name, own in (("train", np.tile(labels, 2)), ("query", rng.choice(labels, queries))):
        tileknn.import_data(rng.random((len(own), 32), np.float32), label=own, output=folder / f"{name}.zarr")
    with local_cluster(2) as cluster, Client(cluster) as client:

        def cpu_seconds(**options: Any) -> float:
            """Of this process, which holds the scheduler too, and of any workers."""
            shutil.rmtree(output := folder / "out.zarr", ignore_errors=True)

            def used() -> float:
                workers = client.run(time.process_time).values() if "client" in options else ()
                return time.process_time() + sum(workers)

            before = used()
            tileknn.predict(folder / "train.zarr", folder / "query.zarr", output=output, **options)
            return used() - before

        met = []
        print(f"\n| {classes:,} text classes | CPU on threads | On a cluster | Ratio (1.5×) |")
        print("| --- | --- | --- | --- |")
        for title, sizes in {
            "As planned": {},
            "In small tasks": {"block_rows": 1, "span_rows": classes // 4},
        }.items():
            runs = [
                (cpu_seconds(workers=2, **sizes), cpu_seconds(client=client, **sizes))
                for _ in range(1 + repeats)
            ]
            threads, remote = map(
                statistics.median, zip(*runs[1:], strict=True)
            )  # The first loads the kernels.
            print(f"| {title} | {threads:.2f} s | {remote:.2f} s | {remote / threads:.2f}× |", flush=True)
            met.append(remote <= 1.5 * threads)
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="small sizes and no targets, to see that it works"
    )
    parser.add_argument("--only", choices=["simulation", "frozen", "classes"])
    options = parser.parse_args()
    tiny = options.tiny
    parts = {
        "simulation": lambda folder: simulate(
            check_model(folder, *((4, 1, 50) if tiny else (64, 30, 3000))),
            *(([10], 60) if tiny else ([10, 100, 1000], 900)),
        ),
        "frozen": lambda folder: frozen_worker(folder, *((100_000, 10_000) if tiny else (500_000, 50_000))),
        "classes": lambda folder: many_classes(folder, *((2000, 200, 1) if tiny else (200_000, 20_000, 3))),
    }
    missed = []
    for name in [options.only] if options.only else parts:
        with scratch(1e8 if tiny else 2e9) as folder:
            missed += [] if parts[name](folder) or tiny else [name]
    if missed:
        raise SystemExit(f"Targets missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
