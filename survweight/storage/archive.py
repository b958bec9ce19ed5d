"""The container of a saved model: an uncompressed zip of named members, with their digests."""

import hashlib
import json
import zipfile
from importlib import metadata
from pathlib import Path

from survweight.base.files import replacing
from survweight.errors import StorageError

FORMAT = 2
MOST_BYTES = 4 << 30
MOST_JSON_BYTES = 64 << 20

_MANIFEST = "manifest.json"


def write_archive(path: Path, members: dict[str, bytes]) -> None:
    """Write the members and their manifest."""
    manifest = {
        "format": FORMAT,
        "survweight": metadata.version("survweight"),
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in members.items()},
    }
    members = {_MANIFEST: json.dumps(manifest, indent=1).encode(), **members}
    _check_sizes("This model", {name: len(content) + 256 for name, content in members.items()})
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def read_archive(path: Path) -> tuple[int, dict[str, bytes]]:
    """Return the format and the members, having checked the file's size, format and digests."""
    size = path.stat().st_size
    _check_sizes(str(path), {"": size})
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_members(archive, path, size)
        except StorageError:
            raise
        except Exception as error:  # zipfile and json signal damage in many ways
            raise StorageError(
                f"{path} is not a whole saved model ({error}). It is cut short, damaged, or was "
                "not written by save(). Copy it again from the original."
            ) from error


def _read_members(archive: zipfile.ZipFile, path: Path, size: int) -> tuple[int, dict[str, bytes]]:
    entries = archive.infolist()
    _check_sizes(str(path), {entry.filename: entry.file_size for entry in entries})
    compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
    if compressed or sum(entry.compress_size for entry in entries) > size:
        raise ValueError("it has been compressed or repacked")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] > FORMAT:
        raise StorageError(
            f"{path} is in format {manifest['format']}, from survweight {manifest['survweight']}, "
            f"and this version reads up to format {FORMAT}. Upgrade survweight."
        )
    members = {name: archive.read(name) for name in manifest["sha256"]}
    for name, content in members.items():
        if hashlib.sha256(content).hexdigest() != manifest["sha256"][name]:
            raise StorageError(f"{path} was altered after it was saved ({name}). Use the original.")
    return manifest["format"], members


def _check_sizes(what: str, sizes: dict[str, int]) -> None:
    text = sum(size for name, size in sizes.items() if name.endswith(".json"))
    for size, limit in ((sum(sizes.values()), MOST_BYTES), (text, MOST_JSON_BYTES)):
        if size > limit:
            raise StorageError(
                f"{what} holds {size >> 20:,} MiB, over the limit of {limit >> 20:,} MiB for a "
                "saved model. Use a smaller model."
            )
