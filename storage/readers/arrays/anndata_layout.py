"""What anndata's attributes say of an array or a group: its kind, its version and its members' names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.content.unread import LATER_ANNDATA

ANNDATA_ATTRIBUTES = (
    *("encoding-type", "encoding-version", "shape", "categories"),
    *("_index", "column-order", "df:index", "df:columns", "dict:keys"),
    *("h5sparse_format", "h5sparse_shape"),
)
OBS_NAMES = "obs_names"  # What the ids are called if they are the index of `obs`.
SPARSE = ("csr_matrix", "csc_matrix")
NULLABLE = ("nullable-integer", "nullable-boolean", "nullable-string-array")
# The versions that are read of each kind.
_VERSIONS = {
    **dict.fromkeys(("anndata", "MuData", "raw", "null", *SPARSE, *NULLABLE), ("0.1.0",)),
    **dict.fromkeys(("array", "string-array", "rec-array", "categorical"), ("0.2.0",)),
    **dict.fromkeys(("numeric-scalar", "string", "bytes"), ("0.2.0",)),
    "dataframe": ("0.1.0", "0.2.0", "0.3.0"),
    "dict": ("0.1.0", "0.2.0"),
}


class Numbering(NamedTuple):
    """How a group stores its members by number, with their names in an attribute or else in an array."""

    prefix: str
    attribute: str
    array: str


NUMBERED = {
    ("dataframe", "0.3.0"): Numbering("column_", "df:columns", "columns"),
    ("dict", "0.2.0"): Numbering("item_", "dict:keys", "keys"),
}


def kind_and_version(attributes: Mapping[str, Any]) -> tuple[str, str]:
    """What the attributes state. Each is empty if they do not."""
    if "h5sparse_format" in attributes:  # Before anndata 0.7.
        return f"{attributes['h5sparse_format']}_matrix", ""
    return str(attributes.get("encoding-type", "")), str(attributes.get("encoding-version", ""))


def is_known(attributes: Mapping[str, Any]) -> bool:
    kind, version = kind_and_version(attributes)
    return not kind or (kind in _VERSIONS and version in ("", *_VERSIONS[kind]))


def unknown_encoding(attributes: Mapping[str, Any], file: str, path: str) -> InputError:
    kind, version = kind_and_version(attributes)
    if kind in _VERSIONS:
        title = f"in a later layout of anndata's ('/{path}' is {kind} {version})"
        return LATER_ANNDATA._replace(title=title).refusal(Location.of(file))
    return InputError(
        f"{file}/{path} has the encoding-type {kind!r}, which tileknn does not read. Save its values as a "
        "plain array."
    )


def as_names(values: Any) -> list[str]:
    return [one.decode() if isinstance(one, bytes) else str(one) for one in np.ravel(values).tolist()]
