"""A choice is one plan that could replace a library call, with the ways to tune it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kernelopt.engine.codegen.library.call_site import CallSite
from kernelopt.engine.core.plan import LaunchPlan

# KiB of shared memory that one block may use, by compute capability. The default configs were
# chosen for an H100's. None means as much as that, so all are tried.
LIMITS_KIB = {80: 163, 87: 163, 90: None, 100: None, 103: None, 110: None}
MIN_LIMIT_KIB = 99  # of sm_86, sm_89 and sm_120, and the safe guess for a newer GPU


@dataclass(frozen=True)
class Choice:
    plan: LaunchPlan
    rule: str
    parameters: dict[str, Any]  # what its kernels do, whatever their config
    config: dict[str, Any] = field(default_factory=dict)
    neighbors: Callable[[], Iterable["Choice"]] = tuple  # the same method with nearby configs
    move_to: Callable[[CallSite], "Choice"] | None = None  # for another region around its call
    shrink: Callable[[], "Choice"] | None = None  # the nearest that takes less shared memory
    shared_bytes: int = 0  # an upper estimate, for GPUs other than those like the H100
    min_ms: float = 0.0  # for its arithmetic alone
    configure: Callable[[dict[str, Any]], "Choice"] | None = None  # with another one's `config`
    only_on: int | None = None  # a compute capability; on any other it shrinks
    supersedes: str = ""  # a rule that is not worth timing beside it
    spares_a_launch: bool = False  # and so is worth timing only in a launch-bound model
    max_slowdown: float = 2.0  # against the fastest, that other configs can make up for

    @property
    def method(self) -> str:
        return f"{self.rule} {self.parameters}"

    def fits(self, capability: int) -> bool:
        limit_kib = LIMITS_KIB.get(capability, MIN_LIMIT_KIB)
        has_room = limit_kib is None or self.shared_bytes <= limit_kib * 1024
        return has_room and self.only_on in (None, capability)

    def shrink_to_fit(self, capability: int) -> "Choice":
        if self.shrink and not self.fits(capability):
            return self.shrink().shrink_to_fit(capability)
        return self
