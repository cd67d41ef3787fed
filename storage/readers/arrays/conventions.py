"""What stored numbers mean under the CF conventions, which netCDF and xarray follow."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.arrays.raw_array import DerivedArray, RawArray
from tileknn.storage.rows import Array

PACKING = ("scale_factor", "add_offset", "_Unsigned", "dtype", "_FillValue", "missing_value")
CF_ATTRIBUTES = (
    *(*PACKING, "valid_range", "valid_min", "valid_max", "units", "calendar"),
    *("coordinates", "bounds", "nodata", "nodatavals"),
)
_NANOSECONDS = {"nanosecond": 1, "microsecond": 10**3, "millisecond": 10**6, "second": 10**9}
_NANOSECONDS |= {"minute": 60 * 10**9, "hour": 3600 * 10**9, "day": 86400 * 10**9}
_TIME_UNITS = re.compile(
    r"(?P<unit>[a-z]+?)s? since (\d{1,4})-(\d\d?)-(\d\d?)(?:[ t](\d\d?)(?::(\d\d?)(?::(\d\d?))?)?)?"
    r"(?:\.(?P<fraction>\d{0,9}))? ?(?:z|utc|(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
)
_UNIX_EPOCH, _GREGORIAN_START = datetime(1970, 1, 1, tzinfo=UTC), datetime(1582, 10, 15, tzinfo=UTC)
_NO_TIME = np.iinfo(np.int64).min


def unpacked(array: RawArray, attributes: Mapping[str, Any]) -> RawArray:
    """Apply the array's scale and offset, and mask what is marked as missing or is out of the valid range."""
    if array.dtype.kind not in "iuf":
        return array
    if str(attributes.get("dtype")) == "bool":  # netCDF has no such type, so xarray saves it as bytes.
        return DerivedArray(array.name, array.shape, np.dtype(bool), [array], lambda _, stored: stored != 0)
    if "_Unsigned" in attributes:
        raise InputError(
            f"{array.name} is stored with another sign than it means (_Unsigned). Save it again unpacked."
        )
    try:
        marks = [*_numbers(attributes, "_FillValue"), *_numbers(attributes, "missing_value")]
        (scale,) = _numbers(attributes, "scale_factor") or [1]
        (offset,) = _numbers(attributes, "add_offset") or [0]
        lows, highs = _limits(attributes)
    except (ValueError, TypeError):
        raise InputError(
            f"{array.name} has a scale_factor, add_offset, _FillValue, missing_value or valid_range that is "
            "not a number. Save it again unpacked."
        ) from None
    marks = [mark for mark in marks if np.isfinite(mark)]
    is_scaled, is_masked = (scale, offset) != (1, 0), bool(marks or lows or highs)
    # Limits are those of the stored values, unless their type shows that they are not.
    limits_are_scaled = array.dtype.kind != "f" and any(isinstance(one, float) for one in lows + highs)

    def unpack(start: int, stored: Array) -> Array:
        values = stored.astype(np.float64) * scale + offset if is_scaled else stored
        missing, limited = np.zeros(stored.shape, bool), values if limits_are_scaled else stored
        with np.errstate(over="ignore"):  # A mark may lie beyond a narrow float's range.
            for mark in marks:
                missing |= stored == mark
            for low in lows:
                missing |= limited < low
            for high in highs:
                missing |= limited > high
        return np.ma.MaskedArray(values, missing) if is_masked else values

    if not (is_masked or is_scaled):
        return array
    dtype = np.dtype(np.float64) if is_scaled else array.dtype
    return DerivedArray(array.name, array.shape, dtype, [array], unpack, masked=is_masked)


def with_nodata(attributes: Mapping[str, Any], of_group: Mapping[str, Any]) -> dict[str, Any]:
    """A raster's attributes, with more marks of a missing value: what GDAL's tools call `nodata`, and any
    that its group has."""
    keys = ("missing_value", "nodata", "nodatavals")
    given = [attributes.get(key, ()) for key in keys] + [
        of_group.get(key, ()) for key in ("_FillValue", *keys)
    ]
    marks = [mark for one in given for mark in np.ravel(one).tolist()]
    return {**attributes, "missing_value": marks}


def as_decoded(attributes: Mapping[str, Any], encoding: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of an xarray variable, such that they hold for its values in memory. `encoding` is what
    xarray has undone on reading them, and does again on saving."""
    if not encoding.keys() & {"scale_factor", "add_offset"}:
        return {key: encoding[key] for key in ("_FillValue", "missing_value") if key in encoding} | {
            **attributes
        }
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    lows, highs = _limits(attributes)
    is_whole = np.dtype(encoding.get("dtype", float)).kind != "f"
    if not (is_whole and any(isinstance(one, float) for one in lows + highs)):  # They are of stored values.
        slack = 0.5 * is_whole  # So that rounding moves no value beyond its limit.
        lows = [(low - slack) * scale + offset for low in lows]
        highs = [(high + slack) * scale + offset for high in highs]
        lows, highs = (highs, lows) if scale < 0 else (lows, highs)
    marks = [mark * scale + offset for key in ("nodata", "nodatavals") for mark in _numbers(attributes, key)]
    limits = {"valid_range": (), "valid_min": lows, "valid_max": highs}
    return {**attributes, **limits, "nodata": marks, "nodatavals": ()}


def _limits(attributes: Mapping[str, Any]) -> tuple[list[int | float], list[int | float]]:
    """The least and the greatest valid value, each in a list that is empty if there is none."""
    valid = _numbers(attributes, "valid_range")
    return valid[:1] or _numbers(attributes, "valid_min"), valid[1:] or _numbers(attributes, "valid_max")


def _numbers(attributes: Mapping[str, Any], key: str) -> list[int | float]:
    given = np.ravel(attributes.get(key, ())).tolist()
    return [one if isinstance(one, int) else float(one) for one in given if one is not None]


def counts_time(attributes: Mapping[str, Any]) -> bool:
    return " since " in str(attributes.get("units"))


def as_times(array: RawArray, attributes: Mapping[str, Any]) -> RawArray:
    """Convert counts of days, seconds or the like since some moment to times, as xarray does."""
    units, calendar = str(attributes["units"]), str(attributes.get("calendar", "standard")).lower()
    refusal = InputError(
        f"{array.name} holds times ({units}, in the {calendar} calendar), and tileknn reads only Gregorian "
        "ones from 1678 to 2261. Save them as text, or without their `units` to use the plain numbers."
    )
    if (scale := _time_scale(units, calendar)) is None:
        raise refusal
    origin, step = scale

    def decode(start: int, stored: Array) -> Array:
        counts = np.asarray(stored)
        missing = np.ma.getmaskarray(stored) | ~np.isfinite(counts) | (counts == _NO_TIME)
        times, counts = np.full(counts.shape, _NO_TIME), counts[~missing]
        ends = (counts.min().item(), counts.max().item()) if len(counts) else ()
        if any(abs(origin + end * step) >= 2**63 - step for end in ends):
            raise refusal
        whole, rest = np.divmod(counts, 1)
        # Either term alone may overflow, but their sum does not, and so comes out right.
        known = whole.astype(np.int64) * step + ((origin + 2**63) % 2**64 - 2**63)
        times[~missing] = known + np.round(rest.astype(np.float64) * step, -3).astype(np.int64)
        return times.view("M8[ns]")

    return DerivedArray(array.name, array.shape, np.dtype("M8[ns]"), [array], decode)


def _time_scale(units: str, calendar: str) -> tuple[int, int] | None:
    """The moment that the count 0 stands for, from 1970, and the length of one step, both in nanoseconds."""
    found = _TIME_UNITS.fullmatch(" ".join(units.lower().split()))
    if found is None or found["unit"] not in _NANOSECONDS:
        return None
    year, month, day, hour, minute, second = (int(one or 0) for one in found.groups()[1:7])
    try:
        origin = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    except ValueError:
        return None
    is_standard = calendar in ("standard", "gregorian") and origin >= _GREGORIAN_START
    if not is_standard and calendar != "proleptic_gregorian":
        return None
    ahead = timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    seconds = (origin - _UNIX_EPOCH + (ahead if found["sign"] == "-" else -ahead)) // timedelta(seconds=1)
    return seconds * 10**9 + int((found["fraction"] or "").ljust(9, "0")), _NANOSECONDS[found["unit"]]
