"""One self-contained HTML page about a result."""

import logging

# Matplotlib is imported here first, without the long warning that it gives where there is no writable home.
_logger = logging.getLogger("matplotlib")
_level = _logger.level
_logger.setLevel(logging.ERROR)
try:
    import matplotlib.figure
    import matplotlib.style  # noqa: F401
finally:
    _logger.setLevel(_level)
