"""A radius search from its beginning to its flat arrays, and what it needs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tileknn.pipeline.cells.route import Question, Router
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.result_rows import ResultBuilder, make_arrays, neighbor_columns, with_gaps
from tileknn.pipeline.radius.estimate import estimate_pairs, most_pairs
from tileknn.pipeline.radius.tiles import SPILLED_PAIR_BYTES, Searched, find_pairs
from tileknn.pipeline.search.plan import column_bytes
from tileknn.pipeline.search.tasks import Neighbors
from tileknn.pipeline.shuffle.costs import SIZES, join_bytes
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, WritableRows
from tileknn.storage.workspace.folder import Folder

PLANNED_NEIGHBORS = 16  # Memory is planned as for a top k of this size.
_MOST_BUCKET_ROWS, _FEWEST_BUCKETS = 2**16, 4


@dataclass(frozen=True)
class NearestSink:
    """Keeps the nearest rows as they are."""

    arrays: Mapping[str, WritableRows]
    chunk_rows: int
    row_bytes: int

    @staticmethod
    def into(folder: Folder, rows: int, k: int, chunk_rows: int) -> "NearestSink":
        return NearestSink(make_arrays(folder, neighbor_columns(k), rows, chunk_rows), chunk_rows, 64 * k)

    def consume(self, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        usable, indices = found.status == 0, found.indices
        return {
            "indices": with_gaps(indices, usable, -1),
            "distances": with_gaps(found.distances, usable, np.nan),
        }, {}


def search_within(
    router: Router,
    question: Question,
    builder: ResultBuilder,
    earlier: Mapping[str, Rows],
    searched: Searched,
    result: Folder,
    folder: Folder,
) -> tuple[dict[str, WritableRows], Tally]:
    """All rows within the radius. The `earlier` result holds the pairs that were `searched` before."""
    from tileknn.pipeline.radius.lists import write_lists

    search, each = question.search, 1
    count, rows, chunk_rows = len(search.query_rows), len(search.training.dataset), search.sink.chunk_rows
    if count * rows > most_pairs(count, rows):
        if (share := folder.load_json("share")) is None:
            estimate = estimate_pairs(router.engine, search)
            estimate.check(count, rows, search.rule.radius)
            folder.save_json("share", share := estimate.share)
        each = max(1, round(share * rows))
    bucket_rows = _bucket_rows(count, chunk_rows, each)
    planned = question._replace(search=replace(search, k=min(each, PLANNED_NEIGHBORS)), roles=())
    found = find_pairs(router, planned, bucket_rows, searched, folder) if count else None
    sizes = {"bucket_rows": bucket_rows, "task_bytes": sorting_bytes(search.queries, builder)}
    return write_lists(
        router.engine, search, builder, found, earlier, **sizes, result=result, folder=folder / "lists"
    )


def search_nearest_within(
    router: Router, question: Question, builder: ResultBuilder, result: Folder, folder: Folder
) -> tuple[dict[str, WritableRows], Tally]:
    """At most k of them. The search has a `NearestSink`."""
    from tileknn.pipeline.radius.lists import write_lists

    search = question.search
    router.search([question._replace(roles=())])
    chunk_rows = search.sink.chunk_rows
    sizes = {
        "bucket_rows": _bucket_rows(len(search.query_rows), chunk_rows, search.k),
        "task_bytes": sorting_bytes(search.queries, builder),
    }
    return write_lists(
        router.engine,
        search,
        builder,
        None,
        search.sink.arrays,
        **sizes,
        result=result,
        folder=folder / "lists",
    )


def _bucket_rows(count: int, chunk_rows: int, each: int) -> int:
    fits = min(
        SIZES.piece_bytes // (2 * SPILLED_PAIR_BYTES * each), _MOST_BUCKET_ROWS, count // _FEWEST_BUCKETS
    )
    return chunk_rows * max(1, fits // chunk_rows)


def sorting_bytes(queries: View, builder: ResultBuilder) -> int:
    """What a task needs to put pairs in order, or in their place."""
    return 5 * SIZES.piece_bytes + queries.fixed_bytes + column_bytes(builder.queries, builder.training)


def working_bytes(builder: ResultBuilder, rows: int, pairs: int, *, has_k: bool) -> int:
    """On disk, beside the result: the pairs as they were found and as sorted, and the join of their ids."""
    found = 16 * rows * builder.k if has_k else SIZES.disk_bytes(SPILLED_PAIR_BYTES * pairs)
    joins = sum(join_bytes(builder.training, role, pairs) for role in builder.neighbor_roles)
    return found + 16 * pairs + 8 * rows + joins * (pairs > SIZES.piece_bytes // 16)
