"""The jobs as Python functions. Each takes its command's options as keywords, with underscores.

A source is a path, URL or glob, a list of those, a NumPy, Zarr, Dask or xarray array, a frame, or what
`import_data` or `fit` returned. `label`, `target`, `id`, `group`, `time`, `truth`, `query_id` and
`query_group` may also be the values themselves. Without `output=`, nothing is left on disk.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import naming_the_ceiling
from tileknn.jobs.commands.perform import perform
from tileknn.jobs.exit_codes import explaining_os_errors, log_choices, log_warnings
from tileknn.jobs.result import Result
from tileknn.jobs.settings.keywords import (
    DedupKeywords,
    DeleteKeywords,
    FitKeywords,
    ImportKeywords,
    OutliersKeywords,
    PredictKeywords,
    SearchKeywords,
    ValidationKeywords,
)
from tileknn.jobs.settings.options import Settings, options_of
from tileknn.jobs.settings.spelling import in_python, respelled, spelling
from tileknn.jobs.summary import JobName

if TYPE_CHECKING:
    import xarray

Function = TypeVar("Function", bound=Callable[..., Any])


def _showing_options(command: JobName) -> Callable[[Function], Function]:
    """Have `help` and `inspect` show the command's options in place of `**options`."""

    def show(function: Function) -> Function:
        signature, options = inspect.signature(function), options_of(command)
        *sources, _ = signature.parameters.values()
        # None leaves an option to its default, which may be a model's own setting.
        keywords = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in options)
        function.__signature__ = signature.replace(parameters=[*sources, *keywords])  # type: ignore[attr-defined]
        lines = (
            textwrap.fill(f"{name}: {option.help}", 96, initial_indent="    ", subsequent_indent=" " * 8)
            for name, option in options.items()
        )
        heading = "Keywords, with their defaults in parentheses:"
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", heading, *lines])
        return function

    return show


@_showing_options("import")
def import_data(source: Any, *more_sources: Any, **options: Unpack[ImportKeywords]) -> Result:
    """Stream sources into a chunked, checksummed dataset; with `append=True`, onto the end of one. With
    `upsert=True`, each row also replaces the one that has its id."""
    return _call("import", [source, *more_sources] if more_sources else source, None, options)


@_showing_options("delete")
def delete(dataset: Any, ids: Any, **options: Unpack[DeleteKeywords]) -> Result:
    """Remove the rows of these ids from a stored dataset, and erase their values. Other rows keep their
    positions. `ids` is a file, FILE/COLUMN, or the values themselves.

    `summary["deleted"]` counts the ids that were there, and `summary["unknown_ids"]` the others.
    """
    return _call("delete", dataset, ids, options)


@overload
def search(
    train: Any, query: Any = None, *, compute: Literal[True] = True, **options: Unpack[SearchKeywords]
) -> Result: ...
@overload
def search(
    train: Any, query: Any, *, compute: Literal[False], **options: Unpack[SearchKeywords]
) -> "xarray.Dataset": ...
@_showing_options("search")
def search(
    train: Any, query: Any = None, *, compute: bool = True, **options: Unpack[SearchKeywords]
) -> "Result | xarray.Dataset":
    """Find the k nearest training rows of each query, as `indices` and `distances` (queries × k).

    Without `query`, each training row is searched for among the others. With `radius`, the arrays are flat,
    and query i owns `offsets[i]:offsets[i + 1]`.

    With `compute=False` and a Dask or xarray `query`, it returns an xarray Dataset of Dask arrays, chunked as
    `query` is. The training rows are prepared at once, and nothing of `query` is computed until asked for.

    >>> search([[0.0], [4.0], [5.0]], [[3.0]], k=2).indices.tolist()
    [[1, 2]]
    """
    return (_call_lazily if _is_lazy(compute) else _call)("search", train, query, options)


@overload
def predict(
    train: Any, query: Any = None, *, compute: Literal[True] = True, **options: Unpack[PredictKeywords]
) -> Result: ...
@overload
def predict(
    train: Any, query: Any, *, compute: Literal[False], **options: Unpack[PredictKeywords]
) -> "xarray.Dataset": ...
@_showing_options("predict")
def predict(
    train: Any, query: Any = None, *, compute: bool = True, **options: Unpack[PredictKeywords]
) -> "Result | xarray.Dataset":
    """Classify (`label=`) or regress (`target=`): `prediction`, `confidence`, `status` and the neighbors.

    Where the truth is known, `summary["scores"]` holds the scores. `compute=False` returns an xarray Dataset
    of Dask arrays instead, as in `search`.

    >>> predict([[0], [4], [5]], [[3]], label=["a", "b", "b"], k=3).prediction.tolist()
    ['b']
    """
    return (_call_lazily if _is_lazy(compute) else _call)("predict", train, query, options)


@_showing_options("dedup")
def dedup(data: Any, **options: Unpack[DedupKeywords]) -> Result:
    """Find duplicates: in row order, `keep` a row unless an earlier kept row is within `radius`.
    `duplicate_of` is the nearest such row or -1, and `distance` is how far that is. With `prefer`, the
    rows go from its highest value down. With `among="same-group"`, only rows of one `group` are duplicates.

    >>> dedup([[0.0], [1.0], [0.0], [2.0]], radius=1).duplicate_of.tolist()
    [-1, 0, 0, -1]
    """
    return _call("dedup", data, None, options)


@_showing_options("outliers")
def outliers(data: Any, query: Any = None, **options: Unpack[OutliersKeywords]) -> Result:
    """Give each row its local outlier factor as `score`, and the mean `distance` to its k (20) neighbors.
    A usual row scores about 1. Without `query`, each row of `data` is scored among the others.

    >>> outliers([[0.0], [1.0], [2.0], [9.0]], k=1).score.round(3).tolist()
    [1.0, 1.0, 1.0, 7.0]
    """
    return _call("outliers", data, query, options)


@_showing_options("cv")
def cross_validate(train: Any, **options: Unpack[ValidationKeywords]) -> Result:
    """Cross-validate a grid of settings; `k`, `metric`, `weights` and `scale` take lists.

    `summary["results"]` has every setting and `summary["best"]` the best. The arrays are the best
    setting's out-of-fold predictions, with each row's `fold`.
    """
    return _call("cv", train, None, options)


@_showing_options("fit")
def fit(train: Any, **options: Unpack[FitKeywords]) -> Result:
    """Store rows, settings and fitted transforms as a model, which any job takes as its `train`."""
    return _call("fit", train, None, options)


def _is_lazy(compute: object) -> bool:
    """Whether `compute` asks for a graph. None stands for the default, as with every keyword."""
    if compute not in (True, False, None):
        raise InputError(f"compute is {compute!r}, but must be True or False.")
    return compute is not None and not compute


def _call(command: JobName, train: Any, query: Any, options: Mapping[str, Any]) -> Result:
    """Run a job for a caller in Python, whose messages name keywords."""
    unasked: dict[str, Any] = {"quiet": None} if options.get("quiet") is None else {}
    with spelling(in_python):
        result = perform(command, train, query, options, returns_arrays=True, **unasked)
        log_choices(result.summary)
        log_warnings(result.summary)
    result.summary = respelled(result.summary, in_python)
    return result


def _call_lazily(command: JobName, train: Any, query: Any, options: Mapping[str, Any]) -> "xarray.Dataset":
    with spelling(in_python), explaining_os_errors():
        from tileknn.jobs.commands.lazy.dataset import lazy_dataset  # It loads xarray and Dask's arrays.

        settings = replace(Settings.parse(command, options), returns_arrays=True, is_lazy=True)
        with naming_the_ceiling(settings):
            return lazy_dataset(command, settings, train, query)
