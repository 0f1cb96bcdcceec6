"""What the engine needs to know about one kind of hand-written kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Case, Edit, Launch
from kernelopt.engine.core.types import Environment
from kernelopt.engine.store.tuning_cache import CacheKey

if TYPE_CHECKING:
    from kernelopt.engine.backends.handwritten.study import KernelStudy

# A proposer yields batches of edits. Each batch is tried before it is asked for the next.
Proposer = Callable[["KernelStudy"], Iterator[Sequence[Edit]]]


class Adapter(Protocol):
    """`source` is always the text of the file `case.call.path`."""

    @property
    def proposers(self) -> Sequence[Proposer]: ...

    def check(self, source: str, case: Case, edit: Edit) -> None:
        """Gate 1, before anything imports the edit. Raises `Refusal`."""

    def render(self, source: str, edits: Mapping[Case, Edit], environment: Environment) -> str:
        """The file with each edit applied to its own case alone. Once stamped, it is measured."""

    def jobs(self, study: "KernelStudy", edit: Edit | None) -> Sequence[KernelJob]:
        """What the compiling worker should build of an edit, or of the original."""

    def check_binaries(self, edit: Edit, built: Sequence[Binary], before: Sequence[Binary]) -> None:
        """Gate 1, on what `jobs` gave. Raises `Refusal`."""

    def memento(self, study: "KernelStudy", edit: Edit) -> tuple[CacheKey, object]:
        """Where a winner is remembered, and as what."""

    def took_effect(self, case: Case, edit: Edit, launches: Sequence[Launch]) -> bool:
        """Whether a call that made these launches used the edit."""
