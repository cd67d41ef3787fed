"""Rows that are images, as small PNG files."""

import math
from collections.abc import Sequence

import numpy as np

from tileknn.jobs.report.canvas import png_address
from tileknn.storage.rows import Array

_LONGEST_SIDE = 64
_COLOR_CHANNELS = (3, 4)  # A fourth is taken for opacity, and left out.


def pixel_columns(image_shape: Sequence[int] | None) -> Array | None:
    """The column behind each pixel of a thumbnail, as height × width × 1 or 3; None if it is no image."""
    shape = [length for length in image_shape or () if length > 1]
    if len(shape) == 2:
        shape.append(1)
    if len(shape) != 3:
        return None
    columns = np.arange(math.prod(shape)).reshape(shape)
    if shape[2] not in (1, *_COLOR_CHANNELS):
        if shape[0] not in _COLOR_CHANNELS:
            return None
        columns = np.moveaxis(columns, 0, 2)
    sides = columns.shape[:2]
    shrink = max(1, max(sides) / _LONGEST_SIDE)
    down, across = (np.linspace(0, side - 1, max(1, round(side / shrink))).round() for side in sides)
    return np.asarray(columns[down.astype(int)][:, across.astype(int), :3])


def thumbnails(pixels: Array) -> list[str]:
    """The addresses of PNG files of images × height × width × channels. One scale serves all, so that
    brightness can be compared. It comes from the values, since a dtype does not tell their range."""
    low, high = pixels.min() / 2, pixels.max() / 2  # Halved, so that their difference cannot overflow.
    levels = np.rint((pixels / 2 - low) / ((high - low) or 1) * 255).astype(np.uint8)
    return [png_address(np.broadcast_to(image, (*image.shape[:2], 3))) for image in levels]
