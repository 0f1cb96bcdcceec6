"""The job that renews or removes what `check` found stale."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kernelopt.engine.backends.handwritten.commands import attach_commands
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.check import Checked, Checkup
from kernelopt.engine.config import Config, command_target
from kernelopt.engine.core.types import Host, Job, Target
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout

COMMAND = "kernelopt check --refresh"


def job(root: Path, config: Config, host: Host, checkup: Checkup, chosen: Sequence[Checked]) -> Job:
    checkout, targets = Checkout(root), []
    owners = {checked.name for checked in checkup.targets}
    for checked in chosen:
        target = checked.target
        if target.kind != "model":
            targets.append(attach_commands(target, config))
        elif folders.is_gone(target, checkout.read):
            heirs = _find_heirs(checkout, config, PurePosixPath(checked.folder))
            targets += [heir for heir in heirs if heir.name not in owners]
            targets.append(replace(target, skip_reason=prune.GONE))
        else:  # a recorded model is found by its command, under whatever name it has now
            targets += [command_target(line) for line in target.commands] or [target]
    distinct = tuple({target.name: target for target in targets}.values())
    stale = tuple(checked.stale for checked in chosen if checked.stale)
    return Job(str(root), distinct, config.settings, host, reproduce=COMMAND, stale=stale)


def _find_heirs(checkout: Checkout, config: Config, folder: PurePosixPath) -> Iterator[Target]:
    """Yield the targets that may be a lost one under another name."""
    yield from (target for target in config.targets if not target.commands)
    configured = {target.path for target in config.targets}
    for path, source in folders.find_activators(checkout, folder).items():
        if path not in configured and b"def get_init_inputs" in source:
            yield Target(path, path)
