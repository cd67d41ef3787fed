"""Random imports, appends, upserts, deletions, reads, dry runs, kills and rivals, against a list of rows.

After each step the dataset must be one of the versions that were written, with every acknowledged change.
"""

import itertools
import random
import signal
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import xarray
import zarr

import tileknn
from tests.end_to_end.deaths import KILLED, Child, after_a_lease, exit_code
from tileknn.errors import InputChangedError
from tileknn.storage.location import Location
from tileknn.storage.store.dataset import DELETED
from tileknn.storage.store.group import open_store
from tileknn.storage.store.metadata import read_manifest

GONE = ()  # The place of a deleted row.
_MOST_CHANGES = {"disk": 150, "plain": 170, "s3": 75}  # About as many as a write makes.


class Write(NamedTuple):
    """An import of some rows. Each is (first feature, second feature, label) and perhaps an id, or None for a
    bad one."""

    rows: tuple
    dtype: str
    append: bool
    upsert: bool = False  # Whether, as an append, it replaces the rows of its ids.

    def run(self, url, **options):
        rows = [row or (np.nan, 0, "bad", "") for row in self.rows]
        how = "upsert" if self.upsert else "append" if self.append else "overwrite"
        return tileknn.import_data(
            np.array([row[:2] for row in rows], self.dtype),
            label=[row[2] for row in rows],
            output=url,
            bad_rows="skip",
            quiet=True,
            id=[row[3] for row in rows] if len(self.rows[0]) > 3 else None,
            **{how: True},
            **options,
        )

    def after(self, version):
        """A version is a tuple of rows, and empty where there is no dataset."""
        if self.upsert:
            version = Delete(tuple(row[3] for row in self.rows if row)).after(version)
        return version + self.rows if self.append else self.rows


class Delete(NamedTuple):
    """A deletion of the rows with these ids."""

    ids: tuple
    append = True  # It too needs a dataset.

    def run(self, url, **options):
        return tileknn.delete(url, self.ids, **options)

    def after(self, version):
        return tuple(GONE if row and row[3] in self.ids else row for row in version)


FIRST = Write(tuple((0, row, "a") for row in range(11)), "uint8", append=False)
MORE = Write(tuple((1, row, "b") for row in range(9)), "uint8", append=True)
OTHER = MORE._replace(append=False)


def rows_in(arrays):
    """The version that these arrays hold."""
    statuses = arrays.get("status_code", np.zeros(len(arrays["features"])))
    ids = [(str(one),) for one in arrays["id"]] if "id" in arrays else [()] * len(statuses)
    rows = zip(arrays["features"], arrays["label_code"], ids, statuses, strict=True)
    return tuple(
        {DELETED: GONE}.get(status) if status else (*features.tolist(), str(arrays["classes"][code]), *name)
        for features, code, name, status in rows
    )


def rows_of(store):
    return rows_in({name: store.whole(name) for name in store.arrays})


def stored_rows(url):
    return rows_of(open_store(Location.of(url))) if read_manifest(Location.of(url)) else ()


def files_under(url):
    """Every file with its size and stamps."""
    location = Location.of(url)
    return {entry.name: entry for entry in location.files()} if location.holds_files() else {}


def check_tidy(folder, name, *, beside=True):
    """Each array opens alone in Zarr, and no other file is in the dataset, or `beside` it."""
    store = open_store(Location.of(f"{folder}/{name}"))
    expected = {"zarr.json"}
    for array, rows in store.arrays.items():
        zeros = ".0" * (len(rows.shape) - 1)
        chunks = (f"c.{number}{zeros}" for number in range(-(-rows.shape[0] // rows.chunk_rows)))
        expected |= {f"{array}/{file}" for file in ("zarr.json", *chunks)}
    found = {file for file in files_under(folder) if beside or file.startswith(name)}
    assert not (odd := found ^ {f"{name}/{file}" for file in expected}), odd
    alone = {array: zarr.open_array(f"{folder}/{name}/{array}", mode="r")[...] for array in store.arrays}
    assert rows_in(alone) == rows_of(store)
    if gone := [at for at, row in enumerate(rows_of(store)) if row == GONE]:
        assert not alone["features"][gone].any() and not any(alone["id"][gone])
        assert (alone["label_code"][gone] == -1).all()
        assert {row[2] for row in rows_of(store) if row} == set(alone["classes"])


class Sequence:
    """One seeded history of the dataset `data.zarr` in `folder`. `kind` is disk, plain or s3."""

    def __init__(self, seed, folder, kind):
        self._random, self._folder, self._kind = random.Random(seed), folder, kind
        self._url, self._version, self._numbers = f"{folder}/data.zarr", (), itertools.count()
        self.seen = Counter()

    def run(self, steps):
        """Returns how often each thing happened."""
        choices = [self._write, self._kill, self._kill, self._rival, self._read, self._dry_run]
        if self._random.random() < 0.9:
            self._write()
        for _ in range(steps):
            reader = open_store(Location.of(self._url)) if self._version else None
            before = self._version
            self._random.choice(choices)()
            if reader is not None:
                self._check_reader(reader, before)
        self._write()
        check_tidy(self._folder, "data.zarr")
        self._check_search()
        return self.seen

    def _check_search(self):
        """A search of the dataset equals that of a fresh import of its live rows."""
        if len(live := [row for row in self._version if row]) < 2:
            return
        fresh = tileknn.import_data(np.array([row[:2] for row in live]), id=[row[3] for row in live])
        found, expected = (tileknn.search(one, k=min(3, len(live) - 1)) for one in (self._url, fresh))
        for name in ("id", "neighbor_id", "distances"):
            np.testing.assert_array_equal(getattr(found, name)[found.status == "ok"], getattr(expected, name))

    def _new_write(self):
        """Rows that no other write has. The second feature may need a wider dtype."""
        pick, number = self._random, next(self._numbers)
        dtype, large = pick.choices([("uint8", 200), ("int16", -300), ("float32", 0.5)], [4, 1, 2])[0]
        classes = pick.choice([2, 2, 12])
        rows = [
            (number, large + row, f"c{pick.randrange(classes)}", f"r{number}-{row}")
            for row in range(pick.choice([1, 3, 8, 13]))
        ]
        ids = [row[3] for row in self._version if row]
        ids, lot = pick.sample(ids, min(len(ids), pick.choice([1, 2, 9]))), pick.random()
        if ids and lot < 0.25:
            return Delete((*ids, "unknown"))
        if is_upsert := bool(ids) and lot < 0.5:
            rows[: len(ids)] = [(*row[:3], name) for row, name in zip(rows, ids, strict=False)]
        if dtype == "float32" and pick.random() < 0.5:
            rows.append(None)
        return Write(
            tuple(rows), dtype, is_upsert or (bool(self._version) and pick.random() < 0.6), is_upsert
        )

    def _expect(self, *versions):
        self._version = stored_rows(self._url)
        assert self._version in versions, f"{self._version} is none of {versions}"

    def _write(self):
        write = self._new_write()
        write.run(self._url)
        self._expect(write.after(self._version))
        if isinstance(write, Delete) or write.upsert:
            self.seen["deletions" if isinstance(write, Delete) else "upserts"] += 1
        else:
            self.seen["appends" if write.append else "imports"] += 1

    def _child(self, write, how):
        return Child(lambda: write.run(self._url), self._random.randrange(_MOST_CHANGES[self._kind]), how)

    def _kill(self):
        write, before = self._new_write(), self._version
        code = self._child(write, signal.SIGKILL).code
        assert code in (0, KILLED)
        self._expect(write.after(before), *[before] * (code == KILLED))
        self.seen["kills"] += code == KILLED
        if (then := self._random.random()) < 0.4:
            write.run(self._url)
            self._expect(write.after(before))
        elif then < 0.7:
            self._read()

    def _rival(self):
        """A second writer comes while the first is frozen, perhaps for longer than its lease."""
        first, second, before = self._new_write(), self._new_write(), self._version
        is_late = self._kind != "disk" and self._random.random() < 0.5
        with self._child(first, signal.SIGSTOP) as child:
            self._expect(before, first.after(before))
            self._random.choice([self._read, self._dry_run])()
            with after_a_lease() if is_late else nullcontext():
                code = exit_code(lambda: second.run(self._url))
            assert code in ((0,) if is_late else (0, 75))
            self._expect(self._version if code else second.after(self._version))
            has_committed = self._version == (second.after if code == 0 else tuple)(first.after(before))
            ended = child.wake()
        # It exits 2 if the dataset that it was to extend has been replaced before it held it.
        assert ended in ((0,) if code else (0, 75) if second.append else (0, 2, 75)), ended
        if ended:
            self._expect(self._version)
        else:
            self._expect(first.after(self._version), *[self._version] * has_committed)
        self.seen["refused rivals"] += code == 75
        self.seen["takeovers"] += ended == 75

    def _read(self):
        if not self._version:
            return
        if self._random.random() < 0.5:
            arrays = {name: array[...] for name, array in zarr.open_group(self._url, mode="r").arrays()}
        else:
            opened = xarray.open_zarr(self._url, chunks=None, mask_and_scale=False)
            arrays = {name: array.values for name, array in opened.variables.items()}
        assert rows_in(arrays) == self._version
        self.seen["plain reads"] += 1

    def _dry_run(self):
        before = files_under(self._folder)
        assert self._new_write().run(self._url, dry_run=True).summary["status"] == "planned"
        assert files_under(self._folder) == before
        self.seen["dry runs"] += 1

    def _check_reader(self, reader, version):
        """One that opened the dataset before the step gets its own version, or after an overwrite none."""
        try:
            assert rows_of(reader) == version
        except InputChangedError:
            assert self._version[: len(version)] != version
