"""The decorators that have Numba compile a function on first use."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic, overload

from tileknn.pipeline.kernels.codegen.simd import ArrayArgument, Builder, Value

Function = TypeVar("Function", bound=Callable[..., Any])

ARRAY = object()  # The type of an `operation`'s parameter that takes any C-contiguous array.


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


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Let kernels call a function that emits LLVM IR. Its result and its parameters have these Numba types.

    The function is given the builder and then the arguments, with each `ARRAY` as an `ArrayArgument`. It
    returns a value, a list of values for a tuple, or nothing.
    """

    def declare(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            arguments = (
                ArrayArgument(context, builder, kind, value) if wanted is ARRAY else value
                for wanted, kind, value in zip(parameters, signature.args, values, strict=True)
            )
            if isinstance(emitted := emit(builder, *arguments), list):
                return context.make_tuple(builder, result, emitted)
            return context.get_dummy_value() if emitted is None else emitted

        def typed(_: Any, *given: Any) -> Any:
            pairs = zip(parameters, given, strict=True)
            return result(*(kind if wanted is ARRAY else wanted for wanted, kind in pairs)), generate

        # Numba would make one tuple of `*given`, and then not cast each argument to its type.
        named = [
            inspect.Parameter(f"_{n}", inspect.Parameter.POSITIONAL_ONLY) for n in range(1 + len(parameters))
        ]
        typed.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        typed.__name__ = typed.__qualname__ = _named_after_closure(emit).__qualname__
        return intrinsic(typed)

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
