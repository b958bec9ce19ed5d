"""Writing a file so that a failure never leaves half of one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from survweight.errors import SettingError


def as_path(path: object) -> Path:
    """Require a file name."""
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"path must be the name of a file; got {type(path).__name__}.")
    return Path(path).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` only once it is whole."""
    path = path.resolve()
    if path.is_dir() or not path.parent.is_dir():
        problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise SettingError(f"{path} {problem}. Give the name of a file in an existing folder.")
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():  # a file that was private stays so
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
