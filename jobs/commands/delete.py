"""`delete` removes a dataset's rows by their ids."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.cluster import machine
from tileknn.jobs.cluster.resources import check_writer, stream_memory
from tileknn.jobs.commands.versions import (
    after_deletion,
    dataset_to_change,
    describe_dataset,
    following,
    refuse_shared_ids,
    row_marks,
)
from tileknn.jobs.exit_codes import explaining_os_errors
from tileknn.jobs.result import Result
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import Summary, summary_of
from tileknn.storage.location import Location
from tileknn.storage.readers.open_source import listed_ids
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array, Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store, open_held_store, open_store
from tileknn.storage.store.ids import ids_to_hold, match_ids
from tileknn.storage.store.manifest import DatasetManifest, Origin, digest_of
from tileknn.storage.wording import counted
from tileknn.storage.workspace.folder import DiskFolder
from tileknn.storage.workspace.output import Output


def delete_rows(settings: Settings, given: Any, ids: Any) -> Result:
    """Delete the rows of these ids. A dry run only counts them."""
    started, memory = time.perf_counter(), stream_memory(settings)
    check_writer(settings, 0)
    with explaining_os_errors(), ExitStack() as stack:
        store = dataset_to_change(_location_of(given), "deleted", needs_ids=True)
        location = store.location
        assert location is not None
        if not settings.dry_run:
            claim = stack.enter_context(Output.at(location, is_store=True).claim())
            stack.callback(claim.clear)
            folder, store = claim.begin(uuid.uuid4().hex), open_held_store(location)
        dataset = Dataset.from_store(store, str(location))
        listed = listed_ids(
            ids, dataset.layout.roles["id"], Request(memory=memory // 2, encoding=settings.encoding)
        )
        gone = None if settings.dry_run else row_marks(dataset, folder)
        batches = _rebatched(listed, ids_to_hold(dataset, memory // 2))
        matches = match_ids(dataset, batches, len(dataset), gone)
        refuse_shared_ids(matches.shared, dataset.name)
        if gone is not None and matches.found:
            claim.commit.extend_with(_next_version(store, dataset, gone, folder / "dataset"), gone)
        store = open_store(location)
    summary = Summary(status="planned" if settings.dry_run else "ok", command="delete")
    summary |= summary_of(describe_dataset(Dataset.from_store(store, "")))
    if matches.unknown:  # They are not named, since after a repeat they would stand in the job's log.
        summary["warnings"] = [f"{location} has no row for {counted(matches.unknown, 'id')} of those given."]
    summary |= {
        "deleted": matches.found,
        "unknown_ids": matches.unknown,
        "output": str(location),
        "seconds": time.perf_counter() - started,
        "peak_memory": machine.peak_memory(),
    }
    if not matches.found:
        summary["already_done"] = True
    return Result(summary, store)


def _location_of(given: Any) -> Location:
    if isinstance(given, str | os.PathLike):
        return Location.of(given)
    if isinstance(given, Result) and given.store is not None and given.store.location is not None:
        return given.store.location
    raise InputError("Rows can be deleted only from a stored dataset. Give the .zarr that import wrote.")


def _rebatched(batches: Iterable[Array], size: int) -> Iterator[Array]:
    """Regroup the ids into the largest batches that fit, since each takes a pass over the dataset's ids."""
    held, count = list[Array](), 0
    for batch in batches:
        while len(batch):
            some, batch = batch[: size - count], batch[size - count :]
            held.append(some if some.dtype == np.int64 else some.astype(object))
            if (count := count + len(some)) == size:
                yield np.concatenate(held)
                held, count = [], 0
    if held:
        yield np.concatenate(held)


def _next_version(store: Store, dataset: Dataset, gone: Rows, folder: DiskFolder) -> Location:
    """Build the dataset without those rows. It shares the chunks that stay, as an append does."""
    before, dataset = store.manifest, after_deletion(dataset, gone)
    assert isinstance(before, DatasetManifest)
    arrays = {
        name: folder.continued(name, rows) if rows is store.arrays.get(name) else rows
        for name, rows in dataset.arrays().items()
    }
    run = digest_of(["delete", before.version_id])
    origin = Origin(settings=before.settings, inputs=before.inputs, run=run)
    manifest = following(dataset.manifest(origin, describe_dataset(dataset)), before)
    folder.make_store(manifest, arrays)
    return folder.location
