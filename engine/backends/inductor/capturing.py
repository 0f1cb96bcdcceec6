"""Captures a model as its checkout runs it: with the graph rewrites that its folder holds."""

from dataclasses import replace

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.core import codec
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.protocol import CaptureModel
from kernelopt.engine.core.types import Target
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout


def capture_model(
    runner: Worker, checkout: Checkout, target: Target, is_brief: bool = False
) -> Capture:
    """Return the capture. Only the first one shows which folder is the model's."""
    capture = runner.set_up(CaptureModel(str(checkout.root), target, is_brief=is_brief))
    return capture_rewritten(runner, checkout, target, capture, measures_matches=True)


def capture_rewritten(
    runner: Worker,
    checkout: Checkout,
    target: Target,
    earlier: Capture,
    *,
    measures_matches: bool = False,
) -> Capture:
    """Capture again, in a new process, if the folder has rewrites for the model's matches."""
    here, guards = earlier.environment, {match.guard for match in earlier.matches}
    entries = folders.rewrites_in(checkout, patch.folder_of(earlier)) if guards else ()
    usable = [it for it in entries if it.guard in guards and it.is_for_versions(here)]
    if not usable:
        return earlier
    runner.reset()
    # A stand-in changes none of Inductor's kernels, and its file may not be on disk yet.
    usable = [replace(it, stand_in=None) for it in usable]
    request = CaptureModel(str(checkout.root), target, (*codec.encode(usable),))
    return runner.set_up(replace(request, measures_matches=measures_matches))
