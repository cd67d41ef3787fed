"""Gather the panels that a result can fill, and lay them out as one page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tileknn.jobs.report import classes, duplicates, grid, overview, plots, wording
from tileknn.jobs.report.examples import NEIGHBORS_SHOWN, examples, outcome_role
from tileknn.jobs.report.sample import NamedArrays, select_rows
from tileknn.jobs.report.scatter import scatter
from tileknn.jobs.settings.spelling import on_command_line, respelled
from tileknn.pipeline.predict.drift import NOTABLE_SHIFT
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
    result = first_of_each(result, NEIGHBORS_SHOWN)
    manifest, summary, found = result.manifest, result.manifest.summary, select_rows(result)
    train = datasets.get("train")
    query = datasets.get("query", train)
    by_class = "classes" in result.arrays
    panels: dict[str, Any] = {}
    if result.kind == "cv":
        panels["grid"] = {"plot": grid.grid_plot(summary), "ranked": grid.ranked(summary)}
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
        headlines=overview.headlines(result, found),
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
        title=overview.title(result),
        inputs=overview.input_names(result),
        settings=overview.listed_settings(result) | overview.listed_features(result),
        **own,
    )


def _class_panels(result: ResultStore, sample: NamedArrays) -> dict[str, Any]:
    panels: dict[str, Any] = {"confidence": plots.confidence_plot(sample)}
    if (scores := result.manifest.summary.get("scores")) is None:
        return panels | {"predicted": classes.predicted_classes(result)}
    per_class = scores["per_class"]
    panels |= {"confusion": classes.confusion(result), "classes": classes.listed_classes(per_class)}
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
        "score": wording.score,
        "spread": grid.spread,
    }
    environment.globals |= {
        "CLASSES_SHOWN": classes.CLASSES_SHOWN,
        "NOTABLE_SHIFT": NOTABLE_SHIFT,
        "SCORE_NAMES": wording.SCORE_NAMES,
        "VERSION": __version__,
    }
    return environment


def _legible(value: Any) -> Any:
    """Makes text legible. It is applied to all that a template prints, so that none is overlooked."""
    return wording.legible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
