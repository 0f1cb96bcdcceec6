"""Compiles a model as its user would, and keeps its regions ready to be replayed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from kernelopt.engine.core.measurements import Capture, HostCosts
from kernelopt.engine.core.plan import Habits, LaunchPlan, Region
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.inductor import between, library, regenerate, replay, tap
from kernelopt.engine.worker.inductor.trace import Trace
from kernelopt.engine.worker.measure.inputs.storage import DRAWN_TYPES
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device, gpu_lock, origins

ROOM_FOR_COPIES = 16  # in peaks of one call: for gate 2, the sanitizer and two confirmers


def _add_habits(regions: Iterable[Region]) -> Iterator[Region]:
    """Yield the regions that have a library call. Those around one call share one observation."""
    seen: dict[int, Habits] = {}
    for region in regions:
        if call := region.library:
            if (place := region.starts[0] + call.position) not in seen:
                seen[place] = library.observe_habits(call)
            yield replace(region, habits=seen[place])


class CapturedModel:
    def __init__(self, workload: Workload, taps: tap.Taps, folder: Path) -> None:
        self._workload, self._taps, self._folder = workload, taps, folder
        started = gpu_lock.read_clock()
        compiled = workload.compile()
        self._trace = Trace(taps, partial(workload.call_all, compiled))
        self._compile_s = gpu_lock.read_clock() - started
        self._peak_bytes = 0
        if device.has_gpu():
            torch.cuda.reset_peak_memory_stats()
            self._trace.profile()
            self._peak_bytes = torch.cuda.max_memory_allocated()
        found = [] if taps.too_large else self._trace.regions()
        is_dynamic = any(each.region.sizes for each in found)
        probes = between.trace_probes(workload, compiled, taps) if is_dynamic else ()
        probed = [each for trace in probes for each in trace.regions()]
        self._found = between.group_by_range(found, probed) if is_dynamic else found
        self._by_id = {each.region.id: each for each in (*probed, *found)}
        self._replay: replay.RegionReplay | None = None

    def capture(self) -> Capture:
        workload, trace = self._workload, self._trace
        found = [self._with_sources(each.region) for each in self._found]
        regions = tuple(region for region in found if not region.library)
        covered = {call for r in regions for each in (r, *r.smaller) for call in each.calls}
        launches = sum(not event.site.is_library for event in trace.events)
        times_host = device.has_gpu() and not workload.options.get("triton.cudagraphs")
        return Capture(
            environment=device.environment(),
            inputs=workload.description,
            module_path=workload.module_path,
            regions=regions,
            library_calls=trace.library_calls(),
            other_launches=launches - len(covered),
            time_ms=None if trace.times_ms is None else sum(trace.times_ms),
            call_ms=min(device.wall_ms(trace.run) for _ in range(3)) if times_host else None,
            host_ms=min(device.host_ms(trace.run) for _ in range(3)) if times_host else 0.0,
            host_costs=trace.profile_host() if times_host else HostCosts(),
            launch_ms=device.launch_ms() if device.has_gpu() else 0.0,
            compile_s=self._compile_s,
            too_large=self._taps.too_large,
            uses_cpp_wrapper=self._taps.uses_cpp_wrapper,
            library_regions=tuple(_add_habits(found)),
            peak_bytes=self._peak_bytes,
            may_share_gpu=device.has_gpu() and self._may_share_gpu(),
        )

    def _may_share_gpu(self) -> bool:
        """It must fit many times, and no process may time its baseline's choices on a busy GPU."""
        config, options = compat.get_inductor_config(), self._workload.options
        is_cached = options.get("autotune_local_cache", config.autotune_local_cache)
        is_off = options.get("force_disable_caches", config.force_disable_caches)
        free = torch.cuda.mem_get_info()[0] if torch.cuda.is_initialized() else math.inf
        has_room = ROOM_FOR_COPIES * self._peak_bytes < free
        return bool(has_room and is_cached and not (is_off or torch.backends.cudnn.benchmark))

    def _with_sources(self, region: Region) -> Region:
        traces = (self._trace.stack_traces[call] for call in sorted(region.calls))
        return replace(region, sources=origins.find_sources(self._workload.root, traces))

    def load_replay(self, region: str) -> replay.RegionReplay:
        """Return a region's replay. Only one region's tensors are held at a time."""
        if not self._replay or self._replay.region.id != region:
            self._replay = None
            found = self._by_id[region]
            self._replay = replay.RegionReplay(found.region, found.first, found.trace, self._folder)
        return self._replay

    def regenerate_plans(self, options: Mapping[str, Any]) -> dict[str, LaunchPlan]:
        compiled = self._workload.compile(options)
        other = Trace(self._taps, partial(self._workload.call_all, compiled))
        regions = [(each.region, each.first) for each in self._found if not each.region.library]
        return regenerate.find_counterparts(regions, self._samples, other, self._sample(other))

    @cached_property
    def _samples(self) -> regenerate.Samples:
        return self._sample(self._trace)

    def _sample(self, trace: Trace) -> regenerate.Samples:
        """Sample with perturbed weights: untrained layers are ones and zeros, and look alike."""
        module = self._workload.module
        state = [t.detach() for t in (*module.parameters(), *module.buffers())]
        saved = [tensor.clone() for tensor in state]
        generator = torch.Generator(device.current()).manual_seed(0)
        for tensor in state:
            if tensor.dtype in DRAWN_TYPES and tensor.ndim == 1:
                tensor.add_(torch.empty_like(tensor).uniform_(0, 0.5, generator=generator))
        try:
            torch.manual_seed(0)
            return regenerate.sample(trace)
        finally:
            for tensor, values in zip(state, saved, strict=True):
                if 0 not in tensor.stride():
                    tensor.copy_(values)
