"""Runs a command once, to learn what it would give a search and which files it reads."""

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.config import command_target
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.recording import TOY_BYTES, Recording
from kernelopt.engine.core.types import Host, Target
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.workspace import Workspace, open_workspace

TOO_SMALL = "its tensors take less than 1 MiB, which is too little to time on a GPU"


@dataclass(frozen=True)
class Tryout:
    targets: tuple[Target, ...]  # the models and kernels, with a reason if one cannot be searched
    read: frozenset[str]  # the checkout's files


def try_command(
    root: Path, command: str, host: Host, budget_s: float, progress: Callable[[str], None]
) -> Tryout:
    """Record the command as a search would. It is bad input if it fails."""
    with (
        open_workspace(root, host, Clock(budget_s, progress)) as workspace,
        Commands(workspace) as commands,
    ):
        try:
            recording, has_gpu = commands.recording(command), bool(commands.environment.gpu)
        except OutOfTime:
            raise CouldNotRun(f"`{command}` took too long: give a larger --budget") from None
        except WorkerFailed as error:
            raise (BadInput if error.kind == "input" else CouldNotRun)(str(error)) from None
        targets = tuple(
            replace(target, skip_reason=_find_obstacle(target, recording, has_gpu=has_gpu))
            for target in commands.expand([command_target(command)])
        )
        return Tryout(targets, frozenset(_list_read(workspace)))


def _find_obstacle(target: Target, recording: Recording, *, has_gpu: bool) -> str | None:
    """Return why a target cannot be searched. For a kernel, one usable launch is enough."""
    is_toy = {call.id: has_gpu and call.nbytes < TOY_BYTES for call in recording.calls}
    obstacles = [
        call.obstacle or launch.obstacle or (TOO_SMALL if is_toy[call.id] else None)
        for call in recording.calls
        for launch in call.launches
        if (launch.path, launch.kernel) == (target.path, target.symbol)
    ]
    return obstacles[0] if obstacles and all(obstacles) else target.skip_reason


def _list_read(workspace: Workspace) -> Iterator[str]:
    """Yield the files of the scratch copy whose access time, which started at zero, has moved."""
    for top in workspace.scratch.glob("copies-*/*"):
        copy = top / workspace.root.relative_to("/")
        for folder, _, names in os.walk(copy):
            for file in (Path(folder, name) for name in names):
                path, status = file.relative_to(copy), file.lstat()
                original = workspace.root / path
                # What the command wrote has another modification time, or no original.
                is_copy = original.is_file() and original.stat().st_mtime_ns == status.st_mtime_ns
                if stat.S_ISREG(status.st_mode) and is_copy and status.st_atime_ns:
                    yield path.as_posix()
