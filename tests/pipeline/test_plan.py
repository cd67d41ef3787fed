import json
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.engine.tally import tally_from_json, tally_to_json
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sizes import result_chunk_rows, task_sizes, work_of
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.store.chunks import ChunkedRows, chunk_rows_for
from tileknn.storage.store.dataset import Dataset

FLOAT = np.dtype(np.float32)


def view(rows, width, metric="euclidean"):
    features = ChunkedRows(None, (rows, width), FLOAT, min(rows, chunk_rows_for((width,), FLOAT)))
    return View(Dataset("rows", Layout(width, FLOAT), features), Metric(metric, 2.5), False)


def work(queries, rows, width, k=10, metric="euclidean"):
    question = Question(view(queries, width, metric), Consecutive(0, queries), view(rows, width, metric), k)
    return work_of(question, result_chunk_rows(queries, width, 16 * k), 128 * k)


sizes = st.integers(0, 9).flatmap(lambda power: st.integers(10**power, 9 * 10**power))


@given(
    sizes,
    sizes,
    st.sampled_from([1, 3, 128, 3072, 100_000]),
    st.sampled_from([1, 10, 1000]),
    st.sampled_from(["euclidean", "minkowski"]),
    st.integers(1, 64),
    st.floats(0.7, 100),
)
def test_a_plan_fits_its_ceiling_in_whole_chunks(queries, rows, width, k, metric, threads, gigabytes):
    one = work(queries, rows, width, k, metric)
    plan = task_sizes(one, Capacity(1, threads, int(gigabytes * 1e9)), ChosenSizes())
    assert plan.peak_bytes <= gigabytes * 1e9 and 1 <= plan.workers <= threads
    assert plan.block_rows % one.chunk_rows == 0 and plan.blocks * plan.block_rows >= queries
    assert plan.slab_rows >= 1 and plan.span_rows >= 1


def test_a_receipt_holds_only_the_counts_that_are_not_zero():
    counts = np.zeros((3, 100_000), np.int64)
    counts[1, 77] = 5
    tally = {"classes": counts, "errors": np.array([Fraction(0), Fraction(1, 3)]), "none": np.array(0)}
    text = json.dumps(tally_to_json(tally))
    assert len(text) < 200
    for name, array in tally_from_json(json.loads(text)).items():
        assert array.dtype == tally[name].dtype and np.array_equal(array, tally[name])
