"""One input, as it was when it was listed."""

from collections.abc import Iterable
from typing import Any

from tileknn.storage.location import Location
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.schema import name_key
from tileknn.storage.snapshot.checked_rows import CheckedRows, RowsInFiles
from tileknn.storage.snapshot.files import Files, identify, is_large, recall
from tileknn.storage.sparse_rows import FeatureRows
from tileknn.storage.store.group import Store, content_digest
from tileknn.storage.store.manifest import digest_of

_HELD_FILES = 4  # Each takes a few megabytes.


class Snapshot:
    """The stamps of all that a listing names. Take it before any of that is read."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._columns = listing, frozenset[str]()
        self._files = {
            location: Files(location, is_folder=is_folder, hold=number < _HELD_FILES)
            for number, (location, is_folder) in enumerate(listing.files().items())
        }

    @property
    def has_stamps(self) -> bool:
        """Whether a change in any of its files would show without reading them."""
        return all(files.has_stamps for files in self._files.values())

    @property
    def stored_bytes(self) -> int:
        return sum(entry.size for files in self._files.values() for entry in files.entries)

    def set_columns(self, names: Iterable[str]) -> None:
        """Say which columns are read. Only those of them that stand in folders' names count in the digest,
        so that other files stay the same wherever they are moved."""
        self._columns = frozenset(map(name_key, names))

    def identify(self, *, remember: bool) -> None:
        """Find out what the files hold, so that `confirm` can tell a `chmod` from a change."""
        identify([files for files in self._files.values() if files.has_stamps], remember=remember)

    def digest_if_worth_notes(self) -> str | None:
        """The digest under which facts about this input may be cached. None if the files are small, or would
        have to be read for it. It covers all columns in folders' names."""
        if not self.has_stamps or not is_large(files := list(self._files.values())):
            return None
        recall(files)
        if (digest := self.digest(columns=frozenset())) is None:
            return None
        return digest_of([digest, list(map(self._listing.folder_cells_of, self._listing.parts))])

    def digest(
        self, parts: list[Any] | None = None, columns: frozenset[str] | None = None, *, by_etags: bool = False
    ) -> str | None:
        """The digest of these parts or of all, once identified. None if one can be known only by its rows.
        With `by_etags`, it is the digest that release 0.2.0 gave."""
        digests: list[Any] = []
        columns = self._columns if columns is None else columns
        for part in parts or self._listing.all_parts():
            if isinstance(part, Store) and part.location is not None:
                digests.append(content_digest(part))
            else:
                files = [self._files[location] for location in self._listing.files_of(part)]
                digests += [one.etag_digest() if by_etags else one.digest for one in files] or [None]
                cells = {name_key(name): cell for name, cell in self._listing.folder_cells_of(part).items()}
                digests += [cell for cell in cells.items() if cell[0] in columns]
        return None if None in digests else digest_of(digests)

    def confirm(self, *, just_read: bool) -> None:
        """Raise `InputChangedError` if a file has changed."""
        for files in self._files.values():
            if files.has_stamps:
                files.confirm(just_read=just_read)

    def checked(self, in_place: FeatureRows | None) -> FeatureRows | None:
        """Wrap rows that are read in place, so that a change in them raises. None if they must be copied."""
        if not self.has_stamps:
            return None
        if not isinstance(in_place, RowsInFiles):
            return in_place
        roots: list[Location] = list(self._listing.files_of(self._listing.parts[0]))
        return CheckedRows(in_place, self._files[roots[0]]) if roots else in_place
