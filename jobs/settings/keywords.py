"""The options as Python keywords, so that an editor can offer and check them.

Static tools cannot read `Settings`' table, so a test keeps these in step with it.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

FilePath = str | os.PathLike[str]
Role = Any  # A column's name or position, a file, or the values themselves.
ColumnList = str | int | Iterable[str | int]


class _JobKeywords(TypedDict, total=False):
    label: Role
    target: Role
    id: Role
    features: ColumnList | None
    feature_dim: str | None
    drop: ColumnList | None
    keep: ColumnList | None
    categorical: ColumnList | None
    impute: Literal["none", "median"] | None
    bad_rows: Literal["fail", "skip"]
    missing_chunks: Literal["fail", "fill"]
    header: bool | None
    separator: str | None
    decimal: str | None
    encoding: str | None
    na_is_text: bool
    output: FilePath | None
    overwrite: bool
    dry_run: bool
    quiet: bool
    memory: str | int | None
    workers: int | None
    cluster: str | None
    client: Any
    worker_wait: float
    scratch: FilePath | None


class _SearchingKeywords(_JobKeywords, total=False):
    p: float | None
    packed_bits: bool | None
    column_weights: Mapping[Any, float] | str | None
    min_variance: float | None
    pca: int | None
    block_rows: int | None
    span_rows: int | None


class _OneSettingKeywords(_SearchingKeywords, total=False):
    k: int | None
    metric: str | None
    scale: str | None


class _VoteKeywords(TypedDict, total=False):
    temperature: float | None
    ties: Literal["nearest", "lowest"] | None
    class_weight: Literal["none", "balanced"] | None


class _ResultKeywords(TypedDict, total=False):
    where: str | None
    report: FilePath | None
    raw_text: bool


class ImportKeywords(_JobKeywords, total=False):
    """The keywords of `import_data`."""

    group: Role
    time: Role
    append: bool
    upsert: bool


class DeleteKeywords(TypedDict, total=False):
    """The keywords of `delete`."""

    encoding: str | None
    dry_run: bool
    memory: str | int | None


class _QueryKeywords(_OneSettingKeywords, _ResultKeywords, total=False):
    group: Role
    query_id: Role
    query_group: Role
    among: Literal["same-group", "other-groups"] | None
    rows: str | slice | range | tuple[int | None, int | None] | None
    max_drift: float | None
    max_unanswered: float | None


class SearchKeywords(_QueryKeywords, total=False):
    """The keywords of `search`."""

    radius: float | None
    include_self: bool
    update: bool


class DedupKeywords(_SearchingKeywords, _ResultKeywords, total=False):
    """The keywords of `dedup`."""

    group: Role
    prefer: Role
    among: Literal["same-group"] | None
    radius: float | None
    metric: str | None
    scale: str | None


class OutliersKeywords(_OneSettingKeywords, _ResultKeywords, total=False):
    """The keywords of `outliers`."""

    query_id: Role


class _ModelKeywords(_OneSettingKeywords, _VoteKeywords, total=False):
    weights: str | None
    coverage: float | None
    min_confidence: float | None
    max_distance_quantile: float | None


class FitKeywords(_ModelKeywords, total=False):
    """The keywords of `fit`."""

    group: Role
    time: Role


class PredictKeywords(_QueryKeywords, _ModelKeywords, total=False):
    """The keywords of `predict`."""

    truth: Role
    from_: Any
    neighbors: FilePath | None
    proba: bool
    min_accuracy: float | None
    max_rmse: float | None


class ValidationKeywords(_SearchingKeywords, _VoteKeywords, _ResultKeywords, total=False):
    """The keywords of `cross_validate`."""

    group: Role
    time: Role
    k: int | Iterable[int]
    metric: str | Iterable[str]
    weights: str | Iterable[str]
    scale: str | Iterable[str]
    proba: bool
    folds: int | Literal["loo"]
    holdout: float | None
    sample: int | None
    seed: int
    scoring: str | None
    save_model: FilePath | None
