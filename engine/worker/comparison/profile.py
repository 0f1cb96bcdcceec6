"""Lists and times all the work of a call, inside compiled graphs and between them."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from kernelopt.engine.core.comparison_protocol import Stack, Work
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.comparison import identity
from kernelopt.engine.worker.system import device, frames, origins
from kernelopt.engine.worker.system.launches import JIT_TYPES

PASSES = 3
SITE_PREFIX = "_kernelopt_site_"  # of a wrapper's functions that run replacements
# These only make a view or allocate, but their schemas do not say so.
NO_WORK = ("empty", "_unsafe_view", "_reinterpret_tensor", "_alloc_from_pool", "record_function")

Run = Callable[[], Any]


class Profiler:
    """A profiler must exist before anything compiles, to find the wrappers' replacements."""

    def __init__(self) -> None:
        self._wrappers: list[ModuleType] = []
        compat.watch_wrapper_loads(lambda _, wrapper: self._wrappers.append(wrapper))

    def profile(self, root: Path, prepare: Run, call: Run) -> tuple[Work, ...]:
        """Return the work of the last pass, each with its shortest time in any pass like it."""
        passes = []
        for _ in range(PASSES if device.has_gpu() else 1):
            prepare()
            recorder = _Recorder(root)
            with self._hook(recorder), recorder:
                call()
            passes.append(recorder.finish())
        digests = [work.digest for work in passes[-1]]
        alike = [each for each in passes if [work.digest for work in each] == digests]
        works = tuple(min(same, key=lambda work: work.ms) for same in zip(*alike, strict=True))
        # A wrapper in C++ launches its kernels past every hook.
        is_hidden = any("CppWrapperCodeCache" in vars(wrapper) for wrapper in self._wrappers)
        return (*works, Work("", "opaque", ())) if is_hidden else works

    @contextlib.contextmanager
    def _hook(self, recorder: "_Recorder") -> Iterator[None]:
        hooks = [(compat.get_autotuner_class(), "run", recorder.launch_compiled)]
        hooks += [(kind, "run", recorder.launch) for kind in JIT_TYPES]
        for wrapper in dict.fromkeys(self._wrappers):
            sites = (name for name in vars(wrapper) if name.startswith(SITE_PREFIX))
            hooks += [(wrapper, name, recorder.launch_replacement) for name in sites]
        with contextlib.ExitStack() as stack:
            for owner, name, hook in hooks:
                hooked = _redirect(getattr(owner, name), hook)
                stack.enter_context(mock.patch.object(owner, name, hooked))
            yield


def _redirect(stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(functools.partial(stock, *args, **kwargs), args, kwargs)


class _Recorder(compat.TorchDispatchMode):
    """This mode sees operators, and the hooks pass launches to it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code run, which any other mode turns off."""
        return True

    def __init__(self, root: Path) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._root = root
        self._seen: list[tuple[Work, device.Stopwatch | None]] = []
        self._is_inside = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, *args, **(kwargs or {}))
        if getattr(func, "is_view", False) or any(word in func.name() for word in NO_WORK):
            return run()
        return self._record(
            run, functools.partial(identity.describe_operator, func, (args, kwargs))
        )

    def launch_compiled(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._record(run, lambda _: identity.describe_compiled_launch(args[0], args[1:]))

    def launch_replacement(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._record(run, lambda _: identity.describe_replacement(args[1:]))

    def launch(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def describe(_: object) -> Work:
            code = args[0].fn.__code__
            path = frames.locate(self._root, code.co_filename)
            work = identity.describe_launch(args[0], args[1:], kwargs)
            return replace(work, stack=(f"{path}:{code.co_firstlineno}",) if path else ())

        return self._record(run, describe)

    def _record(self, run: Run, describe: Callable[[Any], Work]) -> Any:
        if self._is_inside:  # as when a replacement launches its kernels
            return run()
        stopwatch = device.Stopwatch() if device.has_gpu() else None
        with mock.patch.object(self, "_is_inside", True), compat.disable_dispatch_modes():
            with stopwatch or contextlib.nullcontext():
                result = run()
            work = describe(result)
        self._seen.append((replace(work, stack=work.stack + self._find_stack()), stopwatch))
        return result

    def _find_stack(self) -> Stack:
        if trace := origins.get_stack_trace():
            return origins.find_stack(self._root, trace)
        stack = traceback.walk_stack(inspect.currentframe())
        places = ((_locate(self._root, frame.f_code.co_filename), line) for frame, line in stack)
        return tuple(f"{path}:{line}" for path, line in places if path and line)

    def finish(self) -> list[Work]:
        return [
            replace(work, ms=max(0.0, stopwatch.ms - device.launch_ms())) if stopwatch else work
            for work, stopwatch in self._seen
        ]


_locate = functools.cache(frames.locate)
