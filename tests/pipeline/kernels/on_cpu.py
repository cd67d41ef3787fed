"""Run under another Numba target: checks all vector code, and names the target."""

import numpy as np

from tests.pipeline.kernels import (
    test_counts,
    test_filters,
    test_inner_products,
    test_kdtree,
    test_second_look,
    test_sieve,
)
from tests.pipeline.kernels.samples import (
    EUCLIDEAN,
    EXACT_ON_BYTES,
    assert_right,
    hostile,
    hostile_bytes,
    plain,
    scan,
)
from tileknn.pipeline.kernels.codegen.cpus import current_cpu


def main():
    for metric in EXACT_ON_BYTES:
        for levels, features in [((0, 255), 64), (range(256), 131), ((254, 255), 5)]:
            train, queries = hostile_bytes(levels, 0, 150, 13, features)
            test_filters.assert_is_exact(
                test_filters.byte_filter(train, queries, metric), train, queries, metric
            )
        train, queries = hostile_bytes(range(256), 0, 300, 40, 131)
        assert_right(scan(train, queries, 5, metric).result(), train, queries, metric)
        for kind in ("normal", "on a line", "outliers", "near ties"):
            train, queries = hostile(kind, 0, 150, 13, 67, np.float32)
            made = test_filters.float_filter("8-bit", train, queries, metric)
            test_filters.assert_drops_no_neighbor(made, train, queries, metric)
    test_filters.test_the_byte_filter_is_exact_at_its_widest()
    test_inner_products.assert_checks_drop_no_neighbor(0, 131)
    test_counts.test_no_count_overflows_at_the_widest()
    test_counts.assert_jaccard_is_bounded(*hostile_bytes(range(256), 0, 150, 13, 67))
    assert_right(plain(train, queries, 5, EUCLIDEAN), train, queries, EUCLIDEAN)
    train, queries = hostile("ties", 0, 300, 13, 9, np.float32)
    assert_right(test_kdtree.through_trees(train, queries, 11, EUCLIDEAN, 1), train, queries, EUCLIDEAN)
    train, queries = hostile("normal", 0, 150, 13, 67, np.float32)
    assert_right(test_second_look.look_at_all(train, queries, 5, EUCLIDEAN, 1)[0], train, queries, EUCLIDEAN)
    train, queries = hostile("low rank", 0, 300, 13, 67, np.float32)
    assert_right(test_sieve.sifted(train, queries, 5, EUCLIDEAN, projects=True)[0], train, queries, EUCLIDEAN)
    print(current_cpu().name)


if __name__ == "__main__":
    main()
