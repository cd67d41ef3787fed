"""CIFAR-10 batches, Python and binary: containers of `data` and `labels`."""

import io
import pickle
import pickletools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import BinaryArray
from tileknn.storage.readers.arrays.raw_array import Container, DerivedArray, RawArray, check_room
from tileknn.storage.readers.content.compression import damaged
from tileknn.storage.readers.formats.in_memory import MemoryArray
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array

_IMAGE_SHAPE = (3, 32, 32)
_PIXELS = 3072
_CLASSES = 10


class _PickledImages(RawArray):
    """Pixels that are read only when asked for, so that a folder's batches are in memory one at a time."""

    dtype = np.dtype(np.uint8)

    def __init__(self, location: Location, memory: int) -> None:
        self.name, self.shape, self._location = str(location), (0, *_IMAGE_SHAPE), location
        self.held_bytes = 3 * location.size()  # The file, the text that it is unpickled to, and its bytes.
        check_room(f"The pickle {location}", self.least_memory, memory, "use CIFAR-10's binary version")
        self.labels = MemoryArray(f"{location}/labels", _read_batch(location)[1])
        self.shape = (*self.labels.shape, *_IMAGE_SHAPE)

    def batches(self, memory: int) -> Iterator[Array]:
        pixels = _read_batch(self._location)[0].reshape(self.shape)
        return MemoryArray(self.name, pixels).batches(memory - self.held_bytes)


class _CifarBatch(Container):
    def array(self, path: str) -> RawArray | None:
        return super().array("labels" if path == "label" else path)


def open_cifar(location: Location, request: Request) -> Container:
    if location.name.lower().startswith("batches.meta"):
        raise InputError(
            f"{location} holds only CIFAR-10's class names. Give the folder for the training batches, or one "
            "batch, such as test_batch."
        )
    if _is_binary(location):
        images, labels = _open_binary(location)
    else:
        images = _PickledImages(location, request.memory)
        labels = images.labels
    labels.class_names = _class_names(location)
    return _CifarBatch(str(location), {"data": images, "labels": labels}, main="data")


def _is_binary(location: Location) -> bool:
    return location.name.lower().endswith(".bin")


def _open_binary(location: Location) -> tuple[RawArray, RawArray]:
    name, size = str(location), location.size()
    rows, rest = divmod(size, 1 + _PIXELS)
    if rest or not rows:
        raise damaged(name, f"its {size:,} bytes are no whole number of CIFAR-10 records of {1 + _PIXELS:,}")
    records = BinaryArray(name, (rows, 1 + _PIXELS), np.dtype(np.uint8), location.open, 0)

    def labels(start: int, batch: Array) -> Array:
        return _checked_labels(batch[:, 0], name, start)

    def pixels(start: int, batch: Array) -> Array:
        _checked_labels(batch[:, 0], name, start)
        return batch[:, 1:].reshape(-1, *_IMAGE_SHAPE)

    return (
        DerivedArray(name, (rows, *_IMAGE_SHAPE), records.dtype, [records], pixels),
        DerivedArray(f"{name}/labels", (rows,), records.dtype, [records], labels),
    )


def _checked_labels(labels: Array, name: str, start: int) -> Array:
    if len(wrong := np.flatnonzero((labels < 0) | (labels >= _CLASSES))):
        raise damaged(
            name, f"row {start + wrong[0]} has the label {labels[wrong[0]]}, where CIFAR-10 has 0 to 9"
        )
    return labels


def _read_batch(location: Location) -> tuple[Array, Array]:
    entries = _unpickle(location)
    try:
        pixels, labels = entries["data"].values(), np.array(entries["labels"])
        if labels.dtype.kind not in "iu" or labels.ndim != 1 or pixels.shape != (len(labels), _PIXELS):
            raise ValueError
    except (KeyError, AttributeError, TypeError, ValueError, IndexError, OverflowError):
        raise InputError(
            f"{location} is no CIFAR-10 batch, with `data` of rows × {_PIXELS:,} bytes and a list of "
            "`labels`. tileknn reads no other pickle: save the arrays as .npy or .npz."
        ) from None
    return pixels, _checked_labels(labels, str(location), 0)


def class_names_file(batch: Location) -> Location | None:
    file = batch.parent / ("batches.meta.txt" if _is_binary(batch) else "batches.meta")
    return file if file.is_visible() else None


def _class_names(batch: Location) -> tuple[str, ...] | None:
    file = class_names_file(batch)
    if file is None:
        return None
    with suppress(TypeError):
        names = file.read().split() if _is_binary(batch) else _unpickle(file).get("label_names", ())
        if len(names) == _CLASSES:
            return tuple(map(_text, names))
    raise damaged(str(file), f"it does not list {_CLASSES} class names")


class _NumpyStandIn:
    """Stands in for NumPy's arrays and dtypes. NumPy's own would trust the sizes and types in the file."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def values(self) -> Array:
        """The array, if it is one of bytes in C order, as CIFAR-10's are."""
        _, shape, dtype, fortran_order, content = self.state
        if dtype.arguments[0] != "u1" or fortran_order:
            raise ValueError
        content = content.encode("latin-1") if isinstance(content, str) else content
        return np.frombuffer(content, np.uint8).reshape(shape)


_NUMPY_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made anew, because a pickle can set attributes on whatever it is handed.
        if (module, name) in _NUMPY_GLOBALS:
            return lambda *arguments: _NumpyStandIn(*arguments)
        if (module, name) == ("_codecs", "encode"):  # How Python 3 spells bytes in protocol 2.
            return lambda text, encoding: text
        raise InputError(f"{module}.{name}")


def _unpickle(location: Location) -> dict[str, Any]:
    """Load a pickled dict without running any of its code."""
    content = location.read()
    try:
        for operation, argument, _ in pickletools.genops(content):
            if operation.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(content):
                raise ValueError  # The unpickler would allocate all that it claims.
        loaded = _Unpickler(io.BytesIO(content), encoding="latin-1").load()
        return {_text(key): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
    except InputError as error:
        raise InputError(
            f"{location} is a pickle that calls {str(error)!r}, which could run code. tileknn reads no "
            "pickle but CIFAR-10's: save the arrays as .npy or .npz."
        ) from None
    except Exception:  # Unpickling can raise nearly anything.
        raise damaged(str(location), "it is not a whole pickle") from None


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else str(value, "latin-1")
