"""Bases that shorten rows with correlated features and never lengthen a difference in the metric's norm.

A basis is fitted to a sample, and a poor fit only lets more rows through.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from tileknn.pipeline.kernels.costs import PROJECTED_WIDTHS
from tileknn.pipeline.kernels.filters.centering import Vectors


def bases(sample: Vectors, order: float, rounds: int = 2) -> Iterator[Vectors]:
    """Yield bases of growing width, each features × width. A fit that breaks down yields none.

    Principal components get better with more `rounds`.
    """
    with contextlib.suppress(np.linalg.LinAlgError):
        # A NaN fails every comparison, so its filter would drop all rows, and look the best for it.
        yield from (basis for basis in _fitted(sample, order, rounds) if np.isfinite(basis).all())


def _fitted(sample: Vectors, order: float, rounds: int) -> Iterator[Vectors]:
    most = min(sample.shape[1] // (2 if order == 2 else 3), len(sample) // 2)
    widths = [width for width in PROJECTED_WIDTHS if width <= most]
    if not widths or not _uses_few_directions(sample := _evened(sample)):
        return
    if order == 2:
        yield from _principal_components(sample, widths, rounds)
    else:
        yield from (_column_sums if order == 1 else _single_columns)(sample, widths)


def is_correlated(sample: Vectors) -> bool:
    with np.errstate(all="ignore"):
        return _uses_few_directions(_evened(sample))


def _evened(sample: Vectors) -> Vectors:
    """Scale the rows to one length and center them, so that an outlier counts no more than another row."""
    evened: Vectors = sample / (np.linalg.norm(sample, axis=1, keepdims=True) + np.float32(2.0**-50))
    evened -= evened.mean(axis=0)
    return evened


def _uses_few_directions(sample: Vectors) -> bool:
    """Whether rows use at most a third of all dimensions. With d used, the mean squared cosine is 1 / d."""
    step = max(2, len(sample) // 64)
    a, b = sample[::step], sample[step // 2 :: step]
    used = np.square(a).sum() * np.square(b).sum() / (np.square(a @ b.T).sum() + np.float32(2.0**-50))
    return not 3 * used > sample.shape[1]


def _principal_components(sample: Vectors, widths: list[int], rounds: int) -> Iterator[Vectors]:
    """Bases for the L2 norm. |M d| <= s |d|, where s^2 is the largest eigenvalue of M M', which is at most
    the largest row sum of |M M'|."""
    # Subspace iteration, from rows of the sample. With few features, their covariance makes rounds cheap.
    components = sample[:: len(sample) // widths[-1]][: widths[-1]].T
    covariance = sample.T @ sample if sample.shape[1] <= 3 * widths[-1] else None
    for _ in range(rounds):
        turned = sample.T @ (sample @ components) if covariance is None else covariance @ components
        components = _orthonormal(turned)
    for width in widths:
        # Mixing the components evens out their sizes, and so one step of quantization suits them all.
        steps = np.arange(width)
        angles = steps * (2 * np.pi / width)
        hartley = ((np.cos(angles) + np.sin(angles)) / np.sqrt(width))[np.outer(steps, steps) % width]
        basis = components[:, :width] @ hartley
        stretch = np.sqrt(np.abs(basis.T @ basis).sum(axis=1).max())
        # Rounding to float32 adds at most 2^-24 sqrt(width) to s.
        yield (basis / (max(stretch, 1.0) * (1 + 2.0**-18))).astype(np.float32)


def _orthonormal(columns: Vectors) -> Vectors:
    """Nearly orthonormal columns with the same span, longest direction first."""
    wide = columns.astype(np.float64)
    squares, turn = np.linalg.eigh(wide.T @ wide)
    lengths = np.sqrt(np.maximum(squares, squares[-1] * 1e-13) + 1e-200)
    orthonormal: Vectors = (wide @ (turn / lengths)[:, ::-1]).astype(np.float32)
    return orthonormal


def _column_sums(sample: Vectors, widths: list[int]) -> Iterator[Vectors]:
    """Bases for the L1 norm, which add like columns with a sign. That is safe as |a ± b| <= |a| + |b|."""
    features = sample.shape[1]
    columns = sample / (np.linalg.norm(sample, axis=0) + np.float32(2.0**-50))
    for width in widths[-3:]:
        centers = columns[:, np.arange(width) * features // width]
        for _ in range(3):
            likeness = columns.T @ centers
            nearest = np.abs(likeness).argmax(axis=1)
            basis = np.zeros((features, width), np.float32)
            basis[np.arange(features), nearest] = np.where(likeness[np.arange(features), nearest] < 0, -1, 1)
            centers = columns @ basis
            centers /= np.linalg.norm(centers, axis=0) + np.float32(2.0**-50)
        yield basis


def _single_columns(sample: Vectors, widths: list[int]) -> Iterator[Vectors]:
    """Bases for the L∞ norm, which pick wide columns. Their largest difference is at most that of all."""
    features = sample.shape[1]
    widest = np.sort(np.argsort(sample.std(axis=0))[features // 2 :])
    for width in widths:
        basis = np.zeros((features, width), np.float32)
        basis[widest[np.arange(width) * len(widest) // width], np.arange(width)] = 1
        yield basis
