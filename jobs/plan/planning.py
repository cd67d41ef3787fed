"""What a command plans its stages with: the shapes of its inputs, the planner, and rows to sample."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.sample import draw_rows
from tileknn.pipeline.cells.forecast import SAMPLE_VALUES
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.planner import Planner, Sampler
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question
from tileknn.storage.readers.source import Source
from tileknn.storage.rows import MemoryRows
from tileknn.storage.sparse_rows import held_in_memory
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store

if TYPE_CHECKING:  # It loads Numba, which an import has no use for.
    from tileknn.pipeline.prepare.training_set import TrainingSet

_SAMPLED_ROWS = 2**14


@dataclass(frozen=True)
class Planning:
    """A job before its stages run. It is planned before its inputs are staged, and again once they are."""

    job: Job
    planner: Planner
    staged: Mapping[str, Dataset] = field(default_factory=dict)
    earlier: Store | None = None  # What the job builds on: a dataset to append to, or a stored search.
    _samples: dict[str, Dataset] = field(default_factory=dict)

    def sketch(self, source: Input) -> Dataset:
        """The input's shapes, without its rows. Before it is staged, some may be estimates."""
        return self.staged[source.name].sketch() if self.staged else self._selecting(source, source.sketch())

    def _selecting(self, source: Input, dataset: Dataset) -> Dataset:
        if source is not self.job.train or self.job.settings.where is None:
            return dataset
        from tileknn.jobs.inputs.training_options import selecting  # It loads Numba.

        return selecting(self.job, dataset)

    def knows_rows(self, source: Input) -> bool:
        return bool(self.staged) or source.source.rows is not None

    def sampler(self, training: "TrainingSet", question: Question, *, of_training: bool = False) -> Sampler:
        """Make the function by which the planner gets this question about real rows, to try routes on.
        It gives None before a run has staged its inputs, since that first plan only refuses what cannot
        work. The queries are the job's, unless they are `of_training` rows."""
        asked = self.job.train if of_training else self.job.inputs[-1]

        @cache
        def sample() -> Question | None:
            if not self.staged and not self.job.settings.dry_run:
                return None
            with suppress(InputError):  # The run itself reports what is wrong with the rows.
                return self._of_readable_rows(training, question, asked)
            return None

        return sample

    def _of_readable_rows(
        self, training: "TrainingSet", question: Question, source: Input
    ) -> Question | None:
        rows, asked = self._readable(self.job.train), self._readable(source)
        if not len(rows) or not len(asked):
            return None
        from tileknn.pipeline.prepare.prepared import roughly_prepared  # It loads Numba.

        alone = Engine(Threads(replace(self.planner.capacity, processes=1, threads=1)))
        views = [
            replace(view, groups=view.dataset.columns.get("group") if question.among else None)
            for view in roughly_prepared(training, alone, rows, asked)
        ]
        is_whole = len(asked) == len(question.queries.dataset) and self.job.command != "cv"
        return replace(
            question,
            training=views[0].selected(),
            queries=views[-1],
            query_rows=question.query_rows if is_whole else Consecutive(0, len(asked)),
            exclude_self=source is self.job.train,
        )

    def _readable(self, source: Input) -> Dataset:
        """The input's rows if they can be read at any place, and otherwise a sample from one pass."""
        if self.staged:
            return self.staged[source.name]
        if source.stored:
            return self._selecting(source, source.stored.dataset)
        if source.source.in_place is not None and self.job.settings.among is None:
            return Dataset(source.source.name, source.layout, source.source.in_place)
        if source.name not in self._samples:
            self._samples[source.name] = _sample(source.source)
        return self._samples[source.name]


def _sample(source: Source) -> Dataset:
    """A sample from all of a source, so that even sorted rows have their share of near pairs."""
    layout = source.layout
    size = max(1, min(_SAMPLED_ROWS, SAMPLE_VALUES // max(1, layout.row_nonzeros or layout.width)))
    rows = draw_rows(source.batches(), size, layout.roles.keys() & {"group"})
    if rows is None or rows.features is None:
        return Dataset(source.name, layout, MemoryRows(np.empty((0, layout.width))))
    columns = {role: MemoryRows(values.astype(str)) for role, values in rows.columns.items()}
    return Dataset(source.name, layout, held_in_memory(rows.features), columns)
