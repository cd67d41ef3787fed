"""What a job tells of its features: which columns they are, and which of their values look alike."""

from tileknn.jobs.findings.label_checks import look_alike
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import ColumnUse
from tileknn.storage.layout import Layout, is_kept
from tileknn.storage.readers.columns.verdicts import NUMBER
from tileknn.storage.store.findings import Features, Findings

_NAMES_LISTED = 1000


def describe_features(layout: Layout) -> Features:
    """List the numbers, the categories and the columns that are left out, even if a dataset stores them."""
    layout = layout.without_checks()
    categories = [name for name in map(layout.name, layout.categories) if name not in layout.left_out]
    keys = [at for at, kind in layout.coded.items() if kind == "key"]
    listed = range(min(layout.width, _NAMES_LISTED + len(layout.categories) + len(keys)))
    numbers = [layout.name(at) for at in listed if at not in layout.categories and at not in keys]
    found = Features(
        count=layout.width - len(layout.categories) + len(categories),
        numbers=numbers[:_NAMES_LISTED],
        categories=categories,
        left_out=dict(layout.left_out),
    )
    if keys:
        found["keys"] = list(map(layout.name, keys))
    return found


def has_other_features(found: Findings, layout: Layout) -> bool:
    """Whether a finished job used other columns than these, or used them as other kinds."""
    then, now = found.get("features"), describe_features(layout)
    return isinstance(then, dict) and any(
        then.get(key) != now.get(key) for key in ("numbers", "categories", "keys")
    )


def describe_schema(source: Input, settings: Settings) -> list[ColumnUse]:
    """What becomes of each column of a table, and why. An array's plain numbers are not listed."""
    layout, verdicts = source.layout.without_checks(), {} if source.schema is None else source.schema.verdicts
    uses = {name: (role, f"named in `--{role}`") for role, name in layout.roles.items() if not is_kept(role)}
    for at in range(min(layout.width, _NAMES_LISTED)) if layout.is_table else ():
        kind = "category" if at in layout.categories else layout.coded.get(at, "number")
        uses[layout.name(at)] = kind, "as it was imported" if source.store else NUMBER.reason
    uses |= {name: ("left out", reason) for name, reason in layout.left_out.items()}
    for name, one in verdicts.items():
        uses[name] = (
            "in doubt" if one.is_doubt else one.kind,
            f"it {one.reason}" if one.is_doubt else one.reason,
        )
    uses |= dict.fromkeys(settings.drop, ("left out", "named in `--drop`"))
    return [ColumnUse(name=name, use=use, reason=reason) for name, (use, reason) in uses.items()]


def alike_values(layout: Layout) -> list[str]:
    """Warn of each category that may hold one value in two spellings."""
    warnings = []
    for at, values in layout.categories.items():
        if layout.name(at) not in layout.left_out:
            subject = f"These values of column {layout.title(at)}"
            warnings += look_alike(subject, "do not match", filter(None, values))
    return warnings
