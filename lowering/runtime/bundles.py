"""The cache's files that this process has used, which travel in what torch saves.

Torch refuses a whole bundle for one artifact of a type that it does not know, and a process may
load one before it imports fusedk. So these go as artifacts of Inductor's autotuner, which torch
writes unread to a path of their choice in Inductor's cache. fusedk reads them there.
"""

from pathlib import Path

from fusedk.lowering.torch_internals import (
    add_file_to_bundle,
    files_in_bundle,
    inductor_cache_folder,
)

_FOLDER = "fusedk"
_used: dict[str, bytes] = {}  # Torch may be told to forget its own list.


def folder() -> Path:
    """Where the files of a bundle or of a saved function lie once it is loaded."""
    return Path(inductor_cache_folder(), _FOLDER)


def add(name: str, contents: bytes) -> None:
    if name.isprintable():  # Torch fails on a name that is not Unicode, which a user may give.
        _used[path := f"{_FOLDER}/{name}"] = contents
        add_file_to_bundle(path, contents)


def used_files() -> dict[str, bytes]:
    """By their paths in Inductor's cache, and with what its own autotuner has found."""
    return files_in_bundle() | _used
