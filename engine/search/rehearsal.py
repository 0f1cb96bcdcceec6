"""Proves a patch where it will run: the user's command runs once more, on the patched checkout."""

import contextlib
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.edit_protocol import Rehearse
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import Rehearsal
from kernelopt.engine.core.types import StepTiming, Verdict
from kernelopt.engine.gates import model
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import judge_failure
from kernelopt.engine.search.validator import Confirmed
from kernelopt.engine.store.checkout import Checkout


def rehearse(
    context: SearchContext, before: Checkout, confirmed: Confirmed, names: Collection[str]
) -> Confirmed:
    """Fail gate 3 unless each of the named replacements launches. If they do, time a whole step."""
    clock, [command, *_] = context.clock, context.target.commands
    with contextlib.closing(Worker(context.workspace)) as worker:

        def run(checkout: Checkout) -> Rehearsal:
            place = Path(tempfile.mkdtemp(dir=context.workspace.staged))
            root = checkout.lay_out(place, [context.target.path])
            return worker.ask(Rehearse(str(root), context.target))

        clock.say(f"running {command} with the patch")
        try:
            patched = run(confirmed.checkout)
        except WorkerFailed as failure:
            return _with_gate_3(confirmed, judge_failure("model", failure))
        verdict = model.judge_rehearsal(patched, names, confirmed.confirmation.model)
        confirmed = _with_gate_3(confirmed, verdict)
        if verdict.passed and patched.step_ms:
            clock.say(f"running {command} without the patch, to compare its steps")
            with ignoring("timing the steps without the patch", WorkerFailed, OutOfTime):
                if (stock := run(before)).step_ms:
                    step = StepTiming(
                        stock.step_ms, patched.step_ms, min(stock.steps, patched.steps)
                    )
                    return replace(confirmed, step=step)
    return confirmed


def _with_gate_3(confirmed: Confirmed, verdict: Verdict) -> Confirmed:
    gates = (verdict if gate.name == "model" else gate for gate in confirmed.confirmation.gates)
    return replace(confirmed, confirmation=replace(confirmed.confirmation, gates=tuple(gates)))
