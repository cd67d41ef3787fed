"""The planner is the only place that chooses a route. A dry run and a run ask it the same questions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from functools import partial as bind

from tileknn.pipeline.cells.forecast import (
    FEWEST_CELLS,
    Forecast,
    Kind,
    bundles_forecast,
    cell_counts,
    model_bundles_forecast,
    model_forecast,
    share_of_own_group,
    trial_rows,
)
from tileknn.pipeline.codes.sizes import FEWEST_CODED_VALUES, are_worth_making, do_codes_pay
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.indexes import tree_query_nanoseconds
from tileknn.pipeline.kernels.costs import costs, fits_tree
from tileknn.pipeline.routes import (
    BUNDLES,
    CELLS,
    CODES,
    EVERY_ROW_ROUTE,
    MODEL_BUNDLES,
    MODEL_CELLS,
    MODEL_CODES,
    ONE_TREE,
    OWN_GROUP,
    TREES,
    OneTree,
    Route,
    Search,
    cell_query_nanoseconds,
    center_nanoseconds,
    projected_seconds,
)
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sink import Sink
from tileknn.pipeline.shuffle.costs import SIZES, arranged_row_bytes, arranging_bytes
from tileknn.pipeline.view import View
from tileknn.storage.workspace.folder import Folder, MemoryFolder

# A model with fewer rows is read in a moment.
FEWEST_MODEL_ROWS = 2**17
FEWEST_ONE_TREE_ROWS = 2**15  # On either side.
_MOST_MODEL_SHARE = 0.25
_FEWEST_PAIRS = 10**8  # Less work is over before cells could be weighed.
# Each read of a model's cells looks its rows up in the whole mask, so more queries get cells of their own.
_MOST_MASKED_QUERIES = 2**10
# Blocks of up to so many queries spend a notable part of their time making each row's codes anew.
_SMALL_CHUNK_ROWS = 2**11
_FEWEST_CHUNKS = 3  # That share an index.
_MARGIN = 1.25  # By which cells must win, since they also take disk.
_TRIAL_SHARE = 0.04  # Of a search, that a trial may cost.

# Gives the same question about rows that can be read, or None if they cannot be yet.
Sampler = Callable[[], Question | None]


@dataclass(frozen=True)
class Planner:
    """Chooses the route that is expected to be fastest, of those that have room."""

    capacity: Capacity
    engine: Engine  # It runs the trials.
    in_memory: bool  # Whether cells would be held in memory, and so count against the ceiling.
    notes: Folder = field(default_factory=MemoryFolder)  # Of the routes, so that a resumed run keeps them.

    def plan(
        self, question: Question, sink: Sink, sample: Sampler, name: str = "route", *, may_hold: bool = False
    ) -> Search:
        """The search with its route. `sample` is called only where a look at the rows can pay. A search
        that runs alone, on this process's threads, `may_hold` all its training rows."""
        search = self.without_cells(question, sink)
        if not self.capacity.has_room(search.least_task_bytes) or not len(question):
            return search
        if (route := _model_cells(question)) is not None:
            return cells if self._has_room(cells := Search(question, sink, route)) else search
        if do_codes_pay(question) and self._has_room(coded := Search(question, sink, Route(MODEL_CODES))):
            search = coded
        if len(question) * len(question.training.dataset) < _FEWEST_PAIRS:
            return search
        if (noted := self.notes.load_json(name)) is not None:
            earlier = Search(question, sink, Route(noted[0], noted[1] and Forecast(*noted[1])))
            return earlier if self._has_room(earlier) else search
        routes = self._routes(search, cache(sample))
        if may_hold and min(len(question), len(question.training.dataset)) >= FEWEST_ONE_TREE_ROWS:
            routes += _one_tree(question, routes)
        searches = [Search(question, sink, route) for route in routes]
        best = min(filter(self._has_room, searches), key=self._weighed, default=search)
        if best.route.name != ONE_TREE:  # That leaves only finished blocks, which any route takes up.
            self.notes.save_json(name, best.route)
        return best

    def plan_for_chunks(
        self, question: Question, sink: Sink, sample: Sampler, chunk_rows: int, *, may_hold: bool
    ) -> Search:
        """The search of a graph, whose tasks each get only the queries of one chunk. An index in memory
        makes up for small chunks, and for queries that cannot be put in the order of a model's cells."""
        search, held = self.plan(question, sink, sample, may_hold=may_hold), list[Route]()
        (name, forecast), has_many = search.route, len(question) >= _FEWEST_CHUNKS * chunk_rows
        is_large = name == MODEL_CELLS and len(question) >= FEWEST_ONE_TREE_ROWS
        tried = [Route(TREES, forecast)] if forecast and forecast.for_trees else []
        is_quick = tried or tree_query_nanoseconds(
            question.training, question.training.dtype, question.list_length
        )
        if may_hold and is_quick and (is_large or (has_many and name in (EVERY_ROW_ROUTE, TREES))):
            held += _one_tree(question, tried)
        if has_many and name == EVERY_ROW_ROUTE and chunk_rows <= _SMALL_CHUNK_ROWS:
            held += [Route(CODES)] * are_worth_making(question)
        return next(filter(self._has_room, (Search(question, sink, route) for route in held)), search)

    def without_cells(self, question: Question, sink: Sink) -> Search:
        """The search on the route that needs neither a sample nor a copy of the rows."""
        if question.among != "same_group":
            return Search(question, sink)
        return Search(question, sink, Route(OWN_GROUP, bundles_forecast(question.training, 1)))

    def _routes(self, plain: Search, sample: Sampler) -> list[Route]:
        """The routes that a sample shows to be open. Of those that take as long, the first is the best."""
        question, training = plain.question, plain.question.training
        if question.among == "same_group":
            if (rows := sample()) is None:
                return []
            forecast = bundles_forecast(training, share_of_own_group(rows))
            # Arranged rows are all of one size, which sparse ones are not.
            return [Route(OWN_GROUP, forecast), *[Route(BUNDLES, forecast)] * (not training.sparse)]
        forecasts = self._trial(question, sample, self._worth_trying(plain))
        trees = [Route(TREES, one) for one in forecasts if one.for_trees]
        return [*trees, plain.route, *(Route(CELLS, one) for one in forecasts)]

    def _worth_trying(self, plain: Search) -> dict[Kind, int]:
        """The kinds and numbers of cells that would pay, with their trial, if they skipped every pair."""
        question, width = plain.question, plain.question.training.width
        if not (counts := cell_counts(question.training, question.list_length)):
            return {}
        scanning, center = plain.nanoseconds(self.capacity), center_nanoseconds(width)
        if "centers" in counts:  # Finding each row's center must stay a small share of the search.
            rows = len(question.training.dataset) + len(question)
            counts["centers"] = min(counts["centers"], int(scanning / (20 * rows * center)))
        hopeful = {
            kind: cells
            for kind, cells in counts.items()
            if cells >= FEWEST_CELLS
            and self._weighed(replace(plain, route=Route(CELLS, Forecast(kind, cells, 0, 1)))) < scanning
        }
        trying = 3e7 + trial_rows(hopeful, width) * (128 + 6 * hopeful.get("centers", 0)) * center
        return hopeful if trying <= _TRIAL_SHARE * scanning else {}

    def _trial(self, question: Question, sample: Sampler, counts: Mapping[Kind, int]) -> list[Forecast]:
        task_bytes = max(map(arranging_bytes, (question.training, question.queries)))
        if not counts or not self.capacity.has_room(task_bytes) or (rows := sample()) is None:
            return []
        from tileknn.pipeline.cells.trial import try_cells  # It loads Numba.

        (forecasts,) = self.engine.map(
            [bind(try_cells, rows, counts, len(question.training.dataset))], task_bytes
        )
        return forecasts

    def _weighed(self, search: Search) -> float:
        return search.nanoseconds(self.capacity) * (_MARGIN if search.route.has_cells else 1)

    def _has_room(self, search: Search) -> bool:
        capacity, needed = self.capacity, search.least_task_bytes
        if search.route.name == ONE_TREE:
            return OneTree(search, capacity).has_room
        if not capacity.has_room(needed):
            return False
        held = 3 * search.cell_bytes(capacity) // 2 if self.in_memory else 0
        return replace(capacity, held_bytes=capacity.held_bytes + held).has_room(needed)

    def cells_for_model(self, question: Question, sample: Sampler) -> Forecast | None:
        """The cells that a model keeps, if any. It serves any number of batches, so it keeps whatever spares
        most of a scan. `question` is of its rows among themselves."""
        training, k = question.training, question.list_length
        held = sum(model_cell_bytes(training)) * self.in_memory
        if not may_keep_cells(question) or not self.capacity.has_room(held + arranging_bytes(training)):
            return None
        pair = costs(training.width, training.dtype, training.dtype, training.metric, k).pair_seconds
        most = _MOST_MODEL_SHARE * projected_seconds(pair, training, k) / pair
        useful = [one for one in self._trial(question, sample, cell_counts(training, k)) if one.share <= most]
        return min(useful, key=lambda one: cell_query_nanoseconds(one, training, k), default=None)


def _one_tree(question: Question, others: Sequence[Route]) -> list[Route]:
    """The route through one tree of all rows, if their features or a trial show that they suit one."""
    training = question.training
    may_be_short = question.may_be_short if question.k else question.among is not None
    if may_be_short or training.sparse:
        return []
    tried = [route.forecast for route in others if route.name == TREES]
    by_width = [Forecast("boxes", 1, 1, training.width)] * fits_tree(training.width, training.metric)
    return [Route(ONE_TREE, forecast) for forecast in tried or by_width]


def _model_cells(question: Question) -> Route | None:
    """The route through the cells or the bundles that the model keeps, if they serve this question."""
    indexes = question.indexes
    if question.training.mask is not None and len(question) > _MOST_MASKED_QUERIES:
        return None
    if indexes.bundles and question.among == "same_group":
        return Route(MODEL_BUNDLES, model_bundles_forecast(question.training, indexes.bundles))
    return Route(MODEL_CELLS, model_forecast(indexes.cells)) if indexes.cells and not question.among else None


def may_keep_bundles(training: View) -> bool:
    """Whether a model of these rows keeps each group's together. Arranged rows are all of one size."""
    dataset = training.dataset
    is_large = len(dataset) >= FEWEST_MODEL_ROWS or len(dataset) * training.width >= FEWEST_CODED_VALUES
    return "group" in dataset.columns and is_large and not dataset.layout.is_sparse


def may_keep_cells(question: Question) -> bool:
    """Whether a model of so many rows could have cells."""
    training = question.training
    return len(training.dataset) >= FEWEST_MODEL_ROWS and bool(cell_counts(training, question.list_length))


def model_cell_bytes(training: View) -> tuple[int, int]:
    """The bytes that cells add to a model, and those that making them takes besides."""
    size = len(training.dataset) * arranged_row_bytes(training)
    return size, SIZES.disk_bytes(size)
