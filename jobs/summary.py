"""The summary of a command: what `--json` prints, and what a Python result holds."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from tileknn.storage.store.findings import Findings

JobName = Literal["import", "search", "predict", "fit", "cv", "dedup", "outliers", "delete"]


class CellSummary(TypedDict, total=False):
    """The cells that a job has arranged its training rows in, or has found in a model."""

    count: int
    skipped: float  # The share of the pairs of a query and a training row.
    bytes: int  # On disk: what they add to a model, or else the most that they take at once.


class StageSummary(TypedDict):
    """One stage of a plan."""

    name: str
    does: str
    tasks: int
    memory: int  # The peak of a process.
    disk: int  # The most that the whole job has on disk while this stage runs.


class ColumnUse(TypedDict):
    """What becomes of one column of a table."""

    name: str
    use: str  # A role, number, category, date, key, left out or in doubt.
    reason: str


class PlanSummary(TypedDict, total=False):
    """What a job would do, as `--dry-run` shows it."""

    rows: int
    features: int
    pairs: int  # Expected within a radius.
    training_rows: int
    searches: int
    workers: int
    blocks: int
    block_rows: int
    span_rows: int
    tasks: int
    memory_ceiling: int
    projected_memory: int
    bytes_to_read: int
    bytes_to_write: int
    stages: list[StageSummary]
    route: str
    cells: CellSummary


class BlockCounts(TypedDict):
    """The tasks of a search, and how many of them checkpoints spared."""

    total: int
    reused: int


class Ended(TypedDict, total=False):
    """How a command ended: its status, and the message and exit code of a failure."""

    status: str  # ok, gate_tripped, planned, error or (for `run`) failed.
    error: str
    exit_code: int


class Summary(Ended, Findings, total=False):
    """What a job found, and how this run of it went."""

    command: Literal[JobName, "export", "report", "run"]
    output: str | None
    report: str | None
    neighbors: str
    model: str | None
    already_done: bool
    deleted: int
    unknown_ids: int
    stages: list[str]  # Those that this run went through.
    route: str
    blocks: BlockCounts
    kernels: list[str]
    cells: CellSummary
    seconds: float
    peak_memory: int
    plan: PlanSummary
    schema: list[ColumnUse]  # In a dry run.
    # These three are there if a trial chose the scaling.
    scale: str
    scale_reason: str
    scale_is_default: bool  # Whether the job would have had the same without a trial.
    # The rest belong to `run`, or to one of its files.
    time: str
    job: str
    settings: dict[str, Any]
    input: str
    inputs: list[str]
    done: int
    failed: int
    held: int  # How many are held; for one file, True.
    rescored: bool
    files: list["Summary"]


class ArrayInfo(TypedDict):
    """The shape, type and chunking of one array of a store, as `info` shows them."""

    shape: tuple[int, ...]
    dtype: str
    chunk_rows: int


class InputInfo(TypedDict):
    """Where one of an output's inputs was, and the digest of what it held."""

    paths: Sequence[str] | None
    fingerprint: str


class Info(Ended, total=False):
    """What `info` tells of a dataset, model, result or source."""

    command: Literal["info"]
    path: str
    warnings: list[str]
    rows: int
    estimated_rows: int
    axes: dict[str, int]  # Of a cube's pixels, or of a map.
    kind: str
    format_version: int
    fingerprint: str | None
    inputs: dict[str, InputInfo]
    gates: list[str]
    accepted: bool
    features: int
    nonzeros: int  # If they are sparse.
    nonzeros_per_row: int  # Of a sparse source: the mean, rounded up.
    dtype: str
    feature_names: Sequence[str] | None
    categories: Sequence[str]  # Of a source: the features that are no numbers.
    image_shape: Sequence[int] | None
    roles: Mapping[str, str]
    schema: list[ColumnUse]
    class_names: Sequence[str] | None
    classes: list[Any]
    skipped: int
    deleted_rows: int
    settings: Mapping[str, Any]
    summary: Findings
    arrays: dict[str, ArrayInfo]
    verified: bool
    verified_chunks: int


def summary_of(findings: Findings) -> Summary:
    """Copy a job's findings into a summary, to which the facts of this run can be added."""
    return cast(Summary, findings.copy())
