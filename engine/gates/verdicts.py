"""Builds the verdicts of gates that did not pass."""

from kernelopt.engine.core.types import GateName, Verdict


class Refusal(Exception):
    """A check inside a gate raises this. `rule` is one of those that docs/gates.md lists."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule = rule

    def verdict(self, gate: GateName) -> Verdict:
        return Verdict(gate, "failed", str(self), self.rule)


def failed(gate: GateName, rule: str, detail: str) -> Verdict:
    return Refusal(rule, detail).verdict(gate)


def inconclusive(gate: GateName, rule: str, detail: str) -> Verdict:
    return Verdict(gate, "inconclusive", f"{rule}: {detail}", rule)
