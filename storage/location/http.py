"""One GET request, and what its answer means.

Nothing sends HEAD: some servers forbid it, and a presigned URL is signed for GET alone.
"""

import email.utils
import functools
import gzip
import re
import ssl
import urllib.request
from contextlib import suppress
from typing import IO, cast
from urllib.parse import unquote, urljoin

import fsspec.config
import urllib3

from tileknn.errors import RefusedError, SetupError
from tileknn.storage.location.failures import DENIED, Failure, StatusError
from tileknn.storage.location.retries import redact

_TIMEOUT = urllib3.Timeout(connect=15, read=60)
_MOST_REDIRECTS = 10
_OPEN_CONNECTIONS = 32
_RANGE = re.compile(r"bytes (\d+|\*)(?:-\d+)?/(\d+)")
_ABSENT, _PAST_THE_END = (404, 410), 416
_SEEN_ENDS: set[int] = set()  # A hash of the URL and the length, for each body that ended by hanging up.


class UnconfirmedEndError(ConnectionError):
    """A body without a length has ended at a new place. Only a second answer shows if that is its true
    end."""


class Answer:
    """A server's answer, with its body still to be read. Whatever a retry may mend is a plain exception."""

    def __init__(self, url: str, start: int | None = None, stop: int | None = None) -> None:
        """Send the request. With `start` it asks for a range, but may get the whole file: see `is_range`."""
        if start is not None:
            self._request(url, {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"})
            span = _RANGE.fullmatch(self._response.headers.get("Content-Range", ""))
            if span and span[1] in (str(start), "*") and not self._encoding:
                self.is_range, self.size = True, cast(int | None, int(span[2]))
                return
            if self._response.status != 200:  # Such as a range of compressed bytes, which is of no use.
                self.close()
                start = None
        if start is None:
            self._request(url, {})
        self.is_range, self.size = False, None if self._encoding else self._response.length_remaining
        if self._response.status != 200:
            self.close()
            raise ConnectionError(f"the server answers {self._response.status} where the file was asked for")

    def _request(self, url: str, headers: dict[str, str]) -> None:
        """Send the request, and note what its headers say. Raises for a status or an encoding that is of no
        use."""
        self._response = response = _get(url, {"Accept-Encoding": "identity", **headers})
        self._body, self._url, self._received = cast(IO[bytes], response), url, 0
        self._encoding = response.headers.get("Content-Encoding", "").lower().replace("identity", "")
        is_chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
        self._marks_end = is_chunked or bool(self._encoding) or response.length_remaining is not None
        tag = response.headers.get("ETag", "")
        self.tag = "" if tag.startswith("W/") else tag  # A weak one may stay the same while the bytes change.
        written = response.headers.get("Last-Modified", "")
        self.stamp, self.written_seconds = self.tag or written, 0
        with suppress(ValueError):
            self.written_seconds = int(email.utils.parsedate_to_datetime(written).timestamp())
        self.is_html = "html" in response.headers.get("Content-Type", "")
        try:
            _check_status(response, url)
            if self._encoding in ("gzip", "x-gzip"):  # urllib3 would not notice that it is cut off.
                self._body = cast(IO[bytes], gzip.GzipFile(fileobj=self._body))
            elif self._encoding:
                raise SetupError(
                    f"{redact(url)} is sent with the Content-Encoding {self._encoding}, and only gzip is "
                    "read. Download the file."
                )
        except BaseException:
            self.close()
            raise

    def read(self, count: int | None = None) -> bytes:
        """Read `count` bytes of the body, or all. There are fewer only at its end."""
        if self._response.status == _PAST_THE_END:
            return b""
        pieces, left = [], 2**63 if count is None else count
        while left and (piece := self._body.read(min(left, 2**26))):
            pieces.append(piece)
            left -= len(piece)
        self._received += sum(map(len, pieces))
        is_unsure = left and not self._marks_end and not self.is_range
        if is_unsure and (end := hash((self._url, self._received))) not in _SEEN_ENDS:
            _SEEN_ENDS.add(end)
            raise UnconfirmedEndError("the server hangs up at another place each time")
        return b"".join(pieces)

    def close(self) -> None:
        _release(self._response)


def _check_status(response: urllib3.BaseHTTPResponse, url: str) -> None:
    status, answer = response.status, f"the server answers {response.status} {response.reason}"
    if status in _ABSENT:
        raise FileNotFoundError
    if status in DENIED:
        raise RefusedError(
            f"{redact(url)}: access denied ({answer}). Check the credentials, and that a signed URL is whole "
            "and has not expired. Some servers also say this of a file that is not there."
        )
    if status >= 400 and not Failure(status).is_lasting:
        raise StatusError(answer, status, response.headers)
    if status >= 300 and status != _PAST_THE_END:
        raise RefusedError(f"{redact(url)}: {answer}. Check the URL, and that its signature has not expired.")


def _get(url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
    """Send a GET and follow its redirects, such that each server gets only its own credentials and proxy."""
    try:
        first = target = urllib3.util.parse_url(url)
        private = {**fsspec.config.conf.get(first.scheme, {}).get("headers", {}), **_login(first)}
        for _ in range(_MOST_REDIRECTS):
            is_first_server = (target.scheme, target.netloc) == (first.scheme, first.netloc)
            response = _connections(_proxy_for(target)).request(
                "GET",
                address := target._replace(auth=None, fragment=None).url,
                headers=headers | (private if is_first_server else {}),
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            if not (moved_to := response.get_redirect_location()):
                return response
            _release(response)
            target = urllib3.util.parse_url(urljoin(address, moved_to))
    except urllib3.exceptions.LocationValueError:  # Its message would hold the password.
        raise SetupError(
            f"{redact(url)} is no valid URL, or leads to none. In a password, write / as %2F, ? as %3F and "
            "# as %23."
        ) from None
    except urllib3.exceptions.SSLError as error:
        if not isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
            raise
        raise SetupError(
            f"{redact(url)}: the server's certificate is not trusted ({cause.verify_message}). If a private "
            "authority signed it, set SSL_CERT_FILE to that authority's certificate."
        ) from None
    raise RefusedError(f"{redact(url)}: the server redirects without end, perhaps to a login. Check the URL.")


def _login(url: urllib3.util.Url, header: str = "basic_auth") -> dict[str, str]:
    return urllib3.make_headers(**{header: unquote(url.auth, "latin-1")}) if url.auth else {}  # type: ignore[arg-type]


def _proxy_for(url: urllib3.util.Url) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme or "")
    return None if not proxy or urllib.request.proxy_bypass(url.netloc or "") else proxy


@functools.cache
def _connections(proxy: str | None) -> urllib3.PoolManager:
    options = {"maxsize": _OPEN_CONNECTIONS, "timeout": _TIMEOUT, "retries": False}
    if proxy is None:
        return urllib3.PoolManager(**options)  # type: ignore[arg-type]
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    return urllib3.ProxyManager(address.url, proxy_headers=_login(address, "proxy_basic_auth"), **options)  # type: ignore[arg-type]


def _release(response: urllib3.BaseHTTPResponse) -> None:
    """Keep the connection for the next request, unless much of the body is unread."""
    if response.length_remaining is not None and response.length_remaining <= 2**14:
        response.drain_conn()
    response.close()
    response.release_conn()
