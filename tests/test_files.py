"""Writes that are whole, private and durable, under any name."""

import errno
import os
import stat
import struct
from pathlib import Path

import pytest

from vaeber.data.files import atomic_path, locked

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and locks")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def _usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.mark.parametrize(
    ("old", "draft", "new"), [(None, 0o644, 0o644), (0o600,) * 3, (0o640, 0o600, 0o640)]
)
def test_a_draft_is_never_more_open_than_its_target(tmp_path, old, draft, new):
    if old:
        (tmp_path / "f").touch(old)
    with atomic_path(tmp_path / "f") as temporary:
        temporary.write_text("secret")
        assert mode(temporary) == draft
    assert mode(tmp_path / "f") == new


@pytest.mark.parametrize("allowed", [True, False])
def test_no_other_group_gains_the_targets_rights(tmp_path, monkeypatch, allowed):
    target, group = tmp_path / "f", os.getegid() + 1
    target.touch(0o640)
    try:
        os.chown(target, -1, group)
    except OSError:
        pytest.skip("needs the right to give a file to another group")

    def refuse(*arguments):
        raise PermissionError

    if not allowed:
        monkeypatch.setattr(os, "chown", refuse)
    with atomic_path(target):
        pass
    assert (target.stat().st_gid == group, mode(target)) == (allowed, 0o640 if allowed else 0o600)


def test_an_access_list_is_kept(tmp_path):
    target, name = tmp_path / "f", "system.posix_acl_access"
    owner, reader, group, mask, others = (
        (1, 6, -1),
        (2, 4, 99),
        (4, 0, -1),
        (16, 4, -1),
        (32, 0, -1),
    )
    entries = struct.pack("<I" + "HHi" * 5, 2, *owner, *reader, *group, *mask, *others)
    target.touch(0o600)
    try:
        os.setxattr(target, name, entries)
    except (OSError, AttributeError):
        pytest.skip("needs access lists")
    with atomic_path(target):
        pass
    assert os.getxattr(target, name) == entries


def test_the_file_is_synced_before_the_rename_and_its_folder_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "f", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, target.exists()))
    )
    with atomic_path(target):
        pass
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_lock_has_one_holder_and_leaves_nothing(tmp_path):
    for _ in range(2):
        with locked(tmp_path / "lock"), pytest.raises(BlockingIOError):
            locked(tmp_path / "lock").__enter__()
    assert not list(tmp_path.iterdir())


def test_a_lock_that_is_removed_while_it_is_taken_is_taken_again(tmp_path, monkeypatch):
    import fcntl

    path, flock = tmp_path / "lock", fcntl.flock

    def late(*arguments):
        monkeypatch.undo()
        Path.unlink(path)
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", late)
    with locked(path), pytest.raises(BlockingIOError):
        locked(path).__enter__()


def test_a_file_system_without_locks_still_works(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with locked(tmp_path / "lock"):
        assert (tmp_path / "lock").exists()
