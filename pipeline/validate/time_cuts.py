"""Where to cut rows in order of time into folds, found without holding or sorting their times."""

from collections.abc import Iterator, Sequence

import numpy as np

from tileknn.storage.rows import Array, Rows, slices

_CHUNK_ROWS = 2**18
_SIGN = np.uint64(2**63)


def time_keys(times: Array) -> Array:
    """Turn times into unsigned integers that sort and tie as the times do."""
    if times.dtype.kind == "i":
        return times.view(np.uint64) ^ _SIGN
    bits = (times + 0.0).view(np.uint64)  # The sum makes 0 of -0.
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def cut_times(keys: Rows, places: Sequence[int]) -> Array | None:
    """Find each fold's first key, at its place in sorted order, or None if too few keys differ. Where equal
    keys would leave a fold or the rows before them all empty, the cuts move to the keys nearby."""
    first, *cuts, last = _at_places(keys, [0, *places, keys.shape[0] - 1]).tolist()
    previous = first
    for fold, cut in enumerate(cuts):
        if cut <= previous:
            cut = min((int(part.min()) for part in _between(keys, previous + 1, last)), default=last)
        previous = cuts[fold] = cut
    for fold in reversed(range(len(cuts) - 1)):
        if cuts[fold] >= cuts[fold + 1]:
            earlier = _between(keys, first, cuts[fold + 1] - 1)
            cuts[fold] = max((int(part.max()) for part in earlier), default=first)
    return np.array(cuts, np.uint64) if cuts[0] > first else None


def _between(keys: Rows, low: int, high: int) -> Iterator[Array]:
    chunks = slices(keys, _CHUNK_ROWS) if low <= high else ()
    return filter(len, (chunk[(chunk >= low) & (chunk <= high)] for chunk in chunks))


def _at_places(keys: Rows, places: Sequence[int]) -> Array:
    """Find the keys at these places of the sorted order. Each pass settles one more byte of them."""
    found, left = np.zeros(len(places), np.uint64), np.array(places)
    for shift in range(56, -8, -8):
        prefixes, owner = np.unique(found, return_inverse=True)
        counts = np.zeros((len(prefixes), 256), np.int64)
        for chunk in slices(keys, _CHUNK_ROWS):
            head = chunk >> np.uint64(shift)
            prefix = head >> np.uint64(8)
            at = np.minimum(np.searchsorted(prefixes, prefix), len(prefixes) - 1)
            cells = at * 256 + (head & np.uint64(255)).astype(np.int64)
            counts += np.bincount(cells[prefixes[at] == prefix], minlength=counts.size).reshape(-1, 256)
        is_passed = counts.cumsum(axis=1)[owner] <= left[:, None]
        left -= (counts[owner] * is_passed).sum(axis=1)
        found = found << np.uint64(8) | is_passed.sum(axis=1).astype(np.uint64)
    return found
