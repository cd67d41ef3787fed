"""The data of the speed benchmark, and the ratio to the fastest peer that each row should reach."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FASHION = Path("/usr/share/datasets/fashion-mnist")

Array = NDArray[Any]
# Makes the training rows and the queries, each cut to one in so many.
Maker = Callable[[int], tuple[Array, Array]]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    make: Maker
    target: float | None
    metric: str = "euclidean"
    k: int = 10
    peers: tuple[str, ...] = ("faiss", "sklearnex", "scikit-learn")
    avx2: bool = False
    needs_fashion: bool = False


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


def _on_fashion(name: str, title: str, make: Maker, target: float | None, **options: Any) -> Workload:
    return Workload(name, f"Fashion-MNIST {title}", make, target, needs_fashion=True, **options)


def _hostile(name: str, title: str, make: Maker) -> Workload:
    return Workload(name, f"Hostile: {title}", make, 0.5, peers=("scikit-learn",))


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
        peers=("cKDTree",),
    ),
    _on_fashion("fashion-avx2", "uint8, held to AVX2", _fashion, 1, avx2=True),
    Workload("cosine-avx2", "Gaussian float32, held to AVX2", _EMBEDDINGS, 1, metric="cosine", avx2=True),
    _hostile(
        "near-ties",
        "near ties inside the 8-bit step",
        _spoiled(lambda rows: rows * 1e-4 + np.where(_every(rows, 2), 1, -1)),
    ),
    _hostile("huge-column", "one huge column", _spoiled(lambda rows: rows * np.r_[1e6, np.ones(127)])),
    _hostile("outliers", "outliers", _spoiled(lambda rows: np.where(_every(rows, 97), rows * 1e8, rows))),
    _hostile("offset", "a large offset", _spoiled(lambda rows: rows + 1e5)),
    _hostile("subnormals", "subnormals", _spoiled(lambda rows: rows * 1e-40)),
    _hostile("all-equal", "all rows equal", _all_equal),
    _hostile("farthest-first", "rows sorted farthest first", _farthest_first),
    _hostile("wide", "40,000 features, nearly all 255", _drawn(_mostly_255, 4_000, 500, 40_000)),
)
