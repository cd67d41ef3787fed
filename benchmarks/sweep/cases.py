"""The sweep's cases. Each makes a `Contest` of the rows of one size, off the clock."""

import importlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn import neighbors
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import tileknn
from benchmarks import sentences
from benchmarks.against import check_out
from benchmarks.peers import PEERS, fastest_settings
from benchmarks.sweep import scripts
from benchmarks.sweep.rows import Rows, Shape
from benchmarks.sweep.scripts import GRID, RESULT, K
from benchmarks.timing import CORES, ROOT
from benchmarks.workloads import WORKLOADS, Array
from tileknn.pipeline.kernels.metric import METRICS

SIZES = ("small", "large")
_RELEASE, _RELEASE_COMMIT = "release 0.2.0", "53d2375"


class Contest(NamedTuple):
    """Two ways to do the same work. Each may give its neighbors or predictions, to be compared.

    Whatever they write has a name that begins with `out`, and is removed before each run.
    """

    shape: Shape | str
    ours: Callable[[], Any]
    peer: str
    theirs: Callable[[], Any]


class Case(NamedTuple):
    """Work to time. One with a shape of its own has no `sizes`, and is given what to divide its rows by."""

    name: str
    make: Callable[[Any], Contest]
    sizes: tuple[str, ...] = SIZES
    target: float | None = None


class UnavailableError(Exception):
    """The case cannot run here."""


def _search(*inputs: Any, **options: Any) -> Callable[[], Array]:
    return lambda: tileknn.search(*inputs, k=K, workers=CORES, **options).indices


def _cores(train: Array, queries: Array | None) -> int:
    """The cores with which a peer is fastest. On a tiny job, waking a second takes longer than the work."""
    return 1 if train.size * len(train if queries is None else queries) < 10**7 else CORES


def _beside_library(train: Array, queries: Array, name: str, metric: str, **options: Any) -> Contest:
    """A search in memory. The peer's rows are converted, and its settings tried, off the clock."""
    peer = PEERS[name]
    rows, asked = (each.astype(peer.dtype) for each in (train, queries))
    if metric == "cosine":
        rows, asked = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (rows, asked))
    build = partial(peer.build, importlib.import_module(peer.module), rows, metric, K, _cores(train, queries))
    settings, shape = fastest_settings(build, peer.settings, asked), Shape(len(train), *queries.shape)
    ours = _search(train, queries, metric=metric, **options)
    return Contest(shape, ours, name, lambda: build(**settings)(asked))


def _scikit(train: Array, queries: Array | None = None, **options: Any) -> Array:
    model = neighbors.NearestNeighbors(
        n_neighbors=K, algorithm="brute", n_jobs=_cores(train, queries), **options
    )
    return model.fit(train).kneighbors(queries, return_distance=False)


def _metric(metric: str, rows: Rows) -> Contest:
    train, queries = rows.split()
    if metric == "hamming":  # With eight times the bits, since few bits are full of ties.
        bits = rows.split(
            lambda values: np.packbits(values[..., None] > np.linspace(-1, 1, 8), axis=2)[..., 0]
        )
        return _beside_library(*bits, "IndexBinaryFlat", metric, packed_bits=True)
    if metric == "haversine":
        places = rows.split(lambda values: np.tanh(values[:, [0, -1]] / 2.0) * [90, 180])
        return _beside_library(*places, "BallTree", metric)
    if metric in ("euclidean", "cosine", "ip"):
        return _beside_library(train, queries, "faiss", metric)
    few = queries[: max(1, len(queries) // (100 if metric == "minkowski" else 10))]  # Peers are slow here.
    if metric in ("manhattan", "chebyshev"):
        return _beside_library(train, few, "faiss" if metric == "manhattan" else "scikit-learn", metric)
    options = {"metric": metric} | ({"p": 3} if metric == "minkowski" else {})
    train, few = (train > 1, few > 1) if metric == "jaccard" else (train, few)
    theirs = partial(_scikit, train, few, **options)
    return Contest(Shape(len(train), *few.shape), _search(train, few, **options), "scikit-learn", theirs)


_DTYPES = ("bool", *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")))
_DTYPES += ("float16", "bfloat16", "float64")


def _as_dtype(name: str, values: Array) -> Array:
    """The values spread over a type's range, as far as float32 holds that exactly."""
    dtype = np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)
    if dtype.kind not in "iu":
        return values > 0 if name == "bool" else values.astype(dtype)
    low, high = max(np.iinfo(dtype).min, -(2**23)), min(np.iinfo(dtype).max, 2**23)
    return np.clip((low + high) / 2 + values * (high - low) / 12, low, high).astype(dtype)


def _dtype(name: str, rows: Rows) -> Contest:
    return _beside_library(*rows.split(partial(_as_dtype, name)), "faiss", "euclidean")


def _beside_float32(train: Array, queries: Array) -> Contest:
    """A search of a dataset, beside one of the same values as float32."""
    tileknn.import_data(train, output="typed.zarr", overwrite=True)
    tileknn.import_data(train.astype(np.float32), output="float32.zarr", overwrite=True)
    theirs = _search("float32.zarr", queries.astype(np.float32))
    return Contest(Shape(len(train), *queries.shape), _search("typed.zarr", queries), "float32", theirs)


def _batch(name: str, rows: Rows) -> Contest:
    train, queries = rows.split(partial(_as_dtype, name))
    return _beside_float32(train, queries[:3])


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _halves(queries: int, cut: int) -> Contest:
    return _beside_float32(*(_normal(rows, 384).astype(np.float16) for rows in (200_000 // cut, queries)))


def _estimator(name: str, method: str, rows: Rows, features: int | None = None, reach: int = K) -> Contest:
    """Fits and answers, as scikit-learn's estimator of the same name does. A radius takes in about `reach`
    rows."""
    train, queries = rows.split(lambda values: np.ascontiguousarray(values[:, :features]))
    options: dict[str, Any] = {"n_jobs": _cores(train, queries)} | (
        {} if "Radius" in name else {"n_neighbors": K}
    )
    outcomes = train[:, 0] if "Regressor" in name else rows.labels
    if "radius" in (name + method).lower():
        last = tileknn.search(train, queries[:50], k=min(reach, len(train))).distances[:, -1]
        options["radius"] = float(np.median(last))
    if name == "RadiusNeighborsClassifier":
        options["outlier_label"] = "most_frequent"

    def answer(library: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of queries without neighbors.
            found = getattr(getattr(library, name)(**options).fit(train, outcomes), method)(queries)
        return found[1] if method == "kneighbors" else found

    shape = Shape(len(train), *queries.shape)
    return Contest(shape, partial(answer, tileknn), "scikit-learn", partial(answer, neighbors))


_ESTIMATORS = {
    "neighbors": ("NearestNeighbors", "kneighbors"),
    "radius": ("NearestNeighbors", "radius_neighbors"),
    "classifier": ("KNeighborsClassifier", "predict"),
    "regressor": ("KNeighborsRegressor", "predict"),
    "transformer": ("KNeighborsTransformer", "transform"),
}


def _transformed(options: dict[str, Any], step: Callable[[], Any], rows: Rows) -> Contest:
    train, queries = rows.split()

    def theirs() -> Array:
        fitted = step()
        return _scikit(fitted.fit_transform(train), fitted.transform(queries))

    return Contest(rows.shape, _search(train, queries, **options), "scikit-learn", theirs)


class _Job(NamedTuple):
    """A command, the function and the script of that name, and what they are given."""

    function: str
    peer: str
    inputs: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012


_MODEL = {"label": "kind", "scale": "standard", "k": K}
_JOBS = {
    "import": _Job("import_data", "pandas, Zarr", ("train.csv",), {"label": "kind", "output": "out.zarr"}),
    "search": _Job("search", "faiss", ("train.npy", "new.npy"), {"k": K, "output": "out.zarr"}),
    "predict": _Job("predict", "scikit-learn", ("train.csv", "new.csv"), _MODEL | {"output": "out.csv"}),
    "dedup": _Job("dedup", "pandas", ("train.npy",), {"output": "out.csv"}),
    "cv": _Job("cross_validate", "scikit-learn", ("train.csv",), _MODEL | {"k": ",".join(map(str, GRID))}),
    "fit": _Job("fit", "scikit-learn", ("train.csv",), _MODEL | {"output": "out.zarr"}),
}
_COMMANDS = _JOBS | {
    "export": _Job("export", "Zarr, Arrow", (RESULT,), {"output": "out.parquet"}),
    "report": _Job("report", "Matplotlib", (RESULT,), {"output": "out.html"}),
    "info": _Job("info", "Zarr", (RESULT, "--verify")),
    "demo": _Job("demo", "scikit-learn", (), {"output": "out"}),
}


def _shape_of(job: _Job, rows: Rows) -> Shape | str:
    shape = rows.files
    if RESULT in job.inputs:
        tileknn.predict("train.npy", "new.npy", label="labels.npy", k=K, output=RESULT)
        return f"A result of {shape.queries:,}"
    return ("The digits", shape._replace(queries=0), shape)[len(job.inputs)]


def _function(job: _Job, rows: Rows) -> Contest:
    ours = partial(getattr(tileknn, job.function), *job.inputs, **job.options)
    return Contest(_shape_of(job, rows), ours, job.peer, getattr(scripts, job.function))


def _process(*words: object, source: Path = ROOT, **variables: str) -> Callable[[], Any]:
    paths = os.pathsep.join(map(str, (source / "src", ROOT)))
    command, variables = (
        [sys.executable, "-m", *map(str, words)],
        os.environ | {"PYTHONPATH": paths} | variables,
    )
    return partial(subprocess.run, command, env=variables, check=True, capture_output=True)


def _beside_script(job: _Job, rows: Rows, *words: object) -> Contest:
    theirs = _process(scripts.__name__, job.function)
    return Contest(_shape_of(job, rows), _process("tileknn", *words), job.peer, theirs)


def _command(name: str, job: _Job, rows: Rows) -> Contest:
    options = (f"--{option}={value}" for option, value in job.options.items())
    return _beside_script(job, rows, name, *job.inputs, *options)


def _job_file(rows: Rows) -> Contest:
    job = _JOBS["predict"]
    settings = dict(zip(("train", "query"), job.inputs, strict=True)) | job.options
    Path("job.toml").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    return _beside_script(job, rows, "run", "job.toml")


def _start(cache: str, cut: int) -> Contest:
    """A small search from start to exit. A compile cache that is named like an output is always empty."""
    release = Path("release").resolve()
    try:
        if not release.exists():
            check_out(_RELEASE_COMMIT, release)
    except (OSError, subprocess.CalledProcessError):
        raise UnavailableError(f"it needs the repository's commit {_RELEASE_COMMIT}") from None
    np.save("start.npy", rows := _normal(3_000 // cut, 384))
    words = "tileknn", "search", "start.npy", "-k", K, "-o", "out.zarr"
    ours, theirs = (
        _process(*words, source=source, NUMBA_CACHE_DIR=str(Path(cache, source.name).resolve()))
        for source in (ROOT, release)
    )
    return Contest(Shape(len(rows), 0, 384), ours, _RELEASE, theirs)


def _few_wide_rows(cut: int) -> Contest:
    rows, count = _normal(1_000 // cut, 3_000), 50 // cut

    def theirs() -> Array:
        return _scikit(PCA(count, svd_solver="full").fit_transform(rows))

    return Contest(Shape(len(rows), 0, 3_000), _search(rows, pca=count), "scikit-learn", theirs)


def _very_wide(cut: int) -> Contest:
    rows = _normal(1_200 // cut, 40_000)
    return Contest(Shape(len(rows), 0, 40_000), _search(rows), "scikit-learn", partial(_scikit, rows))


def _near_ties(cut: int) -> Contest:
    (workload,) = (each for each in WORKLOADS if each.name == "near-ties")
    return _beside_library(*workload.make(cut), "scikit-learn", "euclidean")


def _embeddings(queries: int, metric: str, cut: int) -> Contest:
    if reason := sentences.missing():
        raise UnavailableError(reason)
    rows = np.random.default_rng(0).permutation(sentences.wide_embeddings())[::cut]
    asked, train = np.split(rows, [max(1, queries // cut)])
    return _beside_library(train, asked, "faiss", metric)


def cases() -> Iterator[Case]:
    for name, job in _COMMANDS.items():
        yield Case(f"command/{name}", partial(_command, name, job), SIZES if job.inputs else SIZES[:1])
    yield Case("command/run", _job_file)
    for name, job in _JOBS.items():
        yield Case(f"function/{name}", partial(_function, job))
    for name, estimator in _ESTIMATORS.items():
        yield Case(f"estimator/{name}", partial(_estimator, *estimator))
    for kind in ("Classifier", "Regressor"):
        voter = partial(_estimator, f"RadiusNeighbors{kind}", "predict")
        yield Case(f"radius/{kind.lower()}", voter)
        yield Case(f"radius/{kind.lower()}-narrow", partial(voter, features=3))
        yield Case(f"radius/{kind.lower()}-crowded", partial(voter, reach=1000))
        yield Case(f"radius/{kind.lower()}-narrow-crowded", partial(voter, features=3, reach=1000))
    yield Case("transform/scale", partial(_transformed, {"scale": "standard"}, StandardScaler))
    yield Case(
        "transform/pca", partial(_transformed, {"pca": 12}, partial(PCA, 12, svd_solver="covariance_eigh"))
    )
    for name in METRICS:
        yield Case(f"metric/{name}", partial(_metric, name))
    for name in _DTYPES:
        yield Case(f"dtype/{name}", partial(_dtype, name))
    for name in _DTYPES:
        yield Case(f"batch/{name}", partial(_batch, name), SIZES[1:])
    for queries, metric in ((20, "cosine"), (2_000, "cosine"), (2_000, "ip"), (200, "manhattan")):
        yield Case(f"embeddings/{metric}-{queries}", partial(_embeddings, queries, metric), ())
    for queries in (1, 30, 1_000):
        yield Case(f"corner/float16-{queries}", partial(_halves, queries), (), 0.85)
    yield Case("corner/pca", _few_wide_rows, (), 0.7)
    yield Case("corner/wide", _very_wide, (), 1)
    yield Case("corner/near-ties", _near_ties, (), 1)
    yield Case("start/warm", partial(_start, "compiled"), (), 1.4)
    yield Case("start/first", partial(_start, "out-compiled"), (), 1.65)
