"""A choice is one plan that could replace a library call, with the ways to tune it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kernelopt.engine.codegen.library.call_site import CallSite
from kernelopt.engine.core.plan import LaunchPlan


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

    @property
    def method(self) -> str:
        return f"{self.rule} {self.parameters}"

    @property
    def description(self) -> str:
        return f"{self.method}, launched with {self.config}"
