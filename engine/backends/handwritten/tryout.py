"""Runs a command once, to learn what it would give a search and which files it reads."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.config import command_target
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.protocol import READS_VARIABLE
from kernelopt.engine.core.recording import TOY_BYTES, Recording
from kernelopt.engine.core.types import Host, Target
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.sandbox.dotfiles import is_environment
from kernelopt.engine.processes.workspace import open_workspace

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
        # It is opened first, so that user code cannot put a link to another file in its place.
        (workspace.scratch / "reads").open("xb+") as reads,
        Commands(workspace, {READS_VARIABLE: reads.name}) as commands,
    ):
        try:
            found = commands.expand([command_target(command)])
            recording, has_gpu = commands.recording(command), bool(commands.environment.gpu)
        except OutOfTime:
            raise CouldNotRun(f"`{command}` took too long: give a larger --budget") from None
        except WorkerFailed as error:
            raise (BadInput if error.kind == "input" else CouldNotRun)(str(error)) from None
        targets = tuple(
            replace(target, skip_reason=_find_obstacle(target, recording, has_gpu=has_gpu))
            for target in found
        )
        read = os.fsdecode(reads.read()).split("\0")
        return Tryout(targets, frozenset(path for path in read if _is_projects(root, path)))


def _is_projects(root: Path, path: str) -> bool:
    """Tell whether the checkout has this file, outside its Python environments."""
    folders = (root / folder for folder in Path(path).parents[:-1])
    return os.path.isfile(root / path) and not any(map(is_environment, folders))  # noqa: PTH113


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
