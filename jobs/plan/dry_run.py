"""A plan as `--dry-run` shows it. Making one also refuses a ceiling that is too small."""

import os
from collections.abc import Sequence
from dataclasses import replace

from tileknn.errors import SetupError
from tileknn.jobs.cluster.resources import check_writer, spare_for_stream
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.outputs.side_files import neighbors_memory
from tileknn.jobs.plan.cell_plan import PlannedCells
from tileknn.jobs.plan.disk_use import (
    PlannedResult,
    checkpoint_bytes,
    existing_bytes,
    expected_classes,
    output_bytes,
    staged_bytes,
)
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.settings.parsers import names_parts
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.predict.ballots import ballots_disk_bytes
from tileknn.pipeline.search.plan import Capacity, ChosenSizes, make_plan
from tileknn.storage.location import Location
from tileknn.storage.writers.sizes import file_bytes, writer_bytes

# A summary is held as objects, as JSON on its way to the manifest and to stdout, and as read back.
_SUMMARY_COPIES = 7


def _suffix(path: str | None) -> str:
    return "" if path is None else os.path.splitext(Location.of(path).name)[1].lower()


def describe_plan(
    settings: Settings,
    capacity: Capacity,
    cells: PlannedCells,
    inputs: Sequence[Input],
    *,
    result: PlannedResult | None,
    working_bytes: int,
    pass_bytes: int,
    searches: int = 1,
    side_by_side: int = 1,
) -> PlanSummary:
    """`working_bytes` is what the job keeps on disk besides its inputs, its top-k checkpoints and its
    result. `pass_bytes` is what a task of the passes before and after the search needs."""
    work, working_bytes = cells.work, working_bytes + cells.disk_bytes
    suffix, neighbors_suffix = _suffix(settings.output), _suffix(settings.neighbors)
    if result is not None:
        pass_bytes = max(pass_bytes, _SUMMARY_COPIES * result.summary_bytes)
    is_parts, writer = names_parts(settings.output), 0
    if result is not None:
        writer = writer_bytes(suffix, result.table.one_part() if is_parts else result.table)
        # They get half of a writer's memory.
        writer = max(writer, 2 * writer_bytes(neighbors_suffix, result.neighbors))
    if not settings.is_remote:  # One ceiling must serve both.
        capacity = replace(capacity, least_bytes=max(capacity.least_bytes, spare_for_stream(writer)))
    try:
        capacity.share(max(work.least_task_bytes, pass_bytes))
    except SetupError as error:
        if settings.pca is None or not capacity.has_room(work.least_task_bytes):
            raise
        raise SetupError(
            f"{error} `--pca` needs memory for each pair of features. Leave it out, or reduce the rows "
            "first, such as with scikit-learn's TruncatedSVD."
        ) from None
    if writer:
        check_writer(settings, writer)
    plan = make_plan(work, capacity, ChosenSizes(settings.block_rows, settings.span_rows), side_by_side)
    staged = sum(one.sketch().feature_bytes for one in inputs if one.source.in_place is None)
    spans = plan.tasks // max(1, plan.blocks)
    summary: PlanSummary = {
        "rows": work.queries * searches,
        "training_rows": work.training_rows,
        "searches": searches,
        "workers": plan.workers,
        "blocks": plan.blocks * searches,
        "block_rows": plan.block_rows,
        "span_rows": min(plan.span_rows, -(-work.training_rows // max(1, spans))),
        "tasks": plan.tasks * searches,
        "memory_ceiling": capacity.ceiling,
        "projected_memory": max(plan.peak_bytes, capacity.peak_bytes(1, pass_bytes)),
        "bytes_to_read": staged
        + searches * work.stored_row_bytes * (plan.blocks * work.training_rows + spans * work.queries),
    }
    if cells.summary is not None:
        summary["cells"] = cells.summary
        summary["bytes_to_read"] += searches * cells.disk_bytes
    if settings.dry_run:  # Only then is it worth a look at the old output.
        built = table = 0
        if result is not None:  # A guess at the classes may size the disk, but must refuse nothing.
            result = result._replace(classes=expected_classes(inputs[0]))
            built, table = result.stored_bytes, file_bytes(suffix, result.table)
            if is_parts and not Location.of(str(settings.output)).is_local:
                table *= 2  # An object store cannot link the parts into their place.
            table += result.summary_bytes if table else 0  # It is kept beside a table too.
            table += file_bytes(neighbors_suffix, result.neighbors) + existing_bytes(settings.neighbors)
            if settings.neighbors is not None:
                table += ballots_disk_bytes(result.builder, result.rows, neighbors_memory(settings))
        searching = existing_bytes(settings.output) + built + checkpoint_bytes(work, plan, side_by_side)
        committing = output_bytes(settings.output, built) + table
        staging = existing_bytes(settings.output) + max(one.checkpoint_bytes() for one in inputs)
        kept = working_bytes + sum(staged_bytes(settings, one) for one in inputs)
        summary["bytes_to_write"] = kept + max(staging, searching, committing)
    return summary
