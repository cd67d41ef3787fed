"""Whether release 0.1.0 read a job's inputs as they are read now. If not, its output is another answer."""

from dataclasses import replace
from itertools import filterfalse

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.findings.label_checks import are_amounts
from tileknn.jobs.inputs.input import EVERY_ROW, Input
from tileknn.jobs.inputs.job import Job
from tileknn.storage.readers.files.listing import Listing, is_table
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.values.numerals import MISSING_LABELS
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.labels import Vocabulary, clean_label, label_text, plain_integers
from tileknn.storage.store.manifest import DatasetManifest, Manifest, ResultManifest


def were_read_alike(job: Job, manifest: Manifest, *, keeps_types: bool) -> bool:
    """`keeps_types`: the output tells the id 7 from the id "7", as a CSV file does not."""
    truth_values: set[str] = set()
    try:
        for one in job.inputs:
            if not one.stored and not _are_columns_in_order(one):
                return False
            found = _read_roles(one, keeps_types)
            if found is None or len(found) != _rows_then(one, manifest, job, len(found)):
                return False
            if one.part != "query" and are_amounts(found):
                return False
            names = () if found.classes is None else map(label_text, found.classes.tolist())
            truth_values.update(name for name in names if name.lower() in ("true", "false"))
    except InputError:
        return False
    return len(truth_values) == len(set(map(str.lower, truth_values)))


def _are_columns_in_order(one: Input) -> bool:
    """Arrays were matched by position."""
    if one.layout.dimensions is None and len(one.listing.parts) == 1:
        return True
    wanted = dict.fromkeys(one.layout.feature_names or ())
    alone = replace(one.request, like=None, roles={}, optional=frozenset(), drop=())
    for part in filterfalse(is_table, one.listing.parts):
        layout = open_source(Listing([part], {}), alone).layout
        if layout.dimensions not in (None, one.layout.dimensions or layout.dimensions):
            return False
        if wanted and [name for name in layout.feature_names or wanted if name in wanted] != list(wanted):
            return False
    return True


def _read_roles(one: Input, keeps_types: bool) -> Dataset | None:
    """The number of rows and the classes, as a dataset of no columns. None if a label or the ids differ."""
    layout = one.layout
    if one.stored:
        return one.stored.dataset
    may_differ = layout.text_rule != "as_typed"
    has_whole_ids = may_differ and keeps_types and layout.untyped_ids and "id" in layout.roles
    vocabulary, rows = Vocabulary(), 0
    if "label" in layout.roles or has_whole_ids or one.source.rows is None:
        as_typed = open_source(one.listing, replace(one.request, na_is_text=True, skip_bad_rows=True))
        for batch in as_typed.batches():
            rows += batch.rows
            if "label" in batch.columns:
                vocabulary.encode(batch.columns["label"])
            has_whole_ids = has_whole_ids and plain_integers(batch.columns["id"].tolist()) is not None
    classes = vocabulary.classes(untyped=layout.untyped)
    names = list(map(label_text, classes.tolist())) if may_differ else []
    has_markers = layout.untyped and layout.text_rule == "clean" and not MISSING_LABELS.isdisjoint(names)
    if has_whole_ids or has_markers or names != list(map(clean_label, names)):
        return None
    no_columns = MemoryRows(np.empty((one.source.rows or rows, 0)))
    return Dataset(one.source.name, layout, no_columns, stored_classes=MemoryRows(classes))


def _rows_then(one: Input, manifest: Manifest, job: Job, unknown: int) -> int:
    """The input's rows by the manifest. A stray quote used to swallow some."""
    if isinstance(manifest, DatasetManifest) and not job.settings.append:
        return manifest.rows
    if isinstance(manifest, ResultManifest) and one.part == "train":
        return manifest.training_rows
    is_whole_query = one.part == "query" and job.settings.rows == EVERY_ROW
    return manifest.summary["rows"] if is_whole_query else unknown
