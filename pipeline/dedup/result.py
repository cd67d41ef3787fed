"""The arrays of a result of `dedup`."""

from collections.abc import Mapping
from functools import partial as bind
from functools import reduce

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally, add_tallies
from tileknn.pipeline.predict.result_rows import ResultBuilder, ResultSink, with_gaps
from tileknn.pipeline.search.plan import column_bytes
from tileknn.pipeline.search.tasks import Neighbors
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.pipeline.shuffle.lookups import Joined, join_stored
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder


def write_decisions(
    engine: Engine, builder: ResultBuilder, decided: Mapping[str, Rows], result: Folder, folder: Folder
) -> tuple[ResultSink, Tally]:
    dataset, row_bytes = builder.training, builder.stored_row_bytes
    rows, sink = len(dataset), ResultSink.into(result, builder, len(dataset))
    step = sink.chunk_rows * max(1, 2 * SIZES.piece_bytes // row_bytes // sink.chunk_rows)
    joined = join_stored(engine, folder, dataset, builder.neighbor_roles, decided["indices"], step)
    blocks = zip(ranges(0, rows, step), joined, strict=True)
    tasks = (bind(_write, sink, decided, Range(*block), one) for block, one in blocks)
    task_bytes = min(step, rows) * row_bytes + column_bytes(dataset)
    return sink, reduce(add_tallies, engine.map(tasks, task_bytes), {"duplicates": np.array(0)})


def _write(sink: ResultSink, decided: Mapping[str, Rows], block: Range, joined: Joined) -> Tally:
    rows, status = np.arange(*block), decided["status"].read(*block)
    distances, indices = (decided[name].read(*block)[status == 0] for name in ("distances", "indices"))
    is_dropped = indices[:, 0] >= 0
    of_dropped = joined.load()(rows[status == 0][is_dropped])
    looked_up = {role: with_gaps(values, is_dropped, 0) for role, values in of_dropped.items()}
    columns, tally = sink.consume(Neighbors(rows, status, distances, indices, looked_up))
    for name, array in sink.arrays.items():
        array.write(block.start, columns[name])
    return tally
