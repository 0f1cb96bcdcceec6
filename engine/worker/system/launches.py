"""Lets the worker see, and veto, each launch of a Triton kernel."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

JIT_TYPES = (JITFunction, InterpretedFunction)

# It gets the kernel and its arguments, and returns whether the launch may go ahead.
Hook = Callable[[Any, tuple[Any, ...], dict[str, Any]], bool]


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
