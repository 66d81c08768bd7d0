import os
import signal
import stat
import subprocess
import sys
import time

import pytest

from fusedk.lowering.runtime import disk_cache
from fusedk.lowering.runtime.disk_cache import cached, publish, stored_kernels

AS_ROOT = os.geteuid() == 0
NOBODY = 65534
# The module is loaded alone, since each process would take seconds to import torch.
PRELUDE = f"""
import os, resource, runpy, signal, sys, warnings
cached = runpy.run_path({disk_cache.__file__!r})["cached"]
warnings.simplefilter("always")
"""
SMALL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "unpacked"))  # Also searched.
    return tmp_path / "cache"


def start(script, *args):
    command = [sys.executable, "-B", "-c", PRELUDE + script, *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def entry_for(key):
    before = set(stored_kernels())
    cached([key], key.encode)
    (entry,) = set(stored_kernels()) - before
    return entry


def test_an_entry_is_built_once_for_each_key():
    assert cached(["a", "b"], lambda: b"first") == b"first"
    assert cached(["a", "b"], lambda: b"second") == b"first"
    assert cached(["ab"], lambda: b"third") == b"third"


@pytest.mark.parametrize("length", [0, 10, 32, 34])
def test_a_truncated_entry_is_built_again(length):
    os.truncate(entry_for("key"), length)
    assert cached(["key"], lambda: b"rebuilt") == b"rebuilt"
    assert cached(["key"], lambda: b"again") == b"rebuilt"


def test_eight_processes_fill_a_new_cache_at_once(folder):
    script = """
print(flush=True)
sys.stdin.read()
for key in map(str, range(40)):
    cached([key], lambda: sys.argv[1].encode() * 2**16)
    found = cached([key], bytes)
    assert found == found[:1] * 2**16 != b""
"""
    processes = [start(script, index) for index in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [(process.stderr.read(), process.wait()) for process in processes] == [("", 0)] * 8
    assert len(files_in(folder)) == 40


def test_what_a_killed_process_was_writing_is_ignored_and_later_deleted(folder):
    dies = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    dies += "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\ncached(['key'], lambda: bytes(5000))"
    assert start(SMALL_DISK + dies).wait() == -signal.SIGXFSZ
    (draft,) = files_in(folder)
    assert draft.stat().st_size == 1000
    assert cached(["key"], lambda: b"rebuilt") == b"rebuilt"
    assert draft.exists()  # For all that others know, it is still being written.
    age(draft, hours=2)
    assert start("cached(['other'], bytes)").wait() == 0
    assert files_in(folder) == set(stored_kernels())


def test_a_full_disk_costs_one_warning_and_leaves_nothing(folder):
    script = "print([len(cached([key], lambda: bytes(5000))) for key in 'ab'])"
    out, err = start(SMALL_DISK + script).communicate()
    assert out == "[5000, 5000]\n" and err.count("fusedk cannot write") == 1
    assert not files_in(folder)


def test_a_read_only_cache_still_serves_and_costs_one_warning(folder):
    entry_for("old")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    script = f"os.chdir({str(folder)!r}); os.environ['FUSEDK_CACHE_DIR'] = '.'\n"
    script += f"os.seteuid({NOBODY})\n" * AS_ROOT  # Root may write anywhere.
    script += "print(*(cached([key], lambda: b'new') for key in ('old', 'a', 'b')))"
    out, err = start(script).communicate()
    assert out == "b'old' b'new' b'new'\n" and err.count("fusedk cannot write") == 1


def test_a_file_in_the_way_costs_only_a_warning(folder):
    folder.touch()
    with pytest.warns(UserWarning, match="Set FUSEDK_CACHE_DIR"):
        assert cached(["key"], lambda: b"contents") == b"contents"


def test_all_that_is_created_is_private(folder):
    usual = os.umask(0)
    try:
        entry_for("key")
        publish(folder / "tuning" / "results", b"")
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.rglob("*"))} == {0o700, 0o600}


@pytest.mark.parametrize("exposure", [0o770, 0o707, "owner"], ids=["group", "all", "owner"])
def test_code_that_others_could_have_changed_is_not_loaded(exposure):
    if exposure == "owner" and not AS_ROOT:
        pytest.skip("only root can give a file away")

    def expose(path):
        os.chown(path, NOBODY, -1) if exposure == "owner" else path.chmod(exposure)

    entry = entry_for("key")
    expose(entry)
    assert cached(["key"], lambda: b"rebuilt") == cached(["key"], bytes) == b"rebuilt"
    expose(entry.parent)
    with pytest.warns(UserWarning, match="other users can write there") as caught:
        assert cached(["key"], lambda: b"fresh") == cached(["other"], lambda: b"fresh") == b"fresh"
    assert len(caught) == 1 and set(stored_kernels()) == {entry}


def test_beyond_a_gibibyte_the_kernels_used_longest_ago_go(folder):
    used, oldest, old, recent = map(entry_for, ("used", "oldest", "old", "recent"))
    others = [folder / "tuning" / oldest.name, used.with_name("notes.txt")]
    for path in others:
        publish(path, b"")
    for hours, path in enumerate((recent, old, oldest, used, *others), 1):
        if path != used:
            os.truncate(path, 400 * 2**20)  # A hole, which takes no room.
        age(path, hours)
    assert cached(["used"], bytes) == b"used"
    cached(["large"], lambda: bytes(20 * 2**20))
    assert not oldest.exists() and all(path.exists() for path in (used, old, recent, *others))
