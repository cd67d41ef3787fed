"""The columns that are categories, and those that are left out unasked: by name, or after the survey."""

import re
from collections.abc import Collection, Sequence

from tileknn.errors import InputError
from tileknn.storage.readers.columns.source_columns import NAMELESS, SourceColumns, name_key
from tileknn.storage.readers.source import Request

_ID_WORDS = frozenset({"id", "uuid", "guid"})
_JOINED_ID = re.compile(
    "(row|user|customer|cust|client|patient|passenger|person|member|student|employee|subject|sample|record"
    "|order|account|product|item|session|transaction)id"
)
_AMOUNT_WORDS = frozenset(
    {"price", "cost", "amount", "fare", "rent", "salary", "wage", "income", "revenue", "sales", "value"}
)
NAMED_LIKE_ID, KEPT = "named like an id", "named in --keep"


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_named_like_amount(name: str) -> bool:
    """Whether a name means money, as `SalePrice` and `monthly_rent` do, and `price_code` does not."""
    return bool(_AMOUNT_WORDS.intersection(_words(name)[-1:]))


def is_named_like_id(name: str) -> bool:
    """Whether a name means an id, as `User ID`, `customerID` and `userid` do, and `paid` and `ID1` do not."""
    words = _words(name)
    return bool(words and ({words[0], words[-1]} & _ID_WORDS or _JOINED_ID.fullmatch(words[-1])))


def left_out_unasked(columns: SourceColumns, request: Request, roles: dict[str, int]) -> dict[int, str]:
    """The training columns that their names, or the survey, show to be no features."""
    if request.kinds is None or request.like is not None or request.features is not None:
        return {}
    found = {columns.require(name, "--drop"): reason for name, reason in request.kinds.left_out.items()}
    kept = set(map(columns.named, request.keep)) - set(map(columns.find, request.kinds.categories))
    found |= {at: KEPT for at in kept if at is not None and at not in roles.values()}
    if columns.names is None or columns.doubtful is None:
        return found
    taken = {*columns.unfit, *kept, *roles.values(), *map(columns.find, request.drop)}
    free = [at for at in range(columns.count) if at not in taken]
    named = set(map(columns.find, request.kinds.categories)) | set(columns.lists)
    ids = [at for at in free if at not in named and is_named_like_id(columns.names[at])]
    return found | dict.fromkeys(ids if len(free) > 1 else (), NAMED_LIKE_ID)


def folder_categories(columns: SourceColumns, request: Request) -> list[int]:
    """The partition columns that --categorical names. Others often say only when rows were saved."""
    named = request.kinds.categories if request.kinds and request.like is None else ()
    return [at for at in columns.folder_cells if name_key(columns.name(at)) in map(name_key, named)]


def names_to_drop(columns: SourceColumns, request: Request, unasked: Collection[int]) -> list[str]:
    """The names of the columns left out unasked, which go as if by --drop, in matching files too."""
    if like := request.like:
        held = set(map(like.name, like.categories))
        return [name for name, reason in like.left_out.items() if reason != NAMELESS and name not in held]
    spare = set(map(columns.find, request.kinds.categories)) if request.kinds else set()
    return [columns.name(at) for at in unasked if at not in spare]


def find_categories(
    columns: SourceColumns, request: Request, features: Sequence[int]
) -> dict[int, tuple[str, ...]]:
    categories: dict[int, tuple[str, ...]] = {}
    if request.like is not None:
        categories = dict.fromkeys(request.like.categories, ())
    elif request.kinds is not None:
        for name, values in request.kinds.categories.items():
            if (at := columns.require(name, "--categorical")) not in features:
                raise InputError(
                    f"{columns.source}: column {columns.title(at)} is `--categorical`, but it is no feature. "
                    "Take it out of `--categorical`, or check `--features`, `--drop` and the roles."
                )
            categories[features.index(at)] = values
    if categories and any(at in features for at in columns.lists):
        raise InputError(
            f"{columns.source}: a list column cannot be joined to categories. Choose one or the other with "
            "`--features`."
        )
    return dict(sorted(categories.items()))
