"""Rows and checks for the tests of `compute=False`."""

from collections import Counter

import numpy as np
import xarray as xr
from dask.utils import key_split

from tests.jobs.questions import tied

TRAIN, QUERIES = tied(200, 4), tied(50, 4, seed=1)
LABELS = np.random.default_rng(0).choice(["elm", "oak", "é"], 200)


def never(*_, **__):
    raise AssertionError("something was computed")


def assert_as_job(function, train, query, **options):
    """Check the graph against the job, and give it with its computed arrays."""
    lazy = function(train, query, compute=False, **options)
    expected, found = function(train, query, **options).to_xarray(), lazy.compute()
    xr.testing.assert_identical(found, expected)
    for name, array in expected.variables.items():
        assert lazy[name].dtype == found[name].dtype, name
        assert found[name].dtype == array.dtype or name == "kept_id", name  # That is QUERY's own.
    return lazy, found


def kinds_of_tasks(dataset):
    return Counter(map(key_split, dataset.__dask_graph__()))
