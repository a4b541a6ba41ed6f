import sys

import pytest

from pyzsl.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pyzsl", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


def succeed(*arguments):
    """For fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["pyzsl", *map(str, arguments)])
        with pytest.raises(SystemExit, match=r"^0$"):
            main()
