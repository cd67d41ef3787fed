"""Rows and checks for the tests of radii, groups, duplicates and stored searches."""

import numpy as np

from tests import oracle


def tied(rows, features=3, seed=0):
    """On a grid, so that many distances tie, lie exactly at a radius, or are 0."""
    return np.rint(3 * np.random.default_rng(seed).standard_normal((rows, features))) / 2


def on_a_grid(rows, width, steps, seed=0):
    """Even points, many of whose distances tie."""
    return np.random.default_rng(seed).integers(0, steps, (rows, width)) / steps


def clustered(rows, seed=0):
    """Forty columns, in clusters that are larger than a cell."""
    random, spread = np.random.default_rng(seed), np.r_[np.full(8, 4.0), np.full(32, 0.1)]
    centers = 40 * np.random.default_rng(0).standard_normal((30, 40))
    return (centers[random.integers(0, 30, rows)] + spread * random.standard_normal((rows, 40))).astype("f4")


def write_tables(sizes=(("train", 500), ("query", 150))):
    """With text ids and groups, two labels and a target."""
    import pandas as pd  # The run on ARM has none.

    tables = []
    for seed, (name, rows) in enumerate(sizes):
        random = np.random.default_rng(seed)
        table = pd.DataFrame(tied(rows, seed=seed), columns=list("abc"))
        table = table.assign(name=[f"{name}-é{n}" for n in range(rows)], y=random.choice(list("pqr"), rows))
        table = table.assign(z=random.choice(["on", "off"], rows), t=random.standard_normal(rows))
        table = table.assign(g=[f"g{n}" for n in random.geometric(0.15, rows) + 20 * seed * (table.a > 3)])
        table.to_parquet(f"{name}.parquet")
        tables.append(table)
    return tables


def features(table):
    return table[list("abc")].to_numpy()


def assert_flat(result, found):
    for name, expected in zip(("distances", "indices", "offsets"), oracle.flat(found), strict=True):
        np.testing.assert_array_equal(
            result[name] if hasattr(result, "keys") else getattr(result, name), expected
        )


def assert_padded(result, found):
    distances, indices = oracle.padded(found, result.indices.shape[1])
    np.testing.assert_array_equal(result.indices, indices)
    np.testing.assert_array_equal(result.distances, distances)


def fail_once(monkeypatch, owner, name, at):
    """The call of that number raises Ctrl-C. Returns the list of calls."""
    calls, real = [], getattr(owner, name)

    def counted(*given, **options):
        calls.append(given)
        if len(calls) == at:
            raise KeyboardInterrupt
        return real(*given, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls
