"""Candidates that are written into a copy of the checkout, ready for the gates."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import static
from kernelopt.engine.search.confirm import Change
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import Site
from kernelopt.engine.store.checkout import Checkout


class Staged(Change):
    """A staged change has one candidate at each of some sites. Each backend has a subclass.

    Gates 1 and 2 go through the evaluator, whose journal answers for the winners of a search.
    Gates 3 and 4 run in the confirmer, a process that has seen nothing of the search.
    """

    def __init__(
        self, evaluator: Evaluator, choices: Sequence[tuple[Site[Any], Any]], checkout: Checkout
    ) -> None:
        super().__init__()
        self._evaluator, self._choices, self.checkout = evaluator, choices, checkout
        self._context, self._worker = evaluator.context, evaluator.context.pool.confirmer
        self.refused: int | None = None  # the index of the choice that gate 1 or 2 refused

    @abstractmethod
    def load(self, *, swap: bool = False) -> None:
        """Load the change. With `swap`, the confirmer holds another of the same target."""

    @abstractmethod
    def judge_loaded(self) -> Verdict:
        """Run gate 3 on what `load` has loaded."""

    @property
    def has_gpu(self) -> bool:
        return self._context.has_gpu

    def check_static(self) -> Verdict:
        for index, (site, candidate) in enumerate(self._choices):
            [(_, trial)] = self._evaluator.screen(site, [candidate])
            if trial.verdict and trial.verdict.name == "static":
                self.refused = index
                return trial.verdict
        return static.passed(self._context.capability)

    def check_correctness(self) -> Verdict:
        reasons = Counter[str]()
        for index, (site, candidate) in enumerate(self._choices):
            [(_, trial)] = self._evaluator.screen(site, [candidate])
            verdict = trial.verdict or self._evaluator.examine(site, candidate).verdict
            assert verdict
            if not verdict.passed:
                self.refused = index
                return verdict
            reasons[verdict.reason] += 1
        shares = (f"{n} of {reasons.total()} replacements: {why}" for why, n in reasons.items())
        return Verdict("correctness", "passed", "; ".join(shares if len(reasons) > 1 else reasons))

    def check_model(self) -> Verdict:
        self.load()
        return self.judge_loaded()

    def restart(self) -> None:
        self._worker.close()
        self.load()
