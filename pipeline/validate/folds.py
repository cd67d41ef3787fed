"""Give each training row a fold number, a chunk at a time: seeded and stratified, by group, or by time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.scores import constant_answer, constant_counts, constant_errors
from tileknn.pipeline.prepare.groups import group_hashes
from tileknn.pipeline.prepare.profile import Profile
from tileknn.pipeline.query_rows import InFold
from tileknn.pipeline.scrambling import scramble
from tileknn.pipeline.validate.time_cuts import cut_times, time_keys
from tileknn.pipeline.view import Mask, View
from tileknn.storage.limits import MAX_GROUPS_LEFT_OUT
from tileknn.storage.rows import Array, Rows, ranges, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder

LEFT_OUT = -1
_CHUNK_ROWS = 2**16
# Groups are hashed into this many bundles, so that their number costs no memory. Two groups in one
# bundle merely share a fold.
_BUNDLES = 2**18

# Goes through the chunks once more. For each: its range, and the rows that take part with their classes.
_Members = Callable[[], Iterator[tuple[int, int, Array, Array]]]
_Split = Callable[[Array, Array], Array]  # From a chunk's rows and their classes to their folds.


@dataclass(frozen=True)
class FoldScheme:
    """How the rows are split. With `holdout` or by time, the rows that only train have the number after the
    last fold's. Leave-one-out has the one fold 0."""

    folds: int | None = 5  # None: leave one row out, or one group.
    holdout: float | None = None
    sample: int | None = None
    seed: int = 0
    by: str | None = None  # The role that decides a row's fold: group, id or time.

    @property
    def leave_one_out(self) -> bool:
        return self.folds is None and self.holdout is None and self.by is None

    @property
    def shares(self) -> list[float]:
        if self.holdout is not None:
            return [self.holdout, 1 - self.holdout]
        count = self.validated + (self.by == "time")
        return [1 / count] * count

    @property
    def validated(self) -> int:
        return 1 if self.holdout is not None else self.folds or 1


@dataclass(frozen=True)
class Folds:
    """Each row's fold, and what each fold holds."""

    scheme: FoldScheme  # With the number of groups, if each is a fold.
    numbers: Rows
    class_counts: Array  # Of all the folds together; regression has one class.
    before_chunk: Array  # Folds × (chunks + 1).
    selected_rows: Array  # Of each fold: those that may be neighbors.

    @property
    def fewest_training_rows(self) -> int:
        sizes = self.selected_rows
        if self.scheme.by == "time":
            return int(sizes[-1])
        return int(sizes.sum() - (1 if self.scheme.leave_one_out else sizes[: self.scheme.validated].max()))

    def validation(self, fold: int) -> InFold:
        return InFold(Mask(self.numbers, fold, inside=True), self.before_chunk[fold])

    def training(self, fold: int) -> Mask:
        later = self.scheme.validated - 1 - fold if self.scheme.by == "time" else 0
        return Mask(self.numbers, fold, inside=self.scheme.leave_one_out, later=later)

    def _chunks(self, mask: Mask) -> Iterator[Array]:
        return filter(len, (mask.rows(*chunk) for chunk in ranges(0, self.numbers.shape[0], _CHUNK_ROWS)))

    def count_classes(self, fold: int, outcomes: Outcomes, folder: Folder) -> Rows:
        """Count the classes of the rows that the fold does not train on, as rows of rank and count.
        Folds × classes could be too many to hold, so they are stored in `folder`."""
        counts = outcomes.class_counts(self._chunks(replace(self.training(fold), inside=True)))
        ranks = np.flatnonzero(counts)
        stored = folder.array(f"fold-{fold}-classes", (len(ranks), 2), counts.dtype, len(ranks))
        stored.write(0, np.stack([ranks, counts[ranks]], axis=1))
        return stored

    def baseline(self, fold: int, outcomes: Outcomes) -> Array:
        """Tally the fold's scores when every answer is its training rows' commonest class or mean."""
        answer = constant_answer(outcomes, self._chunks(self.training(fold)))
        chunks = self._chunks(self.validation(fold).mask)
        if outcomes.classes is not None:
            return constant_counts(outcomes.class_counts(chunks), answer)
        truths = map(outcomes.at, chunks)
        sums = (constant_errors(true, answer, np.ones(len(true), bool), _CHUNK_ROWS) for true in truths)
        return np.asarray(sum(sums))


class _Dealer:
    """Lines the rows up class by class, in a seeded order within each class. Dealing that line out
    in turn gives every fold its share of every class."""

    def __init__(self, class_counts: Array, seed: int) -> None:
        self._next_place = np.cumsum(class_counts) - class_counts
        self._seed = seed

    def places(self, rows: Array, classes: Array) -> Array:
        order = np.lexsort((scramble(scramble(rows, self._seed), 0), classes))
        counts = np.bincount(classes, minlength=len(self._next_place))
        places = np.empty(len(rows), np.int64)
        places[order] = (
            np.arange(len(rows)) + (self._next_place - (np.cumsum(counts) - counts))[classes[order]]
        )
        self._next_place += counts
        return places


def _chosen_before(places: Array, share: Fraction) -> Array:
    """Count the rows that are chosen ahead of each place, if `share` of them are chosen at even steps."""
    return np.asarray((places * share.numerator + share.denominator // 2) // share.denominator)


def _is_chosen(places: Array, share: Fraction) -> Array:
    return _chosen_before(places + 1, share) > _chosen_before(places, share)


def assign_folds(view: View, outcomes: Outcomes, whole: Profile, scheme: FoldScheme, folder: Folder) -> Folds:
    """Give each usable row of `view` a fold, and store the numbers in `folder`. `whole` is its profile."""
    dataset, rows = view.dataset, len(view.dataset)
    counts = whole.class_counts if outcomes.classes is not None else np.array([whole.rows])
    sampled = Fraction(min(scheme.sample or whole.rows, whole.rows), whole.rows)

    def members() -> Iterator[tuple[int, int, Array, Array]]:
        sampler = _Dealer(counts, 2 * scheme.seed + 1)
        for start, stop in ranges(0, rows, _CHUNK_ROWS):
            usable = view.usable_rows(start, stop, whole.bad_count)
            classes = np.zeros(len(usable), np.int64) if outcomes.classes is None else outcomes.at(usable)
            chosen = slice(None) if sampled == 1 else _is_chosen(sampler.places(usable, classes), sampled)
            yield start, stop, usable[chosen], classes[chosen]

    if scheme.by == "time":
        split = _by_time(members, dataset, scheme, folder)
    elif scheme.by is not None:
        scheme, split = _by_group(members, dataset, scheme)
    else:
        split = _by_class(np.diff(_chosen_before(np.cumsum([0, *counts]), sampled)), scheme)
    numbers = folder.array("folds", (rows,), np.dtype(np.int32), min(rows, _CHUNK_ROWS))
    class_counts, fold_count = np.zeros(len(counts), np.int64), len(scheme.shares)
    before_chunk, selected = [np.zeros(fold_count, np.int64)], np.zeros(fold_count, np.int64)
    for start, stop, taking_part, classes in members():
        folds = split(taking_part, classes)
        chunk = np.full(stop - start, LEFT_OUT, np.int32)
        chunk[taking_part - start] = folds
        numbers.write(start, chunk)
        np.add.at(class_counts, classes, 1)
        passing = chunk[view.selected().positions(start, stop) - start]
        selected += np.bincount(passing[passing != LEFT_OUT], minlength=fold_count)
        before_chunk.append(before_chunk[-1] + np.bincount(folds, minlength=fold_count))
    if not before_chunk[-1].all():
        raise _too_few(f"{scheme.by}s" if scheme.by else f"rows ({before_chunk[-1].sum()})", dataset, scheme)
    return Folds(scheme, numbers, class_counts, np.stack(before_chunk, axis=1), selected)


def _too_few(what: str, dataset: Dataset, scheme: FoldScheme) -> InputError:
    remedy = "Change `--holdout`" if scheme.holdout else "Use fewer `--folds`"
    folds = f"{len(scheme.shares)} folds"
    if scheme.by == "time":
        folds = f"{scheme.validated} fold{'s' * (scheme.validated > 1)} and the rows before them"
        remedy = "Check `--time`" if scheme.holdout else "Use fewer `--folds`, or `--holdout`"
    return InputError(f"{dataset.name} has too few {what} to fill {folds}. {remedy}.")


def _held_share(holdout: float) -> Fraction:
    return Fraction(holdout).limit_denominator(10**6)


def _by_class(class_counts: Array, scheme: FoldScheme) -> _Split:
    dealer = _Dealer(class_counts, 2 * scheme.seed)
    if (holdout := scheme.holdout) is not None:
        return lambda rows, classes: 1 - _is_chosen(dealer.places(rows, classes), _held_share(holdout))
    return lambda rows, classes: dealer.places(rows, classes) % scheme.validated


def _by_time(members: _Members, dataset: Dataset, scheme: FoldScheme, folder: Folder) -> _Split:
    """Split by time into folds as equal in length as ties allow. The earliest rows take the remainder."""
    times, appender = dataset.columns["time"], folder.appender("times", (), np.dtype(np.uint64))
    for _, _, rows, _ in members():
        appender.add(time_keys(take(times, rows)))
    keys, folds = appender.finish(), scheme.validated
    total = keys.shape[0]
    size = total // (folds + 1) if scheme.holdout is None else round(total * _held_share(scheme.holdout))
    places = [max(0, total - max(1, size) * left) for left in range(folds, 0, -1)]
    if (cuts := cut_times(keys, places)) is None:
        raise _too_few("different times", dataset, scheme)
    return lambda rows, _: (np.searchsorted(cuts, time_keys(take(times, rows)), "right") - 1) % (folds + 1)


def _by_group(members: _Members, dataset: Dataset, scheme: FoldScheme) -> tuple[FoldScheme, _Split]:
    """Split so that no group straddles folds. For `--folds loo`, the returned scheme has a fold a group."""
    groups, one_each = dataset.columns[str(scheme.by)], scheme.folds is None and scheme.holdout is None

    def hashes_of(rows: Array) -> Array:
        hashes = group_hashes(own := take(groups, rows))
        # A row without an id shares none.
        return np.where(own == "", scramble(rows, 0), hashes) if own.dtype.hasobject else hashes

    few, most = np.empty(0, np.uint64), MAX_GROUPS_LEFT_OUT if one_each else 2 * len(scheme.shares)
    for _, _, rows, _ in members():
        if len(few := np.union1d(few, hashes_of(rows))) > most:
            break
    if one_each and not 2 <= len(few) <= most:
        too_many = f"over {most:,} {scheme.by}s. Use k folds, such as `--folds 10`"
        fault = f"only one {scheme.by}. Check `--{scheme.by}`" if len(few) < 2 else too_many
        raise InputError(
            f"`--folds loo` leaves one {scheme.by} out at a time, but {dataset.name} has {fault}."
        )
    scheme = replace(scheme, folds=len(few)) if one_each else scheme
    is_scarce = len(np.unique(few % _BUNDLES)) < len(scheme.shares)  # Then no two may share a bundle.

    def bundles(rows: Array) -> Array:
        hashes = hashes_of(rows)
        return np.searchsorted(few, hashes) if is_scarce else (hashes % _BUNDLES).astype(np.int64)

    fold_of_bundle = _share_out_groups(members, bundles, scheme)
    return scheme, lambda rows, _: fold_of_bundle[bundles(rows)]


def _share_out_groups(members: _Members, bundles_of: Callable[[Array], Array], scheme: FoldScheme) -> Array:
    """Give each bundle of groups, the largest first, the fold that most lacks the class of its first row."""
    sizes, class_of = np.zeros(_BUNDLES, np.int64), np.zeros(_BUNDLES, np.int64)
    for _, _, rows, ranks in members():
        bundles, first, counts = np.unique(bundles_of(rows), return_index=True, return_counts=True)
        new = sizes[bundles] == 0
        class_of[bundles[new]] = ranks[first[new]]
        sizes[bundles] += counts
    used = np.flatnonzero(sizes)
    shares, totals = np.array(scheme.shares), np.zeros(len(scheme.shares), np.int64)
    by_class: defaultdict[int, dict[int, int]] = defaultdict(dict)  # Only the folds that have the class.
    fold_of_bundle = np.zeros(_BUNDLES, np.int64)
    for bundle in used[np.lexsort((scramble(used, scheme.seed), -sizes[used]))].tolist():
        held, size = by_class[class_of[bundle]], int(sizes[bundle])
        filled = np.zeros(len(shares))
        filled[list(held)] = list(held.values())
        fold = int(np.lexsort((totals / shares, filled / shares))[0])
        held[fold] = held.get(fold, 0) + size
        totals[fold] += size
        fold_of_bundle[bundle] = fold
    return fold_of_bundle
