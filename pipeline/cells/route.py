"""Runs searches, each with cells or without, whichever is expected to be faster. The answer is the same."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial as bind
from typing import TYPE_CHECKING, NamedTuple

from tileknn.pipeline.cells.forecast import Forecast, Kind, bundles_forecast, try_cells
from tileknn.pipeline.cells.prospect import (
    Prospect,
    choose_for_model,
    grouping_bytes,
    model_cell_bytes,
    tree_work,
)
from tileknn.pipeline.cells.same_group import Bundles, SameGroup
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.query_rows import Consecutive, QueryRows
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.search.plan import Work
from tileknn.pipeline.search.tasks import EveryRow, Search
from tileknn.pipeline.view import View
from tileknn.storage.rows import Rows
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # Jobs without cells are spared these modules' imports.
    from tileknn.pipeline.cells.grouped_rows import GroupedRows
    from tileknn.pipeline.cells.scanner import CellScanner

NO_CELLS: Mapping[str, Rows] = {}
_FEWEST_PAIRS = 10**8  # Less work is over before cells could be weighed.


class Question(NamedTuple):
    """A search, and what it needs to take the way of the cells."""

    search: Search
    folder: Folder  # For its cells and its answers on their way.
    roles: Sequence[str] = ()  # The training set's columns that its sink looks up for each neighbor.
    model_cells: Mapping[str, Rows] = NO_CELLS  # Those of a model, for this very view.
    may_group: bool = True

    @property
    def prospect(self) -> Prospect:
        search = self.search
        is_all = search.query_rows == Consecutive(0, len(search.training.dataset))
        is_self_search = is_all and search.queries is search.training and search.training.mask is None
        return Prospect(
            search.queries,
            search.training,
            search.kept,
            search.work,
            search.sink.row_bytes,
            is_self_search,
            self.roles,
        )


def kept_forecast(model_cells: Mapping[str, Rows]) -> Forecast | None:
    if not model_cells:
        return None
    kind: Kind = "centers" if "centers" in model_cells else "boxes"
    return Forecast(kind, model_cells["bounds"].shape[0], *model_cells["forecast"].read(0, 2).tolist())


@dataclass(frozen=True)
class _ByTrees(EveryRow):
    """It scans alike, but is planned for what the trial has shown."""

    forecast: Forecast
    training: View
    k: int

    def sized(self, work: Work) -> Work:
        return tree_work(work, self.forecast, self.training, self.k)


class Arranged(NamedTuple):
    """A search as its tasks run it."""

    search: Search
    queries: "GroupedRows | None" = None  # If it takes them in the order of their cells.


@dataclass
class Router:
    """Runs a job's searches, and remembers their cells for the summary."""

    engine: Engine
    cells: list[int] = field(default_factory=list)  # How many each had.
    disk_bytes: int = 0  # The most that they took at once.

    def search(self, questions: Sequence[Question], stage: str = "searching") -> list[Tally]:
        """Those without cells run side by side, and then the others in turn, so that few copies are kept."""
        routes = list(map(self._route, questions))
        plain = [search for search, forecast in routes if forecast is None]
        tallies = iter(self.engine.search(plain, stage) if plain else ())
        return [
            next(tallies) if forecast is None else self._search_cells(one, search, forecast, stage)
            for one, (search, forecast) in zip(questions, routes, strict=True)
        ]

    @contextmanager
    def arranged(self, question: Question) -> Iterator[Arranged]:
        """For a caller that makes the tasks itself."""
        search, forecast = self._route(question)
        if forecast is None:
            yield Arranged(search)
        else:
            with self._in_cells(question, search, forecast) as arranged:
                yield arranged

    def _route(self, question: Question) -> tuple[Search, Forecast | None]:
        """The search as it runs without cells, and the cells that it should have."""
        search, folder = question.search, question.folder
        if not len(search.query_rows):
            return search, None
        bundles = None
        if search.rule.among == "same_group":
            bundles = bundles_forecast(search.training, (search.queries, search.query_rows))
            search = replace(search, scanner=SameGroup(bundles))
        if not question.may_group or (not question.model_cells and _is_small(search)):
            return search, None
        prospect, capacity = question.prospect, self.engine.capacity()
        forecast = kept_forecast(question.model_cells)
        if forecast is None and (noted := folder.load_json("forecast")) is not None:
            forecast = Forecast(*noted)
        if forecast is not None:
            from_model = bool(question.model_cells)
            fits = prospect.fits(forecast, capacity, from_model=from_model, in_memory=folder.in_memory)
            return search, forecast if fits else None
        if search.partials.names() or search.receipts.names():  # It was begun without cells.
            return search, None
        if bundles is not None:
            forecast = (
                bundles if prospect.bundles_pay(capacity, bundles, in_memory=folder.in_memory) else None
            )
        else:
            queries = None if search.exclude_self else (search.queries, search.query_rows)
            trial, tried = bind(self._trial, search.training, queries, search.kept, search.rule.radius), []

            def noting(counts: Mapping[Kind, int]) -> list[Forecast]:
                tried.extend(trial(counts))
                return tried

            forecast = prospect.choose(capacity, noting, in_memory=folder.in_memory)
            for one in filter(lambda one: one.for_trees, tried):
                search = replace(search, scanner=_ByTrees(one, search.training, search.kept))
        if forecast is not None:
            folder.save_json("forecast", forecast)
        return search, forecast

    def _trial(
        self,
        training: View,
        queries: tuple[View, QueryRows] | None,
        k: int,
        radius: float,
        counts: Mapping[Kind, int],
    ) -> list[Forecast]:
        task = bind(try_cells, training, queries, counts, len(training.dataset), k, radius)
        task_bytes = max(map(grouping_bytes, (training, queries[0] if queries else training)))
        if not self.engine.capacity().has_room(task_bytes):
            return []
        (forecasts,) = self.engine.map([task], task_bytes)
        return forecasts

    def _search_cells(self, question: Question, plain: Search, forecast: Forecast, stage: str) -> Tally:
        from tileknn.pipeline.cells.answers import AnswerSink, answer_records, write_answers
        from tileknn.pipeline.shuffle.buckets import Shuffle

        folder, prospect, engine, ledger = (
            question.folder,
            question.prospect,
            self.engine,
            self.engine.ledger(plain),
        )
        if next(iter(ledger.pending(1)), None) is None:
            folder.clear()
            return engine.search([plain], stage)[0]
        with self._in_cells(question, plain, forecast) as (search, queries):
            if queries is None:
                return engine.search([search], stage)[0]
            records, count = answer_records(search.k), len(plain.query_rows)
            answers = Shuffle.into(engine, folder / "answers", records, count, prospect.bucket_rows)
            engine.search([replace(search, sink=AnswerSink(queries, answers.inlet, search.k))], stage)
            return write_answers(engine, plain, prospect, ledger, answers.buckets(), folder)

    @contextmanager
    def _in_cells(self, question: Question, plain: Search, forecast: Forecast) -> Iterator[Arranged]:
        from tileknn.pipeline.cells.grouping import group

        folder, prospect, metric = question.folder, question.prospect, plain.training.metric
        disk_bytes = prospect.disk_bytes(self.engine.capacity(), from_model=bool(question.model_cells))
        with self._holding(disk_bytes * folder.in_memory):
            scanner = self._scanner(question, forecast)
            # With too few rows, a search without cells has the message.
            if scanner is None or scanner.grouped is None or len(scanner.grouped) < plain.kept:
                yield Arranged(plain)
            else:
                self.cells.append(scanner.partition.count)
                self.disk_bytes = max(self.disk_bytes, disk_bytes)
                queries = scanner.grouped
                search = replace(
                    plain, training=queries.view(metric), partials=folder / "partials", scanner=scanner
                )
                if prospect.groups_queries and not prospect.is_self_search:
                    source, own = RowSource(plain.queries, plain.query_rows), folder / "queries"
                    queries = group(self.engine, source, scanner.partition, own, own).rows
                yield _in_cell_order(search, queries, folder) if prospect.groups_queries else Arranged(search)
        self.engine.clear(folder)

    def _scanner(self, question: Question, forecast: Forecast) -> "CellScanner | SameGroup | None":
        from tileknn.pipeline.cells.grouping import group
        from tileknn.pipeline.cells.scanner import CellScanner

        view, k = question.search.training, question.search.kept
        if question.model_cells:
            return CellScanner.of_model(question.model_cells, forecast, view.dataset.name, view.metric, k)
        own = question.folder / "training"
        if forecast.kind != "bundles":
            return self._group(view, forecast, k, own, own)
        rows, starts, _ = group(self.engine, RowSource(view), Bundles(forecast.cells), own, own)
        return SameGroup(forecast, rows, starts)

    def _group(
        self, view: View, forecast: Forecast, k: int, folder: Folder, target: Folder
    ) -> "CellScanner | None":
        from tileknn.pipeline.cells.grouping import fitted_partition, group
        from tileknn.pipeline.cells.scanner import CellScanner
        from tileknn.pipeline.kernels.cells.cell_scan import Cells

        if (partition := fitted_partition(self.engine, view, forecast, folder)) is None:
            return None
        rows, starts, bounds = group(self.engine, RowSource(view), partition, folder, target)
        return CellScanner(
            rows, Cells(partition, starts, bounds, forecast.for_trees), forecast, view.metric, k
        )

    def cells_for_model(self, view: View, k: int, folder: Folder, model: Folder) -> dict[str, Rows]:
        """The arrays of the cells that a model of these rows keeps, by the names in `Model.cells`."""
        size, working = model_cell_bytes(view)
        held = (size + working) * folder.in_memory
        if held and not self.engine.capacity().has_room(held + grouping_bytes(view)):
            return {}
        if (forecast := choose_for_model(view, k, bind(self._trial, view, None, k, math.inf))) is None:
            return {}
        with self._holding(held):
            if (scanner := self._group(view, forecast, k, folder, model)) is None:
                return {}
        self.cells.append(scanner.cells.partition.count)
        self.disk_bytes = size
        return scanner.model_arrays()

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self.engine.held_bytes += size
        try:
            yield
        finally:
            self.engine.held_bytes -= size


def _in_cell_order(search: Search, queries: "GroupedRows", folder: Folder) -> Arranged:
    """A query's own row is left among its neighbors, since it goes by another number here."""
    in_order = replace(
        search,
        queries=queries.view(search.training.metric),
        query_rows=Consecutive(0, len(queries)),
        k=search.kept,
        exclude_self=False,
        partials=folder / "grouped-partials",
        receipts=folder / "receipts",
    )
    return Arranged(in_order, queries)


def _is_small(search: Search) -> bool:
    return len(search.query_rows) * len(search.training.dataset) < _FEWEST_PAIRS
