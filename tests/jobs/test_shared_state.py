"""What is sent with each task to a cluster, and what only once."""

import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np

from tileknn.jobs.cluster.shared_state import SharedState, unpack


@dataclass
class Table:
    values: np.ndarray

    def at(self, place):
        return self.values[place]


def test_a_large_argument_is_stored_once_fetched_once_and_then_forgotten():
    stored, fetched, table = {}, [], Table(np.arange(10**5))
    shared = SharedState(stored.__setitem__)
    calls = [partial(Table.at, table, 0), partial(table.at, 1), partial(Table.at, self=table, place=2)] * 2
    packed = list(map(shared.pack, calls))
    assert [len(one.content) > 1000 for one in packed] == [True, *[False] * 5]
    found = [unpack(one.content, lambda name: fetched.append(name) or stored[name], 1)[0]() for one in packed]
    assert found == [0, 1, 2] * 2 and fetched == list(stored) and len(stored) == 1
    for one in packed:
        assert all(stored.values())
        shared.release(one)
        shared.forget_unused()
    assert list(stored.values()) == [None]


def test_a_tasks_own_argument_is_neither_stored_nor_held():
    shared = SharedState(None)
    held = weakref.ref(own := np.arange(10**5))
    shared.release(shared.pack(partial(len, own)))
    shared.forget_unused()
    del own
    assert held() is None


def test_a_worker_holds_only_what_its_latest_tasks_used():
    stored, held = {}, []
    shared = SharedState(stored.__setitem__)
    for table in [Table(np.arange(10**5)) for _ in range(4)]:
        shared.pack(table)
        held.append(weakref.ref(unpack(shared.pack(table).content, stored.get, 2)[0]))
    assert [one() is not None for one in held] == [False, False, True, True]
