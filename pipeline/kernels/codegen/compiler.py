"""The decorators that have Numba compile a function on first use."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile `function` when first called: serial, without the GIL, without fast-math.

    Division by zero gives infinity or NaN, as in NumPy.
    """
    return _compiled(function)


def bare_kernel(function: Function) -> Function:
    """Like `kernel`, for a function that allocates nothing and so need not count references."""
    return _compiled(function, _nrt=False)


def inlined(function: Function) -> Function:
    """Compile a helper into each `bare_kernel` that calls it. It cannot be called from Python."""
    return _helper(function, forceinline=True)


def shared(function: Function) -> Function:
    """Like `inlined`, for a helper that is too large or too seldom run to be worth a copy at each call."""
    return _helper(function)


def by_type(helpers: Mapping[type, Callable[..., Any]]) -> Callable[[Function], Function]:
    """Declare an `inlined` helper that runs one of `helpers`, by the type of its first argument."""

    def declare(name: Function) -> Function:
        options = {"_nrt": False, "error_model": "numpy", "forceinline": True}
        overload(name, jit_options=options, strict=False)(lambda first, *_: helpers[first.instance_class])
        return name

    return declare


def _helper(function: Function, **options: bool) -> Function:
    options |= {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(_named_after_closure(function)))


def _compiled(function: Function, **options: bool) -> Function:
    compile_lazily = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    dispatcher = compile_lazily(_named_after_closure(function))
    # The cache needs private parts of Numba. If they have changed, the kernel is compiled in each process.
    with contextlib.suppress(Exception):
        from tileknn.pipeline.kernels.codegen.cache import DiskCache

        dispatcher._cache = DiskCache(function)
    return cast(Function, dispatcher)


def _named_after_closure(function: Function) -> Function:
    """Give each product of a kernel factory its own name, for the linker and for the cache."""
    for variable in function.__closure__ or ():
        value = variable.cell_contents
        function.__qualname__ += "." + (value.__qualname__ if callable(value) else repr(value))
    return function
