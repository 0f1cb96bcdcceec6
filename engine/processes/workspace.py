"""A workspace holds the folders and the clock that one run's workers share."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.core import codec, data_folders, protocol, temporary
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Host
from kernelopt.engine.store.tuning_cache import TuningCache


@dataclass(frozen=True)
class Workspace:
    root: Path
    host: Host
    clock: Clock
    scratch: Path  # workers can write here
    private: Path  # the engine's own files
    staged: Path  # patched checkouts, which workers can only read
    cache: Path
    readable: tuple[Path, ...]

    @property
    def tuning_cache(self) -> TuningCache:
        if os.environ.get("KERNELOPT_MEMORY") == "off":
            return TuningCache(None)
        return TuningCache(Path(self.host.memory or default_tuning_cache(self.root)))

    @property
    def worker_env(self) -> dict[str, str]:
        # Runs side by side fill the cores already, and each pool of compilers imports torch anew.
        threads = os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1")
        shared = {"KERNELOPT_SHARES_GPU": "1", "TORCHINDUCTOR_COMPILE_THREADS": threads}
        return {
            **(shared if self.host.gpu_lock else {}),
            "TORCHINDUCTOR_CACHE_DIR": str(self.cache / "inductor"),
            "TRITON_CACHE_DIR": str(self.cache / "triton"),
            "KERNELOPT_RECORDINGS": self.host.recordings or str(self.scratch / "recordings"),
            protocol.CHECKOUT_VARIABLE: str(self.root),
            protocol.DATA_VARIABLE: json.dumps(codec.encode(self.host.data)),
            "PYTHONUNBUFFERED": "1",
        }


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelopt" / "cache"


def default_tuning_cache(project: Path) -> Path:
    """Return a folder for this project alone, so that no other's code reaches its prompts."""
    parent = os.environ.get("KERNELOPT_MEMORY") or default_cache().with_name("memory")
    return Path(parent).absolute() / codec.digest(str(project.resolve()))


@contextlib.contextmanager
def open_workspace(root: Path, host: Host, clock: Clock, *readable: Path) -> Iterator[Workspace]:
    cache = Path(host.cache).absolute() if host.cache else default_cache()
    cache.mkdir(parents=True, exist_ok=True)
    if temporary.contains(root):  # an exported commit; the user's own tree is never written to
        data_folders.link_into(root, host.data)
    with temporary.folder(for_sockets=True) as top:
        scratch, private, staged = (top / name for name in ("w", "own", "staged"))
        for folder in (scratch, private, staged):
            folder.mkdir()
        readable = (root, staged, *readable)
        yield Workspace(root, host, clock, scratch, private, staged, cache, readable)
