"""The sort of pairs, against NumPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.kernels.samples import SEEDS, examples
from tileknn.pipeline.kernels.pair_sort import sort_pairs
from tileknn.pipeline.kernels.running_pairs import Pairs

DISTANCES = {
    "spread": lambda random, count: random.random(count),
    "ties": lambda random, count: random.integers(0, 3, count) / 3,
    "neighboring floats": lambda random, count: 1 + random.integers(0, 50, count) * 2.0**-52,
    "any sign and size": lambda random, count: (
        random.normal(size=count) * 10.0 ** random.integers(-300, 300, count)
    ),
    "extremes": lambda random, count: random.choice([-np.inf, -1e308, 0, 5e-324, 1e308], count),
}
EXTENTS = st.sampled_from([1, 7, 5000, 2**62])


@examples(100)
@given(
    SEEDS, st.sampled_from([0, 1, 16, 17, 300, 20_000]), st.sampled_from(list(DISTANCES)), EXTENTS, EXTENTS
)
def test_pairs_come_out_by_query_distance_and_row(seed, count, kind, queries, rows):
    random = np.random.default_rng(seed)
    pairs = Pairs(
        random.integers(0, queries, count), random.integers(0, rows, count), DISTANCES[kind](random, count)
    )
    expected = pairs.take(np.lexsort((pairs.indices, pairs.distances, pairs.queries)))
    np.testing.assert_equal(sort_pairs([pairs.take(slice(9)), pairs.take(slice(9, None))]), expected)
