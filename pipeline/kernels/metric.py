"""The metrics: one record each, in the table `METRICS`. Light to import: no NumPy and no Numba.

A record needs only a formula and a limit on the values, and is then searched by the plain scan. Each fast
path rests on a property of the metric, and is taken only if the record claims that property.
"""

import importlib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tileknn.pipeline.kernels.formula import Formula

_LARGEST = sys.float_info.max
EARTH_KILOMETRES = 6371.0088  # Its mean radius.
# Values of at least this size are equal or 2^-453 apart, so no square of a difference underflows.
_SQUARES_RESOLUTION = 2.0**-400
RADIANS, PACKED_BITS = "radians", "packed bits"  # The names of the metrics' `forms`.


class Norm(NamedTuple):
    """A norm for which there are filters, and what they cost."""

    order: float
    largest_byte_term: int  # The most that one feature of two rows of bytes adds to a running sum.
    tile_instructions: float  # For as many one-byte codes as a vector holds float32s.
    feature_nanoseconds: float  # Of a whole filtered scan, for the planner.


L0 = Norm(0.0, 1, 0.5, 0.008)  # The number of features that differ.
L1 = Norm(1.0, 255, 0.4, 0.006)
L2 = Norm(2.0, 255**2, 0.25, 0.004)
L_INFINITY = Norm(math.inf, 0, 0.8, 0.01)


@dataclass(frozen=True)
class FilterBound:
    """The claim that lets filters run: two rows within a distance of each other are close in a norm."""

    norm: Norm
    # For an array of limits: a pair whose true distance is at most the limit differs by at most this in the
    # norm, give or take a share of 2^-30.
    length: Callable[[Any], Any]
    # The reverse, for an array of lengths: a pair that differs by at most the length has at most this true
    # distance, give or take the same share. It is never below the limit that gave the length.
    distance: Callable[[Any], Any] | None = None
    squared: bool = False  # The distance grows as the square of that length.
    # The distance is the norm of the difference itself, or its square, so on bytes integers can compute it.
    exact_on_bytes: bool = False
    # Correlated features are worth shortening first.
    projects: bool = False
    # Only the values of a row decide its distances, so of many copies only the first k can be neighbors.
    drops_copies: bool = False


class CountBound(NamedTuple):
    """The claim that a distance is the number of features in which two rows differ, as a share."""

    packed: bool  # The kernels' rows hold eight features to a byte.
    of_union: bool = False  # A share of the features that are set in either row, and not of all.


class FormulaCost(NamedTuple):
    """Rough times of a formula. They choose among the paths, and never change an answer."""

    pair_nanoseconds: float = 1.5
    vector_instructions: float = 4.5  # For as many features as a vector holds float32s.
    feature_nanoseconds: float = 0.15  # For the planner, which does not know the CPU.


class Conversion(NamedTuple):
    """Turns a metric's rows into what the kernels take. Its formula and its claims are about the latter."""

    convert: Callable[[Any], Any]  # From an array of rows.
    dtype: str
    width: Callable[[int], int]  # Given the number of features.
    working_bytes: int  # For each feature, while it is converted.


@dataclass(frozen=True)
class MetricDefinition:
    """All that the program knows about one metric."""

    formula: Callable[[float], "Formula"]  # Given p.
    # Given the number of features: the largest absolute value with which no distance overflows.
    largest_magnitude: Callable[[int], float]
    aliases: tuple[str, ...] = ()
    takes_p: bool = False
    special_cases: Mapping[float, str] = field(default_factory=dict)  # The metric that it is for some p.
    unit_rows: bool = False  # The formula is given each row scaled to euclidean length 1.
    centered_rows: bool = False  # Its `conversion` takes each row's mean away, which leaves a constant row 0.
    conversion: Conversion | None = None
    # The same metric for rows that are written in another way, by the name of that form.
    forms: Mapping[str, "MetricDefinition"] = field(default_factory=dict)
    # If set, a row is a latitude of at most this, and a longitude of at most four times as much.
    pole: float | None = None
    # What the features are, if they mean nothing once they are scaled or projected.
    untransformed: str | None = None
    # Only whether two values are equal matters, so a category stays one feature and is not made one-hot.
    compares_values: bool = False
    # Distances may be negative, 0 is no sign of a copy, and a row need not be its own nearest.
    signed: bool = False
    format_version: int = 1  # The first version of the stores' format whose readers all know the metric.

    # The fast paths, all off unless claimed.
    # Whole numbers are searched as bytes if adding one of these makes them so. Any offset but 0 claims that
    # only differences matter.
    byte_offsets: tuple[int, ...] = ()
    kdtree: bool = False  # Claims that only differences matter, and that the distance grows with each.
    # Given p, a formula whose distance is never the larger, if the tree should prune by that one.
    kdtree_bound: Callable[[float], "Formula"] | None = None
    filter_bound: FilterBound | None = None
    count_bound: CountBound | None = None
    negated_product: bool = False  # Claims to be the negated inner product, which has bounds of its own.
    # Claims that a feature which is 0 in both rows changes no sum, so that rows can stay sparse. If the
    # formula also needs the number of features, `overlap` must count.
    skips_zeros: bool = False
    overlap: str | None = None  # The bound for an inverted index, by its name in `sparse.overlaps.OVERLAPS`.
    # Claims that two rows are at distance 0 just if the formula is given equal values for them, as long as
    # none of those but 0 is smaller than this. `dedup` then finds them by their hashes.
    resolution: float | None = None
    cost: Callable[[float], FormulaCost] = lambda p: FormulaCost()

    @property
    def screens_rows(self) -> bool:
        """Whether a row of finite numbers can be bad: it has no direction, or is no place on the globe."""
        return self.unit_rows or self.pole is not None


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"tileknn.pipeline.kernels.{module}"), name)


def _lazy(module: str, name: str) -> Callable[[Any], Any]:
    """Stand in for a function of a module that imports Numba, and load it when first called."""
    return lambda given: _load(module, name)(given)


def _formula(name: str, module: str = "distance") -> Callable[[float], "Formula"]:
    """Stand in for a formula that does not depend on p, and load it when first called."""
    return lambda p: _load(module, name)


def _largest_for_sums(features: int) -> float:
    return _LARGEST / (4 * features)


def _largest_for_squares(features: int) -> float:
    return math.sqrt(_LARGEST / (8 * features))


def _bound_of(norm: Norm) -> FilterBound:
    """The bound of a metric that is the norm itself. A subnormal distance is within 2^-1070 of exact."""
    return FilterBound(
        norm,
        lambda limits: limits + 2.0**-1070,
        lambda lengths: lengths + 2.0**-1070,
        exact_on_bytes=True,
        projects=True,
        drops_copies=True,
    )


def _bound_of_squares(factor: float) -> FilterBound:
    """The bound of a metric that is a sum of squares times a factor. Underflow takes 2^-1000 at most."""
    return FilterBound(
        L2,
        lambda limits: (limits / factor + 2.0**-999) ** 0.5,
        lambda lengths: lengths * lengths * factor + 2.0**-998,
        squared=True,
        projects=True,
        drops_copies=True,
    )


def _on_sphere(formula: str, radius: float, vectors: str, pole: float) -> MetricDefinition:
    return MetricDefinition(
        _formula(formula, "sphere"),
        lambda features: _LARGEST,
        conversion=Conversion(_lazy("sphere", vectors), "float64", lambda features: 3, 8),
        pole=pole,
        untransformed="coordinates",
        kdtree=True,
        # No chord is longer than its arc, and its square may lose up to 2^-1000 to underflow.
        filter_bound=FilterBound(L2, lambda limits: limits / radius + 2.0**-499, drops_copies=True),
        resolution=_SQUARES_RESOLUTION,
    )


def _of_bits(formula: str, conversion: Conversion, *, of_union: bool) -> MetricDefinition:
    return MetricDefinition(
        _formula(formula),
        lambda features: _LARGEST,
        conversion=conversion,
        untransformed="bits",
        count_bound=CountBound(packed=True, of_union=of_union),
        resolution=0,
        cost=lambda p: FormulaCost(2, 3.5 if of_union else 2, 0.05),
    )


_UINT8_AND_INT8 = (0, 128)
_AS_BYTES = Conversion(_lazy("rows", "as_bytes"), "uint8", lambda features: features, 2)
_TO_BITS = Conversion(_lazy("rows", "nonzero_bits"), "uint8", lambda features: -(-features // 8), 1)
_COSINE = MetricDefinition(
    _formula("COSINE"),
    lambda features: _LARGEST,
    unit_rows=True,
    byte_offsets=(0,),
    kdtree=True,
    filter_bound=_bound_of_squares(0.5),
    skips_zeros=True,
    overlap="cosine",
    resolution=_SQUARES_RESOLUTION,
)

METRICS: dict[str, MetricDefinition] = {
    "euclidean": MetricDefinition(
        _formula("EUCLIDEAN"),
        _largest_for_squares,
        aliases=("l2",),
        byte_offsets=_UINT8_AND_INT8,
        kdtree=True,
        filter_bound=_bound_of(L2),
        skips_zeros=True,
        overlap="euclidean",
        resolution=0,
    ),
    "sqeuclidean": MetricDefinition(
        _formula("SQEUCLIDEAN"),
        _largest_for_squares,
        format_version=3,
        byte_offsets=_UINT8_AND_INT8,
        kdtree=True,
        filter_bound=replace(_bound_of_squares(1), exact_on_bytes=True),
        skips_zeros=True,
        overlap="sqeuclidean",
        resolution=_SQUARES_RESOLUTION,
    ),
    "manhattan": MetricDefinition(
        _formula("MANHATTAN"),
        _largest_for_sums,
        aliases=("l1", "cityblock"),
        byte_offsets=_UINT8_AND_INT8,
        kdtree=True,
        filter_bound=_bound_of(L1),
        skips_zeros=True,
        overlap="manhattan",
        resolution=0,
    ),
    "chebyshev": MetricDefinition(
        _formula("CHEBYSHEV"),
        _largest_for_sums,
        aliases=("infinity",),
        byte_offsets=_UINT8_AND_INT8,
        kdtree=True,
        filter_bound=_bound_of(L_INFINITY),
        skips_zeros=True,
        resolution=0,
    ),
    "cosine": _COSINE,
    "correlation": replace(
        _COSINE,
        largest_magnitude=_largest_for_sums,
        centered_rows=True,
        conversion=Conversion(_lazy("rows", "centered"), "float64", lambda features: features, 8),
        format_version=3,
        byte_offsets=(),
        skips_zeros=False,
        overlap=None,
    ),
    "minkowski": MetricDefinition(
        _lazy("distance", "minkowski"),
        _largest_for_sums,
        aliases=("p",),
        takes_p=True,
        special_cases={1: "manhattan", 2: "euclidean", math.inf: "chebyshev"},
        kdtree=True,
        kdtree_bound=_lazy("distance", "minkowski_bound"),
        skips_zeros=True,
        resolution=0,
        cost=lambda p: FormulaCost(4, 12, 0.15) if p.is_integer() else FormulaCost(4, 200, 1.5),
    ),
    "ip": MetricDefinition(
        _formula("NEGATED_PRODUCT"),
        _largest_for_squares,
        signed=True,
        negated_product=True,
        skips_zeros=True,
        overlap="negated_product",
    ),
    "hamming": MetricDefinition(
        _formula("HAMMING"),
        lambda features: _LARGEST,
        forms={PACKED_BITS: _of_bits("HAMMING_OF_BITS", _AS_BYTES, of_union=False)},
        untransformed="values",
        compares_values=True,
        byte_offsets=_UINT8_AND_INT8,
        count_bound=CountBound(packed=False),
        skips_zeros=True,
        overlap="hamming",
        resolution=0,
    ),
    "jaccard": replace(
        _of_bits("JACCARD_OF_BITS", _TO_BITS, of_union=True),
        forms={PACKED_BITS: _of_bits("JACCARD_OF_BITS", _AS_BYTES, of_union=True)},
        skips_zeros=True,
        overlap="jaccard",
    ),
    "haversine": replace(
        _on_sphere("IN_KILOMETRES", EARTH_KILOMETRES, "vectors_of_degrees", 90),
        # In float32, a right angle is rounded up.
        forms={RADIANS: _on_sphere("IN_RADIANS", 1, "vectors_of_radians", math.pi / 2 * (1 + 2.0**-24))},
    ),
}


@dataclass(frozen=True)
class Metric:
    """Which distance is meant: a name in `METRICS`, the p for one that takes it, and one of its `forms`."""

    name: str
    p: float = 2.0
    form: str | None = None

    @classmethod
    def named(cls, name: str, p: float, form: str | None = None) -> "Metric":
        """The simplest form of what a user asked for, so that the same distance is the same `Metric`."""
        definition = METRICS[name]
        if not definition.takes_p:
            return cls(name, form=form if form in definition.forms else None)
        return cls(definition.special_cases[p]) if p in definition.special_cases else cls(name, p)

    @classmethod
    def stored(cls, name: str, p: float | str, packed_bits: bool) -> "Metric":
        """The metric that a model's settings name."""
        return cls.named(name, float(p), PACKED_BITS if packed_bits else None)

    @property
    def definition(self) -> MetricDefinition:
        return METRICS[self.name] if self.form is None else METRICS[self.name].forms[self.form]

    @property
    def cost(self) -> FormulaCost:
        return self.definition.cost(float(self.p))

    @property
    def exact_on_bytes(self) -> bool:
        bound = self.definition.filter_bound
        return bound is not None and bound.exact_on_bytes
