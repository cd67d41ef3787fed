"""Every error that tileknn raises on purpose, with the exit code that the commands give it."""

import errno


def is_disk_full(error: BaseException) -> bool:
    """Tell whether a write failed for want of space, quota or file size, which no retry gets past."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TileknnError(Exception):
    """A failure whose message is all that the user needs to see."""

    exit_code = 1


class RunError(TileknnError):
    """The job failed while running; the same command resumes it."""


class InputError(TileknnError, ValueError):
    """Bad usage or bad input. The message names the place and the way out."""

    exit_code = 2


class SetupError(InputError):
    """The fault is in the memory, the workers or the credentials, and not in the data."""


class RefusedError(SetupError):
    """A server denies a request. Some do so for any name that is not there."""


class OutputExistsError(InputError):
    """An output is there already, from other inputs or settings, and may not be replaced."""


class DamagedChunkError(InputError):
    """A chunk of a store is missing, cut off or altered."""


class InputChangedError(InputError):
    """An input is no longer what it was when the job began."""

    def __str__(self) -> str:
        return f"{self.args[0]} changed while it was being read. Run the job again once it is complete."


class OutputLockedError(TileknnError):
    """Another run holds this output."""

    exit_code = 75
