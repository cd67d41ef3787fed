"""The pass that makes a model's codes, as tasks. It takes up what an earlier run has left."""

from dataclasses import replace
from functools import partial as bind

import numpy as np
import xxhash

from tileknn.pipeline.codes import sizes
from tileknn.pipeline.codes.scanner import centering_arrays, centering_of, row_checks
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.costs import code_record_bytes, working_dtype
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.filters.code_records import blank_records, fit_centering, make_records
from tileknn.pipeline.kernels.rows import KernelRows, kernel_rows
from tileknn.pipeline.kernels.scratch import Scratch
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.sink import Finished, Receipts
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, MemoryRows, Rows
from tileknn.storage.store.model import CODE_PREFIX
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder, saved_arrays


def make_codes(engine: Engine, view: View, k: int, folder: Folder, target: Folder) -> dict[str, Rows]:
    """The arrays of the rows' codes, for searches of about k neighbors. The large ones go to `target`, and
    the working files to `folder`. There are none if a sample has no usable row."""
    rows, task_bytes = len(view.dataset), sizes.coding_bytes(view)

    def fit() -> dict[str, Array]:
        if not len(sample := RowSource(view).sample(engine, sizes.sample_rows(view)).array):
            return {}
        (arrays,) = engine.map([bind(_fitted, view, sample, k)], task_bytes)
        return arrays

    if not (small := saved_arrays(folder, "centering", fit)):
        return {}
    centering, block_rows = centering_of(small, view.metric), sizes.block_rows(view)
    centerings = {"rows": replace(centering, basis=None)}
    if centering.basis is not None:
        centerings["projected"] = centering
    arrays = {}
    for name, one in centerings.items():
        shape = rows, code_record_bytes(one.width)
        arrays[name] = target.array(CODE_PREFIX + name, shape, np.dtype(np.uint8), sizes.chunk_rows(view))
    arrays["checks"] = target.array(f"{CODE_PREFIX}checks", (rows,), np.dtype(np.int64), block_rows)
    # Another CPU may fit another centering, under which the codes that are there would be wrong.
    digest = xxhash.xxh3_64_hexdigest(b"".join(small[name].tobytes() for name in sorted(small)))
    receipts = Receipts(folder / digest, arrays)
    blocks = [one.block for one in Ledger.read(engine, receipts, rows, task_bytes).pending(block_rows)]
    engine.observer.begin("coding", rows, rows - sum(block.rows for block in blocks))
    tasks = (bind(_code, view, centerings, receipts, block) for block in blocks)
    engine.run(tasks, task_bytes, (block.rows for block in blocks))
    return {**arrays, **{name: MemoryRows(values) for name, values in small.items()}}


def _kernel_rows(view: View, values: Array) -> KernelRows:
    return kernel_rows(values, working_dtype(np.float32, view.dtype), view.metric)


def _fitted(view: View, sample: Array, k: int) -> dict[str, Array]:
    rows, projects = _kernel_rows(view, sample), sizes.widest_projection(view) > 0
    return centering_arrays(fit_centering(rows, view.metric, k / len(view.dataset), projects=projects))


def _code(view: View, centerings: dict[str, Centering], receipts: Receipts, block: Range) -> Finished:
    records = {name: blank_records(block.rows, one.width) for name, one in centerings.items()}
    checks, scratch = np.zeros(block.rows, np.int64), Scratch()
    for slab in view.slabs(*block, sizes.slab_rows(view)):
        if len(places := slab.usable_rows - block.start):
            checks[places], rows = row_checks(slab.array, slab.usable_rows), _kernel_rows(view, slab.array)
            for name, centering in centerings.items():
                records[name][places] = make_records(centering, rows, scratch)
    return receipts.finish(Finished(block, {}), {**records, "checks": checks})
