"""Everything inside an object from another package, found without knowing its attributes."""

import io
import pickle
from types import FunctionType
from typing import Any

import numpy as np


class _Visitor(pickle.Pickler):
    """Pickle asks about every object that it meets. What it writes is thrown away."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.met: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> str | None:
        self.met[id(value)] = value
        numbers = isinstance(value, np.ndarray) and not value.dtype.hasobject
        return "not entered" if numbers or isinstance(value, type | FunctionType) else None


def contents(value: Any) -> list[Any]:
    """Return a value, and each object that would be stored with it."""
    visitor = _Visitor()
    visitor.dump(value)
    return list(visitor.met.values())
