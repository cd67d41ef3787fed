"""The result of `cv` has each row in its place, answered from the search of its own fold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.answer import Answering, BlockReader
from tileknn.pipeline.engine.tally import Tally, add_tallies
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.query_rows import Consecutive, InFold
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Sink
from tileknn.pipeline.slab import NOT_VALIDATED
from tileknn.pipeline.validate.folds import LEFT_OUT, Folds
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, SomeColumns, take
from tileknn.storage.workspace.checkpoints import Range


class Validated(NamedTuple):
    """A fold's rows and their stored neighbors."""

    query_rows: InFold
    neighbors: Mapping[str, Rows]
    class_rows: Rows | None  # If the classes are balanced: what `Folds.count_classes` gave.


def without_fold(voting: Voting, class_rows: Rows | None) -> Voting:
    """A vote that is balanced for all the folds, balanced for the training rows of one."""
    if class_rows is None or voting.class_counts is None:
        return voting
    ranks, held_out = class_rows.read(0, class_rows.shape[0]).T
    counts = voting.class_counts.copy()
    counts[ranks] = np.maximum(counts[ranks] - held_out, 1)
    return replace(voting, class_counts=counts)


def out_of_fold(
    whole: View, assigned: Folds, builder: ResultBuilder, folds: Sequence[Validated]
) -> tuple[ResultBuilder, Answering, BlockReader]:
    """The builder of one setting's out-of-fold predictions, its answer stage, and the neighbors for that."""
    never_validated = LEFT_OUT if assigned.scheme.by == "time" else len(folds)
    builder = replace(builder, fold_of=bind(_shown_folds, assigned.numbers, len(folds), never_validated))
    sink = builder.sink(rows := len(whole.dataset))
    if any(fold.class_rows is not None for fold in folds):
        class_rows = [fold.class_rows for fold in folds]
        sink = replace(sink, consume=bind(_balanced_by_fold, builder, assigned.numbers, class_rows, sink))
    answering = Answering(Question(whole, Consecutive(0, rows), whole, builder.k), sink)
    return builder, answering, bind(_neighbors, whole, folds, builder.k)


def _shown_folds(numbers: Rows, folds: int, never_validated: int, rows: Array) -> Array:
    """The rows' folds as the result shows them. Rows that only train get the fold `never_validated`."""
    own = take(numbers, rows)
    return np.where(own == folds, never_validated, own)


def _neighbors(whole: View, folds: Sequence[Validated], k: int, block: Range) -> Neighbors:
    rows, status = np.arange(*block), np.full(block.rows, NOT_VALIDATED, np.uint8)
    distances, indices = np.empty((block.rows, k)), np.empty((block.rows, k), np.int64)
    for fold in folds:
        if len(places := fold.query_rows.mask.rows(*block) - block.start):
            start = fold.query_rows.before(block.start)
            status[places] = fold.neighbors["status"].read(start, start + len(places))
            for name, values in (("distances", distances), ("indices", indices)):
                values[places] = SomeColumns(fold.neighbors[name], range(k)).read(start, start + len(places))
    others = np.flatnonzero(status == NOT_VALIDATED)
    faults = whole.statuses(rows[others])
    status[others[faults != 0]] = faults[faults != 0]
    return Neighbors(rows, status, distances[status == 0], indices[status == 0])


def _balanced_by_fold(
    builder: ResultBuilder, numbers: Rows, class_rows: Sequence[Rows | None], sink: Sink, found: Neighbors
) -> tuple[dict[str, Array], Tally]:
    """The block's rows, each with its vote balanced for the training rows of its own fold."""
    predictor = builder.predictor
    assert predictor is not None
    columns = {
        name: np.empty((len(found.rows), *shape), dtype) for name, (shape, dtype) in sink.columns.items()
    }
    fold_of_row, total = take(numbers, found.rows), Tally()
    for fold in np.unique(fold_of_row).tolist():
        voting = without_fold(predictor.voting, class_rows[fold] if 0 <= fold < len(class_rows) else None)
        own = replace(builder, predictor=replace(predictor, voting=voting))
        places = np.flatnonzero(fold_of_row == fold)
        answers, tally = own.answer(found.take(places), sink.chunk_rows)
        for name, values in answers.items():
            columns[name][places] = values
        total = add_tallies(total, tally)
    return columns, total
