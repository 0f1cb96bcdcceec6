"""Taps the launches and library calls in the wrappers that Inductor loads."""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import device
from kernelopt.runtime.hook import intercept
from kernelopt.runtime.windows import Window
from kernelopt.runtime.wrapper import CONVOLUTION_BACKWARD, INPUT_ONLY, WEIGHT_ONLY, Wrapper

MAX_WINDOW_LAUNCHES = 6
LIBRARY_PREFIXES = ("extern_kernels.", "torch.ops.", "aten.")


@dataclass(eq=False)
class WrapperLine:
    """A wrapper line holds one launch or library call in a wrapper's source."""

    name: str
    is_library: bool
    windows: list[Window] = field(default_factory=list)  # those that start here

    @property
    def is_weight_gradient(self) -> bool:
        return self.name == CONVOLUTION_BACKWARD and bool(self.windows)


@dataclass(frozen=True)
class Call:
    site: WrapperLine
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


Listener = Callable[[Call], Any]  # must run the call, and return its result


def find_calls(tree: ast.AST) -> Iterator[tuple[ast.Call, str]]:
    """Yield the launches and library calls in a wrapper, with the name of what they call."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Expr, ast.Assign)) and isinstance(node.value, ast.Call):
            name = ast.unparse(node.value.func)
            if name.startswith(LIBRARY_PREFIXES) or re.fullmatch(r"\w+\.run", name):
                yield node.value, name


class Taps:
    """This edits each wrapper as it is loaded, so that its calls pass through a listener."""

    def __init__(self) -> None:
        self._listener: Listener = Call.run
        self.uses_cpp_wrapper = False
        self.too_large: str | None = None
        intercept(self._edit)
        # A replayed CUDA graph passes no tap. Turning the option off would not do, since Inductor
        # then orders its launches and checks its inputs otherwise, which changes the guards.
        compat.stop_recording_cuda_graphs()

    def listen(self, listener: Listener) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "_listener", listener)

    def _edit(self, source: str, lines: list[str], scope: dict[str, Any]) -> None:
        if "CppWrapperCodeCache" in source:
            self.uses_cpp_wrapper = True
            return
        wrapper = Wrapper(source)
        windows = defaultdict(list)
        for window in wrapper.windows(MAX_WINDOW_LAUNCHES, library_calls=1):
            windows[window.first].append(window)
        for call, name in find_calls(wrapper.tree):
            site = WrapperLine(
                name.removesuffix(".run"), not name.endswith(".run"), windows[call.lineno]
            )
            tap, line = f"_kernelopt_tap_{call.lineno}", lines[call.lineno - 1]
            scope[tap] = self._tap_gradients(site) if site.is_weight_gradient else self._tap(site)
            lines[call.lineno - 1] = line.replace(f"{name}(", f"{tap}({name}, ", 1)

    def _tap(self, site: WrapperLine) -> Callable[..., Any]:
        def tap(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not site.is_library and not device.has_gpu() and self._skip_large(args):
                return None
            return self._listener(Call(site, function, args, kwargs))

        return tap

    def _tap_gradients(self, site: WrapperLine) -> Callable[..., Any]:
        """Make a call of each gradient, as cuDNN does, so that the weight's is timed alone."""
        for_input, for_weight = self._tap(replace(site, windows=[])), self._tap(site)

        def tap(*call: Any) -> Any:
            *shared, wanted = call
            first = for_input(*shared, INPUT_ONLY)[0] if wanted[0] else None
            return first, for_weight(*shared, WEIGHT_ONLY)[1], None

        return tap

    def _skip_large(self, args: tuple[Any, ...]) -> bool:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        reason = device.refuse_large(tensors)
        if reason is None:
            return False
        self.too_large = reason
        for tensor in tensors:
            if not tensor.is_floating_point():
                tensor.zero_()  # an index that was never computed must still be valid
        return True
