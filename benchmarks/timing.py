"""Runs tileknn and its peers on one workload, in turns, each in its own process, and checks the answers."""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from benchmarks.answers import ASKED, is_exact, recall
from benchmarks.ceiling import folder_bytes
from benchmarks.peers import PEERS
from benchmarks.workloads import TINY_CUT, Workload

CORES = 2
ROOT = Path(__file__).resolve().parent.parent
RUNS = 3
# A peer that needs longer than this is timed on a share of the queries, or else only once.
_RUN_SECONDS = 4.0
_PROBE_SECONDS = 0.4
# A peer's idle threads spin for a while, on the cores that the next one needs.
SPIN_SECONDS = 0.3
# A peer that a probe shows to be this much slower than the best is not timed again.
_OUT_OF_THE_RACE = 1.6
# An index takes long to build, so it is not probed: it answers at most this many queries.
_INDEX_QUERIES = 500_000

Ask = Callable[[int], Any]
Report = dict[str, Any]


def environment(avx2: bool = False) -> dict[str, str]:
    """Every library at its best, or all of them held to AVX2."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables |= {"OMP_NUM_THREADS": str(CORES), "OPENBLAS_NUM_THREADS": str(CORES)}
    features = get_host_cpu_features()
    # The OpenBLAS in FAISS's wheel takes recent CPUs for very old ones unless it is told.
    if features.get("avx2"):
        variables["OPENBLAS_CORETYPE"] = "SkylakeX" if features.get("avx512bw") and not avx2 else "Haswell"
    if avx2:
        variables |= {
            "NUMBA_CPU_NAME": "haswell",
            "NUMBA_CPU_FEATURES": "",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        }
        variables |= {"FAISS_OPT_LEVEL": "avx2", "FAISS_SIMD_LEVEL": "AVX2"}
    return variables


def hold_to_cores() -> None:
    """On a larger machine, nobody gets more cores than the others."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def _at_least_one(text: str) -> int:
    if (runs := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return runs


def option_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """With the options that the races have in common."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {name}", description=description)
    parser.add_argument("--runs", type=_at_least_one, default=RUNS, help="of tileknn and of the quick peers")
    tiny = {"dest": "cut", "action": "store_const", "const": TINY_CUT, "default": 1}
    parser.add_argument("--tiny", **tiny, help="a fiftieth of the rows, to see that it runs")
    return parser


def medians_in_turns(runs: int, *jobs: Callable[[], float]) -> list[float]:
    """Of the seconds that each job gives."""
    times = zip(*([job() for job in jobs] for _ in range(runs)), strict=True)
    return list(map(statistics.median, times))


def is_installed(peer: str) -> bool:
    return bool(importlib.util.find_spec(PEERS[peer].module.split(".")[0]))


@contextlib.contextmanager
def _process(module: str, arguments: list[object], variables: dict[str, str]) -> Iterator[Ask]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=variables) as process:

        def ask(queries: int) -> Any:
            assert process.stdin and process.stdout
            print(queries, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{' '.join(command)} ended without an answer")
            return json.loads(line)

        yield ask


def _probe(ask: Ask, queries: int) -> tuple[float, int]:
    """An estimate for all queries from a few, and how many those were. Only the added cost is scaled up."""
    count, before = min(16, queries), (0, 0.0)
    ask(1)
    while True:
        prepare, search = ask(count)
        if count == queries or (before[0] and search - before[1] > _PROBE_SECONDS):
            return prepare + search + (search - before[1]) / (count - before[0]) * (queries - count), count
        before, count = (count, search), min((4 if search < _PROBE_SECONDS / 2 else 2) * count, queries)


class _Race:
    """The processes that search the rows in `folder`, and the times that they have taken."""

    def __init__(self, workload: Workload, folder: Path, queries: int) -> None:
        self._workload, self._folder, self._queries = workload, folder, queries
        self._asks: dict[str, Ask] = {}
        self.counts: dict[str, int] = {}
        self.times: dict[str, list[float]] = {}
        self.replies: list[Report] = []  # All that tileknn has said, run by run.

    @contextlib.contextmanager
    def start(self, name: str) -> Iterator[Ask]:
        work, module = self._workload, "benchmarks.peers"
        arguments, variables = [name, self._folder, work.metric, work.k, CORES], environment(work.avx2)
        if name not in PEERS:
            module, variables["PYTHONPATH"] = "benchmarks.contender", str(ROOT / "src")
            arguments += ["fit"] * work.fitted
        divisible = name in PEERS and PEERS[name].divisible
        self.counts[name] = min(self._queries, _INDEX_QUERIES) if divisible else self._queries
        with _process(module, arguments, variables) as self._asks[name]:
            yield self._asks[name]

    def run(self, name: str) -> float:
        """The seconds of one search, scaled to all the queries."""
        reply = self._asks[name](self.counts[name])
        if name in PEERS:
            return reply[0] + reply[1] * self._queries / self.counts[name]
        self.replies.append(reply)
        return reply["seconds"]

    def try_alone(self, name: str, stack: contextlib.ExitStack) -> bool:
        """Times a peer once. If it is quick enough to be timed again, it stays open on `stack`."""
        own = stack.enter_context(contextlib.ExitStack())
        own.enter_context(self.start(name))
        self.times[name] = [self.run(name)]
        if not (quick := self.times[name][0] <= _RUN_SECONDS):
            own.close()
        return quick

    def try_libraries(self, names: list[str], stack: contextlib.ExitStack) -> list[str]:
        """Probes exact libraries, and returns those that may be the fastest."""
        asks = {name: stack.enter_context(self.start(name)) for name in names}
        for ask in asks.values():  # Nobody is timed until everybody has finished loading.
            ask(1)
        for name, ask in asks.items():
            seconds, self.counts[name] = _probe(ask, self._queries)
            self.times[name] = [seconds]
        best = min((self.times[name][0] for name in names), default=0)
        close = [name for name in names if self.times[name][0] <= _OUT_OF_THE_RACE * best]
        for name in close:
            affordable = int(self._queries * _RUN_SECONDS / self.times[name][0])
            self.counts[name] = min(self._queries, max(128, affordable // 256 * 256))
        return close

    def take_turns(self, names: list[str], runs: int) -> None:
        self.times |= {name: [] for name in names}
        for _ in range(runs):
            for name in names:
                time.sleep(SPIN_SECONDS)
                self.times[name].append(self.run(name))

    def figures(self, name: str) -> Report:
        times = self.times[name]
        figures = {"seconds": statistics.median(times), "runs": len(times)}
        figures["share"] = self.counts[name] / self._queries
        if name not in PEERS:
            last = self.replies[-1]
            figures |= {"kernels": last["summary"]["kernels"], "cells": last["summary"].get("cells")}
            if self._workload.fitted:
                size = folder_bytes(self._folder / name / "model.zarr")
                figures["fit"] = {"seconds": last["fit_seconds"], "bytes": size}
        return figures


def is_exact_library(peer: str) -> bool:
    return peer in PEERS and PEERS[peer].exact


def measure(workload: Workload, peers: list[str], cut: int, folder: Path, runs: int = RUNS) -> Report:
    """One row of figures."""
    train, queries = workload.save(cut, folder)
    total = len(train if queries is None else queries)
    race = _Race(workload, folder, total)
    with contextlib.ExitStack() as stack:
        stack.enter_context(race.start("tileknn"))
        race.run("tileknn")
        quick = [peer for peer in peers if not is_exact_library(peer) and race.try_alone(peer, stack)]
        close = race.try_libraries([peer for peer in peers if is_exact_library(peer)], stack)
        race.take_turns(["tileknn", *quick, *close], runs)
    ours, theirs = race.figures("tileknn"), {peer: race.figures(peer) for peer in peers}
    with np.load(folder / "tileknn" / "answer.npz") as answer:
        distances, indices = answer["distances"][ASKED], answer["indices"]
    for peer, figures in theirs.items():
        figures["ratio"] = figures["seconds"] / ours["seconds"]
        figures["recall"] = recall(indices, np.load(folder / f"{peer}.npy"))
    exact = is_exact(distances, indices[ASKED], train, queries, workload.metric)
    row = ours | {
        "name": workload.name,
        "title": workload.title,
        "shape": [len(train), total, train.shape[1]],
        "self_search": queries is None,
        "metric": workload.metric,
        "k": workload.k,
        "peers": theirs,
        "target": workload.target,
        "exact": exact and len({reply["digest"] for reply in race.replies}) == 1,
    }
    if close:
        fastest = min(close, key=lambda peer: theirs[peer]["seconds"])
        row |= {"fastest": fastest, "ratio": theirs[fastest]["ratio"], "agreement": theirs[fastest]["recall"]}
    return row
