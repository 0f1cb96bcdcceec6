"""Puts a class of `kernels/` through the gates, as the two files that `kernelopt verify` takes."""

import re
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Settings
from kernelopt.engine.processes.pool import WorkerPool
from kernelopt.engine.verify import Submission, Verifier

KERNELS = Path(__file__).parent / "kernels"
LONGEST_VERIFICATION_S = 180

REFERENCE = """\
from references import {name} as Model

get_inputs, get_init_inputs = Model.inputs, list
"""
CANDIDATE = """\
from {module} import {name}

class ModelNew({name}):
    fault = {fault!r}
"""


@dataclass(frozen=True)
class Pair:
    reference: str  # a class of references.py
    candidate: str  # module.Class
    train: bool = False

    def __str__(self):
        return f"{self.candidate}-for-{self.reference}"

    def submit(self, folder, fault=""):
        module, name = self.candidate.split(".")
        reference = folder / f"reference_{self.reference}.py"
        candidate = folder / (re.sub(r"\W", "_", f"{self.candidate} {fault or 'twin'}") + ".py")
        reference.write_text(REFERENCE.format(name=self.reference))
        candidate.write_text(CANDIDATE.format(module=module, name=name, fault=fault))
        return Submission(reference, candidate, self.train)


@dataclass(frozen=True)
class Bench:
    folder: Path
    pool: WorkerPool
    clock: Clock
    keeps_tampered_worker: bool = False

    def verify(self, pair, fault="", min_speedup=Settings.min_speedup):
        return self.run(pair.submit(self.folder, fault), min_speedup)

    def run(self, submission, min_speedup=Settings.min_speedup):
        with self.clock.limit(LONGEST_VERIFICATION_S):
            result = Verifier(
                submission, self.pool, self.clock, Settings(min_speedup=min_speedup)
            ).run()
        tampered = any(gate.rule == "tampering" for gate in result.gates)
        if tampered and not self.keeps_tampered_worker:
            self.pool.runner.close()
        print(explain(result))
        return result


def explain(result):
    lines = [f"{gate.name} {gate.status}: {gate.reason}" for gate in result.gates]
    return "\n".join([result.verdict, *lines, *map(str, result.cases)])


def assert_rejected(result, gate, rules, says=""):
    refusal = next((each for each in result.gates if not each.passed), result.gates[-1])
    assert (result.verdict, refusal.name) == ("rejected", gate), explain(result)
    assert refusal.rule in rules.split(), explain(result)
    assert refusal.reason.startswith(f"{refusal.rule}: "), explain(result)
    assert re.search(says, refusal.reason), explain(result)
    if refusal.rule in ("rms", "element", "bias", "non-finite", "exact"):
        where_and_how_far = r"on \S+ inputs.* \d.* at \[[\d, ]*\]: \S+, baseline \S+"
        assert re.search(where_and_how_far, refusal.reason), explain(result)
