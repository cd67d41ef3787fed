"""Files on a web server, which can only be read."""

import errno
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import count, islice
from typing import IO, Any, BinaryIO, NoReturn, TypeVar
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

import xxhash

from tileknn.errors import InputChangedError, InputError, SetupError
from tileknn.storage.location.entry import FileEntry, Kind
from tileknn.storage.location.http import Answer, UnconfirmedEndError
from tileknn.storage.location.ranged_file import open_by_ranges
from tileknn.storage.location.retries import redact, with_retries

T = TypeVar("T")

_PIECE_BYTES = 2**18
_SMALL_BYTES = 2**23  # Worth downloading again for a range that the server will not send alone.
_HELD_BYTES = 2**22  # Of one file.
_PAGE = re.compile(rb"<!doctype html|<html", re.IGNORECASE)
# The parameters with which S3, CloudFront, Google and Azure sign a URL.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|x-id|response-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eiprstv]|s(pr|ip|rt|dd)|sk(oid|tid|[estv])",
    re.IGNORECASE,
)


@dataclass
class Held:
    """The cached bytes of one version of a file: all of a small one, or the first short ranges of a large
    one. Some readers open a file dozens of times, and some servers allow few requests a minute."""

    first: Answer
    ranges: dict[tuple[int, int], bytes] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class WebPath:
    """An http:// or https:// URL. A page counts as a folder, and its links as names."""

    url: str
    held: Held | None = None

    def __str__(self) -> str:
        return redact(self.url)

    def _get(self, use: Callable[[Answer], T], start: int | None = None, stop: int | None = None) -> T:
        def request() -> T:
            with closing(Answer(self.url, start, stop)) as answer:
                return use(answer)

        return _confirmed(request, self)

    def _headers(self) -> Answer:
        return self._get(lambda answer: answer, 0, 1)

    def kind(self) -> Kind | None:
        try:  # Many servers call any file HTML.
            is_page = self._get(lambda answer: answer.is_html and _PAGE.search(answer.read(2**10)), 0, 2**10)
        except FileNotFoundError:
            return None
        return "folder" if is_page else "file"

    def hold(self) -> Held:
        return Held(self._headers())

    def entry(self) -> FileEntry:
        return self.entry_of(self._headers())

    def entry_of(self, answer: Answer) -> FileEntry:
        # A query may choose among files that share a path and an ETag, and it is never recorded.
        parameters = parse_qsl(urlsplit(self.url).query, keep_blank_values=True)
        is_tagged = bool(answer.tag) and all(_SIGNING.fullmatch(name) for name, _ in parameters)
        changed_ns = answer.written_seconds * 10**9 if is_tagged else 0
        return FileEntry("", answer.size or 0, answer.stamp, is_tagged, changed_ns=changed_ns)

    def files(self) -> Iterator[FileEntry]:
        yield self.entry()

    def names(self) -> list[str]:
        path, mark, query = self.url.partition("?")
        links, folder = _Links(), urlsplit(f"{path}/")
        page = WebPath(f"{path}/{mark}{query}")._get(lambda answer: answer.read() if answer.is_html else b"")
        links.feed(page.decode(errors="replace"))
        names = set()
        for link in (urlsplit(urljoin(folder.geturl(), target)) for target in links.targets):
            parent, _, name = unquote(link.path).rstrip("/").rpartition("/")
            if name and (link.hostname, f"{parent}/") == (folder.hostname, unquote(folder.path)):
                names.add(name)
        return list(names)

    def open(self) -> BinaryIO:
        if (whole := self._held_whole()) is not None:
            return io.BufferedReader(io.BytesIO(whole))
        first = self._headers() if self.held is None else self.held.first
        if not first.is_range or first.size is None:
            return io.BufferedReader(_Download(self, first.size))
        return open_by_ranges(lambda start, stop: self._held_range(start, stop, first), first.size, str(self))

    def read(self, start: int, stop: int | None) -> bytes:
        if (whole := self._held_whole()) is not None:
            return whole[start:stop]
        return self._get(Answer.read) if (start, stop) == (0, None) else self._read_range(start, stop)

    def _held_whole(self) -> bytes | None:
        """The bytes of a small file that is held, which the first call fetches."""
        if self.held is None or not (size := self.held.first.size) or size > _HELD_BYTES:
            return None
        if (0, size) not in self.held.ranges:
            content, stamp = self._get(lambda answer: (answer.read(size + 1), answer.stamp))
            if len(content) < size and stamp == self.held.first.stamp:  # It may have been cut unseen.
                content = self._read_range(0, size, self.held.first)
            if (len(content), stamp) != (size, self.held.first.stamp):
                raise InputChangedError(self)
            self.held.ranges[0, size] = content
        return self.held.ranges[0, size]

    def _held_range(self, start: int, stop: int, first: Answer) -> bytes:
        # Without an ETag, only reading the file twice shows that it is of one version.
        if self.held is None or not first.tag or stop - start > 2 * _PIECE_BYTES:
            return self._read_range(start, stop, first)
        if (content := self.held.ranges.get((start, stop))) is None:
            content = self._read_range(start, stop, first)
            if sum(map(len, list(self.held.ranges.values()))) < _HELD_BYTES:
                self.held.ranges[start, stop] = content
        return content

    def _read_range(self, start: int, stop: int | None, first: Answer | None = None) -> bytes:
        """Read a range by as many requests as it takes. They must agree with `first`, an earlier answer."""

        def take(answer: Answer) -> tuple[bytes, Answer]:
            if first and answer.is_range and (answer.size, answer.stamp) != (first.size, first.stamp):
                raise InputChangedError(self)
            if answer.is_range:
                if not (content := answer.read()) and start < (answer.size or 0):
                    raise ConnectionError("the server sends an empty range")
                return content, answer
            for position in range(0, start, _PIECE_BYTES):
                answer.read(min(_PIECE_BYTES, start - position))
            content = answer.read(None if stop is None else stop - start)
            if start > _SMALL_BYTES and answer.read(1):  # Only its end is asked for just once.
                raise SetupError(
                    f"{self}: the server does not send byte ranges, and this file is read in many. Download "
                    "it, or use another server."
                )
            return content, answer

        pieces: list[bytes] = []
        while stop is None or start < stop:  # A server may send less than it was asked for.
            content, first = self._get(take, start, stop)
            pieces.append(content[: None if stop is None else stop - start])
            start += len(content)
            if not first.is_range or start >= (first.size or 0):
                break
        return b"".join(pieces)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InputError(f"Cannot write {self}: a web URL can only be read. Use a path or an s3:// URL.")

    check_writable = create = write = write_if = copy_to = remove_file = remove = _refuse


def _confirmed(request: Callable[[], T], path: WebPath) -> T:
    """Make a request with retries. If a body's end is in doubt, ask again at once, without a retry's wait."""

    def twice_if_unsure() -> T:
        try:
            return request()
        except UnconfirmedEndError:
            return request()

    return with_retries(twice_if_unsure, path)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class _Download(io.RawIOBase):
    """A file from a server that sends no ranges, as a seekable stream.

    Read from front to back, it takes one request and no room. When a reader turns back, it starts again, and
    from then on keeps what has come in a temporary file.
    """

    def __init__(self, path: WebPath, size: int | None) -> None:
        self._path, self._size, self._position = path, size, 0
        self._coming: Iterator[bytes] | None = None  # The rest of an answer. To drop it is to hang up.
        self._received, self._latest = 0, b""
        self._digests: dict[int, int] = {}  # Of each piece that has come, by its number.
        self._copy: IO[bytes] | None = None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while whence == os.SEEK_END and self._size is None:
            self._receive()
        position = offset + (0, self._position, self._size or 0)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._copy is None and self._position < self._received - len(self._latest):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            self._coming, self._received = None, 0
        while self._received <= self._position and (self._size is None or self._position < self._size):
            self._receive()
        if self._copy is None:
            start = self._position - self._received + len(self._latest)
            content = self._latest[start : start + len(buffer)]
        else:
            self._copy.seek(self._position)
            content = self._copy.read(len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _receive(self) -> None:
        """Fetch the next piece. After a failure, a new request skips the pieces that have come already."""

        def request() -> bytes:
            coming = self._coming or islice(self._pieces(), self._received // _PIECE_BYTES, None)
            self._coming = None  # After a failure, the next try sends a new request.
            piece = next(coming)
            self._coming = coming
            return piece

        piece = _confirmed(request, self._path)
        if self._copy is not None:
            self._copy.seek(self._received)
            self._copy.write(piece)
        self._received, self._latest = self._received + len(piece), piece or self._latest
        if len(piece) < _PIECE_BYTES:
            if self._size not in (None, self._received):
                raise InputChangedError(self._path)
            self._size = self._received

    def _pieces(self) -> Iterator[bytes]:
        """Request the file, and make sure that each piece is what an earlier answer had there."""
        with closing(Answer(self._path.url)) as answer:
            for number in count():
                digest = xxhash.xxh3_64_intdigest(piece := answer.read(_PIECE_BYTES))
                if self._digests.setdefault(number, digest) != digest:
                    raise InputChangedError(self._path)
                yield piece

    def close(self) -> None:
        self._coming = None
        if self._copy is not None:
            self._copy.close()
        super().close()
