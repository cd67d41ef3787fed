"""The data of the speed and skipping benchmarks, and the ratios that each row should reach."""

import gzip
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features
from numpy.typing import NDArray

from benchmarks import sentences

FASHION = Path("/usr/share/datasets/fashion-mnist")
# What `--tiny` divides the rows by.
TINY_CUT = 50

Array = NDArray[Any]
# Makes the training rows and the queries, each cut to one in so many. A self-search has no queries.
Maker = Callable[[int], tuple[Array, Array | None]]


@dataclass(frozen=True)
class Workload:
    """A search to time. `target` is for the fastest exact library among `peers`, and `targets` by name."""

    name: str
    title: str
    make: Maker
    target: float | None
    metric: str = "euclidean"
    k: int = 10
    peers: tuple[str, ...] = ("faiss", "sklearnex", "scikit-learn")
    avx2: bool = False
    targets: Mapping[str, float] = field(default_factory=dict)
    # Whether a model is fitted first, off the clock.
    fitted: bool = False
    missing_data: Callable[[], str | None] = lambda: None

    def missing(self) -> str | None:
        """Why it cannot run here, if so."""
        if self.avx2 and not get_host_cpu_features().get("avx2"):
            return "this CPU has no AVX2"
        return self.missing_data()

    def save(self, cut: int, folder: Path) -> tuple[Array, Array | None]:
        """Makes the rows, and leaves them in train.npy and queries.npy too."""
        train, queries = self.make(cut)
        np.save(folder / "train.npy", train)
        if queries is not None:
            np.save(folder / "queries.npy", queries)
        return train, queries


def missing_fashion() -> str | None:
    return None if FASHION.exists() else f"{FASHION} is missing"


def fashion_file(name: str, cut: int) -> Array:
    """`name` is train-images, train-labels, t10k-images or t10k-labels."""
    images = name.endswith("images")
    packed = (FASHION / f"{name}-idx{3 if images else 1}-ubyte.gz").read_bytes()
    values = np.frombuffer(gzip.decompress(packed), np.uint8, offset=16 if images else 8)
    values = values.reshape(-1, 784) if images else values
    return values[: len(values) // cut]


def _fashion(cut: int) -> tuple[Array, Array]:
    return fashion_file("train-images", cut), fashion_file("t10k-images", cut)


def _fashion_floats(cut: int) -> tuple[Array, Array]:
    train, queries = _fashion(cut)
    return train.astype(np.float32), queries.astype(np.float32)


def _fashion_standardized(cut: int) -> tuple[Array, Array]:
    train, queries = _fashion_floats(cut)
    mean, deviation = train.mean(axis=0), train.std(axis=0)
    deviation[deviation == 0] = 1
    return (train - mean) / deviation, (queries - mean) / deviation


def _drawn(
    draw: Callable[[np.random.Generator, tuple[int, int]], Array], rows: int, queries: int, features: int
) -> Maker:
    def make(cut: int) -> tuple[Array, Array]:
        random = np.random.default_rng(0)
        return draw(random, (rows // cut, features)), draw(random, (queries // cut, features))

    return make


def _normal(random: np.random.Generator, shape: tuple[int, int]) -> Array:
    return random.standard_normal(shape, np.float32)


def _bytes(random: np.random.Generator, shape: tuple[int, int]) -> Array:
    return random.integers(0, 256, shape, np.uint8)


def _mostly_255(random: np.random.Generator, shape: tuple[int, int]) -> Array:
    return np.where(_bytes(random, shape) < 3, np.uint8(0), np.uint8(255))


_SMALL = _drawn(_normal, 100_000, 2_000, 128)


def _spoiled(spoil: Callable[[Array], Array]) -> Maker:
    def make(cut: int) -> tuple[Array, Array]:
        train, queries = _SMALL(cut)
        return spoil(train).astype(np.float32), spoil(queries).astype(np.float32)

    return make


def _every(rows: Array, step: int) -> Array:
    return (np.arange(len(rows)) % step == 0)[:, None]


def _all_equal(cut: int) -> tuple[Array, Array]:
    train, queries = _SMALL(cut)
    return np.tile(train[0], (len(train), 1)), queries


def _farthest_first(cut: int) -> tuple[Array, Array]:
    train, queries = _SMALL(cut)
    radii = np.linspace(3, 1, len(train), dtype=np.float32)[:, None]
    return train / np.linalg.norm(train, axis=1, keepdims=True) * radii, queries * np.float32(1e-4)


def points(cut: int, rows: int = 4_000_000, features: int = 3) -> tuple[Array, None]:
    return np.random.default_rng(0).random((rows // cut, features)), None


def _held_out(table: Array, queries: int) -> tuple[Array, Array]:
    """The table in its order, less some random rows, which are the queries."""
    asked = np.random.default_rng(1).choice(len(table), queries, replace=False)
    return np.delete(table, asked, axis=0), table[asked]


def _time_sorted(random: np.random.Generator, shape: tuple[int, int]) -> Array:
    table = random.standard_normal(shape)
    table[:, 0] = np.sort(random.integers(1_700_000_000, 1_700_000_000 + 365 * 86_400, len(table)))
    return table


def _walk(random: np.random.Generator, shape: tuple[int, int]) -> Array:
    return random.standard_normal(shape).cumsum(axis=0)


def _series(
    draw: Callable[[np.random.Generator, tuple[int, int]], Array], rows: int, queries: int, features: int
) -> Maker:
    return lambda cut: _held_out(
        draw(np.random.default_rng(0), ((rows + queries) // cut, features)), queries // cut
    )


def _clusters(cut: int) -> tuple[Array, None]:
    """Gaussian clusters, whose centers and spreads both shrink from the first feature to the last."""
    random, count, shape = np.random.default_rng(0), 40, (500_000 // cut, 50)
    centers = random.normal(0, np.linspace(6, 0.5, shape[1]), (count, shape[1]))
    rows = random.normal(random.choice(centers, shape[0]), np.linspace(1.5, 0.7, shape[1]), shape)
    return rows.astype(np.float32), None


def _fashion_shifted(cut: int) -> tuple[Array, None]:
    """Each image as it is and moved a pixel each way, on the first 50 principal components."""
    images = fashion_file("train-images", cut)
    sample = images[:10_000].astype(np.float32)
    mean, components = sample.mean(axis=0), np.linalg.eigh(np.cov(sample, rowvar=False)).eigenvectors
    leading, squares = np.flip(components[:, -50:], axis=1).astype(np.float32), images.reshape(-1, 28, 28)
    moved = [squares, *(np.roll(squares, step, axis) for step in (1, -1) for axis in (2, 1))]
    return np.vstack([(each.reshape(images.shape) - mean) @ leading for each in moved]), None


def held_out_sentences(cut: int) -> tuple[Array, Array]:
    rows = sentences.embeddings()[::cut]
    return _held_out(rows, min(10_000 // cut, len(rows) // 2))


def _on_fashion(name: str, title: str, make: Maker, target: float | None, **options: Any) -> Workload:
    return Workload(name, f"Fashion-MNIST {title}", make, target, missing_data=missing_fashion, **options)


def _hostile(name: str, title: str, make: Maker, target: float = 0.5) -> Workload:
    return Workload(name, f"Hostile: {title}", make, target, peers=("scikit-learn",))


_EMBEDDINGS = _drawn(_normal, 300_000, 10_000, 384)
_MILLION = _drawn(_normal, 1_000_000, 10_000, 128)

WORKLOADS = (
    _on_fashion("fashion", "uint8", _fashion, 6),
    _on_fashion("fashion-float32", "float32", _fashion_floats, 6),
    _on_fashion("fashion-manhattan", "uint8", _fashion, 12, metric="manhattan"),
    _on_fashion("fashion-chebyshev", "uint8", _fashion, 20, metric="chebyshev"),
    _on_fashion("fashion-standardized", "standardized", _fashion_standardized, 4, metric="manhattan"),
    _on_fashion("fashion-k1000", "uint8", _fashion, None, k=1000),
    Workload("cosine", "Gaussian float32", _EMBEDDINGS, 3.5, metric="cosine"),
    Workload("million", "Gaussian float32", _MILLION, 2.5),
    Workload("million-k100", "Gaussian float32", _MILLION, 2.5, k=100),
    Workload("cifar-shape", "Random uint8", _drawn(_bytes, 50_000, 10_000, 3_072), 4),
    Workload(
        "few-features",
        "Uniform float64",
        _drawn(np.random.Generator.random, 2_000_000, 200_000, 3),
        0.8,
        peers=("cKDTree", "pykdtree"),
    ),
    _on_fashion("fashion-avx2", "uint8, held to AVX2", _fashion, 1, avx2=True),
    Workload("cosine-avx2", "Gaussian float32, held to AVX2", _EMBEDDINGS, 1, metric="cosine", avx2=True),
    _hostile(
        "near-ties",
        "near ties inside the 8-bit step",
        _spoiled(lambda rows: rows * 1e-4 + np.where(_every(rows, 2), 1, -1)),
        target=1,
    ),
    _hostile("huge-column", "one huge column", _spoiled(lambda rows: rows * np.r_[1e6, np.ones(127)])),
    _hostile("outliers", "outliers", _spoiled(lambda rows: np.where(_every(rows, 97), rows * 1e8, rows))),
    _hostile("offset", "a large offset", _spoiled(lambda rows: rows + 1e5)),
    _hostile("subnormals", "subnormals", _spoiled(lambda rows: rows * 1e-40)),
    _hostile("all-equal", "all rows equal", _all_equal),
    _hostile("farthest-first", "rows sorted farthest first", _farthest_first),
    _hostile("wide", "40,000 features, nearly all 255", _drawn(_mostly_255, 4_000, 500, 40_000)),
)

_APPROXIMATE = ("HNSW", "PyNNDescent")
_TREES = ("KDTree", "cKDTree")
_EUCLIDEAN_TREES = ("pykdtree", *_TREES)
_SORTED = _series(_time_sorted, 100_000, 10_000, 16)

# Rows with structure, where most pairs need never be looked at.
SKIPPING = (
    Workload("points", "Uniform float64", points, 2, peers=("pykdtree",)),
    Workload("points-2", "Uniform float64", partial(points, features=2), 2, peers=("pykdtree",)),
    Workload("points-8", "Uniform float64", partial(points, features=8), 2, peers=("pykdtree",)),
    Workload("sorted-manhattan", "Sorted by time", _SORTED, 0.5, metric="manhattan", peers=_TREES),
    Workload("sorted-chebyshev", "Sorted by time", _SORTED, 0.5, metric="chebyshev", peers=_TREES),
    Workload(
        "sorted", "Sorted by time", _series(_time_sorted, 500_000, 100_000, 12), 1, peers=_EUCLIDEAN_TREES
    ),
    Workload("walk", "A random walk", _series(_walk, 500_000, 100_000, 12), 1, peers=_EUCLIDEAN_TREES),
    Workload(
        "clusters",
        "40 clusters",
        _clusters,
        None,
        k=15,
        peers=_APPROXIMATE,
        targets={"PyNNDescent": 2.5},
    ),
    _on_fashion(
        "fashion-shifted",
        "shifted",
        _fashion_shifted,
        None,
        k=15,
        peers=_APPROXIMATE,
    ),
    Workload(
        "sentences",
        "Sentence embeddings",
        held_out_sentences,
        6.5,
        metric="cosine",
        peers=("faiss",),
        missing_data=sentences.missing,
    ),
    Workload(
        "fitted",
        "A fitted model, uniform float64",
        _drawn(np.random.Generator.random, 20_000_000, 1_000, 3),
        None,
        peers=(),
        fitted=True,
    ),
)
