"""What a store or an exported file says of itself, and the one place that reads each format version.

A field's name is its key in the stored JSON, so renaming one changes the format.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import xxhash

from tileknn.errors import InputError
from tileknn.storage.store.findings import Findings

if TYPE_CHECKING:  # `--help` needs this module, and no NumPy.
    from tileknn.storage.layout import TextRule

# A store has the lowest version that describes it, so that as many releases as possible can read it.
USUAL_VERSION, FORMAT_VERSION = 2, 3
_VERSION_3_FIELDS = (
    "categories_by_value",
    "coded",
    "vector_columns",
    "features_were_named",
    "deleted",
    "changed_from",
    "kept_types",
)
NEIGHBOR_PREFIX = "neighbor."  # Begins the name of a kept column that has a value for each neighbor.
VALUES_IN_MEMORY = "(values)"  # Stands for a role that was given as the values themselves.

Record = TypeVar("Record")


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class ReadingSettings:
    """How a training set was read."""

    label: str | None = None
    target: str | None = None
    id: str | None = None
    group: str | None = None
    time: str | None = None
    features: tuple[str, ...] | None = None
    drop: tuple[str, ...] | None = None
    bad_rows: str = "fail"
    missing_chunks: str = "fail"
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    na_is_text: bool = True
    categorical: tuple[str, ...] | None = None
    impute: str = "none"
    keep: tuple[str, ...] | None = None
    feature_dim: str | None = None


@dataclass(frozen=True)
class ModelSettings:
    """How a model finds neighbors and votes."""

    k: int
    metric: str
    p: float | str  # JSON has no infinity, so that is "inf".
    weights: str
    temperature: float
    ties: str
    class_weight: str
    scale: str
    min_variance: float | None
    pca: int | None
    min_confidence: float | None
    max_distance_quantile: float | None
    packed_bits: bool = False
    column_weights: Mapping[str, float] | str | None = None  # As given, or "auto". Only in format version 3.
    coverage: float | None = None


class InputRecord(NamedTuple):
    """Where an input was, without credentials, and what it held."""

    paths: tuple[str, ...] | None  # None for rows in memory.
    fingerprint: str


class KeptColumn(TypedDict):
    """A column that a result has copied from its queries."""

    name: str  # In a table.
    array: str  # The array that a table takes it from.
    type: str  # Its type in Parquet, as Arrow spells it.


class MapCoordinate(TypedDict):
    """A coordinate of a map. Its values are the array of its name."""

    dimensions: list[str]
    attributes: dict[str, Any]


class MapRecord(TypedDict):
    """The map that a result's rows make, if they are the pixels of a cube."""

    dimensions: list[str]
    shape: list[int]
    coordinates: dict[str, MapCoordinate]
    attributes: dict[str, Any]  # For each array of the result.


class TakenFile(TypedDict):
    """Where a file that a dataset has taken in was, and the rows of the import that took it."""

    path: str
    start: int
    stop: int
    repeats_ids: NotRequired[bool]  # If so, an upsert may take it in again.


class SparseShape(TypedDict):
    """What the arrays of sparse features do not say of themselves. The fields are `SparseRows`'s."""

    width: int
    longest: int


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What an output came from."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # All that shaped it, defaults spelled out.
    inputs: Mapping[str, InputRecord] = field(default_factory=dict)  # By part: train, query or source.
    run: str = ""  # A digest of both.

    @property
    def reading(self) -> ReadingSettings:
        return _record(ReadingSettings, self.settings)


@dataclass(frozen=True, kw_only=True)
class Manifest(Origin):
    """What every output records. A report or a file of neighbors records no more."""

    kind: str  # dataset, model, search, predict, cv, dedup, outliers, report or neighbors.
    summary: Findings = field(default_factory=Findings)
    arrays: tuple[str, ...] = ()
    image_shape: tuple[int, ...] | None = None
    class_names: tuple[str, ...] | None = None
    longest_text: int = 0  # The UTF-8 bytes of the longest id, label or group.
    unsettled: tuple[str, ...] = ()  # The arrays that a commit has yet to tidy.
    format_version: int = USUAL_VERSION
    map: MapRecord | None = None  # Only a result of format version 3 may have it.

    @property
    def version_id(self) -> str:
        """Tells this version of a store from any other."""
        return digest_of(self.to_json() | {"unsettled": ()})

    def holds_rows_of(self, version_id: str) -> bool:
        """Whether this is that version, or that version with rows appended."""
        return version_id == self.version_id

    def descends_from(self, version_id: str) -> bool:
        """Whether this is that version, but for rows that were appended or deleted since."""
        return self.holds_rows_of(version_id)

    @property
    def row_places(self) -> int:
        """The length of its arrays, in which deleted rows keep their places."""
        return self.summary["rows"] + self.summary.get("deleted_rows", 0)

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if name != "map" or value}
        return stored | {"inputs": {part: one._asdict() for part, one in self.inputs.items()}}


@dataclass(frozen=True, kw_only=True)
class DatasetManifest(Manifest):
    """A dataset's manifest: what its source said of itself, and which rows are bad."""

    rows: int
    feature_names: tuple[str, ...] | None
    roles: Mapping[str, str]
    untyped: bool
    array_path: str
    statuses: tuple[str, ...]
    skipped: int
    skipped_places: tuple[str, ...]
    sources: tuple[str, ...] = ()  # The fingerprints of the imports and appends of format version 1.
    # Format version 1 has none of these.
    source_columns: int | None = None
    dimensions: tuple[str, ...] | None = None
    text_rule: "TextRule" = "as_typed"
    positions: tuple[int, ...] | None = None
    categories: Mapping[str, list[str]] = field(default_factory=dict)  # By the feature's index.
    left_out: Mapping[str, str] = field(default_factory=dict)
    sparse: SparseShape | None = None
    digest: str = ""  # Of the content.
    chunk_digests: Mapping[str, str] = field(default_factory=dict)  # Of each array's whole chunks.
    grown_from: tuple[str, ...] = ()  # The last versions that appends turned into this one.
    taken_in: Mapping[str, TakenFile] = field(default_factory=dict)  # By fingerprint.
    version_1_rows: int = 0  # Its first rows, if it has grown from a dataset of that version.
    # Only format version 3 has these.
    categories_by_value: bool = True
    coded: Mapping[str, Literal["date", "key", "check"]] = field(default_factory=dict)  # By feature index.
    vector_columns: tuple[str, ...] = ()
    features_were_named: bool = False
    deleted: int = 0  # The rows that only keep their places.
    changed_from: tuple[str, ...] = ()  # The last versions from before its latest deletion or upsert.
    kept_types: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        later = _VERSION_3_FIELDS if self.format_version < 3 else ()
        return {name: value for name, value in super().to_json().items() if name not in later}

    @property
    def untracked_rows(self) -> int:
        """The first rows, whose files `taken_in` may lack."""
        return self.rows if self.format_version == 1 else self.version_1_rows

    @property
    def version_id(self) -> str:
        return self.digest or super().version_id

    def holds_rows_of(self, version_id: str) -> bool:
        return version_id in (self.version_id, *self.grown_from)

    def descends_from(self, version_id: str) -> bool:
        return self.holds_rows_of(version_id) or version_id in self.changed_from

    def description(self) -> dict[str, Any]:
        """All that bears on a job that reads the store, and nothing of how the store came about."""
        history = ("inputs", "run", "summary", "sources", "unsettled", "grown_from", "format_version")
        files, digests = ("taken_in", "version_1_rows", "changed_from"), ("digest", "chunk_digests")
        return {
            name: value for name, value in self.to_json().items() if name not in (*history, *files, *digests)
        }


@dataclass(frozen=True, kw_only=True)
class ModelManifest(DatasetManifest):
    """A model's manifest: a dataset's, and the names of the arrays that were fitted to its rows."""

    fitted_arrays: tuple[str, ...]

    @property
    def model_settings(self) -> ModelSettings:
        return _record(ModelSettings, self.settings)


@dataclass(frozen=True, kw_only=True)
class ResultManifest(Manifest):
    """The manifest of a result of `search`, `predict`, `cv`, `dedup` or `outliers`."""

    first_row: int = 0  # The first query's position in its input.
    training_rows: int
    chunks: int = 1
    typical_distances: tuple[float, ...] | None = None  # The training rows' own, by percentile.
    kept: tuple[KeptColumn, ...] = ()
    # For later jobs that build on a search. Format version 1 has neither.
    searched: Mapping[str, str] = field(default_factory=dict)  # By part: a digest of its features alone.
    training_version: str = ""  # If the training rows were a dataset.


@dataclass(frozen=True, kw_only=True)
class ExportManifest(ResultManifest):
    """The manifest of a result in a single file, with what reading its arrays back takes."""

    dtypes: Mapping[str, str]
    raw_text: bool
    k: int
    no_label: int = -1  # Where the labels are integers, the prediction of a row that has none.


_BY_KIND: dict[str, type[Manifest]] = {
    "dataset": DatasetManifest,
    "model": ModelManifest,
    "report": Manifest,
    "neighbors": Manifest,
}


def check_version(stored: Mapping[str, Any], name: str) -> None:
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this tileknn reads up to {FORMAT_VERSION}. "
            "Upgrade tileknn."
        )


def manifest_from_json(stored: Mapping[str, Any]) -> Manifest:
    """The manifest that any release so far has stored as this JSON."""
    inputs = {
        part: InputRecord(one["paths"] and tuple(one["paths"]), one["fingerprint"])
        for part, one in stored.get("inputs", {}).items()
    }
    record = _BY_KIND.get(stored["kind"], ExportManifest if "dtypes" in stored else ResultManifest)
    return _record(record, {**stored, "inputs": inputs})


def _record(record: type[Record], stored: Mapping[str, Any]) -> Record:
    values = {one.name: stored[one.name] for one in fields(record) if one.name in stored}  # type: ignore[arg-type]
    return record(**{name: tuple(one) if isinstance(one, list) else one for name, one in values.items()})
