"""Matplotlib, kept apart from the user's own use of it, and its output as `data:` addresses.

No plot holds a user's text. Labels and legends are HTML, where the browser finds fonts for any script
and nothing is read as a formula.
"""

import base64
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.image import imsave

from tileknn.storage.rows import Array

INK, MUTED, GRAY = "#1c2430", "#5b6675", "#b9c0ca"
BLUE, ORANGE = "#2f6db5", "#e0762b"
PALETTE = (
    BLUE,
    ORANGE,
    "#2e9c6a",
    "#cf3f4f",
    "#8a63c7",
    "#8c5e3c",
    "#ea8fc6",
    "#e3c229",
    "#4cc3d9",
    "#9cc454",
)

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tileknn",  # Otherwise the ids in an SVG are random.
    "font.family": "DejaVu Sans",  # Only measured: it comes with Matplotlib, and is wider than the page's.
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GRAY,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 7),
    "grid.color": "#eceff3",
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "legend.frameon": False,
}
_STYLE_LOCK = threading.Lock()  # Matplotlib's settings belong to the whole process.


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """Gives a figure of this many inches, to be drawn and saved within the block."""
    with _STYLE_LOCK, style.context(_STYLE, after_reset=True):
        yield Figure((width, height), layout="constrained")


def plottable(values: Array) -> Array:
    """Clips values near the ends of float64, which some data use as markers and Matplotlib overflows on."""
    return np.clip(values, -1e300, 1e300)


def svg_address(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(
        stream, format="svg", dpi=144, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return _address("svg+xml", stream.getvalue().replace(b"'DejaVu Sans'", b"system-ui, sans-serif"))


def png_address(pixels: Array) -> str:
    """The `data:` address of a PNG file of these height × width × 3 bytes."""
    stream = io.BytesIO()
    imsave(stream, pixels, format="png", origin="upper", metadata={"Software": None})  # type: ignore[dict-item]
    return _address("png", stream.getvalue())


def _address(kind: str, content: bytes) -> str:
    return Markup("data:image/{};base64,{}").format(kind, base64.b64encode(content).decode())
