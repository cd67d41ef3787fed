"""Compile kernels with Numba on first use, and keep the machine code on disk.

Numba's own cache updates an index without a lock and misses edits to the files that a function calls
into. This one has no index. Each entry is one file, named after everything that shaped it, renamed into
place and checked against its digest, so racing or killed writers can cost a compilation and no more.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_DIGEST_BYTES = hashlib.sha256().digest_size
_KERNELS = Path(__file__).resolve().parent


def kernel(function: Function) -> Function:
    """Compile `function` when first called: serial, without the GIL, without fast-math.

    Division by zero gives infinity or NaN, as in NumPy.
    """
    return _compiled(function)


def bare_kernel(function: Function) -> Function:
    """A `kernel` that allocates nothing, and so need not count references in its inner loops."""
    return _compiled(function, _nrt=False)


def inlined(function: Function) -> Function:
    """A piece of a `bare_kernel`. It cannot be called from Python."""
    return _piece(function, forceinline=True)


def shared(function: Function) -> Function:
    """Like `inlined`, for a piece that is too large or too seldom run to be worth a copy at each call."""
    return _piece(function)


def _piece(function: Function, **options: bool) -> Function:
    options |= {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(_named_after_closure(function)))


def _compiled(function: Function, **options: bool) -> Function:
    compile_lazily = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    dispatcher = compile_lazily(_named_after_closure(function))
    dispatcher._cache = _DiskCache(function)
    return cast(Function, dispatcher)


def _named_after_closure(function: Function) -> Function:
    """Give each product of a kernel factory its own name, for the linker and for the cache."""
    for cell in function.__closure__ or ():
        value = cell.cell_contents
        function.__qualname__ += "." + (value.__qualname__ if callable(value) else repr(value))
    return function


@functools.cache
def _source_digest(path: Path) -> str:
    """Covers one source file, or all those below a folder."""
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _cache_folders() -> list[Path]:
    """Where entries may be, in order of preference. Never a shared temporary folder: entries are code."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "tileknn")]
    folders = [_KERNELS / "__pycache__" / "compiled"]
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [*folders, user / "tileknn"] if user.is_absolute() else folders


class _DiskCache(NullCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        # A kernel may call those of this folder, and one in the folder above may call its neighbors too. The
        # sources are read now, while they are still the ones that were imported.
        source = Path(function.__code__.co_filename).resolve()
        own = source.parent if source.parent == _KERNELS.parent else source
        try:
            self._sources: str | None = _source_digest(_KERNELS) + _source_digest(own)
        except OSError:
            self._sources = None

    def _file_name(self, signature: Any, codegen: Any) -> str:
        versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        key = (self._name, str(signature), codegen.magic_tuple(), versions, config.BOUNDSCHECK)
        return hashlib.sha256(repr(key).encode()).hexdigest()[:40]

    def _seal(self, payload: bytes) -> bytes:
        # The sources are in the seal and not in the name, so an edit replaces an entry and leaves no litter.
        return hashlib.sha256(str(self._sources).encode() + payload).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in _cache_folders():
            try:
                entry = (folder / self._file_name(signature, context.codegen())).read_bytes()
            except OSError:
                continue
            seal, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if seal == self._seal(payload):
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._sources is None or compiled.library.has_dynamic_globals:
            return
        payload = serialize.dumps(compiled._reduce())
        for folder in _cache_folders():
            partial = folder / f"{uuid.uuid4().hex}.partial"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(self._seal(payload) + payload)
                partial.replace(folder / self._file_name(signature, compiled.codegen))
            except OSError:
                with contextlib.suppress(OSError):
                    partial.unlink()
            else:
                return
