"""What collects the rows that a search finds: each query's k nearest, or all within a radius.

Every path reads a query's limit at `distances[query, k - 1]`, and hands rows over by `offer` or `admit`.
"""

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import by_type, inlined
from tileknn.pipeline.kernels.running_pairs import RunningPairs, admit_pair
from tileknn.pipeline.kernels.running_topk import QueuedTopK, RunningTopK, admit_nearest, admit_to_queue
from tileknn.pipeline.kernels.topk import precedes

Collector = RunningTopK | RunningPairs


@by_type({RunningTopK: admit_nearest, QueuedTopK: admit_to_queue, RunningPairs: admit_pair})
def admit(best: Collector, query: int, distance: float, index: int) -> None:
    """Hand over a row that is not of the query's own group. Unlike `offer` it does not branch."""


@inlined
def is_own(best: Collector, query: int, index: int) -> bool:
    """Whether the row is of the query's own group, and so no neighbor."""
    return best.tags.mask != 0 and index & best.tags.mask == best.tags.own[np.uint64(query)]


@inlined
def is_within(best: Collector, query: int, distance: float, index: int) -> bool:
    """Whether the row would come before the query's k-th."""
    row, last = np.uint64(query), np.uint64(best.k - 1)
    return precedes(distance, index, best.distances[row, last], best.indices[row, last])


@inlined
def offer(best: Collector, query: int, distance: float, index: int) -> None:
    """Keep the training row `index` if it is within the query's limit. Rows may come in any order."""
    if is_within(best, query, distance, index) and not is_own(best, query, index):
        admit(best, query, distance, index)
