"""The stage that gets a question's neighbors, and writes the rows of the result: it finds the nearest, finds
those within a radius, or takes them from a stored search."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial as bind
from typing import NamedTuple, TypeVar

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.outputs.stored_search import has_lost_rows, nearest_of
from tileknn.jobs.plan.disk_use import PlannedResult
from tileknn.jobs.plan.needs import one_tree_needs, route_needs, search_needs
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.outputs import expected
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.answer import Answering, stored_neighbors
from tileknn.pipeline.planner import Sampler
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.prepare.prepared import Prepared
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.radius.estimate import estimate_pairs, most_pairs
from tileknn.pipeline.routes import ONE_TREE, Search
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Answered, Sink
from tileknn.pipeline.shuffle.costs import arranging_bytes, sorting_bytes
from tileknn.pipeline.stages import within
from tileknn.pipeline.stages.mend import mended
from tileknn.pipeline.stages.nearest import EarlierLists, Placed, find_nearest, update_nearest
from tileknn.storage.rows import Rows
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore
from tileknn.storage.wording import counted, each_of
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

T = TypeVar("T")
STORED_ROUTE = "stored neighbors"


class Ready(NamedTuple):
    """A question about prepared rows, and what its result is made with."""

    prepared: Prepared
    question: Question
    builder: ResultBuilder
    findings: Findings
    searched: Mapping[str, str]  # The digests by which a later job can tell what was searched.


def search_stage(
    planning: Planning, training: TrainingSet, question: Question, builder: ResultBuilder, ready: Stage[Ready]
) -> tuple[Stage[Answered], PlannedResult]:
    """The stage for the job's question, and the result that it is expected to make. All but `ready` are
    sketches."""
    job, count = planning.job, len(question)
    result = PlannedResult(builder, count, builder.training.class_count)
    if job.stored_search is not None:
        return _vote_stage(planning, job.stored_search, question, result, ready), result
    sample = planning.sampler(training, question)
    sink = (
        builder.sink(count)
        if job.settings.radius is None
        else within.lists_sink(question, builder.chunk_rows(count))
    )
    if planning.earlier is not None:  # Arranging all rows would cost more than an update does.
        search = planning.planner.without_cells(question, sink)
    else:
        search = planned_search(planning, question, sink, sample)
    if job.settings.radius is None:
        return _nearest_stage(planning, search, sample, result, ready), result
    pairs = _expected_pairs(planning, question, sample)
    result = result._replace(pairs=pairs)
    return _within_stage(planning, search, sample, result, ready), result


def planned_search(
    planning: Planning, question: Question, sink: Sink, sample: Sampler, name: str = "route"
) -> Search:
    """The search of a stage that runs no other. `name` tells its route from those of the job's others."""
    settings = planning.job.settings
    # One tree of all rows has no spans, and sizes its own blocks.
    is_sized = settings.block_rows is not None or settings.span_rows is not None
    return planning.planner.plan(question, sink, sample, name, may_hold=not (settings.is_shared or is_sized))


def nearest_needs(planning: Planning, search: Search, sample: Sampler) -> Needs:
    """What such a search for the nearest rows takes, beside the arrays that it fills."""
    if search.route.name == ONE_TREE:
        return one_tree_needs(search, planning)
    return search_needs(search.work, planning).plus(route_needs(search, planning, sample))


def _nearest_stage(
    planning: Planning, search: Search, sample: Sampler, result: PlannedResult, ready: Stage[Ready]
) -> Stage[Answered]:
    def find(run: Run, folder: Folder) -> Answered:
        _, question, builder, *_ = run[ready]
        placed = Placed(
            Search(question, builder.sink(len(question)), search.route),
            folder,
            _target(planning, run, folder),
        )
        if (earlier := _earlier_lists(planning, run, question, folder)) is not None:
            return update_nearest(run.engine, placed, earlier)
        return find_nearest(run.engine, [placed])[0]

    def needs() -> Needs:
        return nearest_needs(planning, search, sample).plus(Needs(0, expected(result, planning).stored_bytes))

    does = f"Find the {search.question.k} nearest {_of_each(planning, search)}"
    reads = planning.earlier and planning.earlier.manifest.version_id
    return Stage(
        "nearest", does, find, needs, reads=reads, task_bytes=search.least_task_bytes, route=search.route.name
    )


def _within_stage(
    planning: Planning, search: Search, sample: Sampler, result: PlannedResult, ready: Stage[Ready]
) -> Stage[Answered]:
    question, pairs = search.question, result.pairs or 0
    bucket_rows = within.bucket_rows_of(search, question.k or max(1, round(pairs / max(1, len(question)))))

    def find(run: Run, folder: Folder) -> Answered:
        _, question, builder, *_ = run[ready]
        view = question.training
        if _may_be_absurd(question) and (view.transform or view.encoding):
            # The plan's estimate came from steps that were fitted to a sample, which may lack an outlier.
            estimate_pairs(run.engine, question).check(question)
        sink = within.lists_sink(question, builder.chunk_rows(len(question)))
        placed = Placed(Search(question, sink, search.route), folder, _target(planning, run, folder))
        return within.find_within(
            run.engine, placed, builder, bucket_rows, _earlier_lists(planning, run, question, folder)
        )

    def needs() -> Needs:
        working = within.within_disk_bytes(search, result.builder, pairs, planning.planner.capacity)
        cells = route_needs(search, planning, sample)
        own = Needs(0, result.stored_bytes + working + cells.passing_disk, figures={"pairs": pairs})
        if search.route.name == ONE_TREE:
            return one_tree_needs(search, planning, bucket_rows).plus(own)
        return search_needs(search.work, planning).plus(own, cells._replace(passing_disk=0))

    most = "all rows" if question.k is None else f"up to {question.k} rows"
    return Stage(
        "within",
        f"Find and sort {most} within {question.radius:g} {_of_each(planning, search)}",
        find,
        needs,
        reads=[planning.earlier and planning.earlier.manifest.version_id, bucket_rows],
        task_bytes=max(search.least_task_bytes, sorting_bytes(question)),
        route=search.route.name,
    )


def _vote_stage(
    planning: Planning, stored: ResultStore, question: Question, result: PlannedResult, ready: Stage[Ready]
) -> Stage[Answered]:
    def vote(run: Run, folder: Folder) -> Answered:
        _, question, builder, *_ = run[ready]
        answering = Answering(question, builder.sink(len(question)))
        found = bind(_stored_block, question, stored.arrays["status"], *nearest_of(stored, builder.k))
        return answering.run(run.engine, found, folder, folder / "result", counts_tasks=True)

    answering = Answering(question, result.builder.sink(len(question)))
    figures = PlanSummary(
        rows=len(question), training_rows=len(question.training.dataset), tasks=len(answering.blocks)
    )
    does = f"Vote with the neighbors in {stored.location}"
    stage = answer_stage(planning, answering, result, does, vote, figures)
    return replace(stage, reads=stored.manifest.version_id, route=STORED_ROUTE)


def answer_stage(
    planning: Planning,
    answering: Answering,
    result: PlannedResult,
    does: str,
    run: Callable[[Run, Folder], T],
    figures: PlanSummary | None = None,
) -> Stage[T]:
    """The stage that writes a result from neighbors that are found already."""

    def needs() -> Needs:
        joins = answering.disk_bytes(planning.planner.capacity)
        return Needs(len(answering.blocks), expected(result, planning).stored_bytes, joins, figures=figures)

    return Stage("answer", does, run, needs, task_bytes=answering.least_task_bytes)


def _target(planning: Planning, run: Run, folder: Folder) -> Folder:
    """The folder for the result's arrays."""
    target, claim = folder / "result", run.claims.output
    is_committed = claim is not None and claim.output.is_store and planning.job.map is None
    return target.for_output() if is_committed else target


def _of_each(planning: Planning, search: Search) -> str:
    question = search.question
    among = counted(len(question.training.dataset), "row")
    if planning.earlier is not None:
        among += f", where {planning.earlier.location} lacks them"
    return f"of {each_of(len(question), 'query')} among {among}"


def _may_be_absurd(question: Question) -> bool:
    count, rows = len(question), len(question.training.dataset)
    return question.k is None and count * rows > most_pairs(count, rows, question.pair_limit)


def _expected_pairs(planning: Planning, question: Question, sample: Sampler) -> int:
    """The pairs within the radius, from a sample. A run takes one only where they could be absurdly many."""
    count, rows = len(question), len(question.training.dataset)
    is_wanted = _may_be_absurd(question) or planning.job.settings.dry_run
    if not count or not is_wanted or (sampled := sample()) is None:
        return 0
    if not planning.planner.capacity.has_room(arranging_bytes(question.training)):
        return 0  # The ceiling is refused anyway.
    estimate = estimate_pairs(planning.planner.engine, sampled)
    if question.k is not None:
        return min(estimate.pairs(count, rows), count * question.k)
    estimate.check(question)
    return estimate.pairs(count, rows)


def _earlier_lists(planning: Planning, run: Run, question: Question, folder: Folder) -> EarlierLists | None:
    if planning.earlier is None:
        return None
    earlier = ResultStore.of(planning.earlier)
    arrays = earlier.arrays
    if question.k is not None:
        arrays = dict(zip(("indices", "distances"), nearest_of(earlier, question.k), strict=True))
    lists = EarlierLists(arrays, earlier.manifest.row_places, earlier.manifest.training_rows)
    return (
        mended(run.engine, question, lists, folder / "mended")
        if has_lost_rows(planning.job, earlier)
        else lists
    )


def _stored_block(
    question: Question, statuses: Rows, indices: Rows, distances: Rows, block: Range
) -> Neighbors:
    found = stored_neighbors(question, indices, distances, block)
    if (is_empty := found.indices[:, 0] < 0).any():
        usable = np.flatnonzero(found.status == 0)[is_empty]
        was_bad = ~np.isin(statuses.read(*block)[usable], ["ok", "no neighbor"])
        if was_bad.any():
            raise InputError(
                f"The search left out row {found.rows[usable[was_bad][0]]} (counting from 0) of "
                f"{question.queries.dataset.name}, which is no bad row now. Predict without `--from`."
            )
    return found
