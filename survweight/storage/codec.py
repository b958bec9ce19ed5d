"""Frozen dataclasses of plain data, to and from JSON and arrays."""

import dataclasses
import io
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from survweight.base.tags import CLASSES, field_tags, tag_of
from survweight.errors import StorageError


class Encoder:
    """Turns a value into JSON data, and collects its arrays in `members`."""

    def __init__(self) -> None:
        self.members: dict[str, bytes] = {}

    def encode(self, value: Any) -> Any:
        """Return the JSON data for a value."""
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, tuple | list | range):
            return [self.encode(item) for item in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            buffer = io.BytesIO()
            np.save(buffer, np.require(value, requirements="C"), allow_pickle=False)
            return {"array": self._add("npy", buffer.getvalue())}
        if tag := tag_of(value):
            names = field_tags(value).items()
            fields = {key: self.encode(getattr(value, name)) for key, name in names}
            return {"type": tag, "fields": fields}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            entries = value.items()
            return {
                "dict": {k: {"function": k} if callable(v) else self.encode(v) for k, v in entries}
            }
        if hasattr(value, "get_params"):
            return {"estimator": self._add("skops", _skops().dumps(value))}
        raise StorageError(
            f"The model holds a {type(value).__name__}, which cannot be saved. Give settings as "
            "numbers, text, lists and dicts, and mark a dataclass of your own with @sw.saved."
        )

    def _add(self, suffix: str, content: bytes) -> str:
        name = f"{len(self.members)}.{suffix}"
        self.members[name] = content
        return name


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Rebuilds a value. It makes only saved classes, and takes functions only from `functions`."""

    members: Mapping[str, bytes]
    functions: Mapping[str, Callable[..., Any]]
    trusted: list[str]
    _decoded: set[str] = dataclasses.field(default_factory=set)

    def decode(self, data: Any) -> Any:
        """Return the value for some JSON data."""
        match data:
            case list():
                return tuple(self.decode(item) for item in data)
            case {"float": str(text)}:
                return float(text)
            case {"array": str(name)}:
                return read_array(self._take(name))
            case {"dict": dict(entries)}:
                return {key: self.decode(item) for key, item in entries.items()}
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
            case {"estimator": str(name)}:
                return self._read_estimator(self._take(name))
            case dict():
                raise ValueError(f"unknown entry {list(data)[:3]}")
        return data

    def _take(self, name: str) -> bytes:
        if name in self._decoded:  # memory must not exceed the file's size by repetition
            raise ValueError(f"{name} is used twice")
        self._decoded.add(name)
        return self.members[name]

    def _read_estimator(self, content: bytes) -> Any:
        with zipfile.ZipFile(io.BytesIO(content)) as inner:
            if sum(entry.file_size for entry in inner.infolist()) > len(content):
                raise ValueError("its estimator has been compressed")
        unknown = sorted(set(_skops().get_untrusted_types(data=content)) - set(self.trusted))
        if unknown:
            raise StorageError(
                "The model's scikit-learn estimator holds types that are not known to be safe. "
                f"If you trust the file's source, load it with trusted={unknown}."
            )
        return _skops().loads(content, trusted=self.trusted)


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
