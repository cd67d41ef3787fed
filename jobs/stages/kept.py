"""The columns that `--keep` copies into a result: from its queries, and from their neighbors."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tileknn.jobs.inputs.job import Job
from tileknn.jobs.plan.disk_use import PlannedResult, stored_bytes
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.stages.neighbor_columns import copy_to_neighbors, copying
from tileknn.pipeline.view import View
from tileknn.storage.layout import kept_name, kept_roles
from tileknn.storage.rows import Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.manifest import NEIGHBOR_PREFIX, KeptColumn
from tileknn.storage.wording import list_some, quoted
from tileknn.storage.workspace.folder import Folder


class KeptArrays(NamedTuple):
    """Kept columns as a manifest lists them, their arrays, and the warnings about their names."""

    columns: tuple[KeptColumn, ...] = ()
    arrays: Mapping[str, Rows] = {}
    warnings: tuple[str, ...] = ()


def own_columns(job: Job, queries: Dataset, rows: int, own: Collection[str]) -> KeptArrays:
    """Get the kept columns of the result's `rows` queries, under names that its `own` arrays leave free."""
    if not job.settings.own_keep:
        return KeptArrays()
    from tileknn.storage.writers.kept import kept_arrays  # Only now is Arrow needed.

    layout, columns = job.inputs[-1].layout, {}
    for role, reference in kept_roles(job.settings.own_keep).items():
        name = layout.roles[role] if role in layout.roles and not _is_given(job, reference) else reference
        columns[role] = name, queries.columns[role], layout.kept_types.get(role)
    kept, arrays = kept_arrays(columns, job.settings.rows[0], rows, own)
    warnings = (
        f"The kept column {quoted(name)} is called {quoted(column['name'])} in the output, where that name "
        "is taken."
        for (name, _, _), column in zip(columns.values(), kept, strict=True)
        if name != column["name"]
    )
    return KeptArrays(kept, arrays, tuple(warnings))


def _is_given(job: Job, reference: str) -> bool:
    """Whether the column is a role of TRAIN that came from a file, and so has only the role's word."""
    return job.query is None and reference in job.train.listing.role_parts


def neighbor_columns_stage(
    planning: Planning, planned: Question, result: PlannedResult, found: Callable[[Run], tuple[View, Rows]]
) -> Stage[KeptArrays] | None:
    """The stage for the columns of `--keep neighbor.A`. `found` gives the training rows and the `indices`."""
    job, references = planning.job, planning.job.settings.neighbor_keep
    if not references:
        return None
    roles = {NEIGHBOR_PREFIX + kept_name(one): job.copied_role(one) for one in references}
    lists = (result.rows, *result.builder.columns["indices"][0])
    shape = lists if result.pairs is None else (result.pairs,)
    answering = copying(planned.training, list(roles.values()), shape)

    def copy(run: Run, folder: Folder) -> KeptArrays:
        from tileknn.storage.writers.kept import neighbor_arrays

        training, indices = found(run)
        texts = copy_to_neighbors(run.engine, training, list(roles.values()), indices, folder)
        types = job.train.layout.kept_types
        return KeptArrays(
            *neighbor_arrays({name: (texts[role], types.get(role)) for name, role in roles.items()})
        )

    def needs() -> Needs:
        sink, longest = answering.sink, planned.training.dataset.longest_text
        texts = stored_bytes(sink.columns, shape[0], sink.chunk_rows, longest)
        joins = answering.disk_bytes(planning.planner.capacity)
        return Needs(len(answering.blocks), 2 * texts + 8 * len(roles) * math.prod(shape), joins)

    does = f"Look up each neighbor's {list_some(references)}"
    return Stage("keep", does, copy, needs, task_bytes=answering.least_task_bytes)
