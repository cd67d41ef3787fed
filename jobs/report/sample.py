"""One pass over a result, which picks a sample of its rows and the few that deserve a closer look."""

from dataclasses import dataclass

import numpy as np

from tileknn.jobs.report.reading import pieces
from tileknn.pipeline.predict.answers import mean_distance
from tileknn.pipeline.scrambling import scramble
from tileknn.storage.rows import Array
from tileknn.storage.store.findings import Scores
from tileknn.storage.store.group import ResultStore

SAMPLE_ROWS = 100_000
_NOTABLE_ROWS, _HIGHEST_SCORES = 6, 15

NamedArrays = dict[str, Array]


@dataclass(frozen=True)
class Selected:
    """The rows of a result that a page draws on."""

    searched: int  # The rows that have neighbors, those with an "unknown" answer among them.
    # Up to SAMPLE_ROWS of them, shuffled: position, distance (the mean), and whichever of confidence,
    # correct, and a regression's prediction and truth the result has.
    sample: NamedArrays
    notable: str  # Which rows deserve a closer look: mistakes, doubts, errors or outliers.
    notable_positions: Array  # The most notable first.


class _Shortlist:
    """Holds the rows that sort first by `key`, then by `tie`, then in the order offered."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[NamedArrays] = []
        self._waiting = 0
        self._worst_key: float | None = None

    def offer(self, columns: NamedArrays, eligible: Array) -> None:
        if self._worst_key is not None:
            eligible = eligible & (columns["key"] <= self._worst_key)
        self._parts.append({name: values[eligible] for name, values in columns.items()})
        self._waiting += int(eligible.sum())
        if self._waiting > self._size:
            self._parts, self._waiting = [self.best()], 0
            self._worst_key = self._parts[0]["key"][-1]

    def best(self) -> NamedArrays:
        if not self._parts:
            return {"position": np.empty(0, np.int64)}
        joined = {name: np.concatenate([part[name] for part in self._parts]) for name in self._parts[0]}
        order = np.lexsort([joined[name] for name in ("tie", "key") if name in joined])[: self._size]
        return {name: values[order] for name, values in joined.items()}


def select_rows(result: ResultStore) -> Selected:
    numbers = ("confidence", "correct") if "classes" in result.arrays else ("prediction", "truth")
    notable, searched = "", 0
    sample, shortlist = _Shortlist(SAMPLE_ROWS), _Shortlist(_NOTABLE_ROWS)
    for piece in pieces(result, ("distances", *numbers)):
        piece["distance"] = mean_distance(piece.pop("distances"))
        has_neighbors = np.isfinite(piece["distance"])
        searched += int(has_neighbors.sum())
        # A hash of the position draws the same sample however the result is chunked.
        sample.offer(piece | {"key": scramble(piece["position"], 0)}, has_neighbors)
        notable, key, tie = _ranking(result.manifest.summary.get("scores"), piece)
        shortlist.offer({"position": piece["position"], "key": key, "tie": tie}, ~np.isnan(key))
    return Selected(searched, sample.best(), notable, shortlist.best()["position"])


def select_outliers(result: ResultStore) -> Selected:
    """Select the rows of a result of `outliers`. Its sample has each row's position and score."""
    sample, highest, scored = _Shortlist(SAMPLE_ROWS), _Shortlist(_HIGHEST_SCORES), 0
    for piece in pieces(result, ["score"]):
        has_score = ~np.isnan(piece["score"])
        scored += int(has_score.sum())
        sample.offer(piece | {"key": scramble(piece["position"], 0)}, has_score)
        highest.offer(piece | {"key": -piece["score"]}, has_score)
    return Selected(scored, sample.best(), "outliers", highest.best()["position"])


def _ranking(scores: Scores | None, piece: NamedArrays) -> tuple[str, Array, Array]:
    """Which rows are notable, each row's sort key, and a tie-breaker. The key is lowest for the most notable
    row, and NaN for one that does not qualify."""
    distance = piece["distance"]
    if "confidence" in piece:
        if scores and scores["correct"] < scores["rows"]:
            return "mistakes", np.where(piece["correct"] == 0, -piece["confidence"], np.nan), distance
        return "doubts", piece["confidence"], -distance
    if scores:
        return "errors", -np.abs(piece["prediction"] - piece["truth"]), distance
    return "outliers", -distance, distance
