"""Compiled kernels on disk, named by a hash of everything that went into them."""

import hashlib
import os
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

_FORMAT = "v1"  # An entry is the SHA-256 of its contents, then the contents.
_DIGEST_BYTES = 32
_ENTRY_NAME = "[0-9a-f]" * 64
_MOST_BYTES = 2**30
_HEADROOM = _MOST_BYTES // 64  # What a process may store before it measures the cache again.
_DRAFT_PREFIX = ".fusedk-draft-"
_ABANDONED_SECONDS = 3600

LISTENERS: list[Callable[[str, bytes], None]] = []
_room: dict[Path, int] = {}  # What is left of this process's headroom, in each cache.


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
    if _is_exposed(path.parent):
        _warn_once(
            f"fusedk does not use {path.parent}, since other users can write there. "
            "Delete it, or set FUSEDK_CACHE_DIR to a folder of your own."
        )
        return build()
    entry = _read(path)
    contents = entry[_DIGEST_BYTES:]
    if hashlib.sha256(contents).digest() != entry[:_DIGEST_BYTES]:
        contents = build()
        _make_room(_DIGEST_BYTES + len(contents))
        publish(path, hashlib.sha256(contents).digest() + contents)
    else:
        note_use(path, entry)
    return contents


def note_use(path: Path, contents: bytes) -> None:
    """Tell the listeners of a file that was read or written, unless it ships with fusedk."""
    for listener in LISTENERS if path.is_relative_to(cache_directory()) else ():
        listener(path.relative_to(cache_directory()).as_posix(), contents)


def publish(path: Path, contents: bytes) -> None:
    """Write a private file that other processes see whole or not at all. Failing only warns."""
    note_use(path, contents)
    try:
        _create_private(path.parent)
        _delete_abandoned_drafts(path.parent)
        descriptor, draft = tempfile.mkstemp(prefix=_DRAFT_PREFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(contents)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        _warn_once(
            f"fusedk cannot write to {cache_directory()}: {error.strerror}. "
            "Set FUSEDK_CACHE_DIR to a writable folder."
        )


def stored_kernels() -> dict[Path, os.stat_result]:
    """Only what fusedk wrote: FUSEDK_CACHE_DIR may name a folder that holds other things."""
    found = {}
    for path in cache_directory().glob(f"kernels/v*/{_ENTRY_NAME}"):
        with suppress(FileNotFoundError):  # Another process has just deleted it.
            found[path] = path.stat()
    return found


def _is_exposed(file: Path | int) -> bool:
    """Whether anyone but this user and root can change it."""
    try:
        status = os.stat(file)
    except OSError:
        return False
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return bool(shared) or status.st_uid not in (0, os.geteuid())


def _read(path: Path) -> bytes:
    """The entry, marked as used, or nothing. Its folder may have been swapped since the check."""
    with suppress(OSError), path.open("rb") as file:
        if not _is_exposed(file.fileno()):
            with suppress(OSError):  # A read-only cache still serves.
                os.utime(file.fileno())
            return file.read()
    return b""


def _make_room(size: int) -> None:
    """Delete the kernels that were used longest ago."""
    folder = cache_directory()
    _room[folder] = _room.get(folder, 0) - size
    if _room[folder] >= 0:
        return
    _room[folder] = _HEADROOM
    total = size + _HEADROOM
    with suppress(OSError):  # Then publishing fails too, and says so.
        for path, status in sorted(stored_kernels().items(), key=lambda x: -x[1].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES:
                path.unlink(missing_ok=True)


def _create_private(folder: Path) -> None:
    """`mkdir(parents=True)` would give its mode only to the last folder."""
    for each in reversed((folder, *folder.parents)):
        if not each.exists():
            each.mkdir(mode=0o700, exist_ok=True)


@cache
def _delete_abandoned_drafts(folder: Path) -> None:
    """A process that is killed while it writes leaves one."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        with suppress(OSError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                draft.unlink()


@cache
def _warn_once(message: str) -> None:
    """Python's own memory of warnings is wiped whenever torch changes the filters."""
    warnings.warn(message, stacklevel=1)
