"""Exact k-nearest-neighbor search, classification and regression on data larger than RAM."""

import importlib
from typing import TYPE_CHECKING, Any

from tileknn.errors import InputError, OutputLockedError, RunError, TileknnError
from tileknn.version import __version__ as __version__

if TYPE_CHECKING:
    from tileknn.jobs.api import cross_validate, dedup, delete, fit, import_data, outliers, predict, search
    from tileknn.jobs.estimators import (
        KNeighborsClassifier,
        KNeighborsRegressor,
        KNeighborsTransformer,
        NearestNeighbors,
        RadiusNeighborsClassifier,
        RadiusNeighborsRegressor,
    )
    from tileknn.jobs.result import Result

__all__ = [
    "InputError",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "OutputLockedError",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "Result",
    "RunError",
    "TileknnError",
    "cross_validate",
    "dedup",
    "delete",
    "fit",
    "import_data",
    "outliers",
    "predict",
    "search",
]


def __getattr__(name: str) -> Any:
    # Dask, Numba and scikit-learn take seconds to import, and `tileknn --help` needs none of them.
    if name not in __all__:
        raise AttributeError(f"module 'tileknn' has no attribute {name!r}")
    module = "estimators" if "Neighbors" in name else "api"
    return getattr(importlib.import_module(f"tileknn.jobs.{module}"), name)


def __dir__() -> list[str]:
    return __all__
