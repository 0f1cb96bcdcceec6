"""Runs one region alone, on the tensors that the model gave it."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError

from kernelopt.engine.core import codec, float64, library_calls
from kernelopt.engine.core.measurements import Screening
from kernelopt.engine.core.plan import LaunchPlan, Region, Step, evaluate
from kernelopt.engine.worker.errors import NoFloat64Form, ViolationError, describe
from kernelopt.engine.worker.inductor import library, tap
from kernelopt.engine.worker.inductor.trace import Occurrence, Trace
from kernelopt.engine.worker.measure import compare, near_ties, oracle
from kernelopt.engine.worker.measure.examine import Arm, Outputs
from kernelopt.engine.worker.measure.inputs import draw, special_values
from kernelopt.engine.worker.measure.inputs.storage import Input, check_canaries, infer_role
from kernelopt.engine.worker.system import device, memory, sources, tensors
from kernelopt.runtime import plans

TIMED_RUNS = 5
# A kernel is behind if it is slower than the best by this factor and a late launch, in two runs.
BEHIND = 1.02
LATE_LAUNCH_MS = 0.05

Launcher = Callable[[int, list[Tensor], Sequence[int]], None]


def load_plan(
    plan: LaunchPlan, folder: Path, allocate: Callable[..., Tensor] | None = None
) -> Launcher:
    return _load_steps(plan, folder)(allocate)


def _load_steps(plan: LaunchPlan, folder: Path) -> Callable[..., Launcher]:
    """Load through the shipped runtime, so that what is checked is what ships.

    Return a function from an allocator of scratch, or none for the runtime's own, to a launcher.
    """
    encoded, path = codec.encode(plan), sources.write_kernel_file(folder, plan.source)
    steps = plans.load_steps(encoded, path, device.current())
    return functools.partial(plans.join_steps, encoded, steps, device.current())


class RegionReplay:
    """A replay runs a region's own launches or a candidate's, on fenced copies of its inputs."""

    def __init__(self, region: Region, occurrence: Occurrence, trace: Trace, folder: Path) -> None:
        self.region, self._occurrence, self._folder = region, occurrence, folder
        self._allocator = memory.Allocator()
        self._inputs: dict[int, Input] = {}
        trace.replay(self._snapshot)
        self.inputs: Sequence[Input] = list(self._inputs.values())
        special_values.learn_from_region(region, self._inputs)
        k = library_calls.get_reduction_length(region.library) if region.library else 1
        lengths = (_reduction_length(step, region) for step in region.baseline.steps)
        self.reduction_length = max([k, *lengths])
        self.passed_types = _list_passed_types(region)
        self.distributions = library.list_distributions(region, self._inputs)
        # None is the baseline. Its bound method would make a cycle, which keeps the tensors alive.
        self._candidate: Launcher | None = None
        self._as_shipped: Launcher | None = None  # the same, without fences around its scratch

    def _snapshot(self, index: int, call: tap.Call) -> Any:
        window, step = self._occurrence.window, index - self._occurrence.start
        for (buffer, _), (first_step, position) in window.pointers.items():
            if first_step == step and window.is_input(buffer) and buffer not in self._inputs:
                passed = call.args[position] if position < len(call.args) else call.kwargs["out"]
                tensor = passed.detach()
                copy = memory.flat(tensor.untyped_storage(), tensor.dtype).clone()
                kept = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                self._inputs[buffer] = Input(self._name(buffer), kept, infer_role(kept))
        return call.run()

    def _name(self, buffer: int) -> str:
        window = self._occurrence.window
        step, position = next(at for (owner, _), at in window.pointers.items() if owner == buffer)
        name = window.launches[step].kernel.parameters[position]
        return name if len(window.launches) == 1 else f"{name} of launch {step + 1}"

    def set_candidate(self, plan: LaunchPlan | None) -> None:
        join = _load_steps(plan, self._folder) if plan else None
        self._candidate, self._as_shipped = join and join(self._allocator), join and join()

    def draw(self, distribution: draw.Distribution, seed: int) -> None:
        draw.draw(self.inputs, distribution, seed)

    def run(self, arm: Arm) -> Outputs:
        launch = self._candidate if arm == "candidate" else None
        return self._run(launch or self._launch_baseline, self._make_buffers())

    def reference(self, mutated: Sequence[Input]) -> Outputs:
        return self._run_wide(self._wide, self._make_buffers(wide=True))

    def shifted_reference(self, share: float, seed: int) -> Outputs:
        buffers = self._make_buffers(wide=True)
        generator = torch.Generator(device.current()).manual_seed(seed)
        for index, it in self._inputs.items():
            if it.values.dtype in oracle.NARROW_TYPES:
                buffers[index] = buffers[index].double()
                near_ties.shift(buffers[index], share, generator)
        return self._run_wide(self._all_wide, buffers)

    def _run_wide(self, launch: Launcher | str, buffers: list[Tensor]) -> Outputs:
        if isinstance(launch, str):
            raise NoFloat64Form(launch)
        return self._run(launch, buffers)

    @cached_property
    def _wide(self) -> Launcher | str:
        return self._widen(inputs_too=False)

    @cached_property
    def _all_wide(self) -> Launcher | str:
        return self._widen(inputs_too=True)

    def _widen(self, *, inputs_too: bool) -> Launcher | str:
        """Return what launches the kernels in float64, or the reason why they have no such form."""
        plan = float64.widen_region(self.region, inputs_too=inputs_too)
        try:
            return self._load_wide(plan) if plan else "it uses bit casts, assembly or float8"
        except (TritonError, RuntimeError) as error:
            return describe(error)

    def _load_wide(self, plan: LaunchPlan) -> Launcher:
        if not (call := self.region.library):
            return load_plan(plan, self._folder)
        before, after = (
            load_plan(replace(plan, steps=steps), self._folder)
            for steps in (plan.steps[: call.position], plan.steps[call.position :])
        )

        def launch(stream: int, pointers: list[Tensor], sizes: Sequence[int]) -> None:
            before(stream, pointers, sizes)
            library.run_in_float64(call, pointers)
            after(stream, pointers, sizes)

        return launch

    def _launch_baseline(
        self, stream: int, pointers: list[Tensor], sizes: Sequence[int], *, is_timed: bool = False
    ) -> None:
        """Launch Inductor's own kernel objects, and not our restatement of them."""
        occurrence = self._occurrence
        for event, names in zip(occurrence.events, occurrence.window.arguments, strict=True):
            if event.site.is_library and self.region.library:
                pointers = library.run(self.region.library, pointers, is_timed=is_timed)
                continue
            arguments = [
                pointers[int(name[1:])] if name.startswith("p") else recorded
                for name, recorded in zip(names, event.args, strict=True)
            ]
            event.function(*arguments, stream=stream)

    def _make_buffers(self, *, wide: bool = False) -> list[Tensor]:
        """Make the written buffers anew for each run, so that the inputs last."""
        self._allocator.release()
        buffers = []
        for index, buffer in enumerate(self.region.buffers):
            if not buffer.is_written and index in self._inputs:
                buffers.append(self._inputs[index].values)
                continue
            dtype = getattr(torch, buffer.dtype)
            dtype = torch.float64 if wide and dtype in oracle.NARROW_TYPES else dtype
            buffers.append(self._allocator(buffer.numel, dtype))
        self._restore(buffers)
        return buffers

    def _restore(self, buffers: list[Tensor]) -> None:
        for index, it in self._inputs.items():
            if self.region.buffers[index].is_written:
                buffers[index].copy_(it.values)

    def _pointers(self, buffers: list[Tensor]) -> list[Tensor]:
        pointers = self.region.pointers
        return [buffers[p.buffer].as_strided(p.shape, p.stride, p.offset) for p in pointers]

    def _run(self, launch: Launcher, buffers: list[Tensor]) -> Outputs:
        pointers = self._pointers(buffers)
        launch(device.stream(), pointers, self.region.sizes)
        if not self._allocator.release():
            raise ViolationError("bounds", "it writes outside an output or a scratch buffer")
        outputs = {}
        for pointer, tensor in zip(self.region.pointers, pointers, strict=True):
            if self.region.buffers[pointer.buffer].is_output:
                # All of the storage counts: what the baseline leaves alone must stay as it was.
                whole = buffers[pointer.buffer]
                fills_it = tensor.numel() == len(whole) and 0 not in tensor.stride()
                outputs[self._name(pointer.buffer)] = tensor if fills_it else whole
        return outputs

    @cached_property
    def _baseline_samples(self) -> Outputs:
        return {name: compare.sample(tensor) for name, tensor in self.run("baseline").items()}

    def screen(self, plan: LaunchPlan | None, best_ms: float | None) -> Screening:
        self.draw(draw.RECORDED, 0)
        expected = self._baseline_samples
        self.set_candidate(plan)
        try:
            outputs = self.run("candidate")
            check_canaries(self.inputs)
        except ViolationError as raised:
            return Screening({}, raised.violation, None)
        differences: dict[str, float] = {}
        for name, tensor in outputs.items():
            dtype, distance = tensors.dtype_name(tensor.dtype), _distance(tensor, expected[name])
            differences[dtype] = max(differences.get(dtype, 0.0), distance)
        del outputs
        if not device.has_gpu():
            return Screening(differences, None, None)
        launch = self._as_shipped or functools.partial(self._launch_baseline, is_timed=True)
        return Screening(differences, None, self._time(launch, best_ms))

    def _time(self, launch: Launcher, best_ms: float | None) -> float:
        buffers = self._make_buffers()
        pointers, sizes, times = self._pointers(buffers), self.region.sizes, []
        for _ in range(TIMED_RUNS):
            self._restore(buffers)
            device.flush_l2()
            times.append(device.gpu_ms(lambda: launch(device.stream(), pointers, sizes)))
            if best_ms and len(times) > 1 and min(times) > BEHIND * best_ms + LATE_LAUNCH_MS:
                break
        self._allocator.release()
        return min(times)  # a busy host only ever adds time


def _list_passed_types(region: Region) -> list[str]:
    """Return the types in which its launches pass values on. TF32 has fp16's precision."""
    passed = [it.dtype for it in region.buffers if it.is_written and not it.is_output]
    if call := region.library:
        passed.append("float16" if call.allows_tf32 else call.result.dtype)
    return passed


def _reduction_length(step: Step, region: Region) -> int:
    reduced = [a for a in step.arguments if re.fullmatch(r"r\d_numel", a.name)]
    return math.prod(evaluate(argument.value, region.size_names) for argument in reduced)


def _distance(output: Tensor, expected: Tensor) -> float:
    found = compare.sample(output)
    if not output.is_floating_point():
        return float((found != expected).double().mean()) if len(found) else 0.0
    if not torch.equal(found.isfinite(), expected.isfinite()):
        return math.inf
    error = compare.rms(found - expected)
    return error and error / max(compare.rms(expected), 1e-300)
