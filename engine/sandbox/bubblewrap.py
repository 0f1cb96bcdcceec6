"""The worker under bubblewrap: the host's own interpreter, and little else of the host."""

import contextlib
import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelopt.engine.sandbox import environment, exposure, limits
from kernelopt.engine.sandbox.process import Command, LocalProcess, Process, exit_status
from kernelopt.engine.types import Host

_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
    *("--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", environment.SANDBOX_HOME),
)
_SAMPLE_EVERY_S = 0.25

# --die-with-parent watches the thread that started it, so that must be one which stays.
_launcher = ThreadPoolExecutor(max_workers=1, thread_name_prefix="bubblewrap")


def problem() -> str | None:
    """Why bubblewrap cannot be used on this machine, with the fix."""
    program = shutil.which("bwrap")
    if program is None:
        return "bubblewrap is not installed: install the `bubblewrap` package"
    return _try_out(program)


def start(host: Host, command: Command) -> Process:
    python = exposure.interpreter(host.python or sys.executable)
    env = environment.for_sandbox(host_paths=True)
    needed = (*exposure.SYSTEM, *python.files, *exposure.toolchain(env, command.wrapper[:1]))
    readable = (*filter(exposure.safe_to_show, needed), command.cwd, *command.readable)
    words = [
        shutil.which("bwrap") or "bwrap",
        *_ISOLATION,
        *(word for device in exposure.gpu_devices() for word in _bind("--dev-bind", device)),
        *_mounts(readable, command.writable),
        *("--chdir", str(command.cwd), "--"),
        *_process_limit(host),
        *(*command.wrapper, python.executable, *command.arguments),
    ]
    # Given to bwrap itself, not through --setenv: its own environment is readable in /proc/1.
    env = {**env, "PYTHONUSERBASE": python.user_base, **command.env}
    return _launcher.submit(_Sandbox, words, env, command, host).result()


class _Sandbox(LocalProcess):
    def __init__(
        self, words: Sequence[str], env: Mapping[str, str], command: Command, host: Host
    ) -> None:
        # Opened before the worker runs, which could put a link in the file's place.
        self._log = command.log.open("ab", buffering=0)
        super().__init__(words, env, command)
        threading.Thread(target=self._enforce_limits, args=(host,), daemon=True).start()

    def poll(self) -> int | None:
        status = super().poll()
        return None if status is None else exit_status(status)

    def kill(self) -> None:
        if self.poll() is None:
            # When the sandbox's first process ends, the kernel ends all the others, and only
            # then does bwrap exit. So the GPU is free again by the time this returns.
            for first in limits.descendants(self.pid)[:1]:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.kill(first, signal.SIGKILL)
                    self._process.wait(timeout=30)
            super().kill()

    def _enforce_limits(self, host: Host) -> None:
        with self._log:
            while self.poll() is None:
                if limit := limits.exceeded(host, self.pid):
                    self._log.write(f"\nthe sandbox's limit of {limit} was exceeded\n".encode())
                    self.kill()
                time.sleep(_SAMPLE_EVERY_S)


@functools.cache
def _try_out(program: str) -> str | None:
    mounts = _mounts(filter(exposure.safe_to_show, exposure.SYSTEM), ())
    words = [program, *_ISOLATION, *mounts, "--", "/bin/sh", "-c", ":"]
    attempt = subprocess.run(words, env={}, capture_output=True, text=True, check=False)
    if attempt.returncode == 0:
        return None
    return (
        f"bubblewrap cannot start ({attempt.stderr.strip()}): allow unprivileged user namespaces, "
        "as docs/security.md describes"
    )


def _mounts(readable: Iterable[Path], writable: Iterable[Path]) -> list[str]:
    """Real paths are mounted and the links to them are made again, so both spellings work."""
    flags = {path.absolute(): "--ro-bind" for path in readable}
    flags |= {path.absolute(): "--bind" for path in writable}
    real = {path.resolve(): flag for path, flag in flags.items()}
    mounted: dict[Path, str] = {}
    for path in sorted(real):  # parents first
        inherited = next((mounted[parent] for parent in path.parents if parent in mounted), None)
        if inherited != real[path]:
            mounted[path] = real[path]
    words = [word for path, flag in mounted.items() for word in _bind(flag, path)]
    links = {link: to for path in flags for link, to in exposure.links_to(path).items()}
    for link, target in links.items():
        if mounted.keys().isdisjoint(link.parents):
            words += ["--symlink", str(target), str(link)]
    for folder in exposure.git_folders(path for path in real if real[path] == "--ro-bind"):
        if not folder.is_symlink():
            words += ["--tmpfs", str(folder), "--remount-ro", str(folder)]
    return words


def _bind(flag: str, path: Path) -> tuple[str, str, str]:
    return flag, str(path), str(path)


def _process_limit(host: Host) -> list[str]:
    """A fork bomb outruns sampling. This bounds it meanwhile, for any user but root."""
    prlimit = shutil.which("prlimit", path="/usr/bin:/bin")
    ceiling = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    bound = 2 * host.processes
    if prlimit is None or (ceiling != resource.RLIM_INFINITY and ceiling <= bound):
        return []
    return [prlimit, f"--nproc={bound}", "--"]
