"""The answer by definition: two loops, a sort, and nothing from the kernels."""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval

LANES = 8
SMALLEST_SAFE, LARGEST_SAFE, RESCUE = 2.0**-900, 2.0**900, 2.0**600
LN_2, LOG2_E = 0.6931471805599453, 1.4426950408889634
# A right angle in two parts, and the radians in one unit.
DEGREES, RADIANS = (90.0, 0.0, math.pi / 180), (1.5707963267341256, 6.077100506506192e-11, 1.0)


def nearest(train, queries, k, metric="euclidean", p=2.0, form=None):
    """The distances and the rows of each query's k nearest, padded with (inf, -1)."""
    distances = np.full((len(queries), k), np.inf)
    indices = np.full((len(queries), k), -1, np.int64)
    for query, row in enumerate(all_distances(train, queries, metric, p, form)):
        order = np.argsort(row, kind="stable")[:k]
        distances[query, : len(order)], indices[query, : len(order)] = row[order], order
    return distances, indices


def lists(
    train, queries=None, metric="euclidean", *, radius=math.inf, k=None, among=None, groups=None, where=True
):
    """For each query, the distances and the rows of its neighbors. Without queries, each row is one, and no
    neighbor of itself. `groups` has those of the training rows and those of the queries. `where` tells which
    training rows may be neighbors at all."""
    found = []
    for query, row in enumerate(all_distances(train, train if queries is None else queries, metric)):
        allowed = (row <= radius) & where
        if among is not None:
            allowed &= (np.asarray(groups[0]) == groups[1][query]) == (among == "same-group")
        if queries is None:
            allowed[query] = False
        order = np.argsort(row, kind="stable")
        order = order[allowed[order]][:k]
        found.append((row[order], order))
    return found


def flat(found):
    """Lists as the distances, the indices and the offsets of a radius search."""
    distances, indices = zip(*found, strict=True)
    return np.concatenate(distances), np.concatenate(indices), np.cumsum([0, *map(len, indices)])


def padded(found, k):
    """Lists as the distances and the indices of a top k."""
    distances, indices = np.full((len(found), k), np.nan), np.full((len(found), k), -1)
    for query, (near, rows) in enumerate(found):
        distances[query, : len(rows)], indices[query, : len(rows)] = near, rows
    return distances, indices


def duplicates(rows, radius, metric="euclidean", form=None, prefer=None, groups=None, inside=None):
    """For each row, the distance and the position of its nearest earlier kept row within the radius, or NaN
    and -1 if it is kept. With `prefer`, "earlier" goes by descending value, with None last, and then by row.
    Rows of different `groups` never meet, and a row that is not `inside` meets none."""
    rows, order = np.asarray(rows), [row for row in range(len(rows)) if inside is None or inside[row]]
    if prefer is not None:
        order.sort(key=lambda row: (prefer[row] is None, -(prefer[row] or 0)))
    distances, indices, kept = np.full(len(rows), np.nan), np.full(len(rows), -1), []
    for number in order:
        met = [row for row in kept if groups is None or groups[row] == groups[number]]
        (to_kept,) = all_distances(rows[met], [rows[number]], metric, form=form)
        if (to_kept <= radius).any():
            distances[number], indices[number] = to_kept.min(), met[to_kept.argmin()]
        else:
            kept.append(number)
    return distances, indices


def outlier_factors(train, queries=None, k=20, metric="euclidean", where=True):
    """Each query's local outlier factor, and its mean distance. A training row that has k copies takes as its
    k-distance the lower median of the others', cut to five significant bits."""
    own = lists(train, None, metric, k=k, where=where)
    last = np.array([near[-1] for near, _ in own])
    apart = np.sort(last[(last > 1e-20) & where])
    mantissa, exponent = math.frexp(apart[(len(apart) - 1) // 2] if len(apart) else 0)
    last[last <= 1e-20] = math.ldexp(math.floor(32 * mantissa) / 32, exponent)

    def in_turn(terms):
        return np.cumsum(terms)[-1]

    def reach(near, rows):
        return in_turn(np.maximum(near, last[rows]) / k) + 1e-10

    reaches = np.array([reach(*one) for one in own])
    asked = own if queries is None else lists(train, queries, metric, k=k, where=where)
    factors = [in_turn(reach(near, rows) / reaches[rows]) / k for near, rows in asked]
    return np.array(factors), np.array([in_turn(near / k) for near, _ in asked])


def intervals(own, asked, targets, coverage, k):
    """The ends of each query's interval, under uniform weights. `own` has the whole lists of the calibration
    rows by row, and `asked` the queries' k nearest."""

    def vote(rows):
        return targets[rows].mean(), np.abs(targets[rows] - targets[rows].mean()).mean()

    kinds = [{row: vote(rows) for row, (_, rows) in kind.items()} for kind in calibration_kinds(own, k)]
    floor = max(np.mean([spread for _, spread in kind.values()]) for kind in kinds if kind) / 2 or 1
    scores = [
        [abs(targets[row] - mean) / (spread + floor) for row, (mean, spread) in kind.items()]
        for kind in kinds
    ]
    limits = np.array([conformal_limit(scores, near, coverage) for near, _ in asked])
    predicted, spread = np.array([vote(rows) for _, rows in asked]).T
    return predicted - limits * (spread + floor), predicted + limits * (spread + floor)


def class_sets(own, asked, labels, coverage, k):
    """The same for classes: each query's set, sorted."""

    def score(near, rows, label):
        if not (is_its := labels[rows] == label).any():
            return 0, -np.cumsum(near / len(near))[-1]
        return -is_its.sum() / len(rows), near[is_its][0]

    scores = [
        [score(*found, labels[row]) for row, found in kind.items()] for kind in calibration_kinds(own, k)
    ]
    limits = [conformal_limit(scores, near, coverage) for near, _ in asked]
    return [
        [label for label in sorted(set(labels)) if score(*found, label) <= limit]
        for found, limit in zip(asked, limits, strict=True)
    ]


def calibration_kinds(own, k):
    """The k nearest of each distinct row without its copies, and of each row that has copies with them."""
    alone = {
        row: (near[near > 0][:k], rows[near > 0][:k])
        for row, (near, rows) in own.items()
        if near.any() and (rows[near == 0] > row).all()
    }
    return alone, {row: (near[:k], rows[:k]) for row, (near, rows) in own.items() if near[0] == 0}


def conformal_limit(scores, near, coverage):
    """The limit of a query with neighbors at these distances, from the scores of the two kinds."""
    ranks = [math.ceil(round((len(kind) + 1) * coverage, 9)) for kind in scores]
    limits = [sorted(kind)[:rank][-1:] for kind, rank in zip(scores, ranks, strict=True)]
    own = int(near[0] == 0)
    return limits[own][0] if ranks[own] <= len(scores[own]) else max(limits[0] + limits[1])


def all_distances(train, queries, metric="euclidean", p=2.0, form=None):
    """Queries × training rows. NumPy runs the inner loop, over the training rows."""
    train, queries = np.asarray(train, np.float64), np.asarray(queries, np.float64)
    if metric == "minkowski":
        metric = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}.get(p, metric)
    with np.errstate(over="ignore", under="ignore"):
        return (FORMS[metric, form] if form else DISTANCES[metric])(train, queries, p)


def of_differences(norms, prepare=lambda rows: rows):
    """A metric that is `norms(differences, p)` for the absolute differences of the prepared rows."""

    def distances(train, queries, p):
        train, found = prepare(train), np.empty((len(queries), len(train)))
        for number, query in enumerate(prepare(queries)):
            found[number] = norms(np.abs(train - query), p)
        return found

    return distances


def ordered_sum(terms):
    """Each row's sum: in eight lanes, added in halves, and then the remaining terms one by one."""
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


def unit_rows(rows):
    total = ordered_sum(rows * rows)[:, None]
    rows = rows * np.where(total < SMALLEST_SAFE, RESCUE, np.where(total > LARGEST_SAFE, 1 / RESCUE, 1.0))
    return rows * (1 / np.sqrt(ordered_sum(rows * rows)))[:, None]


def centered_rows(rows):
    """Each row less its mean, times the number of features."""
    rows = rows - rows[:, :1]
    return rows * rows.shape[1] - ordered_sum(rows)[:, None]


def _cosine(differences, p):
    return np.minimum(0.5 * ordered_sum(differences * differences), 2.0)


def _euclidean(differences, p):
    total = ordered_sum(differences * differences)
    norms, tiny = np.sqrt(total), total < SMALLEST_SAFE
    if tiny.any():
        norms[tiny] = np.sqrt(ordered_sum(np.square(differences[tiny] * RESCUE))) / RESCUE
    return norms


def _minkowski(differences, p):
    total = ordered_sum(_power(differences, p))
    scale = np.where((total >= SMALLEST_SAFE) & (total <= LARGEST_SAFE), 1.0, differences.max(axis=1))
    apart = scale > 0
    norms = np.zeros(len(differences))
    norms[apart] = scale[apart] * _root(ordered_sum(_power(differences[apart] / scale[apart, None], p)), p)
    return norms


def _power(base, p):
    if p != int(p):
        return np.where(base < 2.0**-1022, 0.0, _exp2(_log2(base) * p))
    power = base
    for bit in bin(int(p))[3:]:
        power = power * power * base if bit == "1" else power * power
    return power


def _log2(values):
    """Ten terms of the series of artanh, for a mantissa within a factor √2 of 1."""
    mantissa, exponent = np.frexp(values)
    low = mantissa < math.sqrt(0.5)
    mantissa, exponent = np.where(low, 2 * mantissa, mantissa), exponent - low
    ratio = (mantissa - 1) / (mantissa + 1)
    return exponent + ratio * polyval(ratio * ratio, [2 * LOG2_E / (2 * n + 1) for n in range(10)])


def _exp2(values):
    """Fourteen terms of the series of exp, about the nearest whole number."""
    values = np.clip(values, -1023, 1024)
    whole = (values + (2.0**52 + 1023)) - (2.0**52 + 1023)
    series = polyval(values - whole, [math.prod([LN_2] * n) / math.factorial(n) for n in range(14)])
    return series * np.where(whole > -1023, np.ldexp(1.0, whole.astype(int)), 0.0)


def _root(total, p):
    """For a whole p, the largest float whose power is at most the total. Otherwise the C library's pow,
    from which NumPy's differs on some CPUs."""
    root = np.array([math.pow(one, 1 / p) for one in total])
    if p == int(p):
        while (low := _power(root, p) <= total).any():
            root[low] = np.nextafter(root[low], np.inf)
        while (high := _power(root, p) > total).any():
            root[high] = np.nextafter(root[high], 0)
    return root


def _negated_products(train, queries, p):
    """A product of 0 gives 0, and never -0."""
    return np.array([0.0 - ordered_sum(train * query) for query in queries]).reshape(len(queries), len(train))


def _hamming(train, queries, p):
    differing = [np.count_nonzero(train != query, axis=1) for query in queries]
    return np.reshape(differing, (len(queries), len(train))) / train.shape[1]


def _jaccard(train, queries, p):
    """Of the features that are not 0 in either row, the share that is 0 in the other."""
    train, found = train != 0, np.empty((len(queries), len(train)))
    for number, query in enumerate(queries != 0):
        found[number] = (train ^ query).sum(axis=1) / np.maximum((train | query).sum(axis=1), 1)
    return found


def of_packed_bits(distances):
    """Each value is a byte, with or without a sign, and stands for eight features."""

    def unpacked(rows):
        return np.unpackbits((rows % 256).astype(np.uint8), axis=1)

    return lambda train, queries, p: distances(unpacked(train), unpacked(queries), p)


def _sine_and_cosine(angles, unit):
    """Nine terms of each series, for what is left beside the nearest multiple of a right angle."""
    turns = np.rint(angles / unit[0])
    rest = ((angles - turns * unit[0]) - turns * unit[1]) * unit[2]
    sine = rest * polyval(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)])
    cosine = polyval(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in range(9)])
    cycle, quadrant = [sine, cosine, -sine, -cosine], turns.astype(int)
    return np.choose(quadrant % 4, cycle), np.choose((quadrant + 1) % 4, cycle)


def _arcs(squared_chords):
    """Seven terms of the series of asin, for an arc that has been halved until its haversine is small."""
    squares, factors = squared_chords / 4, np.full(len(squared_chords), 2.0)
    while (wide := squares > 2.0**-8).any():
        squares[wide] /= 2 + 2 * np.sqrt(1 - squares[wide])
        factors[wide] *= 2
    series = polyval(squares, [math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(7)])
    return factors * np.sqrt(squares) * series


def on_sphere(unit, radius):
    """The arc between two places, from the chord between them or else from the chord to the antipode."""

    def vectors(places):
        (height, width), (sine, cosine) = (_sine_and_cosine(angles, unit) for angles in places.T)
        return np.column_stack([width * cosine, width * sine, height])

    def distances(train, queries, p):
        train, found = vectors(train), np.empty((len(queries), len(train)))
        for number, query in enumerate(vectors(queries)):
            direct, opposite = ordered_sum(np.square(train - query)), ordered_sum(np.square(train + query))
            arcs = _arcs(np.where(direct > 2, opposite, direct))
            found[number] = radius * np.where(direct > 2, math.pi - arcs, arcs)
        return found

    return distances


# Each takes the training rows, the queries and p, and gives queries × training rows.
DISTANCES = {
    "euclidean": of_differences(_euclidean),
    "sqeuclidean": of_differences(lambda d, p: ordered_sum(d * d)),
    "manhattan": of_differences(lambda d, p: ordered_sum(d)),
    "chebyshev": of_differences(lambda d, p: d.max(axis=1)),
    "cosine": of_differences(_cosine, unit_rows),
    "correlation": of_differences(_cosine, lambda rows: unit_rows(centered_rows(rows))),
    "minkowski": of_differences(_minkowski),
    "ip": _negated_products,
    "hamming": _hamming,
    "jaccard": _jaccard,
    "haversine": on_sphere(DEGREES, 6371.0088),
}
# The same metrics, for rows that are written in another way.
FORMS = {
    ("hamming", "packed bits"): of_packed_bits(_hamming),
    ("jaccard", "packed bits"): of_packed_bits(_jaccard),
    ("haversine", "radians"): on_sphere(RADIANS, 1.0),
}
