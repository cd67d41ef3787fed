"""The ways in which `search` and `predict` get their neighbors, once the rows are prepared."""

from collections.abc import Mapping
from dataclasses import dataclass

from tileknn.jobs.commands.stored_search import nearest_of
from tileknn.jobs.plan.job import Run
from tileknn.pipeline.cells.route import Question
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.result_rows import ResultBuilder, ResultSink
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.radius.search import NearestSink, search_nearest_within, search_within
from tileknn.pipeline.radius.tiles import Searched
from tileknn.pipeline.search.tasks import Rule, Search, Sink
from tileknn.pipeline.search.update import seed_with
from tileknn.pipeline.view import View
from tileknn.storage.rows import Rows
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import first_of_each


@dataclass(frozen=True)
class Asked:
    """Queries and training rows. Each method writes their result; `earlier` is the one that it updates."""

    training: View
    queries: View
    query_rows: Consecutive
    builder: ResultBuilder
    exclude_self: bool
    rule: Rule
    model_cells: Mapping[str, Rows]

    def nearest(self, run: Run, earlier: ResultStore | None) -> tuple[ResultSink, Tally]:
        sink = ResultSink.into(run.result, self.builder, len(self.query_rows))
        return sink, run.router.search([self._seeded(run, self._question(run, sink, earlier), earlier)])[0]

    def within(self, run: Run, earlier: ResultStore | None, *, has_k: bool) -> tuple[ResultSink, Tally]:
        builder, count, folder = self.builder, len(self.query_rows), run.folder / "radius"
        chunk_rows = builder.chunk_rows(count)
        # Without a k the sink only gives the sizes, so it needs no rows.
        question = self._question(
            run, NearestSink.into(folder, count * has_k, builder.k, chunk_rows), earlier
        )
        if has_k:
            question = self._seeded(run, question, earlier)
            arrays, tally = search_nearest_within(run.router, question, builder, run.result, folder)
        else:
            known, searched = dict[str, Rows](), Searched()
            if earlier is not None:
                known = dict(earlier.arrays)
                searched = Searched(earlier.manifest.summary["rows"], earlier.manifest.training_rows)
            arrays, tally = search_within(run.router, question, builder, known, searched, run.result, folder)
        return ResultSink(builder, arrays, chunk_rows), tally

    def voted(self, run: Run, indices: Rows, distances: Rows) -> tuple[ResultSink, Tally]:
        from tileknn.pipeline.predict.stored_neighbors import vote_with  # It loads Arrow.

        sink = ResultSink.into(run.result, self.builder, len(self.query_rows))
        search, folder, roles, *_ = self._question(run, sink, None)
        return sink, vote_with(run.engine, search, roles, indices, distances, folder)

    def _question(self, run: Run, sink: Sink, earlier: ResultStore | None) -> Question:
        folders = run.folder / "partials", run.folder / "receipts"
        search = Search(
            self.queries,
            self.query_rows,
            self.training,
            self.builder.k,
            self.exclude_self,
            sink,
            *folders,
            rule=self.rule,
        )
        # Grouping all the rows would cost more than an update.
        return Question(
            search, run.folder / "cells", self.builder.neighbor_roles, self.model_cells, earlier is None
        )

    def _seeded(self, run: Run, question: Question, earlier: ResultStore | None) -> Question:
        if earlier is not None:
            lists = first_of_each(earlier, self.builder.k + self.builder.includes_self)
            seed_with(
                run.engine,
                question.search,
                *nearest_of(lists, self.builder.k),
                earlier.manifest.training_rows,
            )
        return question
