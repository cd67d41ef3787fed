"""Users' text and numbers, as the page spells them."""

import re
from collections.abc import Sequence
from typing import Any

from tileknn.jobs.text import printable
from tileknn.storage.store.findings import SettingScore
from tileknn.storage.store.labels import label_text

SCORE_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "roc_auc": "ROC AUC",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
SCORE_NOTES = {
    "balanced_accuracy": "every class counts the same",
    "macro_f1": "precision and recall together",
    "roc_auc": "0.5 is chance",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "variance explained",
}
SHARE_SCORES = ("accuracy", "balanced_accuracy")

_POSITION = re.compile(r"0|[1-9][0-9]{0,9}")


def legible(text: str, most: int = 800) -> str:
    """Makes text printable. Long text loses its middle, since names that start alike often end unlike."""
    if len(text) > most:
        text = f"{text[: most * 2 // 3]}…{text[-(most // 3 - 1) :]}"
    return printable(text)


def class_name(label: Any, class_names: Sequence[str] | None) -> str:
    text = label_text(label)
    if class_names and _POSITION.fullmatch(text) and int(text) < len(class_names):
        return class_names[int(text)]
    return text


def number(value: float) -> str:
    """Spells a number with four significant digits, or with all those before the point."""
    text = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"
    return text.replace("-", "−")


def percent(share: float, decimals: int = 1) -> str:
    """Spells a share as a percentage, in which only none reads as 0%, and only all as 100%."""
    step = 10.0 ** -(decimals + 2)
    if 0 < share < step / 2:
        return f"<{step:.{decimals}%}"
    if 1 - step / 2 <= share < 1:
        return f">{1 - step:.{decimals}%}"
    return f"{share:.{decimals}%}"


def score(value: float, scoring: str) -> str:
    if scoring in SHARE_SCORES:
        return percent(value, 2)
    if scoring in ("macro_f1", "roc_auc", "r2") and value > -10:
        return f"{value:.4f}".replace("-", "−")
    return number(value)


def spread(setting: SettingScore) -> float:
    """A score's standard deviation over the folds, or its standard error if there is one fold."""
    return setting["std"] if len(setting["folds"]) > 1 else setting["standard_error"]


def scaling(scale: str) -> str:
    return "unscaled" if scale == "none" else f"{scale} scaling"
