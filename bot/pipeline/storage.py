"""Keeps clones, compiler caches and run directories on a GPU host, within a disk quota.

Each GPU has a part of its own, and a job holds that part's lock from start to end. So two jobs
never time kernels on one GPU, and nothing is removed while it is in use.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from kernelopt.engine.core import codec
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.processes.workspace import default_cache

DEFAULT_LIMIT_GB = 20.0

_KEPT = ("clones", "caches", "memories", "runs")

log = logging.getLogger(__name__)


def default_root() -> Path:
    return default_cache().with_name("bot")


class Storage:
    def __init__(self, root: Path, limit_gb: float = DEFAULT_LIMIT_GB) -> None:
        # The engine uses the first visible GPU.
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip() or "0"
        self._folder = root.absolute() / f"gpu-{gpu.replace('/', '-')}"
        self._limit_bytes = limit_gb * 1e9
        self.scratch = self._folder / "tmp"  # emptied around each job
        self.scratch.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def claim(self, waiting: Callable[[str], None]) -> Iterator[None]:
        lock = FileLock(self._folder / "lock")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=5)
            except Timeout:
                waiting("Waiting for another job on this GPU")
        try:
            self._evict()  # after a job that was killed
            yield
        finally:
            self._evict()
            lock.release()

    def clone(self, repository: str) -> Path:
        return self._use("clones", repository.lower())

    def cache(self, repository: str) -> Path:
        return self._use("caches", repository.lower())

    def tuning_cache(self, repository: str) -> Path:
        return self._use("memories", repository.lower())

    def run(self, identity: object) -> Path:
        return self._use("runs", identity)

    def _use(self, kind: str, identity: object) -> Path:
        folder = self._folder / kind / codec.digest(identity)
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        return folder

    def _evict(self) -> None:
        for leftover in self.scratch.iterdir():
            _remove(leftover)
        folders = [folder for kind in _KEPT for folder in (self._folder / kind).glob("*")]
        folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
        # The last run is yet to be uploaded, or resumed.
        last_run = next((folder for folder in folders if folder.parent.name == "runs"), None)
        room = self._limit_bytes - (_disk_usage(last_run) if last_run else 0)
        for folder in folders:
            if folder == last_run:
                continue
            if (size := _disk_usage(folder)) <= room:
                room -= size
            else:
                log.debug("evicting %s, which takes %d bytes", folder, size)
                # Moved first, so that a kill leaves no half of a clone or a cache in use.
                _remove(folder.rename(self.scratch / f"{folder.parent.name}-{folder.name}"))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, onerror=lambda _, name, error: log.debug("left %s: %r", name, error[1]))
    else:
        path.unlink(missing_ok=True)


def _disk_usage(folder: Path) -> int:
    """Count blocks, since a compiler's many small files take far more than their length."""
    total = 0
    with ignoring(f"measuring {folder}", OSError), os.scandir(folder) as entries:
        for entry in entries:
            total += entry.stat(follow_symlinks=False).st_blocks * 512
            if entry.is_dir(follow_symlinks=False):
                total += _disk_usage(Path(entry.path))
    return total
