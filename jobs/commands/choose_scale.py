"""Where `predict` or `fit` is given a table and no `--scale`, both ways are tried on a sample of its rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.commands.query import query_stages
from tileknn.jobs.inputs.job import Job, open_job
from tileknn.jobs.inputs.sample import draw_rows
from tileknn.jobs.inputs.training_options import voting_of
from tileknn.jobs.runner import run_job
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import Summary
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.answers import Predictor
from tileknn.storage.readers.arrays.role_arrays import WithColumns
from tileknn.storage.readers.source import Batch
from tileknn.storage.rows import Array, MemoryRows
from tileknn.storage.sparse_matrix import dense
from tileknn.storage.sparse_rows import held_in_memory
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.labels import Vocabulary
from tileknn.storage.store.manifest import Origin
from tileknn.storage.workspace.folder import MemoryFolder

_LEAST_ROWS, _MOST_ROWS, _MOST_VALUES = 20, 2000, 2**20
_MOST_SECTIONS = 16  # Of a source that has more, only so many are read.
# The other way must be better by so many standard errors, and by this share of the default's loss.
_STANDARD_ERRORS, _LEAST_GAIN = 3, 0.05
_SEARCH_OPTIONS = ("k", "metric", "p", "column_weights", "min_variance", "pca", "impute")
_VOTE_OPTIONS = ("weights", "temperature", "ties", "class_weight")


def with_chosen_scale(job: Job) -> Job:
    """The job with its default scaling, or with the other if that is clearly better, and with the reason."""
    if not job.chooses_scale:
        return job
    settings = job.settings.identity(job.command)
    question = [job.outcome, *(settings[name] for name in (*_SEARCH_OPTIONS, *_VOTE_OPTIONS))]
    scale, reason = job.train.recalled(question, lambda: _choose(job))
    trial = Summary(scale=scale, scale_reason=reason, scale_is_default=scale == job.settings.scale[0])
    return replace(job, settings=replace(job.settings, scale=(scale,)), scale_trial=trial)


def _choose(job: Job) -> tuple[str, str]:
    default = job.settings.scale[0]
    other = "standard" if default == "none" else "none"
    usual, rival = _paired_losses(job, default, other)
    if len(usual) < _LEAST_ROWS:
        return default, "it is the default, and the distinct rows are too few to try another"
    gains = usual - rival
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    is_clear = gains.mean() > max(_STANDARD_ERRORS * standard_error, _LEAST_GAIN * usual.mean())
    measure, form = ("share of errors", ".1%") if job.outcome == "label" else ("mean error", ".6g")
    verdict = f"it is the default, and the other choice, {other}, is not clearly better"
    if is_clear:
        verdict = f"it is clearly better than the default, {default}"
    reason = (
        f"{verdict}. On {len(usual):,} training rows, each predicted from the others, the {measure} is "
        f"{usual.mean():{form}} with {default} and {rival.mean():{form}} with {other}"
    )
    return other if is_clear else default, reason


def _paired_losses(job: Job, default: str, other: str) -> tuple[Array, Array]:
    """The losses under each scaling, of the sampled rows that both can predict."""
    with suppress(InputError):  # The run itself reports what is wrong with the rows.
        if (sample := _sample(job)) is not None:
            usual, rival = _losses(job, sample, default), _losses(job, sample, other)
            have_both = ~np.isnan(usual + rival)
            return usual[have_both], rival[have_both]
    return np.empty(0), np.empty(0)


def _sample(job: Job) -> Dataset | None:
    role, layout = str(job.outcome), job.train.layout
    rows = draw_rows(_batches(job), max(1, min(_MOST_ROWS, _MOST_VALUES // layout.width)), [role])
    if rows is None or rows.features is None or rows.rows < _LEAST_ROWS:
        return None
    distinct = _distinct(dense(rows.features))
    features, values, classes = rows.features[distinct], rows.columns[role][distinct], None
    if role == "label":
        values = Vocabulary(as_typed=layout.text_rule == "as_typed").encode(values)
        classes = MemoryRows(np.arange(values.max() + 1))
    layout = replace(layout, roles={role: role}, left_out={}, untyped=False)
    return Dataset("the sample", layout, held_in_memory(features), {role: MemoryRows(values)}, classes)


def _distinct(rows: Array) -> Array:
    """The first of each set of equal rows, since a row is predicted from its copy under any scaling."""
    as_bytes = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}")
    return np.sort(np.unique(as_bytes, return_index=True)[1])


def _batches(job: Job) -> Iterator[Batch]:
    source = job.train.source
    # Roles in files of their own can only be read from their start.
    sections = [] if isinstance(source, WithColumns) else source.sections()
    if len(sections) <= _MOST_SECTIONS:
        yield from source.batches()
        return
    for at in np.linspace(0, len(sections) - 1, _MOST_SECTIONS).astype(int):
        yield from source.opener(sections[at], job.train.request.memory, serial=False)().batches()


def _losses(job: Job, sample: Dataset, scale: str) -> Array:
    """Predict each row from the others. Its loss is its error, 1 for a wrong label, or NaN for a bad row."""
    settings, outcomes = job.settings, Outcomes.of(sample, str(job.outcome))
    options = {name: getattr(settings, name) for name in _SEARCH_OPTIONS}
    # One thread and no ceiling, so that nothing about the plan can refuse so small a search.
    given = replace(Settings(**options), scale=(scale,), bad_rows="skip", workers=1, returns_arrays=True)
    given = replace(given, inherited=frozenset({*options, "scale"}))
    store = MemoryFolder().make_store(sample.manifest(Origin(), {"rows": len(sample)}), sample.arrays())
    found = run_job(open_job("search", given, store), query_stages)
    is_answered = found.indices[:, -1] >= 0
    known = outcomes.at(np.arange(len(sample)))
    counts = None if outcomes.classes is None else np.bincount(known)
    predictor = Predictor(outcomes, voting_of(settings, settings.weights[0], outcomes, counts))
    predicted = predictor.column("prediction", found.distances[is_answered], found.indices[is_answered])
    losses = np.full(len(sample), np.nan)
    losses[is_answered] = (
        abs(predicted - known[is_answered]) if counts is None else predicted != known[is_answered]
    )
    if counts is not None and settings.class_weight == "balanced":
        losses *= counts.mean() / counts[known]
    return losses
