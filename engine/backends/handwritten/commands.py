"""Records each command once in a run, and finds the kernels and models that it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from kernelopt.engine.config import CONFIG_PATHS, Config
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.edit_protocol import HasPackage, Record
from kernelopt.engine.core.protocol import Describe, Failure
from kernelopt.engine.core.recording import Call, Launch, Recording
from kernelopt.engine.core.types import Environment, Target
from kernelopt.engine.processes.client import WorkerFailed, stop_on_full_disk
from kernelopt.engine.processes.pool import WorkerPool, open_pool
from kernelopt.engine.processes.workspace import Workspace

MIN_RECORDING_S = 120.0
STOPPING_S = 3.0
# Inductor brings an assembler of its own, which a hand-written kernel does not get in production.
AS_IN_EAGER_CODE = {"KERNELOPT_TRITONS_PTXAS": "1"}
NOTHING_RAN = (
    "`{}` ran, but it called no module or compiled function on this machine's GPU (or its CPU, if "
    "it has none), and launched no Triton or Helion kernel that this repository defines"
)


def attach_commands(kernel: Target, config: Config) -> Target:
    """Give a kernel all configured commands, since dynamic imports hide which one runs it."""
    commands = tuple(line for target in config.targets for line in target.commands)
    reason = (
        "no command is known to run it. Add one that calls it at realistic sizes to "
        f"{CONFIG_PATHS[0]}:\ntargets:\n  - command: python benchmarks/bench.py"
    )
    return replace(kernel, commands=commands, skip_reason=None if commands else reason)


def make_target(launch: Launch, commands: tuple[str, ...] = ()) -> Target:
    name = f"{launch.path}:{launch.kernel}"
    return Target(name, launch.path, launch.kind, commands=commands, symbol=launch.kernel)


class Commands(contextlib.ExitStack):
    """This holds a run's recordings, and the lazily started workers that its kernels share."""

    def __init__(self, workspace: Workspace, env: dict[str, str] | None = None) -> None:
        super().__init__()
        self._workspace, self._env = workspace, AS_IN_EAGER_CODE | (env or {})
        self._recordings: dict[str, Recording | WorkerFailed | OutOfTime] = {}
        self._imported: dict[str, tuple[str, ...]] = {}  # by each command that failed

    @cached_property
    def pool(self) -> WorkerPool:
        return self.enter_context(open_pool(self._workspace, self._env))

    @cached_property
    def environment(self) -> Environment:
        return self.pool.runner.ask(Describe())

    def stop_workers(self) -> None:
        """Free the GPU's memory for a model. The next kernel starts new workers."""
        self.close()
        vars(self).pop("pool", None)

    def recording(self, command: str) -> Recording:
        """Return the command's recording, or raise what its one attempt raised."""
        if isinstance(found := self._record(command), Recording):
            return found
        raise found

    def _record(self, command: str) -> Recording | WorkerFailed | OutOfTime:
        if command not in self._recordings:
            try:
                self._recordings[command] = self._run(command)
            except (WorkerFailed, OutOfTime) as error:
                self._recordings[command] = error
        return self._recordings[command]

    def _run(self, command: str) -> Recording:
        clock, runner = self._workspace.clock, self.pool.runner
        clock.say(f"recording {command}")
        runner.ask(HasPackage("torch"))  # the worker's own start is not the command's time
        seconds = min(max(MIN_RECORDING_S, clock.left_s / 2), clock.left_s - STOPPING_S)
        recording = runner.ask(Record(str(self._workspace.root), command, max(0.0, seconds)))
        if recording.failure:
            self._imported[command] = recording.files
            stop_on_full_disk(recording.failure)
            raise WorkerFailed(Failure("input", recording.failure))
        if recording.was_stopped:
            clock.say(f"stopped {command}, and going on with what it ran")
        return recording

    def is_to_blame(self, command: str, target: Target) -> bool:
        """Tell whether a failed command fails a target: itself, or a kernel in a file it imported.

        One that failed before it imported torch counts only if no other command ran either.
        """
        if (imported := self._imported.get(command)) and not target.is_command:
            return target.path in imported
        return self.all_failed(target)

    def all_failed(self, target: Target) -> bool:
        """Tell whether every one of the target's commands was tried and failed."""
        found = [self._recordings.get(command) for command in target.commands]
        return bool(found) and all(isinstance(each, Exception) for each in found)

    @property
    def recorded(self) -> tuple[str, ...]:
        """Return the commands that did not fail."""
        return tuple(line for line, it in self._recordings.items() if isinstance(it, Recording))

    @property
    def calls(self) -> list[Call]:
        return [call for line in self.recorded for call in self.recording(line).calls if call.path]

    @property
    def files(self) -> list[str]:
        """Return the files that an edit could change."""
        return sorted({call.path for call in self.calls})

    def expand(self, targets: Sequence[Target], *, may_idle: bool = False) -> tuple[Target, ...]:
        """Replace each command by what it runs. One that fails stays, to report its failure.

        To run no model and no kernel is a failure too. With `may_idle`, such a command is skipped.
        """
        runnable = [target for target in targets if not target.skip_reason]
        for command in dict.fromkeys(line for target in runnable for line in target.commands):
            self._record(command)
        chosen = {line for t in targets if t.kind != "model" for line in t.commands}
        expanded: dict[str, Target] = {}
        for target in targets:
            found = (
                self._expand_command(target, chosen, may_idle) if target.is_command else [target]
            )
            for each in found:
                earlier = expanded.get(each.name, each)
                commands = tuple(dict.fromkeys((*earlier.commands, *each.commands)))
                is_kernel = earlier.kind != "model"
                expanded[each.name] = replace(earlier, commands=commands) if is_kernel else earlier
        return tuple(expanded.values())

    def _expand_command(self, target: Target, chosen: set[str], may_idle: bool) -> Iterator[Target]:
        [command] = target.commands
        recording = self._recordings.get(command)
        if not isinstance(recording, Recording):
            yield target
            return
        if command not in chosen:  # or else the job has named the kernels that it wants
            for call in recording.calls:
                yield from (make_target(launch, (command,)) for launch in call.launches)
            if not recording.calls and not recording.models:
                reason = NOTHING_RAN.format(command)
                if not may_idle:
                    self._recordings[command] = WorkerFailed(Failure("input", reason))
                yield replace(target, skip_reason=reason) if may_idle else target
        yield from recording.models
