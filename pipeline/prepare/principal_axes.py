"""The principal axes of a view's rows: the eigenvectors of their scatter matrix."""

import math
from dataclasses import replace

import numpy as np

from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.pipeline.engine.tally import add_tallies
from tileknn.pipeline.kernels.codegen.compiler import kernel
from tileknn.pipeline.ordered_math import project
from tileknn.pipeline.prepare.reduce import Passes, Sums
from tileknn.pipeline.view import Slab, View
from tileknn.storage.rows import Array

# Up to this many columns, every sum has a fixed order. Beyond, BLAS and LAPACK are too much faster to forgo.
ORDERED_WIDTH = 128
# A variance below this share of the sums that it comes from has lost half its digits.
_FAINT = 2.0**-26
_MOST_SWEEPS = 60


def principal_axes(passes: Passes, centered: View, count: int) -> Array:
    """Find the `count` axes of most variance, as columns. Rows must be near unit size, to square safely."""

    def scatter_of(view: View, name: str) -> Array:
        return passes.reduce(name, view, _scatter, add_tallies, 8 * view.width**2)["scatter"]

    scatter = scatter_of(centered, "scatter")
    variances, axes = _eigen(scatter)
    errors = _FAINT * (axes * axes * scatter.diagonal()[:, None]).sum(axis=0)
    if ((variances < errors) & (errors > variances[count - 1])).any():
        # Huge columns nearly cancel, as a start and an end time do, and the rounding of their squares hides
        # what is left. Along the axes found so far, they cancel before they are squared.
        transform = centered.transform
        assert transform is not None
        basis = np.zeros((len(transform.selected), centered.width))
        # Stored, so that a run that resumes on another machine goes on summing along the same axes.
        basis[transform.selected] = axes = passes.saved("first", lambda: axes)
        turned = replace(centered, transform=replace(transform, basis=basis))
        axes = project(axes, _eigen(scatter_of(turned, "turned"))[1][:, :count])
    axes = axes[:, :count]
    return np.asarray(axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(count)]))


def _scatter(slab: Slab) -> Sums:
    values = slab.array
    if values.shape[1] <= ORDERED_WIDTH:
        return {"scatter": project(np.ascontiguousarray(values.T), values)}
    with np.errstate(under="ignore"):
        return {"scatter": values.T @ values}


def _eigen(scatter: Array) -> tuple[Array, Array]:
    """The eigenvalues, falling, and the eigenvectors as columns: right even if one column is huge."""
    if len(scatter) <= ORDERED_WIDTH:
        diagonal, rows = scatter.copy(), np.eye(len(scatter))
        _jacobi(diagonal, rows)
        values, vectors = diagonal.diagonal(), rows.T
    else:
        values, vectors = _by_lapack(scatter)
    order = np.argsort(-values, kind="stable")
    return values[order], np.ascontiguousarray(vectors[:, order])


def _by_lapack(scatter: Array) -> tuple[Array, Array]:
    from scipy.linalg import eigh

    # QR keeps the small eigenvalues of a matrix whose largest entries come first. The faster divide and
    # conquer does not, so it is for columns of like size.
    order = np.argsort(-scatter.diagonal(), kind="stable")
    sizes = scatter.diagonal()[scatter.diagonal() > 0]
    driver = "ev" if (sizes < _FAINT * sizes.max(initial=0)).any() else "evd"
    with serial_blas():
        values, vectors = eigh(scatter[np.ix_(order, order)], overwrite_a=True, driver=driver)
    return values, vectors[np.argsort(order)]


@kernel
def _jacobi(matrix: Array, vectors: Array) -> None:
    """Rotate a symmetric matrix until it is diagonal, and the rows of `vectors` with it."""
    for _ in range(_MOST_SWEEPS):
        settled = True
        for p in range(len(matrix)):
            for q in range(p + 1, len(matrix)):
                first, second, shared = matrix[p, p], matrix[q, q], matrix[p, q]
                # Judged against its own row and column, so that small axes are as exact as large ones.
                if abs(shared) <= 2.0**-53 * math.sqrt(abs(first)) * math.sqrt(abs(second)):
                    continue
                settled = False
                ratio = (second - first) / (2 * shared)
                tangent = math.copysign(1 / (abs(ratio) + math.sqrt(1 + ratio * ratio)), ratio)
                cosine = 1 / math.sqrt(1 + tangent * tangent)
                sine = tangent * cosine
                for rows in (matrix, vectors):
                    for column in range(len(rows)):
                        a, b = rows[p, column], rows[q, column]
                        rows[p, column], rows[q, column] = cosine * a - sine * b, sine * a + cosine * b
                matrix[p, p], matrix[q, q] = first - tangent * shared, second + tangent * shared
                matrix[p, q] = matrix[q, p] = 0.0
                for row in range(len(matrix)):
                    matrix[row, p], matrix[row, q] = matrix[p, row], matrix[q, row]
        if settled:
            return
