"""Resolves a training source's schema, and asks about all of its doubtful columns at once."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tileknn.errors import InputError
from tileknn.storage.column_advice import naming_the_features
from tileknn.storage.layout import Layout
from tileknn.storage.readers.columns.names import (
    is_named_like_date,
    is_named_like_id,
    is_named_like_row_number,
)
from tileknn.storage.readers.columns.source_columns import NAMELESS
from tileknn.storage.readers.columns.survey import Survey
from tileknn.storage.readers.columns.verdicts import (
    COPY_OF,
    DATE,
    FEW_VALUES,
    FREE_TEXT,
    MOST_VALUES_UNASKED,
    NUMBER,
    SurveyedColumn,
)
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.readers.values.numerals import is_inexact_integer
from tileknn.storage.schema import DECLARED_CATEGORY, SHARED_ID, Schema, Verdict, name_key
from tileknn.storage.wording import list_some

_EDGE_COLUMNS = 5000


def resolve_schema(
    open_with: Callable[[Request], Source], request: Request, source: Source, parts: int
) -> Schema:
    """The schema of a training source of `parts` files, which was opened with what the user has declared."""
    declared, layout = request.schema, source.layout
    assert declared is not None
    hints, named = layout.hints or {}, {at for at, values in layout.categories.items() if not values}
    free = set() if layout.hints is None else set(range(layout.width))
    texts = named | {at for at in free if _is_read_as_text(layout, at)}
    # To follow a million columns would take gigabytes, and counters and copies stand at a table's edges.
    numbers = {at for at in free - texts if min(at, layout.width - 1 - at) < _EDGE_COLUMNS}
    survey = Survey(open_with, request, source, parts).run(texts, numbers)
    if free and not survey.rows and declared.purpose == "search":  # Or else the query would get the blame.
        raise InputError(f"{source.name} has no usable rows. Check the step that wrote it.")
    verdicts = {}
    for at, facts in sorted(survey.columns.items()):
        name = layout.name(at) if layout.feature_names else None
        column = SurveyedColumn(name, hints.get(at), facts, survey.rows, survey.outcome, request)
        if at in named:
            verdicts[layout.name(at)] = column.as_category(DECLARED_CATEGORY.reason)
        elif (verdict := _verdict(column, declared, is_alone=layout.width == 1)) != NUMBER:
            verdicts[layout.name(at)] = verdict
    if sum(one.kind == "left out" and not one.is_doubt for one in verdicts.values()) == layout.width:
        verdicts = _with_a_feature(source, survey, verdicts, request)
    # A dataset knows its own categories, which were not surveyed if the user has named them again.
    verdicts = {name: one for name, one in declared.verdicts.items() if not named} | verdicts
    verdicts |= _shared_ids(open_with, request, layout, parts)
    if declared.purpose != "describe":
        _refuse_doubts(source, request, Schema(verdicts | _not_compared(layout, request), declared.purpose))
    matches_gaps = declared.purpose == "equal" and layout.hints is not None and "stored" not in hints.values()
    return Schema(
        verdicts, declared.purpose, matches_gaps and not (request.keep_missing or request.skip_bad_rows)
    )


def _shared_ids(
    open_with: Callable[[Request], Source], request: Request, layout: Layout, parts: int
) -> dict[str, Verdict]:
    """Verdicts on the id columns that are no features and whose values repeat. `cv` keeps the rows of one
    such id in one fold."""
    if not layout.unused_ids:
        return {}
    request = replace(request, roles={}, features=layout.unused_ids, schema=Schema(purpose="describe"))
    survey = Survey(open_with, request, open_with(request), parts).run(range(len(layout.unused_ids)), ())
    names = {layout.unused_ids[at]: facts for at, facts in survey.columns.items()}
    return {
        name: Verdict("left out", SHARED_ID)
        for name, facts in names.items()
        if SurveyedColumn(name, None, facts, survey.rows, None, request).reason_to_leave_out() == SHARED_ID
    }


def _is_read_as_text(layout: Layout, at: int) -> bool:
    hint, name = (layout.hints or {}).get(at), layout.name(at)
    if hint == "stored":
        return at in layout.categories
    return (
        hint is not None
        or is_named_like_id(name)
        or is_named_like_date(name)
        or is_named_like_row_number(name)
    )


def _verdict(column: SurveyedColumn, declared: Schema, *, is_alone: bool) -> Verdict:
    """Decide what becomes of one surveyed column, given what the rows are read for."""
    reason = None if column.request.features is not None else column.reason_to_leave_out()
    if is_alone and reason not in (FREE_TEXT, DATE):
        reason = None
    if reason is None:
        verdict = NUMBER if column.hint == "stored" else column.as_feature(is_alone=is_alone)
    else:
        verdict = Verdict("left out", reason)
    if declared.purpose == "equal" and (verdict.is_doubt or verdict.kind != "category"):
        facts = column.facts
        is_text = facts.words or facts.is_overfull or any(map(is_inexact_integer, facts.numbers))
        return Verdict("key", "it is compared as text") if is_text and column.hint != "stored" else NUMBER
    if reason is not None and declared.purpose == "near":
        return Verdict("left out", f"is {reason}, which has no distance", is_doubt=True)
    if reason is not None and declared.purpose == "import" and column.name is not None:
        # A query may need as a category what these rows alone make look like something else.
        most = MOST_VALUES_UNASKED if column.facts.words else FEW_VALUES * is_named_like_id(column.name)
        return verdict._replace(values=column.values * (reason != DATE and len(column.values) <= most))
    return verdict


def _with_a_feature(
    source: Source, survey: Survey, verdicts: Mapping[str, Verdict], request: Request
) -> dict[str, Verdict]:
    """Where every column would be left out, those that pair off with the outcome are features after all."""
    layout, restored = source.layout, {}
    for at, facts in survey.columns.items():
        if verdicts[layout.name(at)].reason in COPY_OF.values():
            column = SurveyedColumn(None, (layout.hints or {}).get(at), facts, survey.rows, None, request)
            restored[layout.name(at)] = column.as_feature(is_alone=True)
    if not restored:
        reasons = layout.left_out | Schema(verdicts).left_out
        found = list_some(f"{name!r} is {reason}" for name, reason in reasons.items())
        raise InputError(
            f"{source.name} has no column left to be a feature: {found}. Check `--separator`, or name the "
            "columns to use all the same with `--features`."
        )
    return {**verdicts, **restored}


def _not_compared(layout: Layout, request: Request) -> dict[str, Verdict]:
    """For `dedup` of a dataset, make a doubt of each column that its import left out and `--drop` does not
    name."""
    assert request.schema is not None
    is_one_vector = layout.feature_names is None and layout.positions is None
    if (
        not request.schema.compares_all
        or request.features
        or (request.schema.purpose == "near" and is_one_vector)
    ):
        return {}
    return {
        name: Verdict("left out", f"was left out by its import, as {reason}", is_doubt=True)
        for name, reason in layout.left_out.items()
        if reason != NAMELESS and name_key(name) not in map(name_key, request.drop)
    }


def _refuse_doubts(source: Source, request: Request, schema: Schema) -> None:
    """Refuse a table that has doubtful columns, with the options that settle them all."""
    if not (doubts := {name: one for name, one in schema.verdicts.items() if one.is_doubt}):
        return
    categories = [name for name, one in doubts.items() if one.kind == "category"]
    if any(one.kind == "number" for one in doubts.values()):
        options = naming_the_features(schema, source.layout, categories)
    else:
        options = request.dropping((name for name in doubts if name not in categories), categories)
    found = " ".join(f"Column {name!r} {one.reason}." for name, one in doubts.items())
    raise InputError(
        f"{source.name} has columns in doubt. {found} Mend the table, or run again with {options}."
    )
