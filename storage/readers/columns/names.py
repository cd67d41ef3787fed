"""What the name of a column says of it."""

import re

_ID_WORDS = frozenset({"id", "uuid", "guid"})
_JOINED_ID = re.compile(
    "(row|user|customer|cust|client|patient|passenger|person|member|student|employee|subject|sample|record"
    "|order|account|product|item|session|transaction)id"
)
_AMOUNT_WORDS = frozenset(
    {"price", "cost", "amount", "fare", "rent", "salary", "wage", "income", "revenue", "sales", "value"}
)
_MEASURE_WORDS = _AMOUNT_WORDS | {"score", "count", "rate", "ratio", "length", "age", "confidence"}
# R calls a nameless first column `X` or `...1`.
_COUNTER = re.compile(
    r"(?:.* )?(?:no|nr|num|number|index|idx|row|rownames|rownum|rownumber|line|seq|serial|sno|obs|record"
    r"|counter)|n|i|1|level 0|编号|序号|番号|번호"
)
# What R and `reset_index` call the rows' numbers, which outlast a shuffle or a split.
_ROW_NUMBER = re.compile(r"index|idx|level 0|row ?(?:no|num|number|index|names)?")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_named_like_amount(name: str) -> bool:
    """Whether a name means money, as `SalePrice` and `monthly_rent` do, and `price_code` does not."""
    return bool(_AMOUNT_WORDS.intersection(_words(name)[-1:]))


def is_named_like_id(name: str) -> bool:
    """Whether a name means an id, as `User ID`, `userid` and `id_no` do, and `paid` and `id_score` do not."""
    if not (words := _words(name)) or words[-1] in _MEASURE_WORDS:
        return False
    return bool({words[0], words[-1]} & _ID_WORDS or _JOINED_ID.fullmatch(words[-1]))


def is_named_like_counter(name: str) -> bool:
    """Whether a name means a row's number, as `No.`, `row_number` and `#` do, and `age` does not."""
    return name in ("#", "№", "X") or bool(_COUNTER.fullmatch(" ".join(_words(name))))


def is_named_like_row_number(name: str) -> bool:
    """Whether a name means only a row's number, as `rownames` does, and `price_index` does not."""
    return bool(_ROW_NUMBER.fullmatch(" ".join(_words(name))))


def is_named_like_date(name: str) -> bool:
    """Whether a name means a date, as `signup_date` and `Date of birth` do, and `days_to_date` does not."""
    words = _words(name)
    return "date" in words[:1] + words[-1:] and words[-2:-1] != ["to"]
