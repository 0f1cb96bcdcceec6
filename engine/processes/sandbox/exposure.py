"""Finds which of the host's files a sandbox needs to see."""

import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.processes.sandbox import dotfiles, environment
from kernelopt.engine.processes.sandbox.process import Command

# Not all of /etc, /opt or /run: runners, services and agents keep credentials there.
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/nix/store"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d"),
    *("/etc/group", "/etc/localtime", "/etc/os-release", "/etc/passwd"),
    *("/run/nvidia/driver", "/run/opengl-driver"),
)
# Not a whole prefix either: it may be ~/.local, or hold a pip.conf with a password.
_PARTS_OF_A_PREFIX = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "*-linux-gnu")
_MAX_LINKS = 40

_DESCRIBE_INTERPRETER = """
import json, site, sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
editable = [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]
path = sys.path + editable
print(json.dumps([sys.executable, sys.prefix, sys.base_prefix, site.USER_BASE, path]))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str  # the real one, behind any shim
    user_base: str
    files: tuple[Path, ...]  # its installation
    import_path: tuple[Path, ...]  # with the packages that are installed in editable mode


@dataclass(frozen=True)
class View:
    """A view is what a sandbox can read of the host's own files."""

    readable: tuple[Path, ...]
    hidden: tuple[Path, ...]  # inside what is readable


def view(python: Interpreter, env: Mapping[str, str], command: Command) -> View:
    tools = _toolchain(env, command.wrapper[:1])
    installed = (*system(), *filter(is_safe_to_show, (*python.files, *tools)))
    lists = (env.get(name, "").split(os.pathsep) for name in environment.HOST_PATHS)
    named = (Path(path) for paths in lists for path in paths)
    withheld = [path.resolve() for path in command.withheld]
    wanted = filter(is_safe_to_show, (*python.import_path, *named))
    added = tuple(path for path in wanted if not _is_inside(path, withheld))
    # Searching installed packages would take long, and they need their dotfiles.
    searched = [path for path in added if not _is_installed(path, python)]
    checkouts = (command.cwd, *command.readable)
    needed = (*installed, *added, *command.writable)
    hidden = set(dotfiles.find((*checkouts, *searched), needed, command.data))
    readable = (*installed, *added, *checkouts, *command.data)
    # Data may lie in a folder that is shown for another reason, such as an editable install.
    shown = [path.resolve() for path in (*readable, *command.writable)] if withheld else []
    for path in withheld:
        if _is_inside(path, shown) and not any(other.is_relative_to(path) for other in shown):
            hidden.add(path)
    outermost = (path for path in hidden if hidden.isdisjoint(path.parents))
    return View(readable, tuple(sorted(outermost)))


def system() -> tuple[Path, ...]:
    return tuple(filter(is_safe_to_show, map(Path, _SYSTEM)))


def interpreter(python: str) -> Interpreter:
    return _interpreter(python, tuple(environment.without_secrets().items()))


@functools.cache
def _interpreter(python: str, env: tuple[tuple[str, str], ...]) -> Interpreter:
    try:
        # From /, so that nothing in the checkout is imported outside the sandbox.
        answer = subprocess.run(
            [python, "-c", _DESCRIBE_INTERPRETER],
            env=dict(env),
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=True,
        )
        last_line = answer.stdout.splitlines()[-1]
        executable, prefix, base_prefix, user_base, path = json.loads(last_line)
    except OSError as error:
        raise BadInput(f"cannot run {python}: {error.strerror}") from error
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        raise BadInput(f"{python} does not answer as a Python interpreter does") from error
    files = (Path(executable), *_installed(Path(prefix)), *_installed(Path(base_prefix)))
    return Interpreter(executable, user_base, files, tuple(map(Path, path)))


def _is_inside(path: Path, real_folders: Iterable[Path]) -> bool:
    return any(map(path.resolve().is_relative_to, real_folders))


def _is_installed(path: Path, python: Interpreter) -> bool:
    is_site = path.name in ("site-packages", "dist-packages")
    return is_site or str(path) in _SYSTEM or any(map(path.is_relative_to, python.files))


def _toolchain(env: Mapping[str, str], programs: Iterable[str]) -> Iterator[Path]:
    """Yield the GPU driver's libraries, the compilers that Triton calls, and `programs`."""
    yield from _library_folders()
    for program in (env.get("CC", "gcc"), env.get("CXX", "g++"), *programs):
        if found := shutil.which(program, path=env.get("PATH")):
            yield Path(found)
            yield from _installed(Path(found).resolve().parent.parent)


def is_safe_to_show(path: Path) -> bool:
    """Tell whether a path is readable and does not undo the sandbox, as PYTHONPATH=$HOME would."""
    private = (Path.home(), Path(tempfile.gettempdir()))
    return (
        path.is_absolute()
        and os.access(path, os.R_OK)
        and not any(folder.resolve().is_relative_to(path.resolve()) for folder in private)
    )


def links_to(path: Path) -> dict[Path, Path]:
    """Return each symbolic link on the way to `path`, with its target as written."""
    links: dict[Path, Path] = {}
    current, pending = Path("/"), list(path.parts)
    for _ in range(_MAX_LINKS):
        while pending and not (current / pending[0]).is_symlink():
            current = Path(os.path.normpath(current / pending.pop(0)))
        if not pending:
            break
        link = current / pending.pop(0)
        links[link] = link.readlink()
        pending[:0] = links[link].parts
    return links


def gpu_devices() -> list[Path]:
    return sorted([*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg")])  # dxg: under WSL


def _installed(prefix: Path) -> list[Path]:
    return [path for part in _PARTS_OF_A_PREFIX for path in prefix.glob(part)]


@functools.cache
def _library_folders() -> set[Path]:
    with ignoring("listing the system's libraries", OSError):
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
        return {Path(os.fsdecode(file)).parent for file in re.findall(rb" => (.*)", listing)}
    return set()
