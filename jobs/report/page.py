"""Gather the panels that a result can fill, and lay them out as one page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tileknn.jobs.report import classes, duplicates, outliers, plots, wording
from tileknn.jobs.report.curves import curves
from tileknn.jobs.report.examples import NEIGHBORS_SHOWN, examples, outcome_role
from tileknn.jobs.report.sample import NamedArrays, select_rows
from tileknn.jobs.report.scatter import scatter
from tileknn.jobs.settings.options import MODEL, OPTIONS, VALIDATION
from tileknn.jobs.settings.spelling import on_command_line, respelled
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.pipeline.predict.drift import NOTABLE_SHIFT
from tileknn.pipeline.predict.scores import LOWER_IS_BETTER
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import first_of_each
from tileknn.storage.wording import counted
from tileknn.version import __version__


def render_page(result: ResultStore, datasets: Mapping[str, Dataset]) -> str:
    """The HTML page about a result. `datasets` holds "train" and, if the job had one, "query". If it is
    empty, the page does without the panels that show features."""
    if result.kind == "dedup":
        return _render(result, "dedup.html", **duplicates.panels(result, datasets.get("train")))
    train = datasets.get("train")
    query = datasets.get("query", train)
    if result.kind == "outliers":
        return _render(result, "outliers.html", **outliers.panels(result, train, query))
    result = first_of_each(result, NEIGHBORS_SHOWN)
    manifest, summary, found = result.manifest, result.manifest.summary, select_rows(result)
    by_class = "classes" in result.arrays
    panels: dict[str, Any] = {}
    if result.kind == "cv":
        panels["grid"] = plots.grid_plot(summary)
    if found.searched:
        panels |= _class_panels(result, found.sample) if by_class else _number_panels(found.sample)
        typical = manifest.typical_distances
        panels["distances"] = plots.distance_plot(found.sample, typical, wide=not by_class)
        panels["examples"] = examples(result, train, query, found.notable_positions)
        if query is not None:
            panels["scatter"] = scatter(result, query, found.sample)
    return _render(
        result,
        "page.html",
        k=result.arrays["distances"].shape[1],
        width=None if train is None else train.layout.width,
        by_class=outcome_role(result, train) == "label",
        selected=found,
        panels=panels,
    )


def _render(result: ResultStore, template: str, **own: Any) -> str:
    manifest = replace(result.manifest, summary=respelled(result.manifest.summary, on_command_line))
    result = replace(result, manifest=manifest)
    page = _environment(manifest.class_names).get_template(template)
    return page.render(
        kind=result.kind,
        manifest=manifest,
        summary=manifest.summary,
        title=_title(result),
        inputs=_input_names(result),
        settings=_listed_settings(result) | _listed_features(result),
        **own,
    )


def _class_panels(result: ResultStore, sample: NamedArrays) -> dict[str, Any]:
    panels: dict[str, Any] = {"confidence": plots.confidence_plot(sample)}
    if (scores := result.manifest.summary.get("scores")) is None:
        return panels | {"predicted": classes.predicted_classes(result)}
    per_class = scores["per_class"]
    panels |= {"confusion": classes.confusion(result), "classes": classes.listed_classes(per_class)}
    if (drawn := curves(result, sample)) is not None:
        panels["curves"] = drawn
    if len(per_class) > classes.CLASSES_SHOWN:
        panels["f1"] = plots.f1_plot([one["f1"] for one in per_class.values()])
    return panels


def _number_panels(sample: NamedArrays) -> dict[str, Any]:
    if "prediction" not in sample:
        return {}
    predictions = sample["prediction"]
    answered = ~np.isnan(predictions)
    if "truth" in sample and (judged := answered & ~np.isnan(sample["truth"])).any():
        return {"regression": plots.regression_plot(sample["truth"][judged], predictions[judged])}
    return {"predictions": plots.prediction_plot(predictions[answered])} if answered.any() else {}


def _title(result: ResultStore) -> str:
    if result.kind == "predict":
        return "Classification" if "classes" in result.arrays else "Regression"
    titles = {"cv": "Cross-validation", "dedup": "Duplicates", "outliers": "Outliers"}
    return titles.get(result.kind, "Neighbor search")


def _input_names(result: ResultStore) -> dict[str, str]:
    """The inputs' file names. A page gets sent on, so folders, hosts and signed parameters are left out."""
    names = {}
    for part, described in result.manifest.inputs.items():
        if paths := described.paths:
            first = urlsplit(paths[0]).path if "://" in paths[0] else paths[0]
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            names[part] = PurePosixPath(first).name + more
    return names


def _listed_settings(result: ResultStore) -> dict[str, str]:
    """The settings that shaped the answer, without those that had no part in it."""
    settings = result.manifest.settings
    idle = {
        "p": not any(
            metric.takes_p and name in np.ravel(settings["metric"]) for name, metric in METRICS.items()
        ),
        "temperature": "softmax" not in settings.get("weights", ()),
        "ties": "classes" not in result.arrays,
        "class_weight": "classes" not in result.arrays,
        "folds": settings.get("holdout") is not None,
        "proba": True,
        "column_weights": settings.get("column_weights") != "auto",  # Given ones have their own table.
        "include_self": not settings.get("include_self"),
        "packed_bits": not settings.get("packed_bits"),
    }
    return {
        name.replace("_", "-"): ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for name, value in settings.items()
        if name in OPTIONS and OPTIONS[name].group in (MODEL, VALIDATION)
        if value is not None and not idle.get(name)
    }


def _listed_features(result: ResultStore) -> dict[str, str]:
    """Says which columns were categories, keys or left out, and how gaps were filled."""
    if not isinstance(features := result.manifest.summary.get("features"), dict):
        return {}
    listed = {"categories": ", ".join(features["categories"]), "keys": ", ".join(features.get("keys", []))}
    listed["left out"] = ", ".join(f"{name} ({reason})" for name, reason in features["left_out"].items())
    if (impute := result.manifest.settings["impute"]) != "none":
        listed["impute"] = impute
    return {name: value for name, value in listed.items() if value}


def _environment(class_names: Sequence[str] | None) -> Environment:
    environment = Environment(
        loader=PackageLoader("tileknn.jobs.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_legible,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "class_name": partial(wording.class_name, class_names=class_names),
        "counted": counted,
        "grouped": "{:,}".format,
        "legible": wording.legible,
        "number": wording.number,
        "percent": wording.percent,
        "quantile": np.quantile,
        "scaling": wording.scaling,
        "score": wording.score,
        "spread": wording.spread,
    }
    environment.globals |= {
        "CLASSES_SHOWN": classes.CLASSES_SHOWN,
        "LOWER_IS_BETTER": LOWER_IS_BETTER,
        "NOTABLE_SHIFT": NOTABLE_SHIFT,
        "SCORE_NAMES": wording.SCORE_NAMES,
        "SCORE_NOTES": wording.SCORE_NOTES,
        "VERSION": __version__,
    }
    return environment


def _legible(value: Any) -> Any:
    """Makes text legible. It is applied to all that a template prints, so that none is overlooked."""
    return wording.legible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
