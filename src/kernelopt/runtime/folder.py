"""Applies a folder's entries to the wrappers that Inductor loads."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from .hook import intercept
from .plans import load_plan
from .sites import admits, redirect
from .text import CALL, bodies_in, in_order
from .windows import Window, capability_of
from .wrapper import Wrapper

MANIFEST_VERSION = 1
log = logging.getLogger("kernelopt")


class Mismatch(RuntimeError):
    """A replacement does not fit. Raised in strict mode only."""


def _could_fit(entries: Sequence[dict[str, Any]], source: str) -> bool:
    """A second glance, since most models have kernels with the same names."""
    if os.environ.get("KERNELOPT_STRICT") == "1":
        return True  # only a miss that is certain may raise
    here = bodies_in(source)
    return any(
        here.issuperset(seen)
        for entry in entries
        for seen in entry.get("bodies") or [[]]
    )


def _is_for_gpu(entry: dict[str, Any], device: torch.device) -> bool:
    """Tell whether the GPU is alike. What is faster on an L40S may not be on an L4."""
    if device.type != "cuda":
        return True
    gpu, count = torch.cuda.get_device_properties(device), entry.get("multiprocessors")
    is_alike = (
        gpu.name == entry["gpu"]
        if count is None
        else gpu.multi_processor_count == count
    )
    return bool(is_alike and entry["capability"] == capability_of(device))


class Runtime:
    """This applies one folder. `hits` counts launches, and `misses` counts reasons."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.enabled = True
        self.hits: Counter[str] = Counter()
        self.misses: Counter[str] = Counter()
        self._loaded: dict[tuple[int, torch.device], Callable[..., None]] = {}

    def miss(self, reason: str) -> None:
        self.misses[reason] += 1
        if os.environ.get("KERNELOPT_STRICT") == "1":
            raise Mismatch(f"{self.folder}: {reason}")
        if self.misses[reason] == 1:
            log.warning(
                "kernelopt: %s: %s; using the compiler's kernel", self.folder, reason
            )

    def edit(self, source: str, lines: list[str], scope: dict[str, Any]) -> None:
        if not self.enabled or os.environ.get("KERNELOPT_DISABLE") == "1":
            return
        try:
            if "CppWrapperCodeCache" in source:
                self.miss("cpp_wrapper launches kernels from C++")
            elif "def call(" in source and (entries := self._mentioned_in(source)):
                if _could_fit(entries, source):
                    self._replace(Wrapper(source), entries, lines, scope)
                else:
                    self._miss_by_guard(entries[0])
        except Mismatch:
            raise
        except Exception as error:  # noqa: BLE001
            # The host process must go on compiling.
            self.miss(f"{type(error).__name__}: {error}")

    @cached_property
    def _entries(self) -> list[dict[str, Any]]:
        import triton

        manifest = json.loads((self.folder / "manifest.json").read_bytes())
        if manifest["version"] != MANIFEST_VERSION:
            raise ValueError(f"the manifest has version {manifest['version']}")
        entries, here = (
            manifest["replacements"],
            (str(torch.__version__), triton.__version__),
        )
        usable = [
            entry for entry in entries if (entry["torch"], entry["triton"]) == here
        ]
        if entries and not usable:
            self.miss(f"nothing was verified for torch {here[0]} with triton {here[1]}")
        return usable

    def _mentioned_in(self, source: str) -> list[dict[str, Any]]:
        """A glance, so that other models' wrappers need not be parsed."""
        called = in_order(CALL.findall(source))
        return [
            entry for entry in self._entries if in_order(entry["replaces"]) in called
        ]

    def _replace(
        self,
        wrapper: Wrapper,
        entries: list[Any],
        lines: list[str],
        scope: dict[str, Any],
    ) -> None:
        competes = any(entry.get("library") for entry in entries)
        for window in wrapper.windows(
            max(entry["launches"] for entry in entries), int(competes)
        ):
            kin = [entry for entry in entries if entry["family"] == window.family]
            span, device = (
                slice(window.first - 1, window.last),
                window.launches[0].kernel.device,
            )
            if not kin or lines[span] != wrapper.lines[span]:
                continue
            if not any(_is_for_gpu(entry, device) for entry in self._entries):
                self.miss(
                    f"{kin[0]['file']} was verified on another GPU, {kin[0]['gpu']}"
                )
            elif not (kin := [entry for entry in kin if _is_for_gpu(entry, device)]):
                continue
            elif exact := [entry for entry in kin if entry["guard"] == window.guard]:
                site = f"_kernelopt_site_{window.last}"
                scope[site] = self._site(window, exact)
                redirect(window, site, lines, scope)
            elif not any(window.guard in entry["left_alone"] for entry in kin):
                self._miss_by_guard(kin[0])

    def _miss_by_guard(self, entry: dict[str, Any]) -> None:
        self.miss(
            f"{entry['file']} was verified for other shapes, dtypes or another GPU"
        )

    def _load(self, entry: dict[str, Any], device: torch.device) -> Callable[..., None]:
        if (key := (id(entry), device)) not in self._loaded:
            self._loaded[key] = load_plan(
                entry["plan"], self.folder / entry["file"], device
            )
        return self._loaded[key]

    def _site(
        self, window: Window, entries: list[dict[str, Any]]
    ) -> Callable[..., None]:
        device = window.launches[0].kernel.device
        plans = [(entry, self._load(entry, device)) for entry in entries]
        pointers, sizes = list(window.pointers.values()), window.sizes
        suspects = window.suspects
        if window.libraries:
            from .library import is_as_verified
        written = [at for at, buffer in enumerate(suspects) if buffer in window.written]

        def overlaps(tensors: list[torch.Tensor]) -> bool:
            memory = [
                tensors[at].untyped_storage().data_ptr() for at in suspects.values()
            ]
            return any(memory.count(memory[at]) > 1 for at in written)

        def site(stream: int, *calls: tuple[Any, tuple[Any, ...]]) -> None:
            p = [calls[step][1][position] for step, position in pointers]
            n = [calls[step][1][position] for step, position in sizes]
            for entry, launch in plans:
                if n and not admits(entry, n):
                    continue
                if window.libraries and not is_as_verified(
                    entry["library"], calls[window.libraries[0]][1], device
                ):
                    continue
                if len(suspects) < 2 or not overlaps(p):
                    self.hits[entry["file"]] += 1
                    return launch(stream, p, n)
            name = entries[0]["file"]
            self.miss(f"{name} was verified for other sizes, flags or buffers")
            for kernel, arguments in calls:
                kernel.run(*arguments, stream=stream)
            return None

        return site


def active() -> dict[Path, Runtime]:
    """Every folder's runtime in this process, whichever copy of this file made it."""
    from torch._inductor.codecache import PyCodeCache

    if not hasattr(PyCodeCache, "_kernelopt_runtimes"):
        PyCodeCache._kernelopt_runtimes = {}  # type: ignore[attr-defined]
    return PyCodeCache._kernelopt_runtimes  # type: ignore[attr-defined,no-any-return]


def activate(folder: Path) -> Runtime:
    """Apply the folder to graphs compiled from now on. This is safe to repeat."""
    folder = folder.resolve()
    runtime = Runtime(folder)
    if os.environ.get("KERNELOPT_DISABLE") == "1":
        return runtime
    try:
        if active().setdefault(folder, runtime) is runtime:
            intercept(runtime.edit)
        return active()[folder]
    except (ImportError, AttributeError) as error:
        runtime.miss(f"this torch has no place to hook into ({error})")
        return runtime
