"""Put a finished file or store in its place. Whenever this stops, the place holds a whole version.

A file, and on Linux a new or overwritten store, moves in one step. Any other store is changed in place,
which needs no more than that writing one file is atomic:

1. New chunks go where the old version does not look: after its last row, or under the spare chunk names.
2. The root `zarr.json` is replaced. That is the commit, and its manifest lists the arrays as `unsettled`.
3. Settling brings the chunks under their usual names and removes the rest. It needs only the store itself,
   so whichever run next holds the output can finish it. It also erases the rows that the new version has
   deleted, by replacing their chunks. That changes no row which the new version shows.

A folder of Parquet parts moves in one step too where it can. Otherwise a file that no reader accepts stands
in it while it changes, and says where the new parts wait, so that the next run can finish.

A run may be frozen just after it has confirmed its lease, and wake when another has taken over. So nothing is
written to the place directly. It is copied or moved there from the workspace, where the other run removes it.
"""

import ctypes
import errno
import functools
import itertools
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from tileknn.errors import InputError, TileknnError
from tileknn.storage.location import PARTIAL_SUFFIX, Location
from tileknn.storage.location.systems import copy_mode, sync
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.rows import Rows
from tileknn.storage.store.chunks import ChunkedRows
from tileknn.storage.store.deletion import REWRITTEN, Erasure, erasures
from tileknn.storage.store.manifest import Manifest
from tileknn.storage.store.metadata import (
    METADATA,
    array_document,
    is_our_file,
    read_manifest,
    read_version,
    root_document,
)
from tileknn.storage.store.parts import PART_NAME, PARTS_RECORD, UNFINISHED, is_file_of_parts
from tileknn.storage.workspace.lock import Lock

Item = TypeVar("Item")
_Pair = tuple[Location, Location]  # A file, and where it is copied to.

# In the workspace: a commit's own folder, and its note of the arrays that it may leave untidy.
_TRANSIT, _INTENT = re.compile(r"transit-[0-9a-f]{32}"), re.compile(r"intent-[0-9a-f]{32}")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NO_JSON = (json.JSONDecodeError, UnicodeError)  # A server's refusal is a `ValueError` too.
_REQUESTS_AT_ONCE = 8
_FILES_A_CONFIRMATION = 256
_CHUNKS_ERASED_AT_ONCE = 3


def has_unfinished_commit(workspace: Location) -> bool:
    return any(map(_INTENT.fullmatch, workspace.names()))


class Commit:
    """One change to the file or store at `place`, by the run that holds its `workspace`."""

    def __init__(self, place: Location, workspace: Location, lock: Lock) -> None:
        self._place, self._workspace, self._lock = place, workspace, lock
        name = uuid.uuid4().hex
        self._transit, self._intent = workspace / f"transit-{name}", workspace / f"intent-{name}"

    @contextmanager
    def transit(self) -> Iterator[Location]:
        """A folder for what is on its way in or out, which no other run ever uses."""
        self._transit.make_folder()
        try:
            self._lock.confirm()
            yield self._transit
        finally:
            with suppress(OSError, TileknnError):  # Or else the next run removes it.
                self._transit.remove()

    def move_file(self, built: Location, place: Location) -> None:
        """Put a file from the transit folder in its place."""
        self._lock.confirm()
        if not place.is_local:
            built.copy_to(place)
            return
        _sync([built])
        if place.exists():
            copy_mode(place.url, built.url)
        built.move_to(place)
        _sync([place.parent])

    def replace_with(self, built: Location) -> None:
        with self.transit():
            manifest = read_manifest(self._place) if self._place.is_local else None
            is_ours = functools.partial(is_our_file, arrays=manifest.arrays if manifest else ())
            if not (self._place.is_local and self._move(built, is_ours)):
                self._in_place(built, {})

    def replace_parts(self, parts: Mapping[str, Location], record: Mapping[str, Any]) -> None:
        """Commit a folder of `parts`, given by their names to be. Their files stay, to outlast a kill."""
        with self.transit() as transit:
            if self._place.is_local:
                (built := transit / "parts").make_folder()
                self._each(lambda name: parts[name].copy_to(built / name), list(parts))
                (built / PARTS_RECORD).write(json.dumps(record).encode())
                if self._move(built, is_file_of_parts):
                    return
                built.remove()
            intent = {
                "note": "tileknn was writing this folder. If it has stopped, run the same command again.",
                "commit": transit.name,  # So that no two are alike, and a conditional delete can tell.
                "parts": {name: file.relative_to(self._workspace) for name, file in parts.items()},
                "record": record,
            }
            self._put({self._place / UNFINISHED: json.dumps(intent).encode()})
            self._settle_parts()

    def _settle_parts(self) -> None:
        place = self._place
        intent = json.loads((place / UNFINISHED).read())
        parts = {name: file for name, file in intent["parts"].items() if PART_NAME.fullmatch(name)}
        self._copy([(self._workspace / file, place / name) for name, file in parts.items()], is_unseen=True)
        stays = {*parts, PARTS_RECORD, UNFINISHED}
        self._remove([place / name for name in filter(is_file_of_parts, place.names()) if name not in stays])
        self._put({place / PARTS_RECORD: json.dumps(intent["record"]).encode()})
        self._remove([place / UNFINISHED])

    def recover_parts(self) -> None:
        """Finish a folder of parts, after `recover`. If the new parts are gone, it stays unfinished."""
        names = self._place.names()
        partials = filter(is_file_of_parts, filter(PARTIAL_SUFFIX.search, names))
        self._each(Location.remove_file, [self._place / name for name in partials])
        if UNFINISHED in names:
            with suppress(FileNotFoundError, KeyError, *_NO_JSON), self.transit():
                self._settle_parts()

    def extend_with(self, built: Location, gone: Rows | None = None) -> None:
        """Commit an append. `built` begins with the rows that are there, less the chunks that stay. `gone`
        marks any rows that it has deleted."""
        with self.transit():
            arrays, anew = read_version(self._place).arrays, () if gone is None else REWRITTEN
            self._in_place(built, {name: rows for name, rows in arrays.items() if name not in anew}, gone)

    def recover(self, *, is_store: bool) -> None:
        """Finish or undo the commit of a run that died, and cut off one that is only frozen."""
        names = self._workspace.names()
        intents = [self._workspace / name for name in filter(_INTENT.fullmatch, names)]
        leftovers = [self._workspace / name for name in filter(_TRANSIT.fullmatch, names)]
        if is_store and self._place.is_local:
            partials = filter(PARTIAL_SUFFIX.search, self._place.names())
            leftovers += [self._place / name for name in partials if is_our_file(name, ())]
        self._each(Location.remove, leftovers)
        root = self._place / METADATA if is_store else self._place
        if leftovers and not root.is_folder():
            root.cut_off_copies()
        touched: set[str] = set()
        for intent in intents:
            with suppress(FileNotFoundError, *_NO_JSON):
                touched.update(json.loads(intent.read()))
        manifest = read_manifest(self._place) if is_store else None
        if touched or (manifest is not None and manifest.unsettled):
            with self.transit():
                self._repair(manifest, touched)
        self._each(Location.remove_file, intents)

    def _repair(self, manifest: Manifest | None, touched: Collection[str]) -> None:
        """Settle the store if a dead run got as far as its commit, and otherwise remove what it had added."""
        if manifest is None:
            # A root that is not ours means that someone has put a store of their own here since.
            if not any((self._place / root).exists() for root in (METADATA, ".zgroup")):
                self._remove_strays(touched, {})
        elif manifest.unsettled:
            self._settle(
                manifest.unsettled, {}, manifest.kind == "dataset" and "deleted_rows" in manifest.summary
            )
        else:
            with suppress(InputError):  # The dead run may have been replacing a damaged store.
                arrays = read_version(self._place).arrays
                self._remove_strays(touched, arrays)
                for rows in arrays.values():
                    self._clear_padding(rows)

    def _move(self, built: Location, is_ours: Callable[[str], bool]) -> bool:
        """Put the whole folder in place in one step, if that can be done."""
        place, moving = self._place, self._transit / "store"
        if (is_taken := place.exists()) and not all(is_ours(one.name) for one in place.files()):
            return False
        files = [built / entry.name for entry in built.files()]
        _sync([*files, *{file.parent for file in files}])
        # The old store ends up here. Where the new one was built, a later run would take it for that.
        built.move_to(moving)
        if not is_taken:
            moving.move_to(place)
        else:
            copy_mode(place.url, moving.url)
            if not _exchange(moving, place):
                moving.move_to(built)  # So that it outlasts a kill.
                return False
        _sync([place.parent])
        return True

    def _in_place(
        self, built: Location, extended: Mapping[str, ChunkedRows], gone: Rows | None = None
    ) -> None:
        """Do the three steps of a change in place. `extended` has the old arrays that the new ones
        continue."""
        place, new, old = self._place, read_version(built), read_manifest(self._place)
        old_names = () if old is None else old.arrays
        touched = sorted({*old_names, *new.arrays})
        self._put({self._intent: json.dumps(touched).encode()})
        arrays, last_chunks, pairs = {}, list[_Pair](), list[_Pair]()
        for name, rows in new.arrays.items():
            grows = name in extended and extended[name].has_chunks_like(rows)
            arrays[name] = replace(rows, location=place / name, spare_names=name in old_names and not grows)
            arrays[name].location.make_folder()
            every = zip(rows.chunk_files(), arrays[name].chunk_files(), strict=True)
            changed = itertools.islice(every, extended[name].whole_chunks if grows else 0, None)
            last_chunks += itertools.islice(changed, 1 if grows else 0)  # It may hold old rows too.
            pairs += changed
        self._copy(pairs, is_unseen=True)
        self._copy(last_chunks)
        self._write_root(replace(new.manifest, unsettled=tuple(touched)), arrays)
        # Only where chunks were replaced can any be left over. An append is spared the listing.
        replaced = [name for name in old_names if name not in arrays or arrays[name].spare_names]
        self._settle(replaced, new.arrays, gone is not None, gone)
        self._intent.remove_file()

    def _settle(
        self,
        untidy: Collection[str],
        built: Mapping[str, ChunkedRows],
        erases: bool,
        gone: Rows | None = None,
    ) -> None:
        """Do step 3 of a change in place. If this run made it, `built` has the arrays in the workspace, and
        `gone` the rows to erase."""
        manifest, arrays, _ = read_version(self._place)
        self._write_arrays(arrays)
        if spare := {name: rows for name, rows in arrays.items() if rows.spare_names}:
            usual = {name: replace(rows, spare_names=False) for name, rows in spare.items()}
            pairs = list[_Pair]()
            for name, rows in spare.items():
                pairs += zip(built.get(name, rows).chunk_files(), usual[name].chunk_files(), strict=True)
            self._copy(pairs, is_unseen=True)
            self._write_root(manifest, arrays := arrays | usual)
            self._write_arrays(usual)
        self._remove_strays(untidy, arrays)
        if erases:
            self._erase(erasures(arrays, gone))
        self._write_root(replace(manifest, unsettled=()), arrays)

    def _erase(self, chunks: Iterator[Erasure]) -> None:
        def write(erasure: Erasure) -> _Pair | None:
            if (content := erasure.content()) is None:
                return None
            (source := self._transit / uuid.uuid4().hex).write(*content)
            return source, erasure.array.chunk_location(erasure.start)

        written = filter(None, map_ahead(write, chunks, _CHUNKS_ERASED_AT_ONCE))
        while pairs := list(itertools.islice(written, _FILES_A_CONFIRMATION)):
            self._copy(pairs)
            self._each(Location.remove_file, [source for source, _ in pairs])

    def _each(self, change: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Make a change for each item, and confirm the lock before every few hundred."""
        for first in range(0, len(items), _FILES_A_CONFIRMATION):
            some = items[first : first + _FILES_A_CONFIRMATION]
            self._lock.confirm()
            list(map(change, some) if self._place.is_local else map_ahead(change, some, _REQUESTS_AT_ONCE))

    def _copy(self, pairs: Sequence[_Pair], *, is_unseen: bool = False) -> None:
        _sync(source for source, _ in pairs)
        self._each(lambda pair: pair[0].copy_to(pair[1], is_unseen=is_unseen), pairs)
        _sync({target.parent for _, target in pairs})

    def _put(self, contents: Mapping[Location, bytes]) -> None:
        """Write files by way of the transit folder, so that a run that has lost its lease cannot."""
        pairs = [(self._transit / uuid.uuid4().hex, target) for target in contents]
        for source, target in pairs:
            source.write(contents[target])
        self._copy(pairs)

    def _write_root(self, manifest: Manifest, arrays: Mapping[str, ChunkedRows]) -> None:
        self._put({self._place / METADATA: root_document(manifest, arrays)})

    def _write_arrays(self, arrays: Mapping[str, ChunkedRows]) -> None:
        self._put({rows.location / METADATA: array_document(name, rows) for name, rows in arrays.items()})

    def _clear_padding(self, rows: ChunkedRows) -> None:
        """Clear the rows that an append without a commit may have left behind the last."""
        if (rest := rows.shape[0] % rows.chunk_rows) == 0:
            return
        start = rows.shape[0] - rest
        file, content = rows.chunk_location(start), b"".join(rows.encode(rows.read(start, rows.shape[0])))
        if content != file.read():
            self._put({file: content})

    def _remove_strays(self, names: Collection[str], arrays: Mapping[str, ChunkedRows]) -> None:
        """Remove the files of ours, in the folders of these arrays, that are no part of `arrays`."""
        strays = []
        for name in names:
            chunks = arrays[name].chunk_files() if name in arrays else None
            stays = set() if chunks is None else {METADATA, *(file.name for file in chunks)}
            present = (file for file in (self._place / name).names() if is_our_file(f"{name}/{file}", names))
            strays += [self._place / name / file for file in present if file not in stays]
        self._remove(strays)
        for name in set(names) - arrays.keys() if self._place.is_local else ():
            with suppress(OSError):  # Someone else's file keeps it.
                os.rmdir((self._place / name).url)

    def _remove(self, files: Sequence[Location]) -> None:
        if self._place.is_local:
            self._each(self._discard, files)
            return
        # By now, a run that has taken over may have put its own rows under such a name.
        stamped = map_ahead(_stamped, files, _REQUESTS_AT_ONCE)
        self._each(lambda one: one[0].remove_if(one[1]), list(filter(None, stamped)))

    def _discard(self, file: Location) -> None:
        """Remove a file by way of the transit folder, which is gone if another run has taken over."""
        discarded = self._transit / "discarded"
        try:
            file.move_to(discarded)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.ENOSPC):  # A volume of its own, or a full one.
                raise
            discarded = file
        discarded.remove_file()


def _stamped(file: Location) -> tuple[Location, str] | None:
    try:
        return file, file.entry().stamp
    except FileNotFoundError:
        return None


def _sync(locations: Iterable[Location]) -> None:
    """Have these outlast a power cut: the only other copy is about to go, or the job to report success."""
    sync([location.url for location in locations if location.is_local])


def _exchange(first: Location, second: Location) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, os.fsencode(first.url), _AT_FDCWD, os.fsencode(second.url))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
