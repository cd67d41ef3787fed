"""Any column of a dataset as text, which is the form in which columns are kept, copied and filtered."""

from functools import partial

import numpy as np

from tileknn.storage.readers.columns.categories import category_text, hashed_texts
from tileknn.storage.rows import Array, ComputedRows, Rows
from tileknn.storage.sparse_matrix import dense
from tileknn.storage.sparse_rows import feature_row_bytes, ranges_to_read
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset

_CHUNK_ROWS = 2**14
_MICROSECONDS_A_DAY = 86_400 * 10**6


def spelled(values: Array) -> Array:
    """The values as text that reads back the same, which is empty where they are missing."""
    if values.dtype == TEXT:
        return np.array(["" if value is None else str(value) for value in values.tolist()], TEXT)
    return np.where(values != values, "", values.astype(str)).astype(TEXT)


def role_values(dataset: Dataset, role: str, start: int, stop: int) -> Array:
    """A role's values as a source gives them: labels and not their codes, and dates as text."""
    values = dataset.columns[role].read(start, stop)
    if role == "time" and values.dtype.kind == "i":
        return values.astype("datetime64[us]").astype(str).astype(object)
    if role != "label" or (classes := dataset.classes) is None:
        return values
    if (values < 0).any():
        classes = np.append(classes.astype(object), np.array([None]))
    return classes[values]


def role_text(dataset: Dataset, role: str) -> Rows:
    if (stored := dataset.columns[role]).dtype == TEXT:
        return stored
    read = partial(_role_text, dataset, role)
    return ComputedRows(stored.shape, TEXT, read, min(stored.chunk_rows, _CHUNK_ROWS), stored.read_overhead)


def _role_text(dataset: Dataset, role: str, start: int, stop: int) -> Array:
    return spelled(role_values(dataset, role, start, stop))


def feature_text(dataset: Dataset, at: int) -> Rows:
    features = dataset.features
    overhead = features.read_overhead + features.chunk_rows * feature_row_bytes(features)
    read = partial(_feature_text, dataset, at)
    return ComputedRows((len(dataset),), TEXT, read, min(features.chunk_rows, _CHUNK_ROWS), overhead)


def _feature_text(dataset: Dataset, at: int, start: int, stop: int) -> Array:
    features, layout = dataset.features, dataset.layout
    pieces = ranges_to_read(features, start, stop, max(features.chunk_rows, 2**18 // layout.width))
    columns = (dense(features.read(*piece).take([at], axis=1))[:, 0] for piece in pieces)
    values = np.concatenate([np.empty(0, features.dtype), *columns])
    if at in layout.categories:
        texts = hashed_texts(layout.categories[at])
        return np.array([category_text(code, texts) for code in values.tolist()], TEXT)
    if layout.coded.get(at) == "date":
        moments = np.rint(np.nan_to_num(values) * _MICROSECONDS_A_DAY).astype("datetime64[us]")
        return np.where(np.isnan(values), "", np.datetime_as_string(moments, "auto")).astype(TEXT)
    return spelled(values)
