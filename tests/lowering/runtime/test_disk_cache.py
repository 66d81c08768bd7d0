import pytest

from fusedk.lowering.runtime.disk_cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_for_each_key():
    assert cached(["a", "b"], lambda: b"first") == b"first"
    assert cached(["a", "b"], lambda: b"second") == b"first"
    assert cached(["ab"], lambda: b"third") == b"third"


def test_a_damaged_entry_is_built_again(folder):
    cached(["key"], lambda: b"contents")
    (entry,) = (folder / "kernels" / "v1").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached(["key"], lambda: b"rebuilt") == b"rebuilt"
    assert cached(["key"], lambda: b"again") == b"rebuilt"


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="Set FUSEDK_CACHE_DIR"):
        assert cached(["key"], lambda: b"contents") == b"contents"
