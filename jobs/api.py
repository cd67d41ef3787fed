"""The jobs as Python functions. Each takes its command's options as keywords, with underscores.

A source is a path, URL or glob, a list of those, a NumPy, Zarr or Dask array, a pandas frame, or what
`import_data` or `fit` returned. `label`, `target`, `id`, `group`, `truth` and `query_id` may also be
the values themselves. Without `output=`, nothing is left on disk.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tileknn.errors import InputError
from tileknn.jobs.fitting import FitJob
from tileknn.jobs.importing import ImportJob
from tileknn.jobs.outputs import checked_output
from tileknn.jobs.querying import QueryJob
from tileknn.jobs.resources import naming_the_ceiling
from tileknn.jobs.result import Result
from tileknn.jobs.runner import carry_out
from tileknn.jobs.settings import GRID, Settings
from tileknn.jobs.validating import ValidationJob
from tileknn.storage.location import Location


def import_data(source: Any, *more_sources: Any, **options: Any) -> Result:
    """Stream sources into a chunked, checksummed dataset; with `append=True`, onto the end of one."""
    return perform("import", [source, *more_sources] if more_sources else source, None, options)


def search(train: Any, query: Any = None, **options: Any) -> Result:
    """The k nearest training rows of each query, as `indices` and `distances` (queries × k).

    Without `query`, each training row is searched for among the others.

    >>> search([[0.0], [4.0], [5.0]], [[3.0]], k=2).indices.tolist()
    [[1, 2]]
    """
    return perform("search", train, query, options)


def predict(train: Any, query: Any, **options: Any) -> Result:
    """Classify (`label=`) or regress (`target=`): `prediction`, `confidence`, `status` and the neighbors.

    Where the truth is known, `summary["scores"]` holds the scores.

    >>> predict([[0], [4], [5]], [[3]], label=["a", "b", "b"], k=3).prediction.tolist()
    ['b']
    """
    return perform("predict", train, query, options)


def cross_validate(train: Any, **options: Any) -> Result:
    """Score a grid; `k`, `metric`, `weights` and `scale` take lists.

    `summary["results"]` has every setting and `summary["best"]` the best. The arrays are the best
    setting's out-of-fold predictions, with each row's `fold`.
    """
    return perform("cv", train, None, options)


def fit(train: Any, **options: Any) -> Result:
    """Keep rows, settings and fitted transforms as a model, which stands wherever `train` does."""
    return perform("fit", train, None, options)


def perform(command: str, train: Any, query: Any, options: Mapping[str, Any], **how: bool) -> Result:
    """Any of the above by its command's name. `how` goes to `carry_out`."""
    settings = Settings.parse(command, options)
    with naming_the_ceiling(settings):
        return _dispatch(command, settings, train, query, how)


def _dispatch(command: str, settings: Settings, train: Any, query: Any, how: dict[str, bool]) -> Result:
    if command == "import":
        return carry_out(
            ImportJob(settings, train),
            **how | {"replace_own": settings.append or how.get("replace_own", False)},
        )
    if command == "fit":
        return carry_out(FitJob(settings, train), **how)
    if command == "cv":
        return _validate(settings, train, how)
    if command == "predict" and query is None:
        raise InputError("predict needs a QUERY. To score the training rows themselves, use cv.")
    return carry_out(QueryJob(command, settings, train, query), **how)


def _validate(settings: Settings, train: Any, how: Mapping[str, bool]) -> Result:
    job = ValidationJob(settings, train)
    (source,) = job.inputs
    model = checked_output(
        settings.save_model, "fit", [*source.locations, *map(Location.of, filter(None, [settings.output]))]
    )
    if model is None or settings.dry_run:
        return carry_out(job, **how)
    # Refused now rather than after the search, unless it may be this very run's own model.
    earlier = model.manifest() or {}
    if earlier.get("inputs", {}).get("train", {}).get("fingerprint") != source.files_fingerprint:
        model.finished("", overwrite=settings.overwrite)
    result = carry_out(job, **how)
    best: dict[str, Any] = {name: (result.summary["best"][name],) for name in GRID}
    fitting = replace(
        settings,
        **best,
        output=settings.save_model,
        report=None,
        proba=False,
        given=settings.given - {"p", "temperature"},
    )
    result.summary["model"] = carry_out(FitJob(fitting, train), **how).summary["output"]
    return result
