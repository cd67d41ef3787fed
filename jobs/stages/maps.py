"""A cube's result becomes a map: it gets the coordinates, and a stage gives its arrays their axes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial as bind

from tileknn.errors import InputError
from tileknn.jobs.plan.disk_use import PlannedResult
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.storage.location import Location
from tileknn.storage.map import Map
from tileknn.storage.rows import Array, ComputedRows, Rows, are_written
from tileknn.storage.store.chunks import CHUNK_BYTES
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.manifest import MapCoordinate, MapRecord
from tileknn.storage.store.map_chunks import CLASS_CODES, MapChunks, strip_shape
from tileknn.storage.store.maps import axes_of, class_codes, described, prediction_attributes
from tileknn.storage.store.result_columns import COLUMNS
from tileknn.storage.workspace.folder import DiskFolder, Folder

# Besides its arrays, a result has these dimensions, columns and attributes.
_RESERVED = ("id", "rank", "class", "classes", "pair", "offsets", "row_edge", "neighbor", "summary", "store")
_STRIP_BYTES = 2**25  # Of memory for all the arrays of one strip.
_STRIPS_A_TASK = 8
_Copy = tuple[Rows, MapChunks]


def check_axes(pixels_of: Map, arrays: Collection[str]) -> None:
    """Refuse a map with an axis whose name the result needs for something else."""
    taken = {*_RESERVED, *arrays, *(COLUMNS[name].heading for name in arrays if name in COLUMNS)}
    if name := next((axis for axis in pixels_of.axes if axis in taken), None):
        raise InputError(
            f"The result has a {name!r} of its own, so no axis can have that name. Rename the axis."
        )


def store_coordinates(
    pixels_of: Map, folder: Folder, taken: Collection[str], memory: int
) -> tuple[MapRecord, dict[str, Rows]]:
    """Copy the map's coordinates into the folder. One whose name is taken gets `kept_` before it."""
    records, arrays, taken = {}, {}, {*taken, *_RESERVED, *COLUMNS} - pixels_of.axes.keys()
    for name, (dimensions, values, attributes) in pixels_of.coordinates.items():
        while name in taken or name in arrays:
            name = f"kept_{name}"
        appender = folder.appender(name, (), values.dtype)
        for batch in values.batches(max(memory, values.least_memory)):
            appender.add(batch)
        arrays[name] = appender.finish()
        records[name] = MapCoordinate(dimensions=list(dimensions), attributes=attributes)
    axes = pixels_of.axes
    record = MapRecord(
        dimensions=list(axes), shape=list(axes.values()), coordinates=records, attributes=pixels_of.attributes
    )
    return record, arrays


def map_stage(pixels_of: Map, result: PlannedResult, store_of: Callable[[Run], Store]) -> Stage[Location]:
    """The stage that copies a result's rows into strips of its map. Its outcome is that store's place."""
    row_bytes = result.builder.stored_row_bytes
    pixels = max(1, _STRIP_BYTES // row_bytes)
    task_bytes = 3 * pixels * row_bytes + 4 * CHUNK_BYTES

    def lay_out(run: Run, folder: Folder) -> Location:
        store, target = ResultStore.of(store_of(run)), folder / "map"
        assert isinstance(target, DiskFolder)
        copies = dict(_copies(store, target, pixels))
        strips = range(0, max(one.whole_chunks for _, one in copies.values()), _STRIPS_A_TASK)
        run.engine.run((bind(_copy_strips, list(copies.values()), first) for first in strips), task_bytes)
        target.make_store(
            store.manifest, {**store.arrays, **{name: one for name, (_, one) in copies.items()}}
        )
        return target.location

    def needs() -> Needs:
        return Needs(-(-result.rows // (pixels * _STRIPS_A_TASK)), result.stored_bytes)

    does = f"Give the arrays the axes {', '.join(pixels_of.axes)}"
    return Stage("map", does, lay_out, needs, task_bytes=task_bytes)


def _copies(store: ResultStore, target: DiskFolder, pixels: int) -> Iterator[tuple[str, _Copy]]:
    """Each array that gets axes of the map, with the array to be made of it in strips of so many pixels."""
    record = store.manifest.map
    for name, rows in store.arrays.items():
        if record is None or (axes := axes_of(record, name, len(rows.shape))) is None:
            continue
        dimensions, attributes = described(record, name, len(rows.shape))
        if name == "prediction" and "classes" in store.arrays:
            attributes |= prediction_attributes(classes := store.whole("classes"))
            if CLASS_CODES in attributes:
                read = bind(_read_codes, rows, store.arrays["status"], classes)
                rows = ComputedRows(rows.shape, read(0, 0).dtype, read)
        shape, more = tuple(axes.values()), {"dimensions": dimensions, "attributes": attributes}
        place, strip = (target / name).location, strip_shape(shape, pixels)
        yield (
            name,
            (
                rows,
                MapChunks.of(place, shape, strip, rows.shape[1:], rows.dtype, will_be_synced=True, **more),
            ),
        )


def _read_codes(labels: Rows, statuses: Rows, classes: Array, start: int, stop: int) -> Array:
    own = statuses.read(start, stop) if labels.dtype == bool else None
    return class_codes(labels.read(start, stop), own, classes)


def _copy_strips(copies: Sequence[_Copy], first: int) -> None:
    for source, target in copies:
        for strip in range(first, min(first + _STRIPS_A_TASK, target.whole_chunks)):
            start = strip * target.chunk_rows
            if not are_written([target], start, start + target.chunk_rows):
                target.write(start, source.read(*target.pixels(start)))
