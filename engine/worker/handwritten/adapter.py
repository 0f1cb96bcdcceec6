"""What a worker needs to know about one kind of hand-written kernel."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Protocol, cast

from kernelopt.engine.core.recording import Call, Launch

# Each is the name of a package, and of its adapter's module in this folder.
KINDS = ("triton", "helion")


@dataclass(frozen=True)
class Entry:
    """A call of a kernel that is its own launching function."""

    file: Path
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Listener(Protocol):
    def place(self, file: str) -> str | None:
        """A file's path in the checkout, or None if it is not the user's."""

    def given(self, arguments: object) -> None:
        """What a kernel gets from its launching function, which may be more than that got."""

    def launch(self, caller: FrameType | Entry, run: Callable[[], tuple[Launch, Any]]) -> Any:
        """`run` makes the launch, and gives its description and its result."""


class Adapter(Protocol):
    """A module with these functions."""

    def watch(self, listener: Listener) -> AbstractContextManager[object]:
        """Passes every launch of one of the user's kernels through the listener."""

    def function(self, module: ModuleType, file: Path, call: Call) -> Callable[..., Any]:
        """The launching function as `file`, a version of the module's own, defines it."""

    def unedited(self, function: Callable[..., Any], root: Path, call: Call) -> Callable[..., Any]:
        """Return what `function` gave, with every earlier edit switched off."""

    def fingerprint(self, module: ModuleType, file: Path, name: str) -> str:
        """Return what the guards of that function or kernel would compute in `file`."""

    def in_float64(self, folder: Path, call: Call) -> AbstractContextManager[object]:
        """Makes kernels that are given float64 tensors compute in float64 throughout."""

    def answer(self, replay: Any, question: dict[str, Any]) -> dict[str, Any]:
        """For a proposer's `KernelStudy.ask`."""


def load(kind: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f"{__package__}.{kind}"))
