"""The gates: limits on a result's findings, past which its job exits 3."""

from collections.abc import Iterator

from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import JobName
from tileknn.storage.store.findings import Findings

_NOTHING_SCORED = "cannot be met: no row has both an answer and a known truth."


def judged(command: JobName, found: Findings, settings: Settings) -> Findings:
    """Copy the findings, with a sentence under `gates` for each gate of these settings that trips."""
    found = found.copy()
    found.pop("gates", None)
    if command not in ("search", "predict") or not found["rows"]:
        return found
    if gates := list(_tripped(found, settings)):
        found["gates"] = gates
    if (limit := settings.max_drift) is not None:  # A column past a tight gate has moved, too.
        drift = found["drift"]
        past = [column["name"] for column in drift["columns"] if column["shift"] > limit]
        found["drift"] = drift | {"moved": list(dict.fromkeys(drift["moved"] + past))}
    return found


def _tripped(found: Findings, settings: Settings) -> Iterator[str]:
    rows, unanswered = found["rows"] - found.get("masked", 0), found["unanswered"]
    if 0 < unanswered == rows:
        yield f"No row got an answer, of {rows:,}. Their status says why."
    elif settings.max_unanswered is not None and unanswered / max(1, rows) > settings.max_unanswered:
        yield (
            f"{unanswered:,} of {rows:,} rows have no answer, a share of {unanswered / rows:.4g}, past "
            f"`--max-unanswered {settings.max_unanswered:g}`."
        )
    if settings.min_accuracy is not None:
        yield from _accuracy(found, settings.min_accuracy)
    if settings.max_rmse is not None:
        yield from _rmse(found, settings.max_rmse)
    if settings.max_drift is None and settings.in_inbox:
        for name, change in found.get("drift", {}).get("new_units", {}).items():
            yield f"Column {name!r} {change} than in training, as if in another unit."
    if settings.max_drift is not None and (drift := found["drift"])["largest"] > settings.max_drift:
        column = drift["columns"][0]
        change = f": it {column['change']}" if column.get("change") else ""
        yield (
            f"Column {column['name']!r} has drifted by {drift['largest']:.3g}, past "
            f"`--max-drift {settings.max_drift:g}`{change}."
        )


def _unscored(found: Findings) -> int:
    """Count the unanswered rows that have a truth. Format version 1 only counted all unanswered rows."""
    return found.get("unscored", found["unanswered"])


def _accuracy(found: Findings, least: float) -> Iterator[str]:
    if "accuracy" not in found.get("scores", {}):
        yield f"`--min-accuracy` {_NOTHING_SCORED}"
        return
    scores, unscored = found["scores"], _unscored(found)
    if (accuracy := scores["correct"] / (scores["rows"] + unscored)) < least:
        counted = f" with {unscored:,} unanswered rows counted as wrong" if unscored else ""
        yield f"The accuracy, {accuracy:.4f}{counted}, is below `--min-accuracy {least:g}`."


def _rmse(found: Findings, most: float) -> Iterator[str]:
    if "rmse" not in found.get("scores", {}):
        yield f"`--max-rmse` {_NOTHING_SCORED}"
        return
    scores, unscored = found["scores"], _unscored(found)
    if scores["rmse"] > most:
        yield f"The RMSE, {scores['rmse']:.6g}, is above `--max-rmse {most:g}`."
    elif (rmse := found.get("rmse_with_withheld", 0.0)) > most:
        yield (
            f"The RMSE, {rmse:.6g} with the predictions that were withheld from unanswered rows, is above "
            f"`--max-rmse {most:g}`."
        )
    elif unscored > scores["rows"]:
        yield (
            f"`--max-rmse` cannot be met: {unscored:,} rows have no answer, and only {scores['rows']:,} "
            "could be scored."
        )
