"""The estimators' parameters: what each means, and the option of a job that it stands for."""

import inspect
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from tileknn.errors import InputError
from tileknn.jobs.settings.spelling import for_estimator, spelling
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.storage.readers.formats.in_memory import is_instance

Estimator = TypeVar("Estimator", bound=type)

PRECOMPUTED = "precomputed"
_ALIASES = [alias for metric in METRICS.values() for alias in metric.aliases]
_PARAMETERS = {
    "n_neighbors": "The number of neighbors.",
    "radius": "The distance up to which a training row is a neighbor. It may be infinite.",
    "mode": 'What the graph holds for each neighbor: its "distance", or a 1 for "connectivity".',
    "weights": 'What a neighbor\'s vote weighs: "uniform", "distance" (1/d) or "softmax" (exp(-d/T)).',
    "temperature": "The T of softmax weights.",
    "ties": 'A tied vote goes to the "lowest" label, so that `predict` is the argmax of `predict_proba` as '
    'in scikit-learn, or to the class with the "nearest" neighbor.',
    "outlier_label": "The class of a query without neighbors: a label, a list of one for each output, or "
    '"most_frequent". With None, such a query is an error.',
    "metric": f"One of {', '.join(METRICS)}, or one of the aliases {', '.join(_ALIASES)}. As in "
    "scikit-learn, haversine takes radians and gives them, and under cosine a row of zeros is at distance 1 "
    'from every row. Under "precomputed", each row of `X` holds its distances to the training rows.',
    "p": "Minkowski's power, at least 1.",
    "metric_params": "A dict that may hold `p`, which then overrides the parameter.",
    "n_jobs": "The number of threads. None and negative numbers mean all cores.",
    "memory": 'The ceiling on the memory of a search, such as "2GB". It does not count arrays in memory.',
    "cluster": 'Where searches run: a Dask client, "local", a scheduler\'s address or a scheduler file. '
    "Clones share a client, and a pickle has its scheduler's address. None means this process's threads.",
    "algorithm": "Has no effect, since the fastest exact method is chosen for each search.",
    "leaf_size": "Has no effect.",
}
_ATTRIBUTES = {
    "n_samples_fit_": "The number of training rows.",
    "n_features_in_": "The number of features.",
    "feature_names_in_": "Their names, if the training rows were a frame with columns named by text.",
    "effective_metric_": "The metric, with minkowski replaced by the name of its case for p = 1, 2 or inf.",
    "effective_metric_params_": "The parameters of that metric.",
}
_RENAMED = {"k": "n_neighbors", "workers": "n_jobs", "client": "cluster"}


def documented(**attributes: str) -> Any:
    """Have an estimator's docstring list its parameters, and these fitted attributes beside those of all."""

    def document(estimator: Estimator) -> Estimator:
        taken = inspect.signature(estimator).parameters
        parameters = {name: _PARAMETERS[name] for name in sorted(taken, key=list(_PARAMETERS).index)}
        sections = _section("Parameters", parameters), _section("Fitted attributes", attributes | _ATTRIBUTES)
        estimator.__doc__ = "\n\n".join([inspect.getdoc(estimator) or "", *sections])
        return estimator

    return document


def _section(heading: str, entries: Mapping[str, str]) -> str:
    lines = (
        textwrap.fill(f"- `{name}`: {text}", 96, subsequent_indent="  ", break_on_hyphens=False)
        for name, text in entries.items()
    )
    return "\n".join([f"{heading}:", "", *lines])


def is_client(cluster: Any) -> bool:
    return is_instance(cluster, "distributed", "Client")


def search_options(estimator: Any) -> dict[str, Any]:
    """The options of `search` that the parameters of every estimator stand for."""
    extra = {name: value for name, value in (estimator.metric_params or {}).items() if value is not None}
    p, n_jobs = extra.pop("p", estimator.p), estimator.n_jobs
    if extra:
        raise InputError(f"metric_params takes only p, not {', '.join(extra)}.")
    if (is_precomputed := estimator.metric == PRECOMPUTED) and (estimator.cluster or estimator.memory):
        raise InputError('metric="precomputed" runs no search, so it takes neither cluster nor memory.')
    return {
        "metric": None if is_precomputed else estimator.metric,
        "p": p if estimator.metric in ("minkowski", *METRICS["minkowski"].aliases) else None,
        "workers": n_jobs if n_jobs and n_jobs > 0 else None,
        "memory": estimator.memory,
        "client" if is_client(estimator.cluster) else "cluster": estimator.cluster,
    }


def as_parameters(options: Iterable[str]) -> AbstractContextManager[None]:
    """Have errors name these options as scikit-learn does, and advise no other."""
    return spelling(partial(for_estimator, {name: _RENAMED.get(name, name) for name in options}))
