"""A call of a `@helion.kernel` function as a site. An edit's settings are a config to pin."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.backends.handwritten.edits.domains import ROWS, Domain
from kernelopt.engine.backends.handwritten.helion import pins, search
from kernelopt.engine.backends.handwritten.site import CaseSite
from kernelopt.engine.core import codec
from kernelopt.engine.core.helion_protocol import Config, Details, Generate
from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Case, Edit, Launch, RowRange
from kernelopt.engine.core.types import Environment
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey


class HelionSite(CaseSite):
    @property
    def cache_key(self) -> CacheKey:
        return CacheKey("helion", search.details_of(self.case).family, self.context.environment.gpu)

    @property
    def notes(self) -> list[str]:
        notes = []
        if tuning_s := search.details_of(self.case).tuning_s:
            notes.append(
                f"it spent {tuning_s:.1f} s tuning itself at its first call as {self.case}, "
                "which a pinned config saves at start-up"
            )
        if not pins.can_pin(self.source, self.case.call.function):
            notes.append(
                "a config can be pinned only where one `def` or assignment makes the kernel"
            )
        return notes

    @staticmethod
    def render(source: str, edits: Mapping[Case, Edit], environment: Environment) -> str:
        def pin(case: Case, edit: Edit) -> pins.Pin:
            details = search.details_of(case)
            guard = (details.arguments, environment.gpu, details.version, environment.triton)
            return pins.Pin(case.call.function, *guard, edit.settings, details.overlap, edit.rows)

        return pins.apply(source, [pin(case, edit) for case, edit in edits.items()])

    def check(self, candidate: Edit) -> None:
        has_more = candidate.body or candidate.grid or candidate.rewrite
        if has_more or not all(map(str.isidentifier, candidate.settings)):
            raise Refusal("contract", "only a config can be pinned")

    def compile_jobs(self, candidate: Edit) -> Sequence[KernelJob]:
        is_baseline = candidate is self.baseline
        config = search.details_of(self.case).config if is_baseline else candidate.settings
        generated = self.context.pool.runner.ask(Generate(self.replay(self.baseline), config))
        if generated.error and not is_baseline:
            raise Refusal("compile", generated.error)
        return generated.jobs

    def check_binaries(
        self, candidate: Edit, built: Sequence[Binary], baseline: Sequence[Binary]
    ) -> None:
        if len(built) != len(baseline) or not built:
            raise Refusal("contract", f"it has {len(built)} launches, and not {len(baseline)}")
        for binary, original in zip(built, baseline, strict=True):
            static.check_edited(binary, original)

    def encode(self, candidate: Edit) -> Any:
        return candidate.settings

    def decode(self, cached: CachedWinner) -> Edit:
        return Edit(cached.proposer, cached.description, codec.decode(Config, cached.payload))

    def took_effect(self, edit: Edit, launches: Sequence[Launch]) -> bool:
        return any(launch.details.get("config") == edit.settings for launch in launches)

    @staticmethod
    def read_domain(launch: Launch) -> Domain:
        details = codec.decode(Details, launch.details)
        return Domain({"arguments": details.arguments}, details.overlap)

    def widen(self, edit: Edit, rows: RowRange) -> Edit | None:
        """A pin knows only multiples of `rows`, and would take the word in a string for it too."""
        is_plain = (
            "//" not in rows.facts["arguments"] and ROWS not in self.domain.facts["arguments"]
        )
        return replace(edit, rows=rows) if is_plain else None
