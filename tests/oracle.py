"""The answer by definition: two loops, a sort, and nothing from the kernels."""

import math

import numpy as np

LANES = 8
SMALLEST_SAFE, LARGEST_SAFE, RESCUE = 2.0**-900, 2.0**900, 2.0**600


def nearest(train, queries, k, metric="euclidean", p=2.0):
    """The distances and the rows of each query's k nearest, padded with (inf, -1)."""
    distances = np.full((len(queries), k), np.inf)
    indices = np.full((len(queries), k), -1, np.int64)
    for query, row in enumerate(all_distances(train, queries, metric, p)):
        order = np.argsort(row, kind="stable")[:k]
        distances[query, : len(order)], indices[query, : len(order)] = row[order], order
    return distances, indices


def all_distances(train, queries, metric="euclidean", p=2.0):
    """Queries × training rows. NumPy runs the inner loop, over the training rows."""
    train, queries = np.asarray(train, np.float64), np.asarray(queries, np.float64)
    if metric == "minkowski":
        metric = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}.get(p, metric)
    distances = np.empty((len(queries), len(train)))
    with np.errstate(over="ignore", under="ignore"):
        if metric == "cosine":
            train, queries = _unit(train), _unit(queries)
        for number, query in enumerate(queries):
            distances[number] = _norms(np.abs(train - query), metric, p)
    return distances


def _sum(terms):
    """Each row's sum: in eight lanes, folded in halves, and then the remaining terms one by one."""
    rows, whole = len(terms), terms.shape[1] // LANES * LANES
    total = np.zeros(rows)
    if whole:
        lanes = np.add.accumulate(terms[:, :whole].reshape(rows, whole // LANES, LANES), axis=1)[:, -1]
        for half in (4, 2, 1):
            lanes = lanes[:, :half] + lanes[:, half:]
        total = lanes[:, 0]
    for column in terms[:, whole:].T:
        total = total + column
    return total


def _unit(rows):
    total = _sum(rows * rows)[:, None]
    rows = rows * np.where(total < SMALLEST_SAFE, RESCUE, np.where(total > LARGEST_SAFE, 1 / RESCUE, 1.0))
    return rows * (1 / np.sqrt(_sum(rows * rows)))[:, None]


def _norms(differences, metric, p):
    if metric == "manhattan":
        return _sum(differences)
    if metric == "chebyshev":
        return differences.max(axis=1)
    if metric == "cosine":
        return np.minimum(0.5 * _sum(differences * differences), 2.0)
    if metric == "euclidean":
        total = _sum(differences * differences)
        norms, tiny = np.sqrt(total), total < SMALLEST_SAFE
        if tiny.any():
            norms[tiny] = np.sqrt(_sum(np.square(differences[tiny] * RESCUE))) / RESCUE
        return norms
    total = _sum(_power(differences, p))
    scale = np.where((total >= SMALLEST_SAFE) & (total <= LARGEST_SAFE), 1.0, differences.max(axis=1))
    apart = scale > 0
    norms = np.zeros(len(differences))
    norms[apart] = scale[apart] * _root(_sum(_power(differences[apart] / scale[apart, None], p)), p)
    return norms


def _power(base, p):
    if p != int(p):
        return base**p
    power = base
    for bit in bin(int(p))[3:]:
        power = power * power * base if bit == "1" else power * power
    return power


def _root(total, p):
    """For a whole p, the largest float whose power is at most the total."""
    root = total ** (1 / p)
    if p == int(p):
        while (low := _power(root, p) <= total).any():
            root[low] = np.nextafter(root[low], np.inf)
        while (high := _power(root, p) > total).any():
            root[high] = np.nextafter(root[high], 0)
    return root
