"""Defines what a worker needs to know about one kind of hand-written kernel."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Protocol, cast

from kernelopt.engine.core.recording import Call, Launch
from kernelopt.engine.worker.recording.arguments import Arguments

# The adapters' modules, by the name of the package that defines their kind of kernel.
KINDS = {"triton": "triton", "helion": "helion.calls"}


@dataclass(frozen=True)
class Entry:
    """An entry is a call of a kernel that is its own launching function."""

    file: Path
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Listener(Protocol):
    def locate(self, file: str) -> str | None:
        """Return a file's path in the checkout, or None if it is not the user's."""

    def note_arguments(self, arguments: object) -> None:
        """Note what a kernel is given, which may be more than its launching function was."""

    def launch(self, caller: FrameType | Entry, run: Callable[[], tuple[Launch, Any]]) -> Any:
        """Call `run`, which makes the launch and returns its description and its result."""


class Adapter(Protocol):
    """An adapter is a module with these functions."""

    def watch(self, listener: Listener) -> AbstractContextManager[object]:
        """Pass every launch of one of the user's kernels through the listener."""

    def load_function(self, module: ModuleType, file: Path, call: Call) -> Callable[..., Any]:
        """Return the launching function as `file`, a version of the module's own, defines it."""

    def strip_edits(
        self, function: Callable[..., Any], root: Path, call: Call
    ) -> Callable[..., Any]:
        """Return what `load_function` gave, with every earlier edit switched off."""

    def shares_code(self, function: Callable[..., Any], one: Arguments, other: Arguments) -> bool:
        """Return False if the two calls get other kernels, and their launches would not show it."""

    def fingerprint(self, module: ModuleType, file: Path, name: str) -> str:
        """Return what the guards of that function or kernel would compute in `file`."""

    def use_float64(self, folder: Path) -> AbstractContextManager[object]:
        """Make kernels that are given float64 tensors compute in float64 throughout."""


def load(kind: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f"{__package__}.{KINDS[kind]}"))
