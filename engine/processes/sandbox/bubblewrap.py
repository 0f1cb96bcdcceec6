"""Runs the worker under bubblewrap, with the host's interpreter and little else of the host."""

import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.sandbox import environment, exposure
from kernelopt.engine.processes.sandbox.process import Command, LocalProcess, Process, memory_limit
from kernelopt.engine.processes.supervisor import linux, tree

_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
    *("--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", environment.SANDBOX_HOME),
    *("--hostname", "localhost", "--ro-bind", str(Path(__file__).with_name("hosts")), "/etc/hosts"),
)

# --die-with-parent watches the thread that started it, so that must be one which stays.
_launcher = ThreadPoolExecutor(max_workers=1, thread_name_prefix="bubblewrap")


def problem() -> str | None:
    """Return why bubblewrap cannot be used on this machine, with the fix."""
    program = shutil.which("bwrap")
    if program is None:
        return "bubblewrap is not installed: install the `bubblewrap` package"
    return _probe(program)


def start(host: Host, command: Command) -> Process:
    python = exposure.interpreter(host.python or sys.executable)
    env = environment.for_sandbox(host_paths=True)
    words = [
        shutil.which("bwrap") or "bwrap",
        *_ISOLATION,
        *(word for gpu in map(str, exposure.gpu_devices()) for word in ("--dev-bind", gpu, gpu)),
        *_mount_flags(exposure.view(python, env, command), command.writable),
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
        super().__init__(words, env, command, subprocess.DEVNULL)
        self._watchdog.enforce(lambda: self._find_excess(host), self._end)

    def _find_excess(self, host: Host) -> str | None:
        usages = tree.descendants(self.pid)
        file_bytes = _measure_tmpfs(usages[0].pid) if usages else 0
        return tree.find_excess(usages, host.processes, memory_limit(host), file_bytes)

    def _end(self) -> None:
        if self.poll() is None:
            # When the sandbox's first process ends, the kernel ends all the others, and only
            # then does bwrap exit. So the GPU is free again by the time this returns.
            for first in tree.descendants(self.pid)[:1]:
                with ignoring("a clean stop", ProcessLookupError, subprocess.TimeoutExpired):
                    os.kill(first.pid, signal.SIGKILL)
                    self._process.wait(timeout=30)
            with ignoring("killing bwrap, which has exited", ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()


def _measure_tmpfs(pid: int) -> int:
    """Return the bytes in the sandbox's /tmp, home and /dev/shm, which are held in memory."""
    total = 0
    for mount in ("/", "/dev"):
        path = f"/proc/{pid}/root{mount}"
        with ignoring(f"measuring {path}", OSError), linux.opened(path, os.O_PATH) as folder:
            # Until the sandbox is set up, this is still the host's own file system.
            if os.fstat(folder).st_dev != Path(mount).stat().st_dev:
                space = os.fstatvfs(folder)
                total += (space.f_blocks - space.f_bfree) * space.f_frsize
    return total


@functools.cache
def _probe(program: str) -> str | None:
    """Start a sandbox with the worker's namespaces and its fresh /proc."""
    mounts = _mount_flags(exposure.View(exposure.system(), ()), ())
    words = [program, *_ISOLATION, *mounts, "--", "/bin/sh", "-c", "test -e /proc/self/stat"]
    attempt = subprocess.run(words, env={}, capture_output=True, text=True, check=False)
    if attempt.returncode == 0:
        return None
    cause = attempt.stderr.strip()
    fix = "allow unprivileged user namespaces, as docs/security.md describes"
    if "mount proc" in cause:
        fix = "run it outside any container that mounts over parts of /proc, as GPU containers do"
    return f"bubblewrap cannot start ({cause}): {fix}"


def _mount_flags(view: exposure.View, writable: Iterable[Path]) -> list[str]:
    """Mount real paths and recreate the links to them, so that both spellings work."""
    flags = {path.absolute(): "--ro-bind" for path in view.readable}
    flags |= {path.absolute(): "--bind" for path in writable}
    real = {path.resolve(): flag for path, flag in flags.items()}
    mounted: dict[Path, str] = {}
    for path in sorted(real):  # parents first
        inherited = next((mounted[parent] for parent in path.parents if parent in mounted), None)
        if inherited != real[path]:
            mounted[path] = real[path]
    words = [word for path, flag in mounted.items() for word in (flag, str(path), str(path))]
    links = {link: to for path in flags for link, to in exposure.links_to(path).items()}
    for link, target in links.items():
        if mounted.keys().isdisjoint(link.parents):
            words += ["--symlink", str(target), str(link)]
    for path in view.hidden:
        if path.is_dir():
            words += ["--tmpfs", str(path), "--remount-ro", str(path)]
        else:
            words += ["--dev-bind", os.devnull, str(path)]
    return words


def _process_limit(host: Host) -> list[str]:
    """Return a prefix that bounds a fork bomb between samples, for any user but root."""
    prlimit = shutil.which("prlimit", path="/usr/bin:/bin")
    ceiling = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    bound = 2 * host.processes
    if prlimit is None or (ceiling != resource.RLIM_INFINITY and ceiling <= bound):
        return []
    return [prlimit, f"--nproc={bound}", "--"]
