"""`cv` scores a grid of settings, and keeps the best one's out-of-fold predictions."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial as bind
from typing import Any, NamedTuple

import numpy as np

from tileknn.jobs.commands.cv.advice import Evidence, advise
from tileknn.jobs.commands.cv.best import choose, score_baseline, shortfall
from tileknn.jobs.commands.cv.grid import scheme_of, usable_k
from tileknn.jobs.commands.cv.searches import GridPlan, Space, SpaceScores, setting_scores
from tileknn.jobs.findings.answers import BALANCED_SHARES, describe_answers, first_findings
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.column_weights import describe_weights, weights_hint
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.requests import has_default_ids
from tileknn.jobs.inputs.training_options import voting_of
from tileknn.jobs.plan.disk_use import PlannedResult
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.stages.inputs import prepare_stage, read_stages
from tileknn.jobs.stages.outputs import output_stages, store_result, summarize_stage
from tileknn.jobs.stages.search import answer_stage
from tileknn.pipeline.answer import Answering
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.outcomes import Truth
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.prepare.prepared import Prepared, prepare
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question, require_rows
from tileknn.pipeline.search.sink import Answered
from tileknn.pipeline.validate.folds import Folds, assign_folds
from tileknn.pipeline.validate.out_of_fold import out_of_fold
from tileknn.pipeline.view import NO_METRIC
from tileknn.storage.rows import Array
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import Store
from tileknn.storage.store.repeats import has_repeats
from tileknn.storage.workspace.folder import Folder


class _Dealt(NamedTuple):
    """The rows, checked and dealt into folds."""

    prepared: Prepared
    folds: Folds
    ks: tuple[int, ...]  # Those of the grid that every fold has rows for.
    warnings: list[str]


def validation_stages(planning: Planning) -> list[Stage[Any]]:
    job, settings, dataset = planning.job, planning.job.settings, planning.sketch(planning.job.train)
    if planning.knows_rows(job.train):
        most = settings.k[-1] if "k" in settings.given else 1  # The default grid shrinks to fit the rows.
        require_rows(most, len(dataset), dataset.name, exclude_self=True)
    whole, grid = _whole(job, dataset), GridPlan(planning, dataset)
    assert whole.outcomes is not None
    checked = prepare_stage(whole, bind(_deal, job), list(grid.trainings.values()))
    folds = Needs(0, (16 if scheme_of(job).by == "time" else 8) * len(dataset))
    dealt = replace(
        checked, does=f"{checked.does}, and deal them into folds", needs=lambda: checked.needs().plus(folds)
    )
    validated = grid.stage(lambda run, folder: grid.search(run.engine, folder, *run[dealt][:3]))

    def answer(run: Run, folder: Folder) -> tuple[Findings, ResultBuilder, Answered]:
        prepared, folds, ks, _ = run[dealt]
        chosen = choose(setting_scores(settings, ks, run[validated]), str(settings.scoring))
        best, training = chosen["best"], prepared.training
        builder = _builder(job, training, best["k"], best["weights"], folds.class_counts)
        winner = run[validated][best["metric"], best["scale"]]
        builder, answering, found = out_of_fold(training.raw, folds, builder, winner.folds)
        return chosen, builder, answering.run(run.engine, found, folder, folder / "result")

    def store(run: Run, _: Folder) -> Store:
        chosen, builder, (arrays, tally) = run[answered]
        summary = _findings(settings, run[dealt], run[validated], chosen, builder, tally)
        space = chosen["best"]["metric"], chosen["best"]["scale"]
        describe_weights(summary, grid.trainings[space], run[validated][space].learned)
        summary |= weights_hint(settings, dataset.layout)
        return store_result(job, run, answered, builder, arrays, summary)

    builder = _builder(job, whole, settings.k[-1], settings.weights[0], None)  # As if the largest k won.
    builder = replace(builder, fold_of=np.zeros_like)
    question = Question(whole.raw, Consecutive(0, len(dataset)), whole.raw, builder.k)
    answering = Answering(question, builder.sink(len(dataset)))
    result = PlannedResult(builder, len(dataset), dataset.class_count)
    does = "Choose the best setting, and write its out-of-fold predictions"
    answered = answer_stage(planning, answering, result, does, answer, {"rows": len(dataset)})
    outputs = output_stages(planning, summarize_stage(planning, store, result), result)
    return [*read_stages(job), dealt, validated, answered, *outputs]


def _whole(job: Job, dataset: Dataset) -> TrainingSet:
    """Make a training set of all rows, untransformed. A row that some setting cannot take is left out of
    every setting, so that all are compared on the same rows."""
    settings = job.settings
    keeps_zeros = "none" in settings.scale and settings.pca is None
    strict = [metric for metric in settings.metrics if keeps_zeros and metric.definition.screens_rows]
    if settings.column_weights is not None:  # Weighted, a row of zeros stays so, but not a constant one.
        strict = [metric for metric in strict if not metric.definition.centered_rows]
    # The constant rows include those of zeros.
    strictest = max(strict, key=lambda metric: metric.definition.centered_rows, default=NO_METRIC)
    skips, imputes = settings.bad_rows == "skip", settings.impute == "median"
    return TrainingSet(dataset, strictest, 1, skips, outcome=job.outcome, imputes=imputes)


def _deal(job: Job, run: Run, folder: Folder) -> _Dealt:
    dataset = run.datasets["train"]
    warnings = check_labels(dataset) if job.outcome == "label" else []
    prepared = prepare(_whole(job, dataset), run.engine, folder)
    whole, outcomes, found = prepared.training.raw, prepared.training.outcomes, prepared.profile
    assert outcomes is not None
    require_rows(1, found.rows, dataset.name, exclude_self=True)
    scheme, most_held = scheme_of(job), job.train.request.memory // 4
    # Cells of different samples often share a barcode by chance.
    has_ids = "id" in dataset.columns and not has_default_ids(job.train, job.settings)
    if scheme.by is None and has_ids and has_repeats(dataset, most_held):
        scheme = replace(scheme, by="id")
    folds = assign_folds(whole, outcomes, found, scheme, folder)
    return _Dealt(prepared, folds, usable_k(job.settings, folds, dataset.name), warnings)


def _builder(job: Job, whole: TrainingSet, k: int, weights: str, class_counts: Array | None) -> ResultBuilder:
    outcomes = whole.outcomes
    assert outcomes is not None
    voting = voting_of(job.settings, weights, outcomes, class_counts)
    predictor = Predictor(outcomes, voting, Truth.beside(outcomes, outcomes), job.settings.proba)
    return ResultBuilder(whole.dataset, whole.dataset, k, predictor)


def _findings(
    settings: Settings,
    dealt: _Dealt,
    searched: Mapping[Space, SpaceScores],
    chosen: Findings,
    builder: ResultBuilder,
    tally: Tally,
) -> Findings:
    prepared, folds, ks, warnings = dealt
    best, outcomes = chosen["best"], prepared.training.outcomes
    assert outcomes is not None
    summary = first_findings(len(builder.queries), prepared) | chosen
    describe_answers(summary, builder, tally)
    summary |= score_baseline(folds, outcomes, chosen["scoring"])
    if (sentence := shortfall(summary)) is not None:
        summary |= {"shortfall": sentence, "warnings": [sentence, *summary["warnings"]]}
    unsigned = (one for one in searched.values() if not one.view.metric.definition.signed)
    duplicates = min((one.duplicates for one in unsigned), default=0)
    space = replace(searched[best["metric"], best["scale"]].view, mask=None, skip_bad_rows=True)
    evidence = Evidence(replace(settings, k=ks), best, prepared.profile, folds, outcomes, duplicates, space)
    best_scale = best["scale"] if len(settings.scale) > 1 else None
    summary["warnings"] += warnings + advise(evidence) + column_warnings(settings, prepared, best_scale)
    if settings.class_weight == "balanced" and (settings.output or settings.report or settings.proba):
        summary["warnings"].append(BALANCED_SHARES)
    return summary
