"""What the tests of the array readers share."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tileknn.errors import InputError
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.sparse_matrix import dense

IDX_CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )


@dataclass
class Read:
    source: Source
    features: np.ndarray
    columns: dict[str, list]
    bad_rows: list[tuple[int, str]]


def read(given, **request):
    """All of a source, checked against what its layout promised."""
    source = open_source(given, Request(**request))
    features = [np.empty((0, source.layout.width), source.layout.dtype)]
    columns = {role: [] for role in source.layout.roles}
    bad_rows, rows = [], 0
    for batch in source.batches():
        assert batch.features.dtype == source.layout.dtype and batch.features.dtype.isnative
        assert batch.columns.keys() == columns.keys()
        features.append(dense(batch.features))
        for role, values in batch.columns.items():
            assert values.shape == (len(batch.features),)
            columns[role] += values.tolist()
        bad_rows += [(rows + bad.position, bad.status) for bad in batch.bad_rows]
        rows += len(batch.features)
    assert source.rows in (None, rows)
    return Read(source, np.concatenate(features), columns, bad_rows)


def refusal(given, **request):
    """The message with which reading stops."""
    with pytest.raises(InputError) as caught:
        read(given, **request)
    return str(caught.value)


def refusal_on_opening(given, **request):
    with pytest.raises(InputError) as caught:
        open_source(given, Request(**request))
    return str(caught.value)


def counting(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def assert_rows(found, expected):
    flat = expected.reshape(len(expected), np.prod(expected.shape[1:], dtype=int))
    np.testing.assert_array_equal(found, flat.astype(flat.dtype.newbyteorder("=")), strict=True)


def idx_bytes(values):
    header = struct.pack(f">HBB{values.ndim}I", 0, IDX_CODES[values.dtype.name], values.ndim, *values.shape)
    return header + values.astype(values.dtype.newbyteorder(">")).tobytes()
