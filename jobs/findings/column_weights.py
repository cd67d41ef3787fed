"""What a job tells of its column weights."""

from collections.abc import Sequence

from tileknn.jobs.inputs.defaults import leaves_one_row_out
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.prepare.column_weights import rounded, weighted_columns
from tileknn.pipeline.prepare.steps import LearnWeights, Weigh
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array
from tileknn.storage.store.findings import Findings

_NO_GAIN = (
    "`--column-weights auto` found no weights that were clearly better on rows that they were not learned "
    "from, so every column has the weight 1."
)
_HINT = "Every column has the same say. To learn which ones matter, try `--column-weights auto`."


def describe_weights(summary: Findings, training: TrainingSet, learned: Sequence[Array]) -> None:
    """Add any column weights to the summary, the heaviest first: the given ones, or the mean of `learned`."""
    layout = training.dataset.layout
    for step in training.steps:
        if isinstance(step, Weigh):
            weights = weighted_columns(step.given, layout, training.dataset.name)
        elif isinstance(step, LearnWeights):
            weights = dict(enumerate(rounded(sum(learned[1:], learned[0]) / len(learned)).tolist()))
            if set(weights.values()) == {1} and training.model is None:
                summary["warnings"].append(_NO_GAIN)
        else:
            continue
        ranked = sorted(weights, key=lambda index: (-weights[index], index))
        summary["column_weights"] = {layout.name(index): weights[index] for index in ranked}


def weights_hint(settings: Settings, layout: Layout) -> Findings:
    """Suggest `--column-weights auto` to a `cv` on a table whose weights could be learned."""
    could_learn = layout.is_table and not layout.is_sparse and layout.width > 1 and settings.may_scale
    could_learn &= not leaves_one_row_out(settings, layout)
    return {"hint": _HINT} if could_learn and settings.column_weights is None else {}
