"""Makes temporary folders that are removed even when kernelopt is killed."""

import contextlib
import fcntl
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernelopt.engine.core.logs import ignoring

_PREFIX = "kernelopt-"
# A Unix socket's path holds about 100 bytes, and workers' sockets live in these folders.
_MAX_PARENT_LENGTH = 48
# The sticky bit marks a folder as made here. It is set once the folder is locked.
_MODE = stat.S_ISVTX | stat.S_IRWXU
# Its input ends when this process does. Workers may go on writing for a moment after that.
_JANITOR = 'read -r _; for _ in 1 2 3; do rm -rf "$0"; sleep 1; done'


@contextlib.contextmanager
def folder(*, for_sockets: bool = False) -> Iterator[Path]:
    """Yield a new, empty folder, by its real path, and remove it afterwards.

    If this process is killed, a janitor process removes the folder. If the janitor is killed too,
    the next call does.
    """
    parent = Path(tempfile.gettempdir()).resolve()
    if for_sockets and len(os.fsencode(parent)) > _MAX_PARENT_LENGTH:
        parent = Path("/tmp").resolve()
    _remove_abandoned(parent)
    directory = tempfile.TemporaryDirectory("", _PREFIX, parent, ignore_cleanup_errors=True)
    path = Path(directory.name)
    with _start_janitor(path) as janitor, _lock(path, fcntl.LOCK_SH):
        try:
            path.chmod(_MODE)
            yield path
        finally:
            directory.cleanup()
            janitor.kill()


def contains(path: Path) -> bool:
    """Tell whether `path` is in a folder that `folder` made."""
    return any(map(_is_ours, (path, *path.parents)))


def _is_ours(path: Path) -> bool:
    if not path.name.startswith(_PREFIX):
        return False
    status = path.lstat()
    return (status.st_uid, status.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | _MODE)


def _start_janitor(path: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, path],
        env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with ignoring(f"removing {path}", OSError):
            if _is_ours(path):  # and its lock is held for as long as it is in use
                with (
                    contextlib.suppress(BlockingIOError),
                    _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB),
                ):
                    shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _lock(path: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
