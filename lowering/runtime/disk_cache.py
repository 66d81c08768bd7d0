"""Compiled kernels on disk, named by a hash of everything that went into them."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path

_FORMAT = "v1"  # An entry is the SHA-256 of its contents, then the contents.
_DIGEST_BYTES = 32


def cache_directory() -> Path:
    if chosen := os.environ.get("FUSEDK_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedk"


def package_folder(package: str) -> Path:
    return Path(str(files(package).joinpath("__init__.py"))).parent


@cache
def sources_digest(*packages: str) -> str:
    """A hash of the packages' Python and kernel sources."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(package_folder(package).rglob("*")):
            if path.suffix in (".py", ".cu", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns for this key, from an earlier process if one stored it."""
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()
    path = cache_directory() / "kernels" / _FORMAT / name
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    contents = entry[_DIGEST_BYTES:]
    if hashlib.sha256(contents).digest() != entry[:_DIGEST_BYTES]:
        contents = build()
        _publish(path, hashlib.sha256(contents).digest() + contents)
    return contents


def _publish(path: Path, entry: bytes) -> None:
    """Renaming is atomic, so another process sees the whole entry or none."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(entry)
            draft.replace(path)
    except OSError as error:
        message = f"fusedk cannot store kernels in {cache_directory()}: {error.strerror}"
        warnings.warn(f"{message}. Set FUSEDK_CACHE_DIR to a writable folder.", stacklevel=1)
