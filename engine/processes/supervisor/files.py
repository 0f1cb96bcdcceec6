"""Answers the worker's calls on files, where Landlock's rules are too coarse or are missing."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kernelopt.engine.processes.supervisor.linux import opened
from kernelopt.engine.processes.supervisor.ruleset import SHARED_MEMORY, Policy
from kernelopt.engine.processes.supervisor.seccomp import Call, as_int

_THREAD_NAME = re.compile(r"/proc/((self|\d+)/task/\d+|thread-self)/comm")
_SHARED_MEMORY_FILE = re.compile(rf"{SHARED_MEMORY}/+[^/]+")


class Files:
    def __init__(self, policy: Policy) -> None:
        self._writable = list(map(Path, policy.writable))
        self.hidden_files = {path for path in policy.hidden if Path(path).is_file()}
        self._shared_memory: set[tuple[int, int]] = set()  # the files that the worker made there

    def open(self, call: Call, address: int, flags: int, *folder: int) -> int | None:
        try:
            path = call.read_path(address)
        except OSError:  # the kernel reports the bad address itself
            return None
        if _SHARED_MEMORY_FILE.fullmatch(path):
            return self._open_shared_memory(call, path, as_int(flags))
        # cuInit fails if it cannot name its threads, but no rule can allow just that in /proc.
        # A hidden file is empty, as in the other sandboxes, or else `load_dotenv()` would raise.
        if _THREAD_NAME.fullmatch(path) or self._is_hidden(call, path, flags, *folder):
            with opened(os.devnull, os.O_RDWR) as nothing:
                return call.install(nothing, flags)
        return None

    def chmod(self, path: Path, mode: int) -> int:
        with self.pin_writable(path) as pinned:
            pinned.chmod(mode & 0o777)
        return 0

    def rename(self, old: Path, new: Path) -> int:
        """Move a file between folders, as Triton does and Landlock's first version forbids."""
        with self.pin_writable(old.parent) as source, self.pin_writable(new.parent) as target:
            (source / old.name).rename(target / new.name)
        return 0

    @contextlib.contextmanager
    def pin_writable(self, path: Path, refusal: int = errno.EACCES) -> Iterator[Path]:
        """Yield a name for the worker's own file that it cannot point elsewhere after the check."""
        with opened(path, os.O_PATH) as descriptor:
            pinned = Path(f"/proc/self/fd/{descriptor}")
            is_inside = any(map(pinned.readlink().is_relative_to, self._writable))
            if not is_inside and _identify(os.fstat(descriptor)) not in self._shared_memory:
                raise OSError(refusal, os.strerror(refusal))
            yield pinned

    def list_shared_memory(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Yield the files that the worker has made in /dev/shm."""
        for path in SHARED_MEMORY.glob("*"):
            with contextlib.suppress(FileNotFoundError):  # it was removed meanwhile
                if _identify(status := path.lstat()) in self._shared_memory:
                    yield path, status

    def _is_hidden(self, call: Call, path: str, flags: int, *folder: int) -> bool:
        may_be = self.hidden_files and "/." in f"/{path}" and flags & os.O_ACCMODE == os.O_RDONLY
        return bool(may_be) and os.path.realpath(call.locate(path, *folder)) in self.hidden_files

    def _open_shared_memory(self, call: Call, path: str, flags: int) -> int:
        if flags & os.O_CREAT:
            try:
                with opened(path, flags & os.O_ACCMODE | os.O_CREAT | os.O_EXCL) as created:
                    self._shared_memory.add(_identify(os.fstat(created)))
                    return call.install(created, flags)
            except FileExistsError:  # without O_EXCL, the existing file is opened below
                if flags & os.O_EXCL:
                    raise
        kept = flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC)
        with self.pin_writable(Path(path)) as pinned, opened(pinned, kept | os.O_NONBLOCK) as file:
            return call.install(file, flags)


def _identify(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
