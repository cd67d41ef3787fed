"""Makes small jobs take the way of the cells or of a model's codes, with every pass that a large one has."""

from tileknn.pipeline import planner, routes
from tileknn.pipeline.cells import forecast as forecasts
from tileknn.pipeline.cells.forecast import Forecast
from tileknn.pipeline.codes import scanner, sizes
from tileknn.pipeline.shuffle import costs


def force_cells(change, kind="boxes", cells=12, *, arranged_queries=True, piece_bytes=2**13, most_slices=4):
    """`change` is `setattr`, or pytest's. Sparse rows still get none."""
    forecast = Forecast(kind, cells, 0.1, 2.0)
    change(planner, "_FEWEST_PAIRS", 0)
    change(
        planner.Planner,
        "cells_for_model",
        lambda _, question, __: None if question.training.sparse else forecast,
    )
    change(planner.Planner, "_trial", lambda _, question, *__: [] if question.training.sparse else [forecast])
    change(planner.Planner, "_weighed", lambda _, search: not search.route.has_cells)
    change(forecasts, "_BUNDLE_ROWS", 40)
    change(routes, "MOST_UNARRANGED_QUERIES", 0 if arranged_queries else 10**9)
    change(costs, "_JOIN_NANOSECONDS", -1)
    change(costs, "_SETUP_NANOSECONDS", 0)
    change(costs.SIZES, "piece_bytes", piece_bytes)
    change(costs.SIZES, "most_slices", most_slices)


def force_codes(change, *, chunk_rows=70, lone_rows=True):
    """Gives small models codes and bundles. Floats are fetched row by row, or else in whole chunks."""
    for module in (planner, sizes):
        change(module, "FEWEST_CODED_VALUES", 0)
    change(sizes, "CODED_WIDTHS", range(1, 2**14))
    change(sizes, "chunk_rows_for", lambda *_: chunk_rows)
    change(scanner, "_LONE_ROW_BYTES", 0 if lone_rows else 2**40)
