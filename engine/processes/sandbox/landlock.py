"""Runs the worker under Landlock and seccomp, which need no privileges and no namespaces."""

import contextlib
import ctypes
import errno
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kernelopt.engine.core import temporary
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.sandbox import environment, exposure
from kernelopt.engine.processes.sandbox.process import Command, Process, Supervised, memory_limit
from kernelopt.engine.processes.supervisor import ruleset, seccomp

_DEVICES = tuple(Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom"))
# Landlock leaves every file's existence visible, and programs that find these expect to read them.
_SETTINGS = (
    *("hosts", "host.conf", "gai.conf", "nsswitch.conf", "mime.types", "python3*"),
    *("*-release", "debian_version", "ssl/openssl.cnf", "ssl/certs"),
)
_PROBE_TIMEOUT_S = 30
REMAINING_NETWORK = (
    "Under Landlock the model can connect only to its own processes, but it shares this "
    "machine's loopback, so local programs can connect to a port that it opens."
)


def problem() -> str | None:
    """Return why Landlock cannot be used on this machine, with the fix."""
    try:
        abi = ruleset.abi()
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return "Landlock is switched off: add `landlock` to the kernel's `lsm=` parameter"
        return (
            f"Landlock is not available ({error.strerror}): use Linux 5.13 or newer, and in a "
            "container a seccomp profile that allows it, as Docker 23's does"
        )
    try:
        ctypes.CDLL(seccomp.LIBRARY)
    except OSError:
        return "Landlock needs libseccomp: install the `libseccomp2` package"
    return _probe(abi)


def start(host: Host, command: Command) -> Process:
    python = exposure.interpreter(host.python or sys.executable)
    env = environment.for_sandbox(host_paths=True)
    view = exposure.view(python, env, command)
    words = [*command.wrapper, python.executable, *command.arguments]
    return _start(host, words, {**env, "PYTHONUSERBASE": python.user_base}, command, view)


def _start(
    host: Host, words: Sequence[str], env: Mapping[str, str], command: Command, view: exposure.View
) -> Process:
    with contextlib.ExitStack() as resources:
        private = resources.enter_context(temporary.folder(for_sockets=True))
        (private / "home").mkdir()
        settings = (path for pattern in _SETTINGS for path in Path("/etc").glob(pattern))
        policy = ruleset.Policy(
            abi=ruleset.abi(),
            readable=_real_paths((*view.readable, *settings, Path("/proc"))),
            writable=_real_paths((*command.writable, private, command.log)),
            devices=_real_paths((*_DEVICES, *exposure.gpu_devices())),
            hidden=list(map(str, view.hidden)),
            max_processes=host.processes,
            max_bytes=memory_limit(host),
        )
        own = {"HOME": str(private / "home"), "TMPDIR": str(private), "GLOO_SOCKET_IFNAME": "lo"}
        own["GIT_CONFIG_NOSYSTEM"] = "1"  # git fails on a file that it sees and cannot read
        process = Supervised(words, {**env, **own, **command.env}, command, policy)
        process.resources.push(resources.pop_all())
    return process


def _real_paths(paths: Iterable[Path]) -> list[str]:
    return sorted({str(path.resolve()) for path in paths})


@functools.cache
def _probe(abi: int) -> str | None:
    """Name a thread as cuInit does, which exercises the rules, the filter and the broker."""
    words = ["/bin/sh", "-c", "echo probe >/proc/thread-self/comm"]
    with temporary.folder() as folder:
        command = Command((), {}, folder, (), (), folder / "log")
        process = _start(Host(), words, {}, command, exposure.View(exposure.system(), ()))
        status = process.wait(_PROBE_TIMEOUT_S)
        process.kill()
        cause = "".join(command.log.read_text(errors="replace").splitlines()[-1:])
    if status == 0:
        return None
    return (
        f"Landlock {abi} cannot start ({cause}): it needs libseccomp 2.5, "
        "kernel.yama.ptrace_scope below 2, and no other seccomp supervisor"
    )
