import stat
from pathlib import Path

import pytest

from kernels.folders import write_whole
from search_spaces.errors import GatetuneError
from tests.stand_ins.full_disk import files_limited_to


def test_a_write_that_fills_the_disk_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "gates.h").write_text("old")
    with files_limited_to(100), pytest.raises(GatetuneError, match="free some space") as failure:
        write_whole(tmp_path / "gates.h", bytes(101))
    assert failure.value.exit_status == 1
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("gates.h", "old")]


def test_the_next_write_removes_the_draft_that_a_kill_left(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        write_whole(tmp_path / "gates.h", b"first")
    assert len(list(tmp_path.glob(".gatetune-*"))) == 1
    write_whole(tmp_path / "gates.h", b"second")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("gates.h", "second")]


def test_a_file_keeps_its_links_and_its_permissions(tmp_path):
    real, link = tmp_path / "gates.env", tmp_path / "link"
    real.touch(0o700)
    link.symlink_to(real)
    write_whole(link, b"new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o700)


def test_a_descriptor_that_leads_to_a_file_is_added_to(tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"one ")
        write_whole(Path(f"/dev/fd/{log.fileno()}"), b"two")
    assert (tmp_path / "log").read_text() == "one two"
