import errno
import os
import stat

import pytest

from pyzsl._runtime.files import replacing


def test_file_changes_only_at_the_end(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    mode = path.stat().st_mode
    with replacing(path) as temporary:
        assert (temporary.parent, temporary.suffix) == (tmp_path, ".csv")
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode) == ("new", mode)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_failure_leaves_only_the_old_file(tmp_path, error):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(type(error)), replacing(path):
        raise error
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_error_names_the_path_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/out\.csv"):  # noqa: SIM117
        with replacing(tmp_path / "absent" / "out.csv"):
            pass


def test_links_and_pipes_survive(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("real")
    with replacing(link) as temporary:
        temporary.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    os.mkfifo(pipe)
    with replacing(pipe) as temporary:
        assert temporary == pipe
    assert stat.S_ISFIFO(pipe.stat().st_mode)
