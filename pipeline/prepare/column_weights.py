"""Which columns the names in `--column-weights` mean, and the way between their weights and a transform's."""

from collections.abc import Mapping

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array
from tileknn.storage.schema import name_key
from tileknn.storage.wording import list_some, quoted, suggestion


def weighted_columns(given: Mapping[str, float], layout: Layout, name: str) -> dict[int, float]:
    """The given weights by the index of their feature. `name` is that of the rows."""
    weights = dict[int, float]()
    for column, weight in given.items():
        if (index := _index_of(column, layout, name)) in weights:
            raise InputError(f"`--column-weights` names column {layout.title(index)} twice. Keep one.")
        weights[index] = weight
    return weights


def _index_of(column: str, layout: Layout, name: str) -> int:
    if not layout.feature_names and not layout.positions:  # They may be too many to list.
        if column.isdecimal() and int(column) < layout.width:
            return int(column)
        remedy = f" Its features have no names, so give their positions, from 0 to {layout.width - 1}."
    else:
        names = list(map(layout.name, range(layout.width)))
        if column in names:
            return names.index(column)
        if len(alike := [at for at, one in enumerate(names) if name_key(one) == name_key(column)]) == 1:
            return alike[0]
        remedy = suggestion(column, names) or f" Its features are {list_some(names)}."
    raise InputError(f"`--column-weights` names {quoted(column)}, which is no feature of {name}.{remedy}")


def stored_columns(view: View) -> Array:
    """For each column that the transform takes, the feature that it comes from. A category has several."""
    if (encoding := view.encoding) is None:
        return np.arange(view.encoded_width)
    flags = (np.full(len(category.codes), category.column) for category in encoding.categories)
    return np.concatenate([encoding.numbers, *flags])


def weights_by_feature(view: View) -> Array:
    """The weight of each stored feature in a view that has weights."""
    assert view.transform is not None and view.transform.weights is not None
    weights = np.ones(view.dataset.layout.width)
    weights[stored_columns(view)] = view.transform.weights
    return weights


def rounded(weights: Array) -> Array:
    """The weights to three digits, so that those who give them as they are shown get the same answer."""
    return np.array([float(f"{weight:.3g}") for weight in weights])
