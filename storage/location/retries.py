"""The one place where a request to a remote store is repeated, and where its errors lose their secrets."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from tileknn.errors import RefusedError, RunError, SetupError, TileknnError, is_disk_full

T = TypeVar("T")

_ATTEMPTS = 6
_FIRST_WAIT_SECONDS = 0.2
# The second form is that of a password with a bare slash in it.
_LOGIN = re.compile(r"(?<=://)([^/\s?]*@|[^/\s:\[]*:(?!\d+[/?])\S*@)([^/\s?]*@)?")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")  # Off the web, a lone question mark is a wildcard.
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*", re.IGNORECASE)


def redact(text: str) -> str:
    """Drop the user, password and query string of every URL in `text`."""
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", _LOGIN.sub("", text))) if "://" in text else text


def with_retries(request: Callable[[], T], subject: object) -> T:
    """Make a request to a remote store, again after a passing failure. Every such request comes through
    here. Its errors name `subject`, and never a credential."""
    for attempt in range(_ATTEMPTS):
        if attempt:
            time.sleep(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1))
        try:
            return request()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise type(error)(str(subject)) from None
        except PermissionError:
            raise RefusedError(
                f"{subject}: access denied. Check the credentials in the environment. Without the right to "
                "list, a store also says this of a file that is not there."
            ) from None
        except Exception as error:  # Each driver has its own exceptions.
            if type(error).__name__ == "NoCredentialsError":  # botocore's, which may not be installed.
                raise SetupError(
                    f"{subject}: there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                    "or for a public bucket FSSPEC_S3_ANON=true."
                ) from None
            if isinstance(error, TileknnError | MemoryError) or is_disk_full(error):
                raise
            fault = f"{type(error).__name__}: {redact(str(error)).rstrip('.')}"
    raise RunError(
        f"{subject} failed {_ATTEMPTS} times: {fault}. Once the server answers again, the same command "
        "resumes the job."
    )
