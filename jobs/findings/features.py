"""What a job tells of its features: which columns they are, and which of their values look alike."""

from tileknn.jobs.findings.label_checks import look_alike
from tileknn.storage.layout import Layout
from tileknn.storage.readers.columns.column_kinds import KEPT
from tileknn.storage.store.findings import Features
from tileknn.storage.store.labels import loose_key

_NAMES_LISTED = 1000
_MARKED = {KEPT: "named in `--keep`"}  # A layout's own words are part of digests, so they cannot change.


def describe_features(layout: Layout) -> Features:
    """List the numbers, the categories and the columns left out, a dataset's spare ones among those."""
    categories = [name for name in map(layout.name, layout.categories) if name not in layout.left_out]
    listed = range(min(layout.width, _NAMES_LISTED + len(layout.categories)))
    return {
        "count": layout.width - len(layout.categories) + len(categories),
        "numbers": [layout.name(at) for at in listed if at not in layout.categories][:_NAMES_LISTED],
        "categories": categories,
        "left_out": {name: _MARKED.get(reason, reason) for name, reason in layout.left_out.items()},
    }


def alike_values(layout: Layout) -> list[str]:
    """Warn of each category that may hold one value in two spellings."""
    warnings = []
    for at, values in layout.categories.items():
        first: dict[str, str] = {}
        pairs = [(first.setdefault(loose_key(value), value), value) for value in values if value]
        twins = [(one, other) for one, other in pairs if one != other]
        if twins and layout.name(at) not in layout.left_out:
            warnings.append(look_alike(f"These values of column {layout.title(at)}", "do not match", twins))
    return warnings
