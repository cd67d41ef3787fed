"""A block's share of the counts and sums from which a summary's scores and coverage come."""

import numpy as np

from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.answers import Answers
from tileknn.pipeline.predict.scores import (
    MAX_CONFUSION_CLASSES,
    constant_errors,
    count_classes,
    count_pairs,
    sum_errors,
    sum_exactly,
)
from tileknn.pipeline.search.sink import with_gaps
from tileknn.pipeline.slab import NO_NEIGHBOR
from tileknn.storage.store.dataset import DELETED, MASKED


def compare_with_truth(answers: Answers, chunk_rows: int) -> Tally:
    """Count the block's classes, or sum its errors, over the queries whose truth is known."""
    truth, true, predicted, usable = answers.known, answers.true, answers.predicted, answers.usable
    known = ~np.isnan(true) if truth.outcomes.classes is None else true >= 0
    judged = known & (answers.status_codes == 0)
    is_bad = ~usable & ~np.isin(answers.found.status, (NO_NEIGHBOR, DELETED, MASKED))
    tally = {"unscored": np.array([(is_bad | (known & ~judged & (answers.found.status != MASKED))).sum()])}
    tally["copies"] = np.array([((answers.distances[:, 0] == 0) & judged[usable]).sum()])
    if truth.outcomes.classes is None:
        if (baseline := answers.predictor.baseline) is not None:
            tally["baseline_errors"] = constant_errors(true, baseline, judged, chunk_rows)
        return tally | {
            "errors": sum_errors(true, predicted, judged, chunk_rows),
            "withheld_errors": sum_errors(true, predicted, usable & known & ~judged, chunk_rows),
        }
    pairs = truth.shared_rank[true[judged]], predicted[judged], len(truth.names)
    tally["classes"] = count_classes(*pairs)
    return tally if len(truth.names) > MAX_CONFUSION_CLASSES else tally | {"pairs": count_pairs(*pairs)}


def count_coverage(answers: Answers, chunk_rows: int) -> Tally:
    """Count the block's intervals or sets: how many, how many are empty, their size, and how many hold the
    truth. Those of withheld predictions count too, as they did in the calibration."""
    classes = answers.predictor.outcomes.classes
    # Half a width cannot overflow.
    sizes = answers.interval[1] / 2 - answers.interval[0] / 2 if classes is None else answers.sets[1]
    tally = {"answers": np.array([len(sizes), (sizes == 0).sum()])}
    tally["answer_sizes"] = sum_exactly(with_gaps(sizes, answers.usable, 0), chunk_rows)
    if answers.predictor.truth is None:
        return tally
    true = answers.true[answers.usable]
    if classes is None:
        known, held = ~np.isnan(true), (answers.interval[0] <= true) & (true <= answers.interval[1])
    else:
        known, ranks = true >= 0, answers.known.shared_rank[true]
        held = (ranks < len(classes)) & (answers.class_scores.at(ranks) <= answers.limits)
    return tally | {"covered": np.array([known.sum(), (known & held).sum()])}
