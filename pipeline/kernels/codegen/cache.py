"""The compile cache: keeps the kernels' machine code on disk.

Numba's own cache updates an index without a lock and misses edits to the files that a function calls
into. This one has no index. Each entry is one file, named after everything that shaped it, renamed into
place and checked against its checksum, so racing or killed writers can cost a compilation and no more.

It is built on private parts of Numba. Whatever fails in them costs a compilation too.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KERNELS = Path(__file__).resolve().parents[1]


@functools.cache
def _source_hash(path: Path) -> str:
    """The hash of one source file, or of all those below a folder."""
    combined = hashlib.sha256()
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        combined.update(hashlib.sha256(file.read_bytes()).digest())
    return combined.hexdigest()


def _cache_folders() -> list[Path]:
    """The folders to try, in order. None is a shared temporary folder, since entries are code."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "tileknn")]
    folders = [_KERNELS / "__pycache__" / "compiled"]
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [*folders, user / "tileknn"] if user.is_absolute() else folders


@functools.cache
def _load_array_math() -> None:
    """Load a module that any compilation needs, and that would import `scipy.linalg` to see if it is there.

    That import is a twentieth of a first run. Numba still makes it for any function that needs BLAS.
    """
    from numba.np import linalg

    ensure_blas, linalg.ensure_blas = linalg.ensure_blas, lambda: None
    try:
        importlib.import_module("numba.np.arraymath")
    finally:
        linalg.ensure_blas = ensure_blas


class DiskCache(NullCache):  # type: ignore[misc]
    """The entries of one kernel, behind the interface through which Numba asks its own cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        # A kernel may call any in the kernels package, and one beside that package its neighbors too. The
        # sources are read now, while they are still the ones that were imported.
        source = Path(function.__code__.co_filename).resolve()
        own = source.parent if source.parent == _KERNELS.parent else source
        try:
            self._sources: str | None = _source_hash(_KERNELS) + _source_hash(own)
        except OSError:
            self._sources = None

    def _file_name(self, signature: Any, codegen: Any) -> str:
        versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        key = (self._name, str(signature), codegen.magic_tuple(), versions, config.BOUNDSCHECK)
        return hashlib.sha256(repr(key).encode()).hexdigest()[:40]

    def _checksum(self, payload: bytes) -> bytes:
        # The sources count here and not in the name, so an edit replaces an entry and leaves no litter.
        return hashlib.sha256(str(self._sources).encode() + payload).digest()

    def load_overload(self, *arguments: Any, **named: Any) -> Any:
        with contextlib.suppress(Exception):
            if (compiled := self._load(*arguments, **named)) is not None:
                return compiled
            _load_array_math()
        return None

    def save_overload(self, *arguments: Any, **named: Any) -> None:
        with contextlib.suppress(Exception):
            self._save(*arguments, **named)

    def _load(self, signature: Any, context: Any) -> Any:
        for folder in _cache_folders():
            try:
                entry = (folder / self._file_name(signature, context.codegen())).read_bytes()
            except OSError:
                continue
            checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
            if checksum == self._checksum(payload):
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def _save(self, signature: Any, compiled: Any) -> None:
        if self._sources is None or compiled.library.has_dynamic_globals:
            return
        payload = serialize.dumps(compiled._reduce())
        for folder in _cache_folders():
            partial = folder / f"{uuid.uuid4().hex}.partial"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(self._checksum(payload) + payload)
                partial.replace(folder / self._file_name(signature, compiled.codegen))
            except OSError:
                with contextlib.suppress(OSError):
                    partial.unlink()
            else:
                return
