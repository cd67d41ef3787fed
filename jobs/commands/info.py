"""`info`: what a dataset, model, result or source holds."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tileknn.errors import InputError, RefusedError
from tileknn.jobs.cluster.resources import naming_the_ceiling, stream_memory
from tileknn.jobs.findings.features import describe_schema
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.inputs.requests import training_request
from tileknn.jobs.inputs.rules import Usage, check_given, check_resolved
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import Info, InputInfo
from tileknn.storage.location import Location
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.files.paths import is_stored
from tileknn.storage.readers.source import Request
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.sparse_rows import SparseRows
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.group import Store, open_store
from tileknn.storage.store.manifest import DatasetManifest, Manifest
from tileknn.storage.store.maps import map_shape
from tileknn.storage.store.parts import holds_parts, not_as_written, refuse_incomplete
from tileknn.storage.workspace.output import Output


def info(path: str, options: Mapping[str, Any], *, verify: bool) -> Info:
    location, settings = Location.of(path), Settings.parse("info", options)
    check_given(Usage("info", settings))
    summary = Info(status="ok", command="info", path=str(location), warnings=[])
    if is_stored(location):
        return summary | _of_store(open_store(location), settings, verify=verify)
    with suppress(RefusedError):  # Access may end at the file itself.
        is_parts = not location.is_web and location.is_folder()
        output = Output.at(location, is_store=False, is_parts=is_parts)
        if is_parts:
            refuse_incomplete(location)
        elif not location.exists() and output.workspace.exists():
            raise InputError(
                f"{location} is unfinished. If no run is writing it, the same command resumes it."
            )
        if (manifest := output.manifest()) is not None:  # Finding it has checked the whole file.
            return summary | _of_manifest(manifest, settings)
        if verify and is_parts and holds_parts(location):
            raise not_as_written(location, "a part was altered or added")
    with naming_the_ceiling(settings):
        return summary | _of_source(path, settings, verify=verify)


def _of_manifest(manifest: Manifest, settings: Settings) -> Info:
    check_resolved(Usage("info", settings, manifest=manifest))
    facts = Info(rows=manifest.summary["rows"], kind=manifest.kind, format_version=manifest.format_version)
    if isinstance(manifest, DatasetManifest):
        facts |= Info(feature_names=manifest.feature_names, roles=manifest.roles, skipped=manifest.skipped)
        facts |= Info(deleted_rows=manifest.deleted) if manifest.deleted else Info()
    facts |= Info(image_shape=manifest.image_shape, class_names=manifest.class_names)
    if manifest.map is not None:
        facts["axes"] = dict(zip(manifest.map["dimensions"], manifest.map["shape"], strict=True))
    facts["inputs"] = {
        part: InputInfo(paths=one.paths, fingerprint=one.fingerprint) for part, one in manifest.inputs.items()
    }
    if "gates" in manifest.summary:
        facts |= Info(gates=manifest.summary["gates"], accepted=manifest.summary.get("accepted", False))
    return facts | Info(settings=manifest.settings, summary=manifest.summary)


def _of_store(store: Store, settings: Settings, *, verify: bool) -> Info:
    facts = _of_manifest(store.manifest, settings)
    if isinstance(store.manifest, DatasetManifest):  # As the outputs that it makes will name it.
        facts["fingerprint"] = Snapshot(Listing([store], {})).digest()
        facts["schema"] = describe_schema(Input(store, Request(), "source"), Settings())
    if (features := store.features) is not None:
        facts |= {"features": features.shape[1], "dtype": features.dtype.name}
    if isinstance(features, SparseRows):
        facts["nonzeros"] = features.values.shape[0]
    if "classes" in store.arrays:
        facts["classes"] = sorted(store.whole("classes").tolist())
    facts["arrays"] = {
        name: {
            "shape": map_shape(store.manifest.map, name, rows.shape),
            "dtype": "text" if rows.dtype == TEXT else rows.dtype.name,
            "chunk_rows": rows.chunk_rows,
        }
        for name, rows in store.arrays.items()
    }
    return facts | (Info(verified_chunks=store.verify()) if verify else Info())


def _of_source(path: str, settings: Settings, *, verify: bool) -> Info:
    request = training_request(settings, stream_memory(settings), "search" if verify else "describe")
    opened = Input(path, request, "source")
    check_resolved(Usage("info", settings, inputs=[opened]))
    source, layout = opened.source, opened.layout
    facts: Info = {"kind": "source", "features": layout.width, "dtype": layout.dtype.name}
    if source.map is not None:
        facts["axes"] = source.map.axes
    if layout.row_nonzeros is not None:
        facts["nonzeros_per_row"] = layout.row_nonzeros
    facts |= {
        "feature_names": layout.feature_names,
        "categories": [layout.name(at) for at in layout.categories],
        "image_shape": layout.image_shape,
        "roles": dict(layout.roles),
        "schema": describe_schema(opened, settings),
    }
    if verify:
        rows = sum(len(batch.features) for batch in source.batches() if batch.features is not None)
        return facts | Info(rows=rows, verified=True)
    if source.rows is None:
        return facts | Info(estimated_rows=source.estimate_rows())
    return facts | Info(rows=source.rows)
