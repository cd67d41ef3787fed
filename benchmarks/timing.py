"""Runs tileknn and its peers on one workload, in turns, each in its own process, and checks the answers."""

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

from benchmarks.peers import MODULES
from benchmarks.workloads import Array, Workload
from tests.oracle import nearest

CORES = 2
ROOT = Path(__file__).resolve().parent.parent
RUNS = 3
# A peer that needs longer than this is timed on a share of the queries.
_RUN_SECONDS = 4.0
_PROBE_SECONDS = 0.4
# A peer's idle threads spin for a while, on the cores that the next one needs.
_SPIN_SECONDS = 0.3
# A peer that a probe shows to be this much slower than the best is not timed again.
_OUT_OF_THE_RACE = 1.6

Ask = Callable[[int], Any]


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


@contextlib.contextmanager
def _process(module: str, arguments: list[object], avx2: bool) -> Iterator[Ask]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=environment(avx2)
    ) as process:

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


def measure(workload: Workload, cut: int, folder: Path) -> dict[str, Any]:
    train, queries = workload.make(cut)
    np.save(folder / "train.npy", train)
    np.save(folder / "queries.npy", queries)
    arguments, total = [folder, workload.metric, workload.k, CORES], len(queries)
    installed = [peer for peer in workload.peers if importlib.util.find_spec(MODULES[peer].split(".")[0])]
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(_process("benchmarks.contender", arguments, workload.avx2))
        theirs = {
            peer: stack.enter_context(_process("benchmarks.peers", [peer, *arguments], workload.avx2))
            for peer in installed
        }
        ours(total)
        for ask in theirs.values():  # Nobody is timed until everybody has finished loading.
            ask(1)
        peers = {peer: _probe(ask, total) for peer, ask in theirs.items()}
        best = min(seconds for seconds, _ in peers.values())
        shares = {
            peer: min(total, max(128, int(total * _RUN_SECONDS / seconds) // 256 * 256))
            for peer, (seconds, _) in peers.items()
            if seconds <= _OUT_OF_THE_RACE * best
        }
        runs: dict[str, list[float]] = {name: [] for name in ["tileknn", *shares]}
        for _ in range(RUNS):
            time.sleep(_SPIN_SECONDS)
            seconds, paths = ours(total)
            runs["tileknn"].append(seconds)
            for peer, share in shares.items():
                prepare, search = theirs[peer](share)
                runs[peer].append(prepare + search * total / share)
    peers |= {peer: (statistics.median(runs[peer]), share) for peer, share in shares.items()}
    fastest, seconds = min(shares, key=lambda peer: peers[peer][0]), statistics.median(runs["tileknn"])
    answer = np.load(folder / "tileknn.npz")
    return {
        "name": workload.name,
        "title": workload.title,
        "shape": [len(train), total, train.shape[1]],
        "metric": workload.metric,
        "k": workload.k,
        "seconds": seconds,
        "paths": paths,
        "peers": {peer: {"seconds": taken, "share": count / total} for peer, (taken, count) in peers.items()},
        "fastest": fastest,
        "ratio": peers[fastest][0] / seconds,
        "target": workload.target,
        "exact": _is_exact(answer["distances"], answer["indices"], train, queries, workload),
        "agreement": _agreement(answer["indices"], np.load(folder / f"{fastest}.npy")),
    }


def _is_exact(distances: Array, indices: Array, train: Array, queries: Array, workload: Workload) -> bool:
    """Whether the first and the last query have the oracle's answer, bit for bit."""
    asked, step, k = [0, len(queries) - 1], 2**18 // train.shape[1], workload.k
    starts = range(0, len(train), step)
    parts = [nearest(train[start : start + step], queries[asked], k, workload.metric) for start in starts]
    found = np.hstack([part[0] for part in parts])
    rows = np.hstack([part[1] + start for part, start in zip(parts, starts, strict=True)])
    order = np.argsort(found, axis=1, kind="stable")[:, :k]
    pairs = (distances, found), (indices, rows)
    return all(np.array_equal(ours[asked], np.take_along_axis(right, order, axis=1)) for ours, right in pairs)


def _agreement(ours: Array, theirs: Array) -> float:
    """The share of the peer's neighbors that are ours too. Its rounding and its ties keep this below 1."""
    return float(np.mean([np.isin(b, a).mean() for a, b in zip(ours[:1000], theirs, strict=False)]))
