"""Add up what the stages need, to refuse a memory ceiling that is too low, and to show a dry run's plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tileknn.errors import SetupError
from tileknn.jobs.cluster.resources import check_writer, spare_for_stream
from tileknn.jobs.plan.disk_use import existing_bytes
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Stage
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import CellSummary, PlanSummary, StageSummary
from tileknn.pipeline.cells.forecast import Forecast, sample_rows
from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.planner import Sampler
from tileknn.pipeline.routes import MODEL_BUNDLES, MODEL_CELLS, OneTree, Search
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sizes import Work, task_sizes
from tileknn.pipeline.shuffle.costs import sorting_bytes
from tileknn.storage.workspace.folder import MemoryFolder


def check_ceiling(stages: Sequence[Stage[Any]], capacity: Capacity, settings: Settings) -> None:
    """Refuse a ceiling under which some stage cannot work, and name the least under which all can."""
    hungriest, writer = max(stages, key=lambda one: one.task_bytes), max(one.writer_bytes for one in stages)
    capacity = replace(capacity, held_bytes=max(one.held_bytes for one in stages))
    if not settings.is_remote:  # One ceiling must serve the tasks and the writer.
        capacity = replace(capacity, least_bytes=max(capacity.least_bytes, spare_for_stream(writer)))
    try:
        capacity.share(hungriest.task_bytes)
    except SetupError as error:
        raise SetupError(f"{error} {hungriest.memory_advice}".strip()) from None
    if writer:
        check_writer(settings, writer)


def describe_plan(stages: Sequence[Stage[Any]], capacity: Capacity, settings: Settings) -> PlanSummary:
    """The plan of a dry run: each stage with its tasks and its peaks of memory and disk, and the totals."""
    plan, listed, read = PlanSummary(), list[StageSummary](), 0
    # An old output stays until its successor is whole.
    lasting = 0 if settings.append else existing_bytes(settings.output)
    for stage in stages:
        needs, own = stage.needs(), replace(capacity, held_bytes=stage.held_bytes)
        lasting, read = lasting + needs.lasting_disk, read + needs.read_bytes
        tasks_at_once = min(needs.tasks, own.share(stage.task_bytes)[0])
        memory = needs.memory or own.peak_bytes(tasks_at_once, max(stage.task_bytes, stage.writer_bytes))
        disk = lasting + needs.passing_disk
        listed.append(
            {"name": stage.name, "does": stage.does, "tasks": needs.tasks, "memory": memory, "disk": disk}
        )
        plan |= needs.figures or {}
        if stage.route is not None:
            plan["route"] = stage.route
    return plan | totals(listed) | {"memory_ceiling": capacity.ceiling, "bytes_to_read": read}


def totals(stages: list[StageSummary]) -> PlanSummary:
    return {
        "stages": stages,
        "projected_memory": max(stage["memory"] for stage in stages),
        "bytes_to_write": max(stage["disk"] for stage in stages),
    }


def search_needs(
    work: Work, planning: Planning, searches: int = 1, side_by_side: int = 1, held_bytes: int = 0
) -> Needs:
    """The tasks, memory, checkpoints and reading of so many searches that each take this work."""
    settings, capacity = planning.job.settings, replace(planning.planner.capacity, held_bytes=held_bytes)
    sizes = task_sizes(work, capacity, ChosenSizes(settings.block_rows, settings.span_rows), side_by_side)
    spans = sizes.tasks // max(1, sizes.blocks)
    # Each task in flight has its seed and its own top k. The room of the block's result serves for one.
    tracks = sizes.workers if side_by_side * sizes.blocks >= sizes.workers else 2 * sizes.workers
    checkpoints = tracks * min(sizes.block_rows, work.queries) * work.checkpoint_row_bytes
    read = searches * work.stored_row_bytes * (sizes.blocks * work.training_rows + spans * work.queries)
    span_rows = min(sizes.span_rows, -(-work.training_rows // max(1, spans)))
    figures = _figures(work, sizes.workers, sizes.blocks, sizes.block_rows, span_rows, sizes.tasks, searches)
    return Needs(figures["tasks"], 0, checkpoints, read, sizes.peak_bytes, figures)


def _figures(
    work: Work, workers: int, blocks: int, block_rows: int, span_rows: int, tasks: int, searches: int = 1
) -> PlanSummary:
    """What a plan shows of so many searches, each of which has these sizes."""
    return PlanSummary(
        rows=work.queries,
        training_rows=work.training_rows,
        searches=searches,
        workers=workers,
        blocks=blocks * searches,
        block_rows=block_rows,
        span_rows=span_rows,
        tasks=tasks * searches,
    )


def one_tree_needs(search: Search, planning: Planning, bucket_rows: int | None = None) -> Needs:
    """The needs of a search in one tree, which reads each row once. Only a radius has `bucket_rows`."""
    sizes, work = OneTree(search, planning.planner.capacity), search.work
    answering, capacity = sizes.answering, sizes.holding
    blocks = -(-work.queries // (block_rows := bucket_rows or answering.block_rows))
    workers = min(blocks, capacity.threads)
    sorting = capacity.peak_bytes(workers, sorting_bytes(search.question))
    return Needs(
        tasks=blocks,
        passing_disk=answering.disk_bytes(capacity),
        read_bytes=work.stored_row_bytes * (work.training_rows + answering.passes(capacity) * work.queries),
        memory=sorting if bucket_rows else answering.peak_bytes(capacity),
        figures=_figures(work, workers, blocks, block_rows, work.training_rows, tasks=blocks),
    )


def cell_needs(forecast: Forecast, planning: Planning, rows: Question | None, size: int) -> Needs:
    """The needs of cells of `size` bytes. Given enough `rows`, it counts the cells as the run will."""
    count = forecast.cells
    if (
        rows is not None
        and forecast.kind != "bundles"
        and len(rows.training.dataset) >= sample_rows(forecast, 1)
    ):
        from tileknn.pipeline.cells.arranging import fitted_partition

        partition = fitted_partition(planning.planner.engine, rows.training, forecast, MemoryFolder())
        count = count if partition is None else partition.count
    cells = CellSummary(count=count, skipped=1 - forecast.share, bytes=size)
    return Needs(
        0, passing_disk=size * (not planning.planner.in_memory), read_bytes=size, figures={"cells": cells}
    )


def route_needs(search: Search, planning: Planning, sample: Sampler) -> Needs:
    """What the cells of a search's route add, if it has any."""
    if search.route.forecast is None or not search.route.has_cells:
        return Needs(0)
    rows = None if search.route.name in (MODEL_CELLS, MODEL_BUNDLES) else sample()
    return cell_needs(search.route.forecast, planning, rows, search.cell_bytes(planning.planner.capacity))
