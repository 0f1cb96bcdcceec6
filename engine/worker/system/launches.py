"""Hooks into Triton's runtime, to see or veto each launch and to work without a GPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

JIT_TYPES = (JITFunction, InterpretedFunction)

# It gets the kernel and its arguments, and returns whether the launch may go ahead.
Hook = Callable[[Any, tuple[Any, ...], dict[str, Any]], bool]


class OfflineDriver:
    """This driver lets Triton compile for a GPU, or interpret, on a machine that has none."""

    def __init__(self, capability: int) -> None:
        self._capability = capability
        self.get_current_device = self.get_current_stream = lambda device=None: 0
        self.get_active_torch_device = lambda: torch.device("cpu")

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._capability, 32)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def run_untimed(kernel: Callable[[], None], **options: object) -> list[float]:
            kernel()
            return [1.0, 1.0, 1.0]

        return run_untimed


@contextlib.contextmanager
def intercept(hook: Hook, kinds: Sequence[Any] = JIT_TYPES) -> Iterator[None]:
    """Call `hook` before the `run` method of each kernel of these kinds."""

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            return run(kernel, *args, **kwargs) if hook(kernel, args, kwargs) else None

        return hooked

    with contextlib.ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(mock.patch.object(kind, "run", wrap(kind.run)))
        yield
