"""The engine's adapter for `@helion.kernel` functions. An edit's settings are a config to pin."""

from collections.abc import Mapping, Sequence

from kernelopt.engine.backends.handwritten.adapter import Proposer
from kernelopt.engine.backends.handwritten.helion import pins, search
from kernelopt.engine.backends.handwritten.study import KernelStudy
from kernelopt.engine.core.helion_protocol import Generate, Generated
from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Case, Edit, Launch
from kernelopt.engine.core.types import Environment
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.store.tuning_cache import CacheKey


class HelionAdapter:
    proposers: Sequence[Proposer] = (search.propose,)

    def check(self, source: str, case: Case, edit: Edit) -> None:
        if edit.body or edit.grid or edit.rewrite or not all(map(str.isidentifier, edit.settings)):
            raise Refusal("contract", "only a config can be pinned")

    def render(self, source: str, edits: Mapping[Case, Edit], environment: Environment) -> str:
        def pin(case: Case, edit: Edit) -> pins.Pin:
            details = search.details_of(case)
            guard = (details.arguments, environment.gpu, details.version, environment.triton)
            return pins.Pin(case.call.function, *guard, edit.settings, details.overlap)

        return pins.apply(source, [pin(case, edit) for case, edit in edits.items()])

    def jobs(self, study: KernelStudy, edit: Edit | None) -> Sequence[KernelJob]:
        config = edit.settings if edit else search.details_of(study.case).config
        generated = search.ask(study, Generate(config), Generated)
        if edit and generated.error:
            raise Refusal("compile", generated.error)
        return generated.jobs

    def check_binaries(self, edit: Edit, built: Sequence[Binary], before: Sequence[Binary]) -> None:
        if len(built) != len(before) or not built:
            raise Refusal("contract", f"it has {len(built)} launches, and not {len(before)}")
        for binary, original in zip(built, before, strict=True):
            static.check_edited(binary, original)

    def memento(self, study: KernelStudy, edit: Edit) -> tuple[CacheKey, object]:
        family = search.details_of(study.case).family
        return CacheKey("helion", family, study.environment.gpu), edit.settings

    def took_effect(self, case: Case, edit: Edit, launches: Sequence[Launch]) -> bool:
        return any(launch.details.get("config") == edit.settings for launch in launches)
