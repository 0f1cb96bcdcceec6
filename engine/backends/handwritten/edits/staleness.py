"""Judges whether the edits in a checkout still apply, and takes out those that never will again."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelopt.engine.backends.handwritten.edits import fingerprints, guards, imports
from kernelopt.engine.backends.handwritten.edits.fingerprints import Stamp, Stamper
from kernelopt.engine.backends.handwritten.edits.guards import Guard
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.edit_protocol import PackageVersion
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.core.types import Environment, Target
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.store.checkout import Checkout

log = logging.getLogger(__name__)

UNGUARDED = (
    "an earlier kernelopt wrote it with no check of the kernel's code, so it goes on applying "
    "after a change and may give wrong results"
)
CHANGED = "the kernel, something that it uses or its launching function has changed"
OTHER_ARGUMENTS = (
    "a constant, a helper or a jit function that the launch's arguments or grid come from has "
    "changed, so its guard may no longer admit the launch"
)


@dataclass(frozen=True)
class Finding:
    """A finding is what this machine can say about one edit."""

    guard: Guard
    target: Target  # its kernel, with no commands
    status: Literal["current", "stale", "undecided"]
    reason: str
    is_removable: bool = False  # it is stale on the GPU that it was made for, too
    has_same_text: bool = False


def find_target(read: imports.Read, guard: Guard) -> Target:
    """Return the target that stands for the kernel whose launch the guard edits."""
    path, name = imports.find_definition(read, guard.path, guard.kernel)
    return Target(f"{path}:{name}", path, guard.kind, symbol=name)


def guess_home(path: str, commands: Iterable[str]) -> ImportContext:
    """Guess how to import a file that no recording shows. A script is loaded, but not run."""
    is_run = any(path in re.split(r"[\s\"';]+(?:\./)?", command) for command in commands)
    return ImportContext(script=path if is_run else None)


def judge_by_text(checkout: Checkout, path: str, here: Environment | None = None) -> list[Finding]:
    """Judge a file's edits without importing it."""
    versions = {"triton_version": here.triton} if here else {}
    return [_judge(checkout, guard, here, None, versions) for guard in guards.read(checkout, path)]


def judge(stamper: Stamper, describe: Callable[[], Environment]) -> list[Finding]:
    """Judge a file's edits. It is imported only if one of them has a fingerprint."""
    found = guards.read(stamper.checkout, stamper.path)
    stamped = [guard for guard in found if Stamp.of(guard)]
    here, live, versions, failure = None, {}, {}, ""
    if stamped:
        try:
            here = describe()
            versions = _versions(stamper.worker, here, stamped)
            live = stamper.live(stamped[0].source, stamped)
        except (WorkerFailed, OutOfTime) as error:
            log.debug("cannot inspect %s: %s", stamper.path, error)
            failure = str(error)
    return [
        _judge(stamper.checkout, guard, here, live.get(guard.function), versions, failure)
        for guard in found
    ]


def _versions(worker: Worker, here: Environment, found: Sequence[Guard]) -> dict[str, str]:
    """Return what is installed, by the keyword that a guard has for it."""
    has_pins = any(guard.kind == "helion" for guard in found)
    helion = worker.ask(PackageVersion("helion")) if has_pins else ""
    return {"triton_version": here.triton} | ({"version": helion} if helion else {})


def _judge(
    checkout: Checkout,
    guard: Guard,
    here: Environment | None,
    live: int | None,
    versions: dict[str, str],
    failure: str = "",
) -> Finding:
    subject, stamp = (guard, find_target(checkout.read, guard)), Stamp.of(guard)
    if stamp is None:
        reason = "its fingerprint is damaged" if guard.has_fingerprint else UNGUARDED
        return Finding(*subject, "stale", reason, is_removable=True)
    is_same = stamp.text == fingerprints.text_hash(checkout.read, guard.path, guard.function)
    if not is_same and live != stamp.live:
        return Finding(*subject, "stale", f"{CHANGED}, so it no longer applies", is_removable=True)
    if stamp.arguments != fingerprints.arguments_hash(checkout.read, guard):
        return Finding(*subject, "stale", OTHER_ARGUMENTS, is_removable=True, has_same_text=is_same)
    # What follows may be true of this machine alone.
    is_ours = here is not None and here.gpu == guard.gpu
    for keyword, installed in versions.items():
        if (verified := guard.keyword(keyword)) not in (None, installed):
            package = "Helion" if keyword == "version" else "Triton"
            reason = f"it was verified for {package} {verified}, and this is {installed}"
            return Finding(*subject, "stale", reason, is_ours, is_same)
    if live == stamp.live:
        reason = f"its code is as it was verified on {guard.gpu or 'a CPU'}"
        return Finding(*subject, "current", reason, has_same_text=is_same)
    if live is not None and is_ours:
        reason = "a value or a library that the kernel uses has changed, so it no longer applies"
        return Finding(*subject, "stale", reason, is_removable=True)
    if live is None:
        return Finding(*subject, "undecided", f"{guard.path} cannot be inspected: {failure}")
    reason = f"its text is unchanged, and only {guard.gpu or 'a CPU'} can judge the rest"
    return Finding(*subject, "undecided", reason)


def remove(stamper: Callable[[], Stamper], findings: Sequence[Finding]) -> bytes:
    """Given all of one file's findings, return that file without its removable edits."""
    from kernelopt.engine.backends.handwritten.edits import removal  # libcst imports slowly

    before = findings[0].guard.source
    after = removal.remove(before, [at for at, each in enumerate(findings) if each.is_removable])
    if not all(each.is_removable for each in findings):  # if this fails, the rest stop applying
        with ignoring("updating the other fingerprints", WorkerFailed, OutOfTime):
            after = stamper().stamp(before, after)
    return after.encode()
