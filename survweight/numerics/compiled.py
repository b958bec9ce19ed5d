"""Numba kernels that cost nothing until they are first called."""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough to vectorise sums, while NaN and infinity keep their meaning.
_REORDERING = {"reassoc", "contract", "nsz"}


class _Kernel:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        update_wrapper(self, function)
        self._function = function
        self._options = {"nogil": True, "error_model": "numpy", **options}

    @cached_property
    def dispatcher(self) -> Any:
        import numba

        try:
            return numba.njit(cache=True, **self._options)(self._function)
        except RuntimeError:  # no cache folder is writable
            return numba.njit(**self._options)(self._function)

    @property
    def _numba_type_(self) -> Any:
        """Let one kernel call another."""
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)


def kernel(function: Function) -> Function:
    """Compile `function` on first call: serial, cached on disk, and without the GIL.

    A kernel may call only kernels of its own file, because numba's cache does not notice
    edits elsewhere. Each new dtype, layout or read-only flag of an argument compiles again.
    """
    return cast(Function, _Kernel(function, {}))


def vector_kernel(function: Function) -> Function:
    """Like `kernel`, but free to reorder floating-point sums so that loops vectorise."""
    return cast(Function, _Kernel(function, {"fastmath": _REORDERING}))
