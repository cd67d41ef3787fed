"""Brings records together by their keys, out of core and as tasks.

Tasks leave their records in a spill, sorted into slices by key. A bucket, which one task can hold, is one
slice of each piece. With very many buckets the slices would be tiny, so they are cut in several passes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.errors import RunError
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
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
        """For keys that are each one record's. A record that came twice counts once."""
        batch, places = joined(list(self.batches()), self.spill.records), np.full(self.keys.rows, -1)
        places[keys_of(batch) - self.keys.start] = np.arange(len(batch))
        return batch.take(places[places >= 0])

    def whole(self) -> Batch:
        """`in_order`, where every key has its record."""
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
        """With what an earlier run left in `folder`, as far as that is whole."""
        buckets = math.ceil(keys / bucket_keys)
        passes = SIZES.passes(buckets)
        fan_out = math.ceil(buckets ** (1 / passes))
        inlet = Spill(
            folder, records, Range(0, keys), bucket_keys * fan_out ** (passes - 1), SIZES.piece_bytes
        )
        _drop_damaged(engine, inlet)
        return Shuffle(engine, inlet, bucket_keys, fan_out)

    def task(self, name: str, batches: Callable[[], Iterable[Batch]]) -> Callable[[], None]:
        """One that puts these records in, unless that has been done under this name."""
        return bind(_spill_once, self.inlet, name, batches)

    def buckets(self) -> list[Bucket]:
        """Once all records are in."""
        buckets = _slices(self.inlet)
        while buckets and buckets[0].spill.stride > self.bucket_keys:
            spills = [self._finer(bucket) for bucket in buckets]
            tasks = (task for pair in zip(buckets, spills, strict=True) for task in _moves(*pair))
            self.engine.run(tasks, SIZES.task_bytes)
            buckets = [bucket for spill in spills for bucket in _slices(spill)]
        return buckets

    def _finer(self, bucket: Bucket) -> Spill:
        folder, stride = bucket.spill.folder / str(bucket.number), bucket.spill.stride // self.fan_out
        spill = replace(bucket.spill, folder=folder, keys=bucket.keys, stride=stride)
        _drop_damaged(self.engine, spill)
        return spill


def _slices(spill: Spill) -> list[Bucket]:
    pieces = spill.pieces()
    return [Bucket(spill, pieces, number) for number in range(spill.slices)]


def _moves(bucket: Bucket, finer: Spill) -> Iterator[Callable[[], None]]:
    """Each takes as many slices as make up a piece."""
    for start in range(0, len(bucket.pieces), step := bucket.spill.slices):
        part = bucket._replace(pieces=bucket.pieces[start : start + step])
        yield bind(_spill_once, finer, digest_of(part.pieces), part.batches)


def _spill_once(spill: Spill, name: str, batches: Callable[[], Iterable[Batch]]) -> None:
    if not spill.has(name):
        spill.write(name, batches())


def _drop_damaged(engine: Engine, spill: Spill) -> None:
    engine.run((bind(spill.drop_if_damaged, piece) for piece in spill.pieces()), SIZES.task_bytes)
