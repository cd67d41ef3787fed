"""What `--dry-run` says of a radius: the pairs that a sample of all the rows promises."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.plan.cell_plan import prepared_sample
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.query_rows import spread_sample
from tileknn.pipeline.radius.estimate import Estimate, estimate_from, sample_sizes
from tileknn.pipeline.sampling import NumberedRows, RowSource
from tileknn.pipeline.search.plan import Capacity
from tileknn.pipeline.search.tasks import Rule
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import no_rows, stack
from tileknn.storage.sparse_rows import held_in_memory
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.checkpoints import Range


def planned_estimate(
    capacity: Capacity, training: TrainingSet, inputs: list[Input], radius: float
) -> Estimate:
    """It passes over the inputs once, since rows that lie together are often alike. It ignores groups."""
    asked, rows = sample_sizes(
        max(replace(training.sketch, dataset=one.sketch()).row_values for one in inputs)
    )
    with suppress(InputError):  # The run itself reports what is wrong with the rows.
        sample, numbers = _spread(inputs[0], rows)
        prepared = prepared_sample(capacity, training, sample)
        some, own = _spread(inputs[-1], asked)
        queries = _usable(
            prepared.applied(prepared.view, some, skip_bad_rows=True), own if len(inputs) == 1 else -1 - own
        )
        return estimate_from(queries, _usable(prepared.view, numbers), training.metric, Rule(radius))
    return Estimate(0, 0, np.empty(0))


def _usable(view: View, numbers: Array) -> NumberedRows:
    rows = RowSource(view).read(Range(0, len(numbers)))
    return rows._replace(numbers=numbers[rows.numbers])


def _spread(source: Input, size: int) -> tuple[Dataset, Array]:
    """With the rows' numbers."""
    layout, wanted, start = source.layout, spread_sample(source.source.estimate_rows(), size), 0
    parts, numbers = [no_rows(layout.width, layout.dtype, sparse=layout.is_sparse)], [np.empty(0, np.int64)]
    for batch in source.source.batches(with_features=True):
        assert batch.features is not None
        own = wanted[slice(*wanted.searchsorted((start, start + batch.rows)))] - start
        own = np.setdiff1d(own, [bad.position for bad in batch.bad_rows], assume_unique=True)
        parts.append(batch.features[own])
        numbers.append(start + own)
        start += batch.rows
    return Dataset(source.source.name, layout, held_in_memory(stack(parts))), np.concatenate(numbers)
