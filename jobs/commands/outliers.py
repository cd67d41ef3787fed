"""`outliers` scores each row by how much less dense its place is than those of its neighbors."""

from dataclasses import replace
from functools import partial as bind
from typing import Any, NamedTuple

from tileknn.jobs.findings.answers import describe_answers, first_findings, query_warnings
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.plan.disk_use import PlannedResult, stored_bytes
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.inputs import prepare_stage, read_stages
from tileknn.jobs.stages.outputs import output_stages, store_result, summarize_stage
from tileknn.jobs.stages.search import answer_stage, nearest_needs, planned_search
from tileknn.pipeline.answer import Answering
from tileknn.pipeline.predict.result_rows import REACH, ResultBuilder
from tileknn.pipeline.prepare.prepared import Prepared, prepare
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.routes import Search
from tileknn.pipeline.search.question import Question, require_rows
from tileknn.pipeline.search.sink import Answered
from tileknn.pipeline.stages.nearest import Placed, find_nearest
from tileknn.pipeline.stages.outliers import k_distances, lists_sink, reaches, reaching, reader, with_column
from tileknn.pipeline.view import View
from tileknn.storage.rows import Rows
from tileknn.storage.store.group import Store
from tileknn.storage.wording import each_of
from tileknn.storage.workspace.folder import Folder

_SEARCH_NAMES = ("nearest", "nearest query")
_NUMBER_BYTES = 8


class _Ready(NamedTuple):
    """The prepared training set, and the searches: of its rows among each other, and of any QUERY."""

    prepared: Prepared
    questions: list[Question]


def outliers_stages(planning: Planning) -> list[Stage[Any]]:
    job, dataset = planning.job, planning.sketch(planning.job.train)
    if planning.knows_rows(job.train):
        require_rows(job.settings.k[0], dataset.good_rows, dataset.name, exclude_self=True)
    training = training_set(job, dataset)
    queries = None if job.query is None else replace(training.sketch, dataset=planning.sketch(job.query))
    planned = _questions(training, training.sketch, queries)
    ready = prepare_stage(training, bind(_prepare, job))
    searches = [_search_stage(planning, training, one, ready) for one in planned]
    measured = _density_stage(planning, planned, ready, searches)

    def answer(run: Run, folder: Folder) -> Answered:
        question = run[ready].questions[-1]
        answering = _scoring(question, run[measured][0], run[measured][-1])
        return answering.run(
            run.engine, reader(question, run[searches[-1]].arrays), folder, folder / "result"
        )

    def store(run: Run, _: Folder) -> Store:
        (prepared, (*_own, question)), (arrays, tally) = run[ready], run[answered]
        builder, summary = _builder(question), first_findings(len(question), prepared)
        describe_answers(summary, builder, tally)
        summary["outliers"] = int(tally["outliers"][0]) if tally else 0
        if copied := int(run[searches[0]].tally["copied"][0]):
            summary["warnings"].append(
                f"{copied:,} rows of {dataset.name} have {question.k} or more copies, and so no density. "
                "They count as being of the usual density. To score each distinct row once, run dedup first."
            )
        summary["warnings"] += query_warnings(builder.training, builder.queries, are_pixels=bool(job.map))
        summary["warnings"] += column_warnings(job.settings, prepared)
        return store_result(job, run, answered, builder, arrays, summary)

    result = PlannedResult(_builder(planned[-1]), len(planned[-1]))
    does = "Compare each row's density with its neighbors'"
    answered = answer_stage(planning, _scoring(planned[-1], None, None), result, does, answer)
    outputs = output_stages(planning, summarize_stage(planning, store, result), result)
    return [*read_stages(job), ready, *searches, measured, answered, *outputs]


def _questions(training: TrainingSet, rows: View, queries: View | None) -> list[Question]:
    own = Question(rows, _all(rows), rows.selected(), training.k, exclude_self=True, indexes=training.indexes)
    if queries is None:
        return [own]
    return [own, replace(own, queries=queries, query_rows=_all(queries), exclude_self=False)]


def _all(view: View) -> Consecutive:
    return Consecutive(0, len(view.dataset))


def _prepare(job: Job, run: Run, folder: Folder) -> _Ready:
    prepared, queries = prepare(training_set(job, run.datasets["train"]), run.engine, folder), None
    if job.query is not None:
        skips = job.settings.bad_rows == "skip"
        queries = prepared.applied(prepared.view, run.datasets["query"], skip_bad_rows=skips)
    return _Ready(prepared, _questions(prepared.training, prepared.view, queries))


def _search_stage(
    planning: Planning, training: TrainingSet, planned: Question, ready: Stage[_Ready]
) -> Stage[Answered]:
    """The stage that stores the neighbors of the training rows, or those of the queries."""
    place, sink = 0 if planned.exclude_self else 1, lists_sink(planned)
    sample = planning.sampler(training, planned, of_training=planned.exclude_self)
    search = planned_search(planning, planned, sink, sample, ("route", "query-route")[place])

    def find(run: Run, folder: Folder) -> Answered:
        question = run[ready].questions[place]
        placed = Placed(Search(question, lists_sink(question), search.route), folder, folder / "lists")
        return find_nearest(run.engine, [placed])[0]

    def needs() -> Needs:
        lists = Needs(0, stored_bytes(sink.columns, len(planned), sink.chunk_rows, 0))
        return nearest_needs(planning, search, sample).plus(lists)

    whose = each_of(len(planned), "row" if planned.exclude_self else "query")
    does = f"Find the {planned.k} nearest of {whose}{' among the others' * planned.exclude_self}"
    return Stage(
        _SEARCH_NAMES[place], does, find, needs, task_bytes=search.least_task_bytes, route=search.route.name
    )


def _density_stage(
    planning: Planning, planned: list[Question], ready: Stage[_Ready], searches: list[Stage[Answered]]
) -> Stage[list[Rows]]:
    """The stage that gives each row its reach: the mean reachability distance, or inverse density."""
    passes = list(map(reaching, planned))

    def measure(run: Run, folder: Folder) -> list[Rows]:
        k_distance = k_distances(run.engine, run[searches[0]], folder / "k-distances")
        return [
            reaches(run.engine, question, run[search], k_distance, folder / f"reaches-{place}")
            for place, (question, search) in enumerate(zip(run[ready].questions, searches, strict=True))
        ]

    def needs() -> Needs:
        # The k-distances, and the reaches as they are written and as they are looked up.
        columns = _NUMBER_BYTES * (len(planned[0]) + 2 * sum(map(len, planned)))
        joins = max(one.disk_bytes(planning.planner.capacity) for one in passes)
        memory = max(one.peak_bytes(planning.planner.capacity) for one in passes)
        return Needs(sum(len(one.blocks) for one in passes), columns, joins, memory=memory)

    task_bytes = max(one.least_task_bytes for one in passes)
    return Stage("density", "Measure the density around each row", measure, needs, task_bytes=task_bytes)


def _builder(question: Question) -> ResultBuilder:
    return ResultBuilder(
        question.queries.dataset, question.training.dataset, question.k or 0, purpose="outliers"
    )


def _scoring(question: Question, of_training: Rows | None, of_queries: Rows | None) -> Answering:
    """The answer stage, given the reaches of the training rows and of the queries."""
    question = replace(
        question,
        training=with_column(question.training, REACH, of_training),
        queries=with_column(question.queries, REACH, of_queries),
    )
    return Answering(question, _builder(question).sink(len(question)))
