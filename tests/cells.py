"""Makes small jobs take the way of the cells, with every pass that a large one has."""

from tileknn.pipeline import planner, routes
from tileknn.pipeline.cells import forecast as forecasts
from tileknn.pipeline.cells.forecast import Forecast
from tileknn.pipeline.shuffle import costs


def force_cells(change, kind="boxes", cells=12, *, grouped_queries=True, piece_bytes=2**13, most_slices=4):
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
    change(routes, "MOST_UNGROUPED_QUERIES", 0 if grouped_queries else 10**9)
    change(costs, "_JOIN_NANOSECONDS", -1)
    change(costs, "_SETUP_NANOSECONDS", 0)
    change(costs.SIZES, "piece_bytes", piece_bytes)
    change(costs.SIZES, "most_slices", most_slices)
