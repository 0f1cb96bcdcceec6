"""A match as a site for drafts, each of which stands in for one launch of one form."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Self

from kernelopt.engine.backends.graph.site import COMPILE_TIMEOUT_S, MatchSite
from kernelopt.engine.core import codec
from kernelopt.engine.core.matches import DraftedForm, Form, Launch, Match
from kernelopt.engine.core.measurements import Binary, Capture
from kernelopt.engine.core.plan import FREE_OPTIONS
from kernelopt.engine.core.protocol import (
    ExamineMatch,
    KernelJob,
    ListFormLaunches,
    SanitizeForm,
    ScreenMatch,
)
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.replacements.manifest import RewriteEntry
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.store.checkout import Checkout


class DraftSite(MatchSite):
    """A draft meets the gates of its form, and is also held to the kernel that it replaces."""

    def __init__(self, match: Match, capture: Capture, evaluator: Evaluator) -> None:
        super().__init__(match, capture)
        self._runner = evaluator.context.pool.runner
        self._stock: dict[str, tuple[Launch, ...]] = {}  # by form

    def list_stock_launches(self, form: Form) -> tuple[Launch, ...]:
        """Return the launches of the rule's own kernels, with the model's strides."""
        if form.name not in self._stock:
            request = ListFormLaunches(self.id, form.name)
            self._stock[form.name] = self._runner.ask(request, COMPILE_TIMEOUT_S)
        return self._stock[form.name]

    def _find_replaced(self, draft: DraftedForm) -> Launch:
        wanted = draft.stand_in.module, draft.stand_in.replaces, draft.stand_in.guard
        for launch in self.list_stock_launches(draft):
            if (launch.module, launch.step.kernel, launch.guard) == wanted:
                return launch
        raise Refusal("contract", f"{draft.rule} no longer makes the launch that it stands in for")

    def _make_launch(self, draft: DraftedForm) -> Launch:
        stock, stand_in = self._find_replaced(draft), draft.stand_in
        options = {name: it for name, it in stand_in.settings.items() if name in FREE_OPTIONS}
        constants = {name: it for name, it in stand_in.settings.items() if name not in options}
        x, y, z = map(str, stand_in.grid)
        step = replace(
            stock.step,
            kernel=stand_in.kernel,
            constants={**stock.step.constants, **constants},
            grid=(x, y, z),
            options=stock.step.options | options,
        )
        return replace(stock, source=draft.source, step=step)

    def check(self, candidate: Form) -> None:
        assert isinstance(candidate, DraftedForm)
        super().check(next((it for it in self.match.forms if it.name == candidate.name), candidate))
        static.check_stand_in(self._make_launch(candidate), self._find_replaced(candidate))

    def compile_jobs(self, candidate: Form) -> Sequence[KernelJob]:
        if not isinstance(candidate, DraftedForm):
            return super().compile_jobs(candidate)
        launches = self._make_launch(candidate), self._find_replaced(candidate)
        return [KernelJob(it.step, it.source, as_launched=True) for it in launches]

    def check_binaries(
        self, candidate: Form, built: Sequence[Binary], baseline: Sequence[Binary]
    ) -> None:
        assert isinstance(candidate, DraftedForm)
        drafted, stock = built
        static.check_edited(drafted, stock)
        launch = self._make_launch(candidate)
        static.check_form_binaries([launch], [drafted], self.match.float_types)

    def binary_key(self, candidate: Form, built: Sequence[Binary]) -> str:
        assert isinstance(candidate, DraftedForm)
        return codec.digest([built[0].digest, candidate.stand_in.grid])

    def screen_request(self, candidate: Form, best_ms: float | None) -> ScreenMatch:
        draft = candidate if isinstance(candidate, DraftedForm) else None
        return replace(super().screen_request(candidate, best_ms), draft=draft)

    def examine_request(self, candidate: Form, seed: int) -> ExamineMatch:
        assert isinstance(candidate, DraftedForm)
        return ExamineMatch(self.id, candidate.name, seed, candidate)

    def bare_request(self, candidate: Form) -> SanitizeForm:
        assert isinstance(candidate, DraftedForm)
        replaced, drafted = self._find_replaced(candidate), self._make_launch(candidate)
        launches = (drafted if it is replaced else it for it in self.list_stock_launches(candidate))
        return SanitizeForm(tuple(launches), shares_buffers=True)

    def smaller(self, candidate: Form) -> list[Self]:
        return []  # other sizes make other launches, which stay the rule's


def read_choice(
    evaluator: Evaluator,
    checkout: Checkout,
    folder: PurePosixPath,
    capture: Capture,
    entry: RewriteEntry,
    match: Match,
) -> tuple[MatchSite, Form]:
    """Return the site and the candidate at which to gate an entry that rewrites this match."""
    [form] = (form for form in match.forms if form.name == entry.form)
    if not (stand_in := entry.stand_in):
        return MatchSite(match, capture), form
    source = (checkout.read(str(folder / stand_in.file)) or b"").decode(errors="replace")
    draft = DraftedForm(form.rule, form.name, entry.description, stand_in=stand_in, source=source)
    return DraftSite(match, capture, evaluator), draft
