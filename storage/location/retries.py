"""The one place where a request to a remote store is repeated, and where its errors lose their secrets."""

import logging
import os
import re
import time
from collections.abc import Callable
from typing import TypeVar

from tileknn.errors import RefusedError, RunError, SetupError, TileknnError, is_disk_full
from tileknn.storage.location.failures import DENIED, Failure, failure_of

T = TypeVar("T")

_ATTEMPTS = 6
_FIRST_WAIT_SECONDS = 0.2
_QUIET_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 600
_CHECKSUMS = "AWS_REQUEST_CHECKSUM_CALCULATION"
# In Azure's URLs, a plain name before the @ is the container.
_NO_CONTAINER = r"(?!(?:(?<=abfs://)|(?<=abfss://)|(?<=\baz://))[a-z0-9$-]+@)"
# The second form is that of a password with a bare slash in it.
_LOGIN = re.compile(rf"(?<=://){_NO_CONTAINER}([^/\s?]*@|[^/\s:\[]*:(?!\d+[/?])\S*@)([^/\s?]*@)?")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")  # Off the web, a lone question mark is a wildcard.
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*", re.IGNORECASE)


def redact(text: str) -> str:
    """Drop the user, password and query string of every URL in `text`."""
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", _LOGIN.sub("", text))) if "://" in text else text


def with_retries(request: Callable[[], T], subject: object) -> T:
    """Make a request to a remote store, again after a passing failure. Every such request comes through
    here. Its errors name `subject`, and never a credential."""
    asked_wait = 0.0
    for attempt in range(_ATTEMPTS):
        if asked_wait > _QUIET_WAIT_SECONDS:
            logging.getLogger("tileknn").warning("%s: the server asks to wait %.0f s.", subject, asked_wait)
        if attempt:
            time.sleep(max(asked_wait, _FIRST_WAIT_SECONDS * 2 ** (attempt - 1)))
        try:
            return request()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise type(error)(str(subject)) from None
        except Exception as error:  # Each driver has its own exceptions.
            if type(error).__name__ == "NoCredentialsError":  # botocore's, which may not be installed.
                raise SetupError(
                    f"{subject}: there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                    "or for a public bucket FSSPEC_S3_ANON=true."
                ) from None
            if isinstance(error, TileknnError | MemoryError) or is_disk_full(error):
                raise
            text = redact(getattr(error, "strerror", None) or str(error)).partition("\n")[0].rstrip(".")
            if (failure := failure_of(error)).is_lasting:
                raise _lasting_error(failure, text, subject) from None
            fault, asked_wait = f"{type(error).__name__}: {text}", failure.wait
        if asked_wait > _LONGEST_WAIT_SECONDS:
            raise RunError(
                f"{subject}: the server asks to wait {asked_wait:,.0f} s. After that, the same command "
                "resumes the job."
            )
    raise RunError(
        f"{subject} failed {_ATTEMPTS} times: {fault}. Once the server answers again, the same command "
        "resumes the job."
    )


def _lasting_error(failure: Failure, text: str, subject: object) -> Exception:
    if failure.status == 404:
        return FileNotFoundError(str(subject))
    if failure.status in DENIED:
        return RefusedError(
            f"{subject}: access denied. Check the credentials in the environment. Without the right to "
            "list, a store also says this of a file that is not there."
        )
    cure = "Check the URL, the endpoint and the credentials."
    if failure.is_s3_upload and os.environ.get(_CHECKSUMS, "").lower() != "when_required":
        cure = (
            f"Many servers other than Amazon's reject an upload's checksum: set {_CHECKSUMS}=when_required."
        )
    answer = f"{failure.status} {failure.code}".strip()
    return SetupError(f"{subject}: the server answers {answer} ({text}). {cure}")
