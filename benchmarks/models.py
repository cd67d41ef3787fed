"""Times batches on a stored model, from store to store, beside FAISS's flat search of rows in memory."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

import tileknn
from benchmarks import sentences
from benchmarks.answers import ASKED, is_exact
from benchmarks.ceiling import folder_bytes
from benchmarks.contender import timed
from benchmarks.peers import PEERS
from benchmarks.timing import CORES, SPIN_SECONDS, hold_to_cores, medians_in_turns, option_parser
from benchmarks.workloads import Array, held_out_sentences

K, ROWS, FEATURES, GROUPS, TOPICS = 10, 1_000_000, 384, 100, 5_000
OPTIONS: dict[str, Any] = {"k": K, "metric": "cosine", "workers": CORES}
_BATCH_ROWS = 2**16


class Batch(NamedTuple):
    """So many queries, and the ratio to FAISS that their job should reach."""

    title: str
    queries: int
    target: float | None
    command: str = "search"
    in_one_group: bool = False


SMALL_BATCHES = (Batch("10", 10, 1.5), Batch("100", 100, 2), Batch("1,000", 1_000, 6))


def sentence_like(rows: int) -> Array:
    """Unit rows around many topics, whose spectrum and nearest distances are about those of `sentences`."""
    random, ranks = np.random.default_rng(0), np.arange(FEATURES)
    spreads = np.sqrt(np.exp(-ranks / 170) / np.sqrt(ranks + 2))
    mixing = (spreads[:, None] * np.linalg.qr(random.standard_normal((FEATURES,) * 2)).Q).astype(np.float32)
    topics = 0.9 * random.standard_normal((TOPICS, FEATURES), np.float32)
    topics += 0.5 * random.standard_normal(FEATURES, np.float32)
    table = np.empty((rows, FEATURES), np.float32)
    for part in np.split(table, range(_BATCH_ROWS, rows, _BATCH_ROWS)):
        own = random.standard_normal(part.shape, np.float32) + random.choice(topics, len(part))
        faiss.normalize_L2(np.matmul(own, mixing, out=part))
    return table


def _faiss_at_its_best(train: Array, queries: Array) -> Callable[[], float]:
    """What times FAISS. For a few queries, its own loop may be faster than BLAS."""
    search = PEERS["faiss"].build(faiss, train, "cosine", K, CORES)

    def seconds(blas_threshold: int) -> float:
        faiss.cvar.distance_compute_blas_threshold, start = blas_threshold, time.perf_counter()
        search(queries)
        taken = time.perf_counter() - start
        time.sleep(SPIN_SECONDS)
        return taken

    return partial(seconds, min(1, 2**30, key=seconds) if len(queries) < 100 else 1)


def _rows(
    title: str, train: Array, queries: Array, batches: tuple[Batch, ...], runs: int, **roles: Array
) -> Iterator[str]:
    """Fit a model, and give a line of the table for each batch."""
    with tempfile.TemporaryDirectory() as name:
        model, asked, output = (Path(name, f"{one}.zarr") for one in ("model", "queries", "result"))
        seconds, _ = timed(partial(tileknn.fit, train, **roles, **OPTIONS), model)
        size = folder_bytes(model) / train.nbytes
        print(f"| {title}: fitted in {seconds:.1f} s, to {size:.2f} times the rows' size | | | | | |")
        for batch in batches:
            some, own = queries[: batch.queries], np.arange(len(train))
            beside: dict[str, Any] = {"id": np.arange(len(some)).astype(str)} if "id" in roles else {}
            job = partial(getattr(tileknn, batch.command), str(model), str(asked), **OPTIONS)
            if batch.in_one_group:
                group = roles["group"][0]
                beside["group"], own = np.full(len(some), group), np.flatnonzero(roles["group"] == group)
                job = partial(job, among="same-group")
            tileknn.import_data(some, output=str(asked), overwrite=True, **beside)
            found = timed(job, output)[1]
            indices, rows = (
                own.searchsorted(found.indices[ASKED]),
                train[own] if batch.in_one_group else train,
            )
            exact = is_exact(found.distances[ASKED], indices, rows, some, "cosine", None)
            ours, theirs = medians_in_turns(
                runs, lambda job=job: timed(job, output)[0], _faiss_at_its_best(train, some)
            )
            yield (
                f"| {batch.title} | {1e3 * ours:,.0f} ms | {1e3 * theirs:,.0f} ms | {theirs / ours:.2f} "
                f"| {batch.target or ''} | {'yes' if exact else 'NO'} |"
            )


def _synthetic(cut: int, runs: int) -> Iterator[str]:
    queries, train = np.split(sentence_like(1_000 + (rows := ROWS // cut)), [1_000])
    yield from _rows(f"{rows:,} × {FEATURES}", train, queries, SMALL_BATCHES, runs)


def _with_roles(cut: int, runs: int) -> Iterator[str]:
    queries, train = np.split(sentence_like(1_000 + (rows := ROWS // cut)), [1_000])
    random = np.random.default_rng(1)
    roles = {
        "id": np.char.add("document-", random.permutation(rows).astype(str)),
        "label": random.integers(0, 20, rows),
        "group": np.char.add("customer-", random.integers(0, GROUPS, rows).astype(str)),
    }
    batches = (
        *SMALL_BATCHES,
        *(one._replace(title=f"{one.title}, `predict`", command="predict") for one in SMALL_BATCHES),
        Batch(f"10, within one of {GROUPS} groups", 10, 1, in_one_group=True),
    )
    yield from _rows(f"{rows:,} with text ids, labels and groups", train, queries, batches, runs, **roles)


def _gaussian(cut: int, runs: int) -> Iterator[str]:
    table = np.random.default_rng(0).standard_normal((1_000 + (rows := ROWS // cut), FEATURES), np.float32)
    faiss.normalize_L2(table)
    batches = tuple(one._replace(target=None) for one in SMALL_BATCHES)
    yield from _rows(f"{rows:,} Gaussian rows", table[1_000:], table[:1_000], batches, runs)


def _real(cut: int, runs: int) -> Iterator[str]:
    if reason := sentences.missing():
        yield f"| Real sentences are left out: {reason} | | | | | |"
        return
    train, queries = held_out_sentences(cut)
    batch = Batch(f"{len(queries):,}", len(queries), 6.5)
    yield from _rows(f"{len(train):,} real sentence embeddings", train, queries, (batch,), runs)


MODELS = {"synthetic": _synthetic, "roles": _with_roles, "gaussian": _gaussian, "sentences": _real}

if __name__ == "__main__":
    parser = option_parser("models", __doc__)
    parser.add_argument("--only", choices=MODELS, help="one model")
    arguments = parser.parse_args()
    hold_to_cores()
    logging.getLogger("tileknn").setLevel(logging.ERROR)
    print("| Queries | tileknn | FAISS flat | Ratio | Target | Exact |\n" + "| --- " * 6 + "|")
    for model in [arguments.only] if arguments.only else MODELS:
        for line in MODELS[model](arguments.cut, arguments.runs):
            print(line, flush=True)
