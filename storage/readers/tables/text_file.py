"""Reads a text file of any encoding, compressed or not, as lines or as passages of whole records."""

import codecs
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice

from tileknn.errors import InputError
from tileknn.marks import as_typed
from tileknn.storage.limits import MAX_FEATURES, MAX_LINE_BYTES
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.raw_array import check_room
from tileknn.storage.readers.content.compression import damaged, decompressed
from tileknn.storage.readers.content.unread import refuse_binary
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.tables.records import (
    Passage,
    closed_quotes,
    count_byte,
    count_lines,
    line_end,
    open_quote,
    record_end,
    split_records,
)
from tileknn.storage.readers.values.numerals import Notation

PIECE_BYTES = 2**18
HEAD_LINES, _HEAD_BYTES = 200, 2**17
WIDE_COLUMNS = 10_000  # Past this, the time that Arrow spends on each outweighs its speed.
# What a cell of a wide line takes as Python objects, in all the tables that a job has open: as a column,
# as a column whose name each line repeats, and as one number of a vector.
_COLUMN_BYTES, _KEY_BYTES, _ITEM_BYTES = 1100, 2200, 600
BLANKS = b"\r\n\t ,;"
_UNWRITTEN = bytes(64)  # How a file ends that got its size, but not all of its content.
_MARKED_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # Longer marks first.
_OPEN_AT_LINE_END = re.compile(rb'"(?<![^\t\r\n]")(?:[^"\r\n]++|"")*+[\r\n]')


class TextFile:
    """A file's text, which is handed on as UTF-8. Each pass reads the file anew."""

    # Known only where the text is of our own making.
    separator: str | None = None
    notation: Notation | None = None

    def __init__(self, location: Location, request: Request) -> None:
        self.location, self.name, self._named = location, str(location), request.encoding
        self._memory = request.memory
        self._expansion = 1.0  # Bytes of text for each stored byte, as far as the file has been read.
        try:
            "".encode(self._named or "utf-8")
        except LookupError:
            raise InputError(
                f"`--encoding {as_typed(self._named)}` is unknown. Try utf-8, utf-16 or cp1252."
            ) from None
        # Unicode needs no remembering: a later file is UTF-8, or has its own mark.
        usual = codecs.lookup(request.usual.get("encoding", "utf-8")).name
        self._remembered = None if self._named or usual.startswith("utf") else usual

    def size(self) -> float:
        """An estimate of the text's bytes, once some have been read."""
        return self._expansion * self.location.size()

    def _pieces(self) -> Iterator[bytes]:
        """The text, cut anywhere, without a byte-order mark."""
        with self.location.open() as stored, decompressed(stored, str(self.location)) as stream:
            raw = stream.read(PIECE_BYTES)
            marked = next((name for name in _MARKED_ENCODINGS if raw.startswith("\ufeff".encode(name))), None)
            if not (marked or self._named):
                refuse_binary(self.location, raw)
            encoding = marked or self._named or self._remembered or "utf-8"
            decoder, line, size = codecs.getincrementaldecoder(encoding)(), 1, 0
            tail = b""
            while True:
                if encoding == self._remembered:
                    self._refuse_utf8(raw)
                try:
                    text = decoder.decode(raw, final=not raw)
                    piece = (text if size else text.removeprefix("\ufeff")).encode()
                except UnicodeError as error:
                    raise self._undecodable(error, encoding, line) from None
                if not raw and tail == _UNWRITTEN:
                    raise damaged(str(self.location), "its last bytes are all zeros")
                if not raw:
                    return
                tail = (tail + piece[-len(_UNWRITTEN) :])[-len(_UNWRITTEN) :]
                line, size = line + (count_byte(piece, "\n") or count_byte(piece, "\r")), size + len(piece)
                self._expansion = size / stored.tell()
                yield piece
                raw = stream.read(PIECE_BYTES)

    def _undecodable(self, error: UnicodeError, encoding: str, line: int) -> InputError:
        if isinstance(error, UnicodeDecodeError):
            line += count_lines(error.object[: error.start].decode(encoding, "ignore").encode())
        return InputError(
            f"{self.location}, line {line}: the text is not valid {encoding}. Save it as UTF-8, or name its "
            "encoding with `--encoding`, such as cp1252 (Western European), cp1250 (Central European), "
            "cp1251 (Cyrillic), gbk or big5 (Chinese), shift_jis (Japanese) or cp949 (Korean)."
        )

    def _refuse_utf8(self, raw: bytes) -> None:
        """Refuse UTF-8 where an older encoding is remembered, which would garble it without an error."""
        text = raw.decode(errors="replace").removesuffix("\ufffd")  # A piece may end inside a character.
        if not text.isascii() and "\ufffd" not in text:
            raise InputError(
                f"{self.location} looks like UTF-8, but earlier files were read as {self._remembered}. "
                f"Say which it is with `--encoding utf-8` or `--encoding {self._remembered}`."
            )

    def lines(self) -> Generator[bytes]:
        """Yield each line, with its line ending."""
        rest, count = b"", 0
        for piece in self._pieces():
            *complete, rest = (rest + piece).splitlines(keepends=True) or [b""]
            if len(complete[0] if complete else rest) > MAX_LINE_BYTES:
                raise self._too_long(count + 1)
            count += len(complete)
            yield from complete
        yield rest

    def first_lines(self) -> list[bytes]:
        with closing(self.lines()) as lines:
            return list(islice(lines, HEAD_LINES))

    def passages(self, size: int, separator: str, padded: bool, start: int, line: int) -> Iterator[Passage]:
        """Passages of about `size` bytes, from byte `start` of the text on, which begins line `line`."""
        for passage in self._cut(size, separator, padded, start, line):
            if len(passage.content) > size + PIECE_BYTES:  # Only a long line makes it so.
                is_json = separator == " " and passage.content.startswith((b"{", b"["))
                marks = b"," if is_json else separator.encode()
                _check_widths(self.name, passage.numbered_lines(), marks, self._memory)
            if separator == "\t" and _OPEN_AT_LINE_END.search(passage.content):
                self._refuse_swallowed_rows(passage, padded)
            yield passage

    def _refuse_swallowed_rows(self, passage: Passage, padded: bool) -> None:
        """Refuse rows that a stray quote has made one cell. Many programs that write tabs quote nothing."""
        lines = passage.content.splitlines(keepends=True)
        for first, cells, last in split_records(enumerate(lines), "\t", padded):
            tabs = {line.count(b"\t") for line in lines[first : last + 1]}
            if first < last and len(cells) > 1 and tabs == {len(cells) - 1}:
                raise InputError(
                    f"{self.location}, lines {passage.line + first} to {passage.line + last} look like rows, "
                    "but quotes make one cell of them. If the first quote is part of its cell, put that cell "
                    'in quotes and write its own twice, as in """we".'
                )

    def _cut(self, size: int, separator: str, padded: bool, start: int, line: int) -> Iterator[Passage]:
        """Cut the text into passages, never within a line or a quoted cell."""
        quotes = closed_quotes(separator, padded)
        held: list[bytes] = []
        length, wanted = 0, size
        for piece in self._pieces():
            held.append(piece[start:])
            length += len(held[-1])
            start = max(0, start - len(piece))
            if length < wanted:
                continue
            # Most passages end in their last piece, which saves copying them twice.
            last = line_end(held[-1], len(held[-1]) - 1)
            content, rest = b"".join([*held[:-1], held[-1][:last]]), held[-1][last:]
            end = record_end(content, len(content) - (not last), quotes)
            held, content = [content[end:] + rest], content[:end]
            length = len(held[0])
            if content:
                lines = count_lines(content)
                yield Passage(content, line, lines)
                line += lines
            if length > MAX_LINE_BYTES:
                raise self._unended(held[0], line, quotes)
            wanted = min(max(size, 2 * length), MAX_LINE_BYTES + 1)
        content = b"".join(held)
        if content:
            content += b"" if content.endswith(b"\n") else b"\n"
            end = record_end(content, len(content), quotes)
            lines = count_lines(content[:end])
            if end:
                yield Passage(content[:end], line, lines)
            if end < len(content):
                raise self._unended(content[end:], line + lines, quotes)

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.location}, line {line} is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. "
            "Rows that wide belong in Parquet lists, .npy or Zarr."
        )

    def _unended(self, rest: bytes, line: int, quotes: re.Pattern[bytes]) -> InputError:
        if open_quote(rest, len(rest), quotes) < 0:
            return self._too_long(line)
        return InputError(
            f"{self.location}, line {line}: a quoted cell is never closed, so the rows after it cannot be "
            'told apart. Close the quote; a quote inside a quoted cell is written twice ("").'
        )


def read_head(text: TextFile, memory: int) -> tuple[list[bytes], float]:
    """The first lines, and an estimate of the whole text's size in bytes."""
    head: list[bytes] = []
    filled = size = 0
    is_whole = True
    with closing(text.lines()) as lines:
        for line in lines:
            head.append(line)
            filled, size = filled + bool(line.strip(BLANKS)), size + len(line)
            if filled >= HEAD_LINES or size > _HEAD_BYTES * (1 if filled > 8 else 8 if filled > 2 else 256):
                is_whole = False
                break
    _check_widths(text.name, enumerate(head, 1), b",;\t| ", memory)
    return head, size if is_whole else text.size()


def _check_widths(name: str, lines: Iterable[tuple[int, bytes]], separators: bytes, memory: int) -> None:
    """Refuse lines that have too many cells, before anything splits them."""
    needed = 0
    for number, line in lines:
        cells = 1 + max(map(line.count, separators)) if len(line) > WIDE_COLUMNS else 0
        if cells > MAX_FEATURES + WIDE_COLUMNS:
            raise InputError(
                f"{name}, line {number} has {cells:,} columns, and the limit is {MAX_FEATURES:,} features."
            )
        if cells > WIDE_COLUMNS:
            has_vectors = 0 < line.lstrip().count(b"[", 1) < cells // 100
            each = _ITEM_BYTES if has_vectors else _KEY_BYTES if line.startswith(b"{") else _COLUMN_BYTES
            needed = max(needed, cells * each)
    check_room(f"A line of {name}", needed, memory, "save the rows as an array")
