"""Find labels that are probably not what was meant: amounts, and one class in two spellings."""

import re
from collections.abc import Iterable, Iterator, Mapping

from tileknn.errors import InputError
from tileknn.storage.readers.columns.categories import by_value
from tileknn.storage.readers.columns.names import is_named_like_amount
from tileknn.storage.readers.values.numerals import is_number
from tileknn.storage.rows import slices
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.labels import clean_label, label_text, loose_key
from tileknn.storage.wording import list_some, quoted

_FEW_CLASSES = 10  # Half stars from 0.5 to 5.0 are classes even if each comes once.
_FRACTION = re.compile(r"[.,]\d*[1-9]\d*(e[-+]?\d+)?$", re.IGNORECASE)


def check_labels(dataset: Dataset) -> list[str]:
    """Refuse training labels that are amounts, and return the warnings about doubtful ones."""
    if "label" not in dataset.layout.roles:
        return []
    if _are_amounts(dataset):
        raise InputError(
            f"{dataset.name}: `--label` has {dataset.class_count:,} different numbers in {len(dataset):,} "
            "rows, which look like amounts and not classes. To predict them, use `--target` in place of "
            "`--label`. If they are codes, put a letter before each."
        )
    warnings = []
    if _are_scattered_numbers(dataset):
        warnings.append(
            f"`--label` has {dataset.class_count:,} different numbers in {len(dataset):,} rows, and each is "
            "a class. If they are amounts, use `--target` in place of `--label`."
        )
    return warnings + look_alike("These labels", "are separate classes", _names(dataset))


def look_alike(subject: str, effect: str, values: Iterable[str]) -> list[str]:
    """Warn of the pairs among these distinct values that may be one value in two spellings."""
    first: dict[int, str] = {}  # By hash, and cut short, since labels may be long.
    pairs = []
    for value in values:
        if (key := hash(loose_key(value))) in first:
            pairs.append(f"{quoted(first[key])} and {quoted(value)}")
        first.setdefault(key, value[:41])
    remedy = "Unless that is meant, spell them in one way"
    return [f"{subject} look alike, and {effect}: {list_some(pairs, 5)}. {remedy}."] if pairs else []


def respelled(subject: str, meant: Mapping[str, str]) -> list[str]:
    """Warn of the values that were taken for training values of another spelling."""
    pairs = [
        f"{quoted(one)} is taken for {quoted(known)}"
        for one, known in meant.items()
        if by_value(clean_label(one)) != by_value(clean_label(known))
    ]
    warning = f"{subject} spells values in other ways than the training rows do: {list_some(pairs, 5)}."
    return [warning] if pairs else []


def _are_amounts(dataset: Dataset) -> bool:
    """Whether the labels are amounts, such as prices. They must be many different numbers, and fractions, a
    unit or the column's name must show that they are not codes."""
    if dataset.layout.text_rule == "as_typed" or not _are_many(dataset):
        return False
    if is_named_like_amount(dataset.layout.roles.get("label", "")) and _are_scattered_numbers(dataset):
        return True
    assert dataset.stored_classes is not None
    if dataset.stored_classes.dtype.kind != "f" and not dataset.layout.untyped:
        return False
    has_sign = False
    for name in _names(dataset):
        if not is_number(number := name.strip("$€£¥% ")):
            return False
        has_sign = has_sign or number != name or bool(_FRACTION.search(number))
    return has_sign


def _are_many(dataset: Dataset) -> bool:
    return dataset.class_count > _FEW_CLASSES and dataset.class_count**2 > 4 * len(dataset)


def _are_scattered_numbers(dataset: Dataset) -> bool:
    """Whether the labels are many numbers with wide gaps, as whole prices are, but product numbers too."""
    stored = dataset.stored_classes
    if stored is None or stored.dtype.kind not in "if" or not _are_many(dataset):
        return False
    numbers = stored.read(0, dataset.class_count)
    return bool(float(numbers.max()) - float(numbers.min()) > 10 * len(numbers))


def _names(dataset: Dataset) -> Iterator[str]:
    for classes in () if dataset.stored_classes is None else slices(dataset.stored_classes, 2**10):
        yield from map(label_text, classes.tolist())
