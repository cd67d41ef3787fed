"""The limits that the docs state. Input past one is refused at once."""

MAX_FEATURES = 1_000_000
MAX_SPARSE_FEATURES = 2**31 - 1
MAX_FILLED_FEATURES = 2**17  # Of sparse training rows that an option needs dense. Every gene fits.
MAX_CLASSES = 250_000
MAX_NEIGHBORS = 10_000
MAX_GROUPS_LEFT_OUT = 10_000  # One at a time, each with a search of its own.
MAX_LINE_BYTES = 2**24
MAX_TEXT_BYTES = 4096  # Of an id, a label or a group, in UTF-8.
MAX_EXACT_INTEGER = 2**53  # Distances are computed in float64.
MAX_CATEGORY_VALUES = 10_000
