"""How a job ended: its warnings, its failure, and its exit code."""

import errno
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tileknn.errors import InputError, RunError, is_disk_full
from tileknn.jobs.summary import Ended, Summary
from tileknn.jobs.text import warn
from tileknn.storage.wording import list_some

TRIPPED = "gate_tripped"


def log_warnings(summary: Summary) -> None:
    """Log a summary's warnings. Those of an inbox begin with their file."""
    file = f"{summary['input']}: " if "input" in summary else ""
    for warning in summary.get("warnings", ()):
        warn(file + warning)


def log_choices(summary: Summary) -> None:
    """Log the columns that were left out and the scaling that was chosen, since Python prints no summary."""
    features = summary.get("features")
    if isinstance(features, dict) and features["left_out"]:
        warn(f"Left out: {list_some(f'{name} ({why})' for name, why in features['left_out'].items())}.")
    if "scale" in summary:
        level = logging.INFO if summary["scale_is_default"] else logging.WARNING
        warn(f"Chose `--scale {summary['scale']}`: {summary['scale_reason']}.", level)


def exit_code(summary: Ended) -> int:
    return int(summary.get("exit_code", 3 if summary["status"] == TRIPPED else 0))


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turn an error of the operating system into one that says whether the same command can get past it."""
    try:
        yield
    except OSError as error:
        from tileknn.storage.location import redact  # `--help` is spared it.

        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise InputError(
                f"{redact(str(error))}. Check the permissions, or choose another place."
            ) from error
        remedy = "Free some space, and the" if is_disk_full(error) else "The"
        raise RunError(f"{redact(str(error))}. {remedy} same command resumes the job.") from error


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a run as Ctrl-C does."""


def failure(error: BaseException) -> Summary:
    """Make the summary of a job that ended with this error."""
    message, code = str(error), getattr(error, "exit_code", 1)
    if isinstance(error, KeyboardInterrupt):
        message = "Interrupted. The same command resumes the job."
        code = 128 + (signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
    return Summary(status="error", error=message, exit_code=code)
