import sys
from typing import NamedTuple

import pytest

from fusedk.registry import USER_RULES


@pytest.fixture(autouse=True)
def no_user_rules():
    yield
    USER_RULES.clear()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def refusal(self):
        """The one line of a command that was refused."""
        lines = [line for line in self.err.splitlines() if line != "Tracing..."]
        assert (self.status, self.out, len(lines)) == (2, "", 1), self
        return lines[0]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder."""
    from fusedk.cli import main  # The other tests here need neither typer nor rich.

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusedk", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return Outcome(ending.value.code, *capsys.readouterr())

    return run
