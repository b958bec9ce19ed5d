"""Frozen dataclasses of plain data, to and from JSON and arrays.

An array, record or estimator that occurs again, as the same Python object, is stored once: its
entry gets an ``"id"``, and each later occurrence is ``{"same": id}``.
"""

import copy
import dataclasses
import io
import math
import zipfile
from collections.abc import Callable, Mapping
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from survweight.base.contents import contents
from survweight.base.tags import CLASSES, field_tags, tag_of
from survweight.errors import StorageError

_MOST_EXPANSION = 100


class _Expansion:
    """Keeps a model, with every repeat counted in full, within a multiple of what is stored.

    Repeats of repeats could otherwise make a tiny file take any time or memory. A value's size
    is 1, plus the length of its text or its member.
    """

    def __init__(self) -> None:
        self._stored = 0
        self.total = 0

    def store(self, size: int) -> None:
        self._stored += size
        self.total += size

    def repeat(self, size: int) -> bool:
        """Count a repeat if there is room for it, and return whether there was."""
        room = self.total + size <= _MOST_EXPANSION * self._stored
        if room:
            self.total += size
        return room


class Encoder:
    """Turns a value into JSON data, and collects its arrays in `members`."""

    def __init__(self) -> None:
        self.members: dict[str, bytes] = {}
        self._expansion = _Expansion()
        # By id: the object, which must stay alive to keep that id, its entry and its size.
        self._written: dict[int, tuple[Any, dict[str, Any], int]] = {}
        self._shared = 0

    def encode(self, value: Any) -> Any:
        """Return the JSON data for a value."""
        value = value.item() if isinstance(value, np.generic) else value
        self._expansion.store(_own_size(value))
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, tuple | list | range):
            return [self.encode(item) for item in value]
        if id(value) in self._written:
            _, entry, size = self._written[id(value)]
            if self._expansion.repeat(size):
                if "id" not in entry:
                    entry["id"] = self._shared
                    self._shared += 1
                return {"same": entry["id"]}
        before = self._expansion.total
        entry = self._entry(value)
        if "dict" not in entry:
            self._written[id(value)] = value, entry, self._expansion.total - before
        return entry

    def _entry(self, value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            buffer = io.BytesIO()
            np.save(buffer, np.require(value, requirements="C"), allow_pickle=False)
            return {"array": self._add("npy", buffer.getvalue())}
        if tag := tag_of(value):
            names = field_tags(value).items()
            fields = {key: self.encode(getattr(value, name)) for key, name in names}
            return {"type": tag, "fields": fields}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": {key: self._item(key, item) for key, item in value.items()}}
        if hasattr(value, "get_params"):
            return {"estimator": self._add("skops", _write_estimator(value))}
        raise StorageError(
            f"The model holds a {type(value).__name__}, which cannot be saved. Give settings as "
            "numbers, text, lists and dicts, and mark a dataclass of your own with @sw.saved."
        )

    def _item(self, key: str, value: Any) -> Any:
        self._expansion.store(len(key))
        if not callable(value):
            return self.encode(value)
        self._expansion.store(_own_size(value))
        return {"function": key}

    def _add(self, suffix: str, content: bytes) -> str:
        name = f"{len(self.members)}.{suffix}"
        self.members[name] = content
        self._expansion.store(len(content))
        return name


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Rebuilds a value. It makes only saved classes, and takes functions only from `functions`."""

    members: Mapping[str, bytes]
    functions: Mapping[str, Callable[..., Any]]
    trusted: list[str]
    _taken: set[str] = dataclasses.field(default_factory=set)
    _shared: dict[int, tuple[Any, int]] = dataclasses.field(default_factory=dict)
    _expansion: _Expansion = dataclasses.field(default_factory=_Expansion)

    def decode(self, data: Any) -> Any:
        """Return the value for some JSON data."""
        self._expansion.store(_own_size(data))
        before = self._expansion.total
        value = self._value(data)
        if isinstance(data, dict) and "id" in data:
            self._shared[data["id"]] = value, self._expansion.total - before
        return value

    def _value(self, data: Any) -> Any:
        match data:
            case list():
                return tuple(self.decode(item) for item in data)
            case {"same": int(number)}:
                value, size = self._shared[number]
                if not self._expansion.repeat(size):
                    raise ValueError(f"its repeats expand it over {_MOST_EXPANSION} times")
                return value
            case {"float": str(text)}:
                return float(text)
            case {"array": str(name)}:
                return read_array(self._take(name))
            case {"dict": dict(entries)}:
                return {key: self._item(key, item) for key, item in entries.items()}
            case {"type": str(tag), "fields": dict(fields)}:
                if tag not in CLASSES:
                    raise StorageError(
                        f"The file does not hold a valid model: its part {tag!r} is unknown. If "
                        "that is your own class, define it with @sw.saved before loading."
                    )
                names = field_tags(CLASSES[tag])
                return CLASSES[tag](**{names[k]: self.decode(v) for k, v in fields.items()})
            case {"function": str(name)}:
                if not callable(self.functions.get(name)):
                    raise StorageError(
                        f"The model's formula calls your own function {name}(), and code is never "
                        f"saved. Pass it: load(path, functions={{{name!r}: {name}}})."
                    )
                return self.functions[name]
            case {"estimator": str(name)} if name.endswith(".skops"):
                return self._read_estimator(self._take(name))
            case dict():
                raise ValueError(f"unknown entry {list(data)[:3]}")
        return data

    def _item(self, key: str, data: Any) -> Any:
        self._expansion.store(len(key))
        return self.decode(data)

    def _take(self, name: str) -> bytes:
        if name in self._taken:  # a repeat must go through "same", which counts it
            raise ValueError(f"{name} is used twice")
        self._taken.add(name)
        self._expansion.store(len(self.members[name]))
        return self.members[name]

    def _read_estimator(self, content: bytes) -> Any:
        if not self._types_to_trust <= set(self.trusted):
            raise StorageError(
                "The model's scikit-learn estimator holds types that are not known to be safe. If "
                f"you trust the file's source, load it with trusted={sorted(self._types_to_trust)}."
            )
        return _skops().loads(content, trusted=self.trusted)

    @cached_property
    def _types_to_trust(self) -> set[str]:
        """Those of all the estimators in the file, so that one message can list them."""
        estimators = (content for name, content in self.members.items() if name.endswith(".skops"))
        return {name for content in estimators for name in _untrusted_types(content)}


def _own_size(value: Any) -> int:
    return 1 + len(value) if isinstance(value, str) else 1


def _untrusted_types(content: bytes) -> list[str]:
    with zipfile.ZipFile(io.BytesIO(content)) as inner:
        if sum(entry.file_size for entry in inner.infolist()) > len(content):
            raise ValueError("its estimator has been compressed")
    return _skops().get_untrusted_types(data=content)


def _write_estimator(estimator: Any) -> bytes:
    dumps, name = _skops().dumps, type(estimator).__name__
    from sklearn.utils.metadata_routing import MetadataRequest

    estimator = copy.deepcopy(estimator)
    for part in contents(estimator):
        if isinstance(part, FunctionType | type) and "<" in part.__qualname__:
            raise StorageError(
                f"{name} holds {part.__qualname__}, which could not be found again on loading, "
                "since code is never saved. Define it by name at the top level of a module."
            )
        if isinstance(part, MetadataRequest):
            # A request points back at its estimator, for messages, and skops cannot store a loop.
            for request in (part, *vars(part).values()):
                if not isinstance(getattr(request, "owner", ""), str):
                    request.owner = type(request.owner).__name__
    try:
        return dumps(estimator)
    except Exception as error:  # skops has no one error for what it cannot store
        raise StorageError(
            f"skops cannot save this {name} ({type(error).__name__}: {error}). Use pickle."
        ) from error


def read_array(content: bytes) -> np.ndarray:
    buffer = io.BytesIO(content)
    np.lib.format.read_magic(buffer)
    shape, _, dtype = np.lib.format.read_array_header_1_0(buffer)
    if dtype.kind not in "biuf":
        raise ValueError("an array does not hold numbers")
    values = np.frombuffer(content, dtype, offset=buffer.tell())
    return values.reshape(shape).astype(dtype.newbyteorder("="))


def _skops() -> Any:
    try:
        import skops.io
    except ImportError:
        raise StorageError(
            "A scikit-learn estimator is saved and loaded through skops. Run: pip install skops"
        ) from None
    return skops.io
