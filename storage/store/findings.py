"""What a job found: the part of its summary that is stored with its output, as JSON."""

from typing import NotRequired, TypedDict


class ClassScores(TypedDict):
    """How well one class is predicted."""

    precision: float
    recall: float
    f1: float
    support: int


class Scores(TypedDict, total=False):
    """How well the rows with a known truth are predicted: classes have the first keys, numbers the last."""

    rows: int
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    roc_auc: float  # Of a prediction with `--proba`.
    correct: int
    per_class: dict[str, ClassScores]
    confusion: list[list[int]]
    rmse: float
    mae: float
    r2: float


class CoverageFindings(TypedDict, total=False):
    """What the intervals or the sets of classes were asked to hold, and how they have turned out."""

    asked: float
    calibration_rows: int
    mean_width: float  # Of the intervals.
    mean_size: float  # Of the sets,
    empty_sets: int  # and how many hold no class.
    reached: float  # The share that hold the truth,
    rows: int  # of so many that have one.


class ColumnDrift(TypedDict):
    """How far one column has moved from the training set's."""

    name: str
    shift: float
    change: NotRequired[str]  # What it has done, in words. Results of version 1 do not say.
    # Of a number.
    training_mean: NotRequired[float]
    training_std: NotRequired[float]
    mean: NotRequired[float]
    std: NotRequired[float]
    # Of a category: the value whose share has changed most, and the rows with one that training never saw.
    value: NotRequired[str]
    training_share: NotRequired[float]
    share: NotRequired[float]
    unseen: NotRequired[int]


class Drift(TypedDict, total=False):
    """How far a batch stands from the training set."""

    largest: float
    moved: list[str]
    columns: list[ColumnDrift]
    far_share: float
    new_units: dict[str, str]  # The columns that have grown or shrunk tenfold or more, and how.
    unseen: dict[str, int]  # As `Findings.unseen`.


class Features(TypedDict):
    """The columns that a job used, by name or position, and those that it left out unasked."""

    count: int
    numbers: list[str]  # The first thousand.
    categories: list[str]
    keys: NotRequired[list[str]]  # Text that `dedup` only tests for equality.
    left_out: dict[str, str]  # With the reason.


class SkippedRows(TypedDict):
    """The bad training rows that were left out: their number, and the first of them."""

    count: int
    rows: list[int]
    reasons: list[str]
    places: list[str]


class SettingScore(TypedDict):
    """One setting of a cross-validation, and its scores."""

    k: int
    metric: str
    weights: str
    scale: str
    mean: float
    std: float
    standard_error: float
    folds: list[float]


class Findings(TypedDict, total=False):
    """All that a job found. None of it depends on the time or the plan."""

    rows: int
    deleted_rows: int  # Those that only keep their places in the arrays, beside `rows`.
    warnings: list[str]
    features: Features | int  # Version 1 has only their number, and only for a dataset or a model.
    column_weights: dict[str, float]  # The given ones, or all if they were learned. The heaviest come first.
    # Of a dataset or a model.
    dtype: str
    classes: int
    appended: int
    replaced: int
    new_files: int
    skipped: int
    # Of a result.
    statuses: dict[str, int]
    masked: int  # A cube's pixels without values. They are among `rows`, but not among the unanswered.
    unanswered: int
    unscored: int  # Unanswered rows that have a truth, or are too bad to tell.
    rmse_with_withheld: float  # As if the rows that are too far had got their predictions.
    gates: list[str]  # A sentence for each that tripped.
    accepted: bool  # Whether it was held, and then released.
    skipped_training_rows: SkippedRows
    scores: Scores
    baseline: float  # The score of always answering the commonest class or the mean. In `cv`, by `scoring`.
    baseline_scores: dict[str, float]  # The same for each of `scores`, on the same rows.
    coverage: CoverageFindings
    drift: Drift
    unseen: dict[str, int]  # By category: the rows with a value that no training row has.
    escaped_cells: int
    pairs: int  # Within a radius.
    duplicates: int
    outliers: int  # The rows that score above 1.5.
    # Of a cross-validation.
    scoring: str
    results: list[SettingScore]
    best: SettingScore
    within_one_standard_error: SettingScore
    shortfall: str  # A sentence, if the best setting does not beat the baseline or never finds a class.
    hint: str  # A sentence on what else to try.
