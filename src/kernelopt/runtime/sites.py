"""Redirects a window's launches to its replacement."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .ledger import Ledger
from .targets import Entry
from .windows import Kernel, Library, Window, callee

# An entry, with the function that launches its kernels.
Plan = tuple[Entry, Callable[..., None]]


def admits(entry: Entry, sizes: list[int]) -> bool:
    ranges, ties = entry["sizes"], entry.get("in_proportion", ())
    return (
        all(low <= n <= high for n, (low, high) in zip(sizes, ranges))  # noqa: B905
        and not any(map(operator.mod, sizes, entry.get("multiples", ())))
        and all(sizes[a] * ranges[b][1] == sizes[b] * ranges[a][1] for a, b in ties)
    )


def make_site(
    ledger: Ledger, window: Window, plans: Sequence[Plan]
) -> Callable[..., None]:
    """Return the function that runs the first plan that fits, or the stock kernels."""
    device, hits = window.launches[0].kernel.device, ledger.hits
    pointers, sizes = list(window.pointers.values()), window.sizes
    suspects, entries = window.suspects, [entry for entry, _ in plans]
    written = [at for at, buffer in enumerate(suspects) if buffer in window.written]
    guards: list[Any] = [None] * len(plans)
    if libraries := window.libraries:
        from .library import make_guard

        guards = [make_guard(entry, device) for entry in entries]
    guarded, has_batch = list(zip(plans, guards, strict=True)), window.has_batch

    def overlaps(tensors: list[torch.Tensor]) -> bool:
        memory = [tensors[at].untyped_storage().data_ptr() for at in suspects.values()]
        return any(memory.count(memory[at]) > 1 for at in written)

    def site(stream: int, *calls: tuple[Any, tuple[Any, ...]]) -> None:
        p = [calls[step][1][position] for step, position in pointers]
        n = [calls[step][1][position] for step, position in sizes]
        tensors = calls[libraries[0]][1] if libraries else ()
        if has_batch:
            n.append(tensors[-1].shape[0])
        for (entry, launch), is_as_verified in guarded:
            if n and not admits(entry, n):
                continue
            if is_as_verified and not is_as_verified(tensors):
                continue
            if len(suspects) < 2 or not overlaps(p):
                hits[entry["name"]] += 1
                return launch(stream, p, n)
        for entry in entries:
            ledger.fallbacks[entry["name"]] += 1
        ledger.miss("verified for other sizes, flags or buffers", entries)
        for kernel, arguments in calls:
            kernel.run(*arguments, stream=stream)
        return None

    return site


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.new_empty(
        tensor.untyped_storage().nbytes() // tensor.element_size()
    )
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def redirect(
    window: Window, site: str, lines: list[str], scope: dict[str, Any]
) -> None:
    """Make each launch set its arguments aside, and the last call `site` with all."""
    held = [f"_kernelopt_call_{launch.call.lineno}" for launch in window.launches]
    for name, launch in zip(held, window.launches, strict=True):
        kernel, line = (
            callee(launch.call).removesuffix(".run"),
            " " * launch.statement.col_offset,
        )
        if isinstance(library := launch.kernel, Library):
            from .library import Fallback, allocate_result

            kernel = f"_kernelopt_library_{launch.call.lineno}"
            scope |= {kernel: Fallback(library), "_kernelopt_empty": allocate_result}
            line += library.allocation and f"{library.allocation}; "
        arguments = ", ".join(map(ast.unparse, launch.args))
        lines[launch.call.lineno - 1] = f"{line}{name} = ({kernel}, ({arguments},))"
    device, calls = window.launches[0].kernel.device, ", ".join(held)
    stream = (
        f"torch._C._cuda_getCurrentRawStream({device.index})"
        if device.type == "cuda"
        else 0
    )
    for launch in window.launches:
        if isinstance(launch.kernel, Kernel):
            stream = ast.unparse(launch.call.keywords[0].value)
    lines[window.last - 1] += f"; {site}({stream}, {calls}); del {calls}"
    scope["_kernelopt_own_memory"] = _own_memory
    # A replacement may still be reading a buffer that Inductor recycles in the window.
    for value in window.values:
        takeover = value.takeover
        if (
            takeover
            and takeover.lineno > window.first
            and value.may_succeed(window.values)
        ):
            view = ast.unparse(takeover.targets[0])
            line = lines[takeover.lineno - 1].removesuffix("# reuse").rstrip()
            lines[takeover.lineno - 1] = (
                f"{line}; {view} = _kernelopt_own_memory({view})"
            )
