"""How many pairs lie within a radius, judged from a sample. An absurd number is refused."""

from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.cells.forecast import SAMPLE_VALUES, comparable
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.sampling import NumberedRows, RowSource
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.shuffle.costs import arranging_bytes
from tileknn.storage.rows import Array
from tileknn.storage.workspace.checkpoints import Range

# A number of pairs is absurd if it is beyond both limits: in all, and for each row of the larger side.
MOST_PAIRS, MOST_PAIRS_A_ROW = 10**8, 1000
_SAMPLED_QUERIES, _SAMPLED_ROWS = 512, 2**14
_FEWEST_SEEN = 20  # With fewer in the sample, it may be chance.
_DISTANCES_KEPT, _SUGGESTED_NEIGHBORS = 2**16, 100
_PAIR_BYTES = 16


class TooManyPairsError(InputError):
    """A radius holds more pairs than are allowed."""


class Estimate(NamedTuple):
    """What a sample of pairs showed."""

    share: float  # The share of the sampled pairs that lie within the radius,
    seen: int  # their number,
    smallest: Array  # and the smallest of their distances, ascending.

    def pairs(self, queries: int, rows: int) -> int:
        return round(self.share * queries * rows)

    def check(self, question: Question) -> None:
        queries, rows = len(question), len(question.training.dataset)
        pairs = self.pairs(queries, rows)
        if self.seen < _FEWEST_SEEN or pairs <= most_pairs(queries, rows, question.pair_limit):
            return
        rank = min(int(self.seen * _SUGGESTED_NEIGHBORS * queries / pairs), len(self.smallest) - 1)
        remedy = "dedup, since many rows are copies"
        if smaller := self.smallest[rank]:
            remedy = f"a radius below {smaller:.3g}, which leaves a query about {_SUGGESTED_NEIGHBORS}"
        raise too_many_pairs(pairs, queries, question.radius, remedy)


def too_many_pairs(pairs: int, queries: int, radius: float, remedy: str) -> TooManyPairsError:
    return TooManyPairsError(
        f"`--radius {radius:g}` would give about {float(f'{pairs:.2g}'):,.0f} pairs: "
        f"{pairs // queries:,} for each query, and {pairs * _PAIR_BYTES / 1e9:,.0f} GB in all. "
        f"Use {remedy}, or add `-k` to keep only each query's nearest."
    )


def most_pairs(queries: int, rows: int, limit: int | None) -> int:
    """The pairs that are allowed: the caller's own limit, or else all that are not absurd."""
    return limit or max(MOST_PAIRS, MOST_PAIRS_A_ROW * max(queries, rows))


def estimate_pairs(engine: Engine, question: Question) -> Estimate:
    """Estimate from one pass over the question's rows, since rows that lie together are often alike."""
    most = max(2, SAMPLE_VALUES // max(question.training.row_values, question.queries.row_values))
    queries = RowSource(question.queries, question.query_rows).sample(
        engine, min(_SAMPLED_QUERIES, most // 2)
    )
    radius, own = question.radius_at(queries.numbers), question.query_rows.rows(Range(0, 1))[0]
    if np.ndim(radius) and np.size(radius):  # One large radius in the sample must not stand for many.
        radius = np.minimum(radius, np.quantile(radius, 0.99, method="lower"))
    queries = queries._replace(
        numbers=queries.numbers + own if question.exclude_self else -1 - queries.numbers
    )
    training = RowSource(question.training).sample(engine, min(_SAMPLED_ROWS, most))
    task = bind(_estimate, queries, training, question.training.metric, radius, question.among)
    (estimate,) = engine.map([task], arranging_bytes(question.training))
    return estimate


def _estimate(
    queries: NumberedRows, training: NumberedRows, metric: Metric, radius: float | Array, among: str | None
) -> Estimate:
    """Count the pairs of two samples. Rows of the same number are no pair."""
    from tileknn.pipeline.kernels.finds import FindsWithin
    from tileknn.pipeline.kernels.running_pairs import Pairs
    from tileknn.pipeline.kernels.tags import Tagger

    seen, smallest = 0, np.empty(0)

    def note(found: Pairs) -> None:
        nonlocal seen, smallest
        counts = queries.numbers[found.queries] != training.numbers[found.indices]
        if queries.groups is not None and training.groups is not None:
            is_alike = np.equal(*comparable(queries.groups[found.queries], training.groups[found.indices]))
            counts &= is_alike == (among == "same_group")
        seen += int(counts.sum())
        smallest = np.sort(np.append(smallest, found.distances[counts]))[:_DISTANCES_KEPT]

    if pairs := len(queries.values) * (count := len(training.values)):
        finds = FindsWithin(queries.values, metric, Tagger(), radius, note)
        finds.scan(slice(None), [(training.values, np.arange(count))], count)
    return Estimate(seen / max(1, pairs), seen, smallest)
