"""Telling what kind of target the command line names."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path

from fusedk.cli.errors import failing_as, refuse_unless
from fusedk.cli.functions import import_code, load_function
from fusedk.cli.terminal import progress
from fusedk.cli.workload import Request, Workload


def load_with(imports: Iterable[str], target: str, request: Request) -> Workload:
    with progress(f"Loading {target}", quiet_seconds=30), failing_as(f"cannot load {target}"):
        for code in imports:
            import_code(code)
        return load(target, request)


def load(target: str, request: Request) -> Workload:
    refuse_unless(target.strip(), "the target is empty")
    path = Path(target).expanduser()
    suffix = path.suffix.lower()
    where, _, name = target.rpartition(":")
    if where and name.isidentifier() and not path.exists():
        return load_function(where, name, request)
    refuse_unless(
        suffix != ".py" or path.is_dir(),
        f"name the function that returns the model and its inputs, as in {target}:build",
    )
    looks_local = target.startswith((".", "/", "~")) or target.count("/") > 1
    if looks_local or suffix in (".pt2", ".json"):
        refuse_unless(path.exists(), f"{target}: no such file or folder")
    if path.is_file() and suffix == ".pt2":
        from fusedk.cli.exported import load_exported  # Takes seconds to import.

        return load_exported(path, request)
    refuse_unless(
        suffix == ".json" or not path.is_file(),
        f"{target} is not a .pt2 file or a config.json; for Python code, write file.py:function",
    )
    refuse_unless(
        importlib.util.find_spec("transformers"),
        f"{target} is taken for a Hugging Face model, which needs `pip install 'transformers>=5'`",
    )
    from fusedk.cli.hugging_face import load_hugging_face

    return load_hugging_face(str(path) if path.exists() else target, request)
