"""Finds, in a model compiled with other options, the launches that do each region's work.

Options renumber buffers and can move work across library calls, so launches are matched by the
values that they read and write. The gates judge the result as they would any other candidate.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core.plan import LaunchPlan, Region, Scratch
from kernelopt.engine.worker.inductor.tap import Call
from kernelopt.engine.worker.inductor.trace import Occurrence, Trace
from kernelopt.engine.worker.system.memory import in_memory_order

SAMPLE_SIZE = 64
# Loose enough for another rounding of bf16, and far below the distance between unrelated values.
SAME_WITHIN = 0.05

# By call and argument position: a sample before the launch, and one after.
Samples = dict[tuple[int, int], tuple[Tensor, Tensor]]


def sample(trace: Trace) -> Samples:
    samples = {}

    def listener(index: int, call: Call) -> Any:
        if call.site.is_library:
            return call.run()
        tensors = {at: arg for at, arg in enumerate(call.args) if isinstance(arg, Tensor)}
        before = {at: _sample(tensor) for at, tensor in tensors.items()}
        call.run()
        samples.update({(index, at): (before[at], _sample(tensors[at])) for at in tensors})
        return None

    trace.replay(listener)
    return samples


def _sample(tensor: Tensor) -> Tensor:
    """Sample in memory order, so that any reshaping of the same memory gives the same sample."""
    if tensor.numel() == 0:
        return torch.zeros(SAMPLE_SIZE, dtype=torch.float64)
    ordered = in_memory_order(tensor.detach())
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(tensor.numel(), (SAMPLE_SIZE,), generator=generator)
    return ordered.take(places.to(tensor.device)).double().nan_to_num(0.0, 1e30, -1e30).cpu()


@dataclasses.dataclass(frozen=True)
class _Port:
    """A port is what a pointer held before a window and after it."""

    buffer: int
    kind: tuple[object, ...]
    before: Tensor | None  # None: the window does not depend on it
    after: Tensor | None  # None: the window does not write it
    is_output: bool

    def serves_as(self, wanted: "_Port") -> bool:
        values = ((self.before, wanted.before), (self.after, wanted.after))
        return self.kind == wanted.kind and all(_is_close(*pair) for pair in values)


def _is_close(left: Tensor | None, right: Tensor | None) -> bool:
    if left is None or right is None:
        return left is right
    return bool((left - right).norm() <= SAME_WITHIN * right.norm())


def _read_ports(occurrence: Occurrence, samples: Samples) -> list[_Port]:
    window, ports = occurrence.window, []
    for index, ((owner, _), (step, position)) in enumerate(window.pointers.items()):
        layout = occurrence.layouts[index]
        uses = [
            (occurrence.start + at, names.index(f"p{index}"))
            for at, names in enumerate(window.arguments)
            if f"p{index}" in names
        ]
        before = samples[occurrence.start + step, position][0]
        ports.append(
            _Port(
                buffer=owner,
                kind=(layout.dtype, math.prod(layout.shape), layout.offset, layout.storage_numel),
                before=before if occurrence.reads(index) else None,
                after=samples[uses[-1]][1] if owner in window.written else None,
                is_output=window.is_output(owner),
            )
        )
    return ports


def find_counterparts(
    regions: Sequence[tuple[Region, Occurrence]],
    samples: Samples,
    other: Trace,
    other_samples: Samples,
) -> dict[str, LaunchPlan]:
    """Return for each region the shortest window of `other` that does its work differently."""
    writers: dict[object, list[tuple[Occurrence, list[_Port]]]] = defaultdict(list)
    for occurrence in sorted(other.occurrences(), key=lambda o: len(o.events)):
        ports = _read_ports(occurrence, other_samples)
        for kind in {port.kind for port in ports if port.after is not None}:
            writers[kind].append((occurrence, ports))
    plans = {}
    matched: set[tuple[int, int]] = set()  # where windows with a counterpart start and end
    for region, original in sorted(regions, key=lambda pair: len(pair[0].kernels)):
        start, end = original.start, original.start + len(region.kernels)
        # A window whose parts have counterparts of their own has nothing new as a whole.
        if not any({(start, cut), (cut, end)} <= matched for cut in range(start + 1, end)):
            found = _find_shortest(_read_ports(original, samples), writers)
            if found is None:
                continue
            if _kernels(found[0]) != _kernels(original):
                plans[region.id] = _rebind(found[0].region(), found[1])
        matched |= {(at, at + len(region.kernels)) for at in region.starts}
    return plans


def _find_shortest(
    wanted: list[_Port], writers: Mapping[object, list[tuple[Occurrence, list[_Port]]]]
) -> tuple[Occurrence, dict[int, int]] | None:
    output = next((port.kind for port in wanted if port.is_output), None)
    for occurrence, ports in writers.get(output, []):
        if (names := _match(ports, wanted)) is not None:
            return occurrence, names
    return None


def _kernels(occurrence: Occurrence) -> list[str]:
    return sorted(launch.kernel.fingerprint for launch in occurrence.window.launches)


def _match(ports: list[_Port], wanted: list[_Port]) -> dict[int, int] | None:
    """Return which of the region's pointers each port stands for. The others are scratch."""
    names: dict[int, int] = {}
    for index, port in enumerate(ports):
        for place, candidate in enumerate(wanted):
            is_contract = candidate.is_output or candidate.before is not None
            if is_contract and place not in names.values() and port.serves_as(candidate):
                names[index] = place
                break
        else:
            shared = sum(other.buffer == port.buffer for other in ports) > 1
            if port.before is not None or shared:
                return None
    if any(port.is_output and place not in names.values() for place, port in enumerate(wanted)):
        return None
    # Buffers must pair off, or a kernel would meet aliasing that it was not written for.
    pairs = {(ports[index].buffer, wanted[place].buffer) for index, place in names.items()}
    one_to_one = len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
    return names if one_to_one else None


def _rebind(found: Region, names: dict[int, int]) -> LaunchPlan:
    values = {name: str(size) for name, size in found.size_names.items()}
    scratch: list[Scratch] = []
    for index, pointer in enumerate(found.pointers):
        if index in names:
            values[f"p{index}"] = f"p{names[index]}"
        else:
            buffer = found.buffers[pointer.buffer]
            values[f"p{index}"] = f"scratch{len(scratch)}"
            scratch.append(Scratch(values[f"p{index}"], buffer.dtype, str(buffer.numel)))
    steps = tuple(step.rename(values) for step in found.baseline.steps)
    return LaunchPlan(found.baseline.source, steps, tuple(scratch))
