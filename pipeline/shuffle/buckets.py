"""Brings records together by their keys, out of core and as tasks.

Tasks leave their records in a spill, sorted into slices by key. A bucket, which one task can hold, is one
slice of each piece. With very many buckets the slices would be tiny, so they are cut in several passes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial as bind
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tileknn.errors import RunError
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder, has_files
from tileknn.storage.workspace.spill import Batch, RecordType, Spill, joined, keys_of


class Bucket(NamedTuple):
    """All records whose keys lie in one range."""

    spill: Spill
    pieces: Sequence[str]
    number: int

    @property
    def keys(self) -> Range:
        return self.spill.slice_keys(self.number)

    def batches(self) -> Iterator[Batch]:
        return self.spill.read(self.pieces, self.number)

    def in_order(self) -> Batch:
        """The records by ascending key, where each key is one record's. One that came twice counts once."""
        batch, places = joined(list(self.batches()), self.spill.records), np.full(self.keys.rows, -1)
        places[keys_of(batch) - self.keys.start] = np.arange(len(batch))
        return batch.take(places[places >= 0])

    def whole(self) -> Batch:
        """The records by ascending key, where every key must have one."""
        if len(batch := self.in_order()) < self.keys.rows:
            raise lost_records()
        return batch


def lost_records() -> RunError:
    return RunError("A checkpoint was removed while it was needed. Run the same command again.")


@dataclass(frozen=True)
class Shuffle:
    """Takes records with keys below `keys`, and gives them back in buckets of `bucket_keys`."""

    engine: Engine
    inlet: Spill
    bucket_keys: int
    fan_out: int  # The slices that each pass cuts.

    @staticmethod
    def into(engine: Engine, folder: Folder, records: RecordType, keys: int, bucket_keys: int) -> "Shuffle":
        """A shuffle in `folder`, which keeps the undamaged pieces that an earlier run left there."""
        buckets = math.ceil(keys / bucket_keys)
        passes = SIZES.passes(buckets)
        fan_out = math.ceil(buckets ** (1 / passes))
        inlet = Spill(
            folder, records, Range(0, keys), bucket_keys * fan_out ** (passes - 1), SIZES.piece_bytes
        )
        _drop_damaged(engine, inlet)
        return Shuffle(engine, inlet, bucket_keys, fan_out)

    def task(self, name: str, batches: Callable[[], Iterable[Batch]]) -> Callable[[], list[str]]:
        """A task that puts these records in, unless that has been done, and returns their pieces."""
        return bind(_spill_once, self.inlet, name, batches)

    def buckets(self, pieces: Iterable[str]) -> list[Bucket]:
        """The buckets of the records in these pieces. To read one of which a piece has gone is an error."""
        buckets = _slices(self.inlet, pieces)
        while buckets and buckets[0].spill.stride > self.bucket_keys:
            spills = [self._finer(bucket) for bucket in buckets]
            moves = [list(_moves(*pair)) for pair in zip(buckets, spills, strict=True)]
            moved = iter(list(self.engine.map(chain.from_iterable(moves), SIZES.task_bytes)))
            buckets = [
                bucket
                for spill, own in zip(spills, moves, strict=True)
                for bucket in _slices(spill, chain.from_iterable(islice(moved, len(own))))
            ]
        return buckets

    def run(
        self, tasks: Iterable[Callable[[], list[str]]], task_bytes: int, progress: Iterable[float] = ()
    ) -> list[Bucket]:
        """Run tasks that `task` made, as `Engine.map` does, and give the buckets of their records."""
        return self.buckets(chain.from_iterable(self.engine.map(tasks, task_bytes, progress)))

    def _finer(self, bucket: Bucket) -> Spill:
        folder, stride = bucket.spill.folder / str(bucket.number), bucket.spill.stride // self.fan_out
        spill = replace(bucket.spill, folder=folder, keys=bucket.keys, stride=stride)
        _drop_damaged(self.engine, spill)
        return spill


def _slices(spill: Spill, pieces: Iterable[str]) -> list[Bucket]:
    pieces = sorted(pieces)
    return [Bucket(spill, pieces, number) for number in range(spill.slices)]


def _moves(bucket: Bucket, finer: Spill) -> Iterator[Callable[[], list[str]]]:
    """The tasks that cut a bucket finer. Each takes as many slices as make up a piece."""
    for start in range(0, len(bucket.pieces), step := bucket.spill.slices):
        part = bucket._replace(pieces=bucket.pieces[start : start + step])
        yield bind(_spill_once, finer, digest_of(part.pieces), part.batches)


def _spill_once(spill: Spill, name: str, batches: Callable[[], Iterable[Batch]]) -> list[str]:
    pieces: list[str] | None = spill.folder.load_json(f"{name}.done")
    if pieces is None or not has_files(spill.folder, pieces):
        spill.folder.save_json(f"{name}.done", pieces := spill.write(name, batches()))
    return pieces


def _drop_damaged(engine: Engine, spill: Spill) -> None:
    engine.run((bind(spill.drop_if_damaged, piece) for piece in spill.pieces()), SIZES.task_bytes)
