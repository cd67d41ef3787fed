"""safetensors files, and bfloat16 from wherever it comes."""

import pickle
from pathlib import Path

import dask.array
import numpy as np
import pytest

import tileknn
from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal_on_opening
from tests.storage.readers.table_helpers import gather
from tileknn.storage.readers import source as sources

save_file = pytest.importorskip("safetensors.numpy").save_file
ml_dtypes = pytest.importorskip("ml_dtypes")

pytestmark = pytest.mark.usefixtures("here")

EVERY_BFLOAT16 = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
FINITE = EVERY_BFLOAT16[np.isfinite(EVERY_BFLOAT16.astype(np.float32))].reshape(-1, 4)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "u4", "i8", "f2", "f4", "f8"])
def test_a_tensor_among_others(dtype):
    values = counting(5, 2, 3, dtype=dtype)
    save_file({"a": np.arange(5), "x": values, "z": np.ones(5, "u1")}, "unnamed", {"format": "pt"})
    found = read("unnamed", roles={"label": "a"})
    assert_rows(found.features, values)
    assert found.columns == {"label": [0, 1, 2, 3, 4]}


def test_every_bfloat16_is_widened_exactly(monkeypatch):
    save_file({"x": FINITE, "y": FINITE[:3]}, "a.safetensors")
    expected = FINITE.astype(np.float32)
    for given in ("a.safetensors/x", FINITE, np.asfortranarray(FINITE), dask.array.from_array(FINITE, 5000)):
        assert read(given, memory=2**20).features.tobytes() == expected.tobytes()
    monkeypatch.setattr(sources, "SECTION_BYTES", 2**16)
    source = read("a.safetensors/x").source
    openers = [pickle.dumps(source.opener(section, 2**20, serial=True)) for section in source.sections()]
    assert len(openers) > 1
    assert_rows(np.concatenate([gather(pickle.loads(opener)()).array for opener in openers]), expected)


def test_a_search_of_bfloat16():
    rows = np.array([[0, 1], [4, 4], [0, 2.5]], ml_dtypes.bfloat16)
    assert tileknn.search(rows, rows[:1], k=2).distances.tolist() == [[0, 1.5]]


@pytest.mark.parametrize("order", ["C", "F"])
def test_bfloat16_in_memory_is_read_in_place_with_the_answers_of_float32(order):
    rows = np.random.default_rng(0).normal(size=(3000, 20)).astype(ml_dtypes.bfloat16, order)
    wide = rows.astype(np.float32)
    assert_rows(read(rows).source.in_place.read(5, 2000), wide[5:2000])
    tileknn.fit(rows, label=np.arange(3000) % 2, output="model.zarr")
    expected = tileknn.search(wide, wide[:9], k=3).distances.tobytes()
    for train in (rows, "model.zarr"):
        assert tileknn.search(train, rows[:9], k=3).distances.tobytes() == expected


def test_what_cannot_be_read_is_named():
    np.save("a.npy", FINITE)
    assert "bfloat16" in refusal_on_opening("a.npy")
    save_file({"x": np.ones((2, 2), "u1")}, "a.safetensors")
    content = Path("a.safetensors").read_bytes()
    for changed, cause in {
        content[:-1]: "cut off",
        content[:20]: "cut off",
        content.replace(b"[2,2]", b"[2,3]"): "promises 2 × 3",
        content.replace(b"[2,2]", b"[2.2]"): "no valid safetensors header",
        content.replace(b'"U8"', b'"F4"'): "holds F4",
    }.items():
        Path("a.safetensors").write_bytes(changed)
        assert cause in refusal_on_opening("a.safetensors")
