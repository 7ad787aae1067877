"""Local files: writes that are whole or absent, and locks that end with their process."""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from vaeber.data.extras import require

PathLike: TypeAlias = str | os.PathLike[str]

_ACCESS_LIST = "system.posix_acl_access"


def in_folder(path: PathLike) -> Path:
    """The full path of a file to write, whose folder must exist."""
    if not (target := Path(path).resolve()).parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    return target


@contextmanager
def atomic_path(path: PathLike, folder: Path | None = None) -> Iterator[Path]:
    """Gives an empty file beside `path`, or in `folder`, which replaces it if the block succeeds.

    The new file is never open to more people than the one that it replaces.
    """
    target = in_folder(path)
    # A character takes up to four of a name's 255 bytes.
    temporary = (folder or target.parent) / f".vaeber-{os.urandom(4).hex()}-{target.name[:40]}.tmp"
    temporary.touch(draft_mode(target), exist_ok=False)
    try:
        yield temporary
        with temporary.open("rb+") as written:
            if target.exists():
                _copy_access(target, temporary)
            os.fsync(written.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(target.parent)


def arrow_file(path: Path, mode: str = "r") -> Any:
    """The local file. Given a name, PyArrow would look in it for a URI or a ~, and need UTF-8."""
    return require("pyarrow", "tables").OSFile(os.fsencode(path.absolute()), mode)


def draft_mode(target: Path) -> int:
    """The mode for files that hold what `target` will: private, if that may be."""
    return 0o600 if target.exists() else 0o666


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a file that exists only meanwhile. Raises BlockingIOError if another holds it."""
    while True:
        path.parent.mkdir(exist_ok=True)
        try:
            file = path.open("ab")
        except FileNotFoundError:  # the last holder has just removed the folder
            continue
        with file:
            _lock(file.fileno())
            if _is_at(file.fileno(), path):  # or else the last holder has just removed it
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


def _lock(descriptor: int) -> None:
    if os.name == "posix":
        import fcntl

        with _unless_unsupported():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _copy_access(old: Path, new: Path) -> None:
    mode, group = stat.S_IMODE(old.stat().st_mode), old.stat().st_gid
    if sys.platform == "linux":  # under an access list, the group's bits only cap its entries
        with suppress(OSError):
            os.removexattr(new, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    if new.stat().st_gid != group:
        try:
            os.chown(new, -1, group)
        except OSError:  # another group must not gain the old one's rights
            mode &= ~stat.S_IRWXG
    new.chmod(mode)


def _sync_folder(folder: Path) -> None:
    """Until its folder is synced, a power cut can undo a rename."""
    with _unless_unsupported(), suppress(PermissionError):  # a folder can be write-only
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    """Some network file systems can neither lock a file nor sync a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
