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
from importlib.util import find_spec
from pathlib import Path

from fusedk.lowering.runtime import bundles

_FORMAT = "v1"  # An entry is the SHA-256 of its contents, then the contents.
_DIGEST_BYTES = 32
_ENTRY_NAME = "[0-9a-f]" * 64
_MOST_BYTES = 2**30
_HEADROOM = _MOST_BYTES // 64  # What a process may store before it measures the cache again.
_DRAFT_PREFIX = ".fusedk-draft-"
_ABANDONED_SECONDS = 3600

_room: dict[Path, int] = {}  # What is left of this process's headroom, in each cache.


def cache_directory() -> Path:
    if chosen := os.environ.get("FUSEDK_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedk"


def package_folder(package: str) -> Path:
    """The package is not imported for this."""
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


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
    if is_exposed := _is_exposed(path.parent):
        _warn_once(
            f"fusedk does not use {path.parent}, since other users can write there. "
            "Delete it, or set FUSEDK_CACHE_DIR to a folder of your own."
        )
    entry = b"" if is_exposed else _read(path)
    if not (_is_whole(entry) or _is_whole(entry := _read_unpacked(copies_of(path)[-1]))):
        contents = build()
        entry = hashlib.sha256(contents).digest() + contents
        if not is_exposed:
            _make_room(len(entry))
            publish(path, entry)
    note_use(path, entry)
    return entry[_DIGEST_BYTES:]


def copies_of(path: Path) -> list[Path]:
    """A file or a folder, and if it lies in the cache, where a bundle would have unpacked it."""
    root = cache_directory()
    if not path.is_relative_to(root):
        return [path]
    return [path, bundles.folder() / path.relative_to(root)]


def newest_copy(path: Path) -> Path:
    return max(copies_of(path), key=changed_at)


def changed_at(path: Path) -> int:
    """In nanoseconds, or -1 for what is not there."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return -1


def note_use(path: Path, contents: bytes) -> None:
    """Have bundles carry a file that was read or written, unless it ships with fusedk."""
    for root in (bundles.folder(), cache_directory()):
        if path.is_relative_to(root):
            return bundles.add(path.relative_to(root).as_posix(), contents)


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


def _is_whole(entry: bytes) -> bool:
    return hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]


def _is_exposed(file: Path | int, trusts_own_group: bool = False) -> bool:
    """Whether anyone but this user and root can change it."""
    try:
        status = os.stat(file)
    except OSError:
        return False
    group = 0 if trusts_own_group and status.st_gid == os.getegid() else stat.S_IWGRP
    shared = status.st_mode & (group | stat.S_IWOTH)
    return bool(shared) or status.st_uid not in (0, os.geteuid())


def _read(path: Path) -> bytes:
    """The entry, marked as used, or nothing. Its folder may have been swapped since the check."""
    with suppress(OSError), path.open("rb") as file:
        if not _is_exposed(file.fileno()):
            with suppress(OSError):  # A read-only cache still serves.
                os.utime(file.fileno())
            return file.read()
    return b""


def _read_unpacked(path: Path) -> bytes:
    """Torch writes these as it does Inductor's code, under a umask that often admits the group."""
    with suppress(OSError), path.open("rb") as file:
        if not any(_is_exposed(x, trusts_own_group=True) for x in (path.parent, file.fileno())):
            return file.read()
        _warn_once(
            f"fusedk does not use the kernels in {path.parent}, since other users can change them. "
            "Delete that folder, and load the saved files under a umask such as 022."
        )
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
