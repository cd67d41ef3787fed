"""The principal axes of a view's rows: the eigenvectors of their scatter matrix.

Wide rows that are fewer than their columns take less room than that matrix, and give the axes themselves.
"""

import math
from dataclasses import replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.pipeline.kernels.codegen.compiler import kernel
from tileknn.pipeline.ordered_math import project
from tileknn.pipeline.prepare.reduce import Passes, Sums, block_rows, pass_bytes
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, ranges

# Up to this many columns, every sum has a fixed order. Beyond, BLAS and LAPACK are too much faster to forgo.
ORDERED_WIDTH = 128
# A variance below this share of the sums that it comes from has lost half its digits.
_FAINT = 2.0**-26
_MOST_SWEEPS = 60
_BAND_COLUMNS = 192


def summed_bytes(width: int, rows: int) -> int:
    """The most bytes of the matrix that gives the axes: the scatter matrix, or the rows if they are fewer."""
    return 8 * width * min(width, max(rows, ORDERED_WIDTH))


def axes_bytes(view: View) -> int:
    """The memory of a task that works on the axes of this view."""
    return pass_bytes(view, summed_bytes(view.width, len(view.dataset)))


def principal_axes(passes: Passes, centered: View, rows: int, count: int) -> Array:
    """Find the `count` axes of most variance, as columns. Rows must be near unit size, to square safely."""
    if centered.width > max(rows, ORDERED_WIDTH):
        span = passes.rows or (0, len(centered.dataset))
        (axes,) = passes.engine.map([bind(_axes_of_few_rows, centered, span, count)], axes_bytes(centered))
    else:
        axes = _axes_of_scatter(passes, centered, count)
    return np.asarray(axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(count)]))


def _axes_of_few_rows(centered: View, span: tuple[int, int], count: int) -> Array:
    """If u is an eigenvector of the rows' products with each other, then u times the rows is an axis."""
    rows = np.concatenate([slab.array for slab in centered.slabs(*span, block_rows(centered))])
    with np.errstate(under="ignore"):
        variances, mixes = np.linalg.eigh(rows @ rows.T)
        if variances[-count] > _FAINT * variances[-1]:
            axes: Array = rows.T @ np.ascontiguousarray(mixes[:, : -count - 1 : -1])
            return np.asarray(axes / np.linalg.norm(axes, axis=0))
    del mixes
    return _by_jacobi_svd(rows)[:, :count].copy()


def _by_jacobi_svd(rows: Array) -> Array:
    """All axes of few rows. It is slower, but squares nothing, and so is right beside huge columns too."""
    from scipy.linalg.lapack import dgejsv

    # The options ask for full pivoting, for the left vectors alone, and for no perturbation.
    with serial_blas():
        _, axes, *_, failure = dgejsv(rows.T, joba=2, jobu=0, jobv=3, jobp=0, overwrite_a=True)
    if failure:
        raise np.linalg.LinAlgError("The SVD did not converge")
    return np.asarray(axes)


def _axes_of_scatter(passes: Passes, centered: View, count: int) -> Array:
    def scatter_of(view: View, name: str) -> Array:
        bands = passes.reduce(f"{name}-bands", view, _scatter, _add_into_second, 8 * view.width**2)
        lower = np.zeros((view.width, view.width))
        for stop, band in bands.items():
            lower[int(stop) - len(band) : int(stop), : int(stop)] = band
        return np.where(np.tri(len(lower), dtype=bool), lower, lower.T)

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
    return axes[:, :count]


def _scatter(slab: Slab) -> Sums:
    """The scatter matrix of a slab, in bands of rows that end at the diagonal. Each is named by its end.

    Filling in the rest would take longer than a slab's products.
    """
    values, width = slab.array, slab.array.shape[1]
    if width <= ORDERED_WIDTH:
        return {str(width): project(values.T, values)}
    with np.errstate(under="ignore"):
        bands = ranges(0, width, _BAND_COLUMNS)
        return {str(stop): values[:, start:stop].T @ values[:, :stop] for start, stop in bands}


def _add_into_second(first: Sums, second: Sums) -> Sums:
    """Add without a third matrix. The second is always new, where the first may have been saved."""
    return {name: np.add(first[name], band, out=np.require(band, None, "W")) for name, band in second.items()}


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
