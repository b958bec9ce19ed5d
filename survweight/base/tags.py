"""The stable names under which classes are saved."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from survweight.errors import SettingError

Class = TypeVar("Class", bound=type)

CLASSES: dict[str, type] = {}
"""By tag, the only classes that a file can ask for."""


def saved(tag: str) -> Callable[[Class], Class]:
    """Let `save` and `load` handle a frozen dataclass, such as your own learner and its model.

    A file holds `tag` and never the name of the class, which is then free to move or change.
    Each field is stored under its own name, or under ``field(metadata={"tag": ...})``. Fields
    hold plain data: None, numbers, text, tuples, dicts with text keys, numeric arrays and other
    saved classes. The class must be defined before its file is loaded.

    Parameters
    ----------
    tag : str
        Start it with a name of your own and a full stop, so that it cannot clash with ours.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import survweight as sw
    >>> @sw.saved("example.constant")
    ... @dataclass(frozen=True)
    ... class Constant(sw.Model):
    ...     value: float
    """

    def register(cls: Class) -> Class:
        if not (isinstance(tag, str) and dataclasses.is_dataclass(cls)):
            raise SettingError('Write @saved("a.tag") above @dataclass(frozen=True).')
        known = CLASSES.get(tag, cls)  # a notebook's cell may define the same class again
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise SettingError(f"The tag {tag!r} belongs to {known.__name__}. Choose another.")
        CLASSES[tag] = cls
        setattr(cls, "_saved_tag", tag)  # noqa: B010 (the class does not declare it)
        return cls

    return register


def tag_of(value: object) -> str | None:
    """Return the tag of a value's own class, if it has one."""
    return vars(type(value)).get("_saved_tag")


def field_tags(cls: Any) -> dict[str, str]:
    """Return the name of each saved field by its tag."""
    fields = (field for field in dataclasses.fields(cls) if field.metadata.get("saved", True))
    return {field.metadata.get("tag", field.name): field.name for field in fields}
