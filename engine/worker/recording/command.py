"""Runs a user's command with a recorder in each of its Python processes."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, TypeVar

import kernelopt
from kernelopt.engine.core import codec
from kernelopt.engine.core.recording import INSTALL_HELION, Call, Recording
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.errors import UserCodeError
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.system import scratch_copy

STARTUP = Path(kernelopt.__file__).parent / "engine" / "worker" / "recorder" / "startup"
SHOWN_CHARACTERS = 1500
KEPT_BYTES = 64 << 10  # more than is shown, since a secret that is cut in two would not be redacted
POLL_S = 0.05

T = TypeVar("T")


def record(root: Path, command: str) -> Recording:
    """Return what `command` launched and compiled. It runs once, whichever worker is asked."""
    folder = store.folder() / codec.digest(command)
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _run(scratch_copy.make(root), command, folder)
        (folder / "done").touch()
    models = {model.name: model for model in _read_all(Target, folder, "*.model")}
    return Recording(tuple(_read_all(Call, folder, "*.call")), tuple(models.values()))


def _read_all(kind: type[T], folder: Path, pattern: str) -> list[T]:
    files = sorted(folder.glob(pattern), key=lambda file: (file.stat().st_mtime_ns, file.name))
    return [codec.decode(kind, json.loads(file.read_bytes())) for file in files]


def _run(root: Path, command: str, folder: Path) -> None:
    process = subprocess.Popen(
        command,
        shell=True,
        cwd=root,
        env=_build_environment(root, command, folder),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    )
    output = bytearray()
    reader = threading.Thread(target=_keep_tail, args=(process.stdout, output), daemon=True)
    reader.start()
    while process.poll() is None and not store.has_kind("helion"):
        time.sleep(POLL_S)
    store.preload_helion()  # it takes seconds, and this process has nothing else to do
    if status := process.wait():
        reader.join(1.0)  # a child that it left running keeps the pipe open
        text = output.decode(errors="replace").replace(f"{root}/", "")
        tail = redact(text)[-SHOWN_CHARACTERS:].strip()
        tail += f"\n{INSTALL_HELION}" if "No module named 'helion'" in tail else ""
        raise UserCodeError(f"`{command}` ended with exit status {status}\n{tail}".strip())


def _keep_tail(pipe: IO[bytes], kept: bytearray) -> None:
    """Keep only the end of the output, since a command may print without end."""
    with pipe:
        while piece := pipe.read(1 << 16):
            kept[:] = (kept + piece)[-KEPT_BYTES:]


def _build_environment(root: Path, command: str, folder: Path) -> dict[str, str]:
    env = dict(os.environ)
    paths = map(str, (STARTUP, *scratch_copy.list_import_folders(root)))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, env.get("PYTHONPATH")]))
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    env["PYTEST_ADDOPTS"] = f"{env.get('PYTEST_ADDOPTS', '')} -o cache_dir={folder / 'pytest'}"
    if "PYTHONPYCACHEPREFIX" not in env:
        env["PYTHONDONTWRITEBYTECODE"] = "1"
    return env | {
        "KERNELOPT_DISABLE": "1",
        "KERNELOPT_RECORD_ROOT": str(root),
        "KERNELOPT_RECORD_INTO": str(folder),
        "KERNELOPT_RECORD_COMMAND": command,
    }
