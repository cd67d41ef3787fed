"""The arrays of a result of `dedup`."""

from collections.abc import Mapping
from functools import partial as bind
from functools import reduce

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally, add_tallies
from tileknn.pipeline.predict.result_rows import ArrayTypes, make_arrays, with_gaps
from tileknn.pipeline.search.plan import column_bytes, result_chunk_rows
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.pipeline.shuffle.lookups import Joined, join_stored
from tileknn.pipeline.view import status_texts
from tileknn.storage.rows import Rows, WritableRows, ranges, take
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.lists import no_neighbor
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

_ROW_BYTES = 512  # With three short texts.


def dedup_columns(dataset: Dataset) -> ArrayTypes:
    types = {
        "keep": np.dtype(bool),
        "duplicate_of": np.dtype(np.int64),
        "distance": np.dtype(float),
        "status": TEXT,
    }
    if "id" in dataset.columns:
        types |= dict.fromkeys(("id", "duplicate_id"), dataset.columns["id"].dtype)
    return {name: ((), dtype) for name, dtype in types.items()}


def dedup_chunk_rows(dataset: Dataset) -> int:
    return result_chunk_rows(len(dataset), 0, _row_bytes(dataset))


def _row_bytes(dataset: Dataset) -> int:
    return _ROW_BYTES + 4 * dataset.longest_text


def write_decisions(
    engine: Engine, dataset: Dataset, decided: Mapping[str, Rows], result: Folder, folder: Folder
) -> tuple[dict[str, WritableRows], Tally]:
    rows, chunk_rows = len(dataset), dedup_chunk_rows(dataset)
    step = chunk_rows * max(1, 2 * SIZES.piece_bytes // _row_bytes(dataset) // chunk_rows)
    arrays = make_arrays(result, dedup_columns(dataset), rows, chunk_rows)
    joined = join_stored(engine, folder, dataset, ["id"] * ("id" in arrays), decided["indices"], step)
    blocks = zip(ranges(0, rows, step), joined, strict=True)
    tasks = (bind(_write, dataset, decided, arrays, Range(*block), one) for block, one in blocks)
    task_bytes = min(step, rows) * _row_bytes(dataset) + column_bytes(dataset)
    return arrays, reduce(add_tallies, engine.map(tasks, task_bytes), {"duplicates": np.array(0)})


def _write(
    dataset: Dataset,
    decided: Mapping[str, Rows],
    arrays: Mapping[str, WritableRows],
    block: Range,
    joined: Joined,
) -> Tally:
    indices, status = decided["indices"].read(*block)[:, 0], decided["status"].read(*block)
    is_dropped = indices >= 0
    columns = {
        "keep": ~is_dropped,
        "duplicate_of": indices,
        "distance": decided["distances"].read(*block)[:, 0],
        "status": status_texts(dataset, status),
    }
    if (ids := dataset.columns.get("id")) is not None:
        looked_up = joined.load()(block.start + np.flatnonzero(is_dropped))
        named = looked_up["id"][:, 0] if looked_up else take(ids, indices[is_dropped])
        columns |= {
            "id": ids.read(*block),
            "duplicate_id": with_gaps(named, is_dropped, no_neighbor(ids.dtype)),
        }
    for name, array in arrays.items():
        array.write(block.start, columns[name])
    return {"statuses": np.bincount(status, minlength=256), "duplicates": is_dropped.sum()}
