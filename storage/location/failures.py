"""What a server answered, read from whichever exception its driver made of that."""

import email.utils
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

DENIED = (401, 403)
_PASSING = (408, 409, 425, 429, 499)
# S3 sends these with a 400, though the next try may succeed.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "Throttling", "ThrottlingException")
_UPLOADS = ("PutObject", "UploadPart")


class Failure(NamedTuple):
    """A server's answer to a request that it did not carry out."""

    status: int = 0  # HTTP's. It is 0 if there was no answer.
    code: str = ""  # S3's name for the error.
    wait: float = 0.0  # The seconds that `Retry-After` asks for.
    is_s3_upload: bool = False

    @property
    def is_unsupported(self) -> bool:
        return self.status == 501 or self.code == "NotImplemented"

    @property
    def is_lasting(self) -> bool:
        """Whether the same request would only get the same answer."""
        is_passing = self.status in _PASSING or self.code in _PASSING_CODES
        return self.is_unsupported or (400 <= self.status < 500 and not is_passing)


class StatusError(ConnectionError):
    """A web server's answer that another try may mend."""

    def __init__(self, message: str, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def failure_of(error: BaseException) -> Failure:
    """Find the answer behind an exception. Its type says little: s3fs gives some 35 errors one errno."""
    cause: Any = error
    while cause is not None:
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and (details := response.get("ResponseMetadata")):  # botocore's.
            return Failure(
                details.get("HTTPStatusCode", 0),
                response.get("Error", {}).get("Code", ""),
                _wait(details.get("HTTPHeaders")),
                getattr(cause, "operation_name", "") in _UPLOADS,
            )
        for name in ("status_code", "status", "code"):  # Azure's, aiohttp's and ours, and gcsfs's.
            if isinstance(status := getattr(cause, name, None), int) and 400 <= status < 600:
                return Failure(status, wait=_wait(getattr(response or cause, "headers", None)))
        cause = cause.__cause__
    # Of a 403, gcsfs keeps only this word.
    is_denied = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    return Failure(403 if is_denied else 0)


def _wait(headers: Mapping[str, str] | None) -> float:
    """The seconds until `Retry-After`, which is a number of them or a date."""
    text = (headers or {}).get("retry-after", "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(text).timestamp() - time.time())
    return 0.0
