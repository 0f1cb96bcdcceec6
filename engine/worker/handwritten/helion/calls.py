"""Records the calls of a Helion kernel, and makes them again."""

import contextlib
import functools
import importlib.metadata
import inspect
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import helion
import torch
from helion.runtime.kernel import BoundKernel

from kernelopt.engine.core import codec, syntax
from kernelopt.engine.core.helion_protocol import Config, Details
from kernelopt.engine.core.recording import Call, Launch
from kernelopt.engine.worker.handwritten.adapter import Entry, Listener
from kernelopt.engine.worker.handwritten.guards import _kernelopt_describe, _kernelopt_overlap
from kernelopt.engine.worker.handwritten.helion import generated
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.system import device, variants


@contextlib.contextmanager
def watch(listener: Listener) -> Iterator[None]:
    call, autotune = helion.Kernel.__call__, BoundKernel.autotune
    tunings: list[float] = []

    def timed_autotune(bound: Any, *args: Any, **kwargs: Any) -> Any:
        if not device.has_gpu():  # Helion's tuners need one
            bound.set_config(config := _first_config(bound))
            return config
        device.wait_for_quiet()  # or its choice, which becomes the baseline, may be a slow one
        started = time.monotonic()
        config = autotune(bound, *args, **kwargs)
        tunings.append(time.monotonic() - started)
        return config

    def watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        file = kernel.fn.__code__.co_filename
        if torch.compiler.is_compiling() or (path := listener.locate(file)) is None:
            return call(kernel, *args, **kwargs)

        _drop_unguarded_pins(kernel)

        def run() -> tuple[Launch, Any]:
            tunings.clear()
            result = call(kernel, *args, **kwargs)
            whole = kernel.normalize_args(*args, **kwargs)
            return _describe(kernel, path, whole, sum(tunings)), result

        listener.note_arguments((args, kwargs))
        name = _global_name(kernel) or kernel.name
        return listener.launch(Entry(Path(file), name, args, kwargs), run)

    with (
        mock.patch.object(helion.Kernel, "__call__", watched),
        mock.patch.object(BoundKernel, "autotune", timed_autotune),
    ):
        yield


def _first_config(bound: Any) -> Any:
    return next(iter(bound.configs), bound.config_spec.default_config())


def _drop_unguarded_pins(kernel: Any) -> None:
    """Drop the first release's pins, which have no fingerprint and may be for another body."""
    pin = getattr(vars(kernel).get("bind"), "__globals__", {}).get(syntax.PIN)
    if pin and "fingerprint" not in inspect.signature(pin).parameters:
        del kernel.bind, kernel._fast_dispatch_key


def _global_name(kernel: Any) -> str | None:
    """Return the kernel's global name, such as `fast` in `fast = helion.kernel(function)`."""
    scope = kernel.fn.__globals__
    return next((name for name in (kernel.name, *scope) if scope.get(name) is kernel), None)


def _describe(kernel: Any, path: str, args: tuple[Any, ...], tuning_s: float) -> Launch:
    tensors: list[torch.Tensor] = []
    arguments = _kernelopt_describe(args, tensors)
    if obstacle := _find_obstacle(kernel, arguments):
        return Launch("helion", path, kernel.name, obstacle=obstacle)
    bound = kernel.bind(args)
    dtypes = [str(each.dtype) for each in args if isinstance(each, torch.Tensor)]
    family = codec.digest([sorted(bound.config_spec.default_config()), _form(bound), dtypes])
    config = json.loads(json.dumps(dict(bound._config), default=repr))
    overlap, is_pinned = _kernelopt_overlap(tensors), bound.kernel is not kernel
    details = Details(config, arguments, _version(), family, tuning_s, overlap, is_pinned)
    encoded = codec.encode(details)
    return Launch("helion", path, kernel.name, details=encoded, was_tuning=tuning_s > 0)


def _find_obstacle(kernel: Any, arguments: str) -> str | None:
    settings = kernel.settings
    if not hasattr(kernel, "_fast_dispatch_key"):
        return f"a config cannot be pinned under Helion {_version()}: install Helion 1.4"
    if settings.backend != "triton" or settings.ref_mode != helion.RefMode.OFF:
        return "only kernels that Helion compiles to Triton are searched"
    if settings.force_autotune:
        return "force_autotune is set, so Helion would ignore a pinned config"
    if _global_name(kernel) is None:
        return "make it a global of the file that defines its function, with no wrapper around it"
    if "?" in arguments or "+unaligned" in arguments:
        return "a pin takes only aligned plain tensors, numbers, strings, dtypes and lists of those"
    return None


def _form(bound: Any) -> list[int]:
    spec = bound.config_spec
    return [len(spec.block_sizes), len(spec.reduction_loops), len(spec.matmul_facts)]


@functools.cache
def _version() -> str:
    return next((each.version for each in importlib.metadata.distributions(name="helion")), "")


class ReplayedKernel:
    """This kernel does not tune itself again, but takes the config that it was recorded with."""

    float64_folder: Path | None = None  # set while a reference is computed

    def __init__(self, kernel: Any, config: Config | None) -> None:
        kernel.settings.output_origin_lines = False  # so that a moved kernel needs no new compile
        self._kernel, self._config = kernel, config
        self._bound: Any = None
        self.positional = kernel.normalize_args

    def bind(self, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        whole = self.positional(*args, **kwargs)
        return self._kernel.bind(whole), whole

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.float64_folder:
            wide = generated.build_float64(self._bound, self.float64_folder)
            return wide(*self.positional(*args, **kwargs))
        if self._bound is None:
            self._bound, _ = self.bind(*args, **kwargs)
            if len(self._bound.configs) != 1:
                self._bound.set_config(self._config or _first_config(self._bound))
        return self._kernel(*args, **kwargs)

    def strip_pins(self, details: Details) -> "ReplayedKernel":
        kernel = self._kernel
        if "bind" not in vars(kernel):
            return self
        own = {"configs": kernel.configs, "settings": kernel.settings, "key": kernel._key_fn}
        config = None if details.is_pinned else self._config
        return ReplayedKernel(helion.Kernel(kernel.fn, **own), config)


def load_function(module: ModuleType, file: Path, call: Call) -> Callable[..., Any]:
    kernel, _ = _kernel_in(module, file, call.function)
    return ReplayedKernel(kernel, codec.decode(Details, call.launches[0].details).config)


def strip_edits(function: Callable[..., Any], root: Path, call: Call) -> Callable[..., Any]:
    assert isinstance(function, ReplayedKernel)
    return function.strip_pins(codec.decode(Details, call.launches[0].details))


def shares_code(function: Callable[..., Any], one: Arguments, other: Arguments) -> bool:
    """With `static_shapes` or `hl.specialize`, Helion writes another kernel for each size."""
    assert isinstance(function, ReplayedKernel)
    return one.call(function.bind)[0] is other.call(function.bind)[0]


def fingerprint(module: ModuleType, file: Path, name: str) -> str:
    kernel, scope = _kernel_in(module, file, name)
    return str(scope["_kernelopt_fingerprint"](kernel))


def _kernel_in(module: ModuleType, file: Path, name: str) -> tuple[Any, dict[str, Any]]:
    """Return the kernel and the globals as `file`, a version of the module's own, has them."""
    original = getattr(module, name)
    # `k = helion.kernel(k)` has to find the plain function again.
    before = ModuleType(module.__name__)
    vars(before).update(vars(module), **{original.name: original.fn})
    scope = variants.build_namespace(before, file)
    return scope[name] if isinstance(scope[name], helion.Kernel) else original, scope


def use_float64(folder: Path) -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(ReplayedKernel, "float64_folder", folder)
