"""The index of substrings finds every row within the limit, once, and leaves crowded rows to the scan."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tileknn.pipeline.kernels import substrings, timing
from tileknn.pipeline.kernels.finds import FindsWithin
from tileknn.pipeline.kernels.metric import PACKED_BITS, Metric
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.thinning import thin
from tileknn.pipeline.kernels.topk import TopK

PACKED = Metric("hamming", form=PACKED_BITS)


@pytest.fixture
def always_indexed(monkeypatch):
    monkeypatch.setattr(timing, "substrings", lambda *shapes: timing.Timing(1e-9))
    monkeypatch.setattr(timing, "plain", lambda *shapes: timing.Timing(1e9))


def near_the_limit(seed, features, bits, is_packed):
    """Rows of which many differ in about so many bits, anywhere. Some features are constant."""
    random = np.random.default_rng(seed)
    shares = random.choice([0, 0.1, 0.5, 0.5], features)
    rows = (random.random((30, features)) < shares)[random.integers(0, 30, 300)]
    for row in rows[::2]:
        row[random.choice(features, max(0, bits + random.integers(-1, 2)), replace=False)] ^= True
    if is_packed:
        return np.packbits(rows, axis=1), PACKED
    return (rows * random.choice([1, 1, 1, 1, 1, 1, 1, 2], rows.shape)).astype(np.uint8), Metric("hamming")


def pairs_within(rows, metric, radius, groups=None):
    batches, tagger = [], Tagger(groups)
    finds = FindsWithin(rows, metric, tagger, radius, batches.append)
    finds.scan(slice(None), [(rows, tagger.tagged(np.arange(len(rows)), groups))], len(rows))
    return sorted(pair for batch in batches for pair in zip(*batch, strict=True)), finds.paths


CASES = (
    st.integers(0, 999),
    st.sampled_from([56, 64, 72, 200]),
    st.integers(0, 4),
    st.booleans(),
    st.booleans(),
)


@pytest.mark.usefixtures("always_indexed")
@settings(max_examples=40)
@given(*CASES, st.booleans())
def test_every_pair_up_to_the_limit_is_found_once(seed, features, bits, is_packed, is_below, has_groups):
    rows, metric = near_the_limit(seed, features, bits, is_packed)
    radius, groups = np.nextafter(bits / features, 0) if is_below else bits / features, np.arange(300) % 3
    distances = oracle.all_distances(rows, rows, "hamming", form=metric.form)
    wanted = (distances <= radius) & ((groups != groups[:, None]) | (not has_groups))
    found, paths = pairs_within(rows, metric, radius, groups if has_groups else None)
    assert found == list(zip(*np.nonzero(wanted), distances[wanted], strict=True))
    assert paths == {substrings.SUBSTRINGS}


@pytest.mark.usefixtures("always_indexed")
@settings(max_examples=15)
@given(*CASES)
def test_thinning_keeps_the_oracles_rows(seed, features, bits, is_packed, is_below):
    rows, metric = near_the_limit(seed, features, bits, is_packed)
    radius = np.nextafter(bits / features, 0) if is_below else bits / features
    distances, indices = oracle.duplicates(rows, radius, "hamming", metric.form)
    assert thin(rows, np.arange(300), None, metric, nearest := TopK.empty(300, 1, radius)) == {"substrings"}
    assert np.array_equal(nearest.indices[:, 0], indices)
    assert np.array_equal(nearest.distances[indices >= 0, 0], distances[indices >= 0])


def test_crowded_slots_are_left_to_the_scan():
    """Each bit is fair, so that only the count of pairs shows that half of each row is one of two values."""
    random = np.random.default_rng(0)
    rows = random.integers(0, 256, (2**14, 8), np.uint8)
    assert pairs_within(rows, PACKED, 2 / 64)[1] == {substrings.SUBSTRINGS}
    rows[:, :3] = random.choice([0, 255], (len(rows), 1))
    found, paths = pairs_within(rows, PACKED, 2 / 64)
    assert substrings.SUBSTRINGS not in paths and len(found) == len(rows)
    rows[-1], nearest = rows[5], TopK.empty(len(rows), 1, 2 / 64)
    assert substrings.SUBSTRINGS not in thin(rows, np.arange(len(rows)), None, PACKED, nearest)
    assert nearest.indices[:, 0].tolist() == [-1] * (len(rows) - 1) + [5]
