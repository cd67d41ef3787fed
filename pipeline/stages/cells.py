"""What comes first on a route with cells: the rows are arranged, and the question is put in terms of them."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tileknn.pipeline.cells.same_group import Bundles, SameGroup
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.routes import (
    BUNDLES,
    CODES,
    MODEL_BUNDLES,
    MODEL_CELLS,
    MODEL_CODES,
    OWN_GROUP,
    Route,
    Search,
)
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.search.tasks import EveryRow, Scanner
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # Jobs without cells are spared these modules' imports.
    from tileknn.pipeline.cells.arranged_rows import ArrangedRows


class Arrangement(NamedTuple):
    """A search as its tasks see it, once its rows are in their cells."""

    search: Search
    scanner: Scanner
    engine: Engine  # With room set aside for cells that are held in memory.
    queries: "ArrangedRows | None" = None  # If they are searched in the order of their cells.


def route_folder(search: Search, folder: Folder) -> Folder:
    """The folder for all that depends on the route, such as checkpoints in the cells' order."""
    return folder / "routes" / digest_of([search.route, search.arranges_queries])[:8]


def arrange_rows(engine: Engine, search: Search, folder: Folder) -> Arrangement:
    """Make the cells or codes of the search's route in `folder`, if it has any and enough rows are usable."""
    question, (name, forecast) = search.question, search.route
    plain = Arrangement(search, EveryRow(), engine)
    if forecast is not None and forecast.kind == "bundles":
        plain = Arrangement(
            replace(search, route=Route(OWN_GROUP, forecast)), SameGroup(Bundles(forecast.cells)), engine
        )
    if name in (CODES, MODEL_CODES):
        from tileknn.pipeline.codes.making import make_codes
        from tileknn.pipeline.codes.scanner import CodeScanner

        codes = question.indexes.codes or make_codes(
            engine, question.training, question.list_length, folder, folder
        )
        return (
            plain._replace(scanner=CodeScanner.of_model(codes, question.training.metric)) if codes else plain
        )
    if forecast is None or not search.route.has_cells:
        return plain
    from tileknn.pipeline.cells.arranging import arrange
    from tileknn.pipeline.cells.scanner import CellScanner

    view, size = question.training, search.cell_bytes(engine.capacity())
    engine, own = engine.holding(size * folder.in_memory), folder / "training"
    scanner: CellScanner | SameGroup | None
    if name == MODEL_CELLS:
        scanner = CellScanner.of_model(question.indexes.cells, view)
    elif name == MODEL_BUNDLES:
        scanner = SameGroup.of_model(question.indexes.bundles, view)
    elif name == BUNDLES:
        rows, starts, _ = arrange(engine, RowSource(view), Bundles(forecast.cells), own, own)
        scanner = SameGroup(Bundles(forecast.cells), rows, starts)
    else:
        scanner = CellScanner.arranged_anew(engine, view, forecast, own, own)
    # With too few rows, a search without cells has the message.
    if scanner is None or (queries := scanner.arranged) is None or len(queries) < question.list_length:
        return plain if forecast.kind == "bundles" else plain._replace(search=replace(search, route=Route()))
    engine.counts.cells = max(engine.counts.cells, scanner.partition.count)
    engine.counts.cell_bytes = max(engine.counts.cell_bytes, size)
    in_cells = replace(question, training=queries.view(view.metric))
    if not search.arranges_queries:
        return Arrangement(replace(search, question=in_cells), scanner, engine)
    if not question.is_self_search:
        source, own = RowSource(question.queries, question.query_rows), folder / "queries"
        queries = arrange(engine, source, scanner.partition, own, own).rows
    # A query's own row is left among its neighbors, since it goes by another number here.
    in_cells = replace(
        in_cells,
        queries=queries.view(view.metric),
        query_rows=Consecutive(0, len(queries)),
        k=question.k and question.list_length,
        exclude_self=False,
    )
    return Arrangement(replace(search, question=in_cells), scanner, engine, queries)
