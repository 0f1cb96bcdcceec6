"""Records what a compiled model launches, and cuts that into regions."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from kernelopt.engine.core import codec
from kernelopt.engine.core.measurements import HostCosts
from kernelopt.engine.core.plan import Buffer, Library, Pointer, Region, View
from kernelopt.engine.core.types import LibraryCall
from kernelopt.engine.worker.inductor.plans import build_plan, is_plannable
from kernelopt.engine.worker.inductor.tap import Call, Taps, WrapperLine
from kernelopt.engine.worker.system import device, origins, tensors
from kernelopt.runtime.library import allows_tf32, first_of
from kernelopt.runtime.windows import Library as LibraryKernel
from kernelopt.runtime.windows import Window
from kernelopt.runtime.wrapper import LIBRARY

PROFILE_PASSES = 3
MAX_LAUNCHES_AFTER_A_CALL = 2


@dataclass(frozen=True)
class Layout:
    """A layout is a tensor without its memory, so that a trace keeps nothing alive."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage: int
    storage_numel: int
    is_aligned: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        storage = tensor.untyped_storage()
        return Layout(
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            storage.data_ptr(),
            storage.nbytes() // tensor.element_size(),
            tensor.data_ptr() % 16 == 0,
        )

    @property
    def nbytes(self) -> int:
        sizes = [size for size, step in zip(self.shape, self.stride, strict=True) if step]
        return min(math.prod(sizes), self.storage_numel) * self.dtype.itemsize


@dataclass(frozen=True)
class Event:
    site: WrapperLine
    function: Any
    args: tuple[Any, ...]  # with layouts for tensors; a library call's last is its result
    allows_tf32: bool = False


@dataclass(frozen=True)
class Occurrence:
    start: int
    window: Window
    events: Sequence[Event]

    @property
    def sizes(self) -> tuple[int, ...]:
        sizes = [int(self.events[step].args[at]) for step, at in self.window.sizes]
        if self.window.has_batch:
            sizes.append(self.events[self.window.libraries[0]].args[-1].shape[0])
        return tuple(sizes)

    @property
    def layouts(self) -> list[Layout]:
        return [self.events[step].args[at] for step, at in self.window.pointers.values()]

    def region(self, starts: tuple[int, ...] = (), time_ms: float | None = None) -> Region:
        window, layouts = self.window, self.layouts
        owners = [owner for owner, _ in window.pointers]
        buffers = tuple(
            Buffer(
                dtype=tensors.dtype_name(layouts[owners.index(index)].dtype),
                numel=layouts[owners.index(index)].storage_numel,
                is_input=window.is_input(index),
                is_written=index in window.written,
                is_output=window.is_output(index),
            )
            for index in range(len(window.values))
        )
        return Region(
            guard=window.guard,
            family=window.family,
            sizes=self.sizes,
            kernels=tuple(event.site.name for event in self.events),
            baseline=build_plan(window, [event.function for event in self.events]),
            buffers=buffers,
            pointers=tuple(
                Pointer(owner, layout.offset, layout.shape, layout.stride)
                for owner, layout in zip(owners, layouts, strict=True)
            ),
            starts=starts,
            bytes_moved=sum(
                layout.nbytes * (self.reads(index) + window.is_output(owner))
                for index, (owner, layout) in enumerate(zip(owners, layouts, strict=True))
            ),
            time_ms=time_ms,
            library=self.library,
            bodies=window.bodies,
        )

    @property
    def library(self) -> Library | None:
        for at in self.window.libraries:
            event, call = self.events[at], cast(LibraryKernel, self.window.launches[at].kernel)
            *operands, result = (
                View(name, tensors.dtype_name(it.dtype), it.shape, it.stride, it.is_aligned)
                for name, it in zip(self.window.arguments[at], event.args, strict=True)
            )
            function, arguments, keywords = call.call.values()
            return Library(
                function, (*operands,), result, (*arguments,), keywords, event.allows_tf32, at
            )
        return None

    def reads(self, pointer: int) -> bool:
        """Return whether what the pointer holds is read before the window writes to it."""
        (owner, _), (step, position) = list(self.window.pointers.items())[pointer]
        kernel = self.window.launches[step].kernel
        return self.window.is_input(owner) and kernel.parameters[position] in kernel.reads

    @property
    def is_as_guarded(self) -> bool:
        """This is False if buffers share memory, or change type, in a way that the source hides."""
        window = self.window
        seen = defaultdict(set)
        for (owner, _), layout in zip(window.pointers, self.layouts, strict=True):
            seen[owner].add((layout.storage, layout.dtype))
        inputs = [min(seen[owner])[0] for owner in seen if window.is_input(owner)]
        return all(len(kinds) == 1 for kinds in seen.values()) and not any(
            window.is_input(owner) and inputs.count(min(seen[owner])[0]) > 1
            for owner in window.written
        )


def _is_prologue_and_epilogue(window: Window) -> bool:
    """Return whether the launches are only the library call's prologue and epilogue."""
    [at] = window.libraries
    *operands, result = (value.resolved() for value, _ in window.launches[at].pointers.values())
    before, after = window.launches[:at], window.launches[at + 1 :]
    for launch in before:
        for position, (value, _) in launch.pointers.items():
            if launch.kernel.parameters[position] in launch.kernel.writes and (
                value.resolved() not in operands
                or window.is_output(window.values.index(value.resolved()))
            ):
                return False
    if len(after) > MAX_LAUNCHES_AFTER_A_CALL:
        return False
    return not after or any(v.resolved() is result for v, _ in after[0].pointers.values())


@dataclass(frozen=True, eq=False)
class Found:
    """This is a region with all that is needed to run it again."""

    region: Region
    first: Occurrence
    windows: frozenset[Window]  # of all its occurrences
    trace: "Trace"


class Trace:
    """A trace holds the launches and library calls of one run of every case, in order."""

    def __init__(self, taps: Taps, run: Callable[[], object]) -> None:
        self._taps, self.run = taps, run
        self.events: list[Event] = []
        self.stack_traces: list[str] = []  # one for each event
        self.times_ms: list[float] | None = None
        with taps.listen(self._record):
            run()

    def _record(self, call: Call) -> Any:
        self.stack_traces.append(origins.get_stack_trace())
        if LIBRARY.fullmatch(call.site.name) or call.site.is_weight_gradient:
            result = call.run()
            first = first_of(result)
            layouts = (Layout.of(a) for a in (*call.args, first) if isinstance(a, torch.Tensor))
            tf32 = allows_tf32(call.site.name, first)
            self.events.append(Event(call.site, call.function, (*layouts,), tf32))
            return result
        args = tuple(Layout.of(a) if isinstance(a, torch.Tensor) else a for a in call.args)
        self.events.append(Event(call.site, call.function, () if call.site.is_library else args))
        return call.run()

    def replay(self, listener: Callable[[int, Call], Any]) -> None:
        """Run the model again, telling the listener each call's place in this trace."""
        places = iter(range(len(self.events)))

        def numbered(call: Call) -> Any:
            index = next(places, None)
            if index is None or self.events[index].site is not call.site:
                raise RuntimeError("the model launches different kernels from call to call")
            return listener(index, call)

        with self._taps.listen(numbered):
            self.run()

    def profile(self) -> None:
        stopwatches = defaultdict(list)

        def timed(index: int, call: Call) -> Any:
            with device.Stopwatch() as stopwatch:
                stopwatches[index].append(stopwatch)
                return call.run()

        for _ in range(PROFILE_PASSES):
            self.replay(timed)
        self.times_ms = [min(s.ms for s in each) for each in stopwatches.values()]

    def profile_host(self) -> HostCosts:
        """Time the host in a pass of its own, since a full launch queue would hold it up."""
        times: dict[str | None, list[float]] = defaultdict(list)  # None stands for all launches

        def timed(index: int, call: Call) -> Any:
            results = []
            name = call.site.name if call.site.is_library else None
            times[name].append(device.host_ms(lambda: results.append(call.run())))
            return results.pop()

        self.replay(timed)
        typical = {name: statistics.median(each) for name, each in times.items()}
        return HostCosts(
            launch_ms=typical.get(None, min(typical.values(), default=0.0)),
            library_ms={name: ms for name, ms in typical.items() if name},
            total_ms=sum(typical[name] * len(each) for name, each in times.items()),
        )

    def occurrences(self, *, with_library: bool = False) -> Iterator[Occurrence]:
        for start, event in enumerate(self.events):
            for window in event.site.windows:
                if window.libraries and not (with_library and _is_prologue_and_epilogue(window)):
                    continue
                events = self.events[start : start + len(window.launches)]
                occurrence = Occurrence(start, window, events)
                if is_plannable(window) and occurrence.is_as_guarded:
                    yield occurrence

    def regions(self) -> list[Found]:
        """Return the distinct regions. A kernel that twelve layers share is one region."""
        alike: dict[object, list[Occurrence]] = defaultdict(list)
        for occurrence in self.occurrences(with_library=True):
            call = occurrence.window.libraries and codec.digest(occurrence.library)
            group = alike[occurrence.window.guard, occurrence.sizes, call or ""]
            # Of those that overlap, the runtime replaces the first.
            if not group or group[-1].start + len(occurrence.events) <= occurrence.start:
                group.append(occurrence)
        return list(map(self._summarize, alike.values()))

    def _summarize(self, group: list[Occurrence]) -> Found:
        time_ms = None
        if (times := self.times_ms) is not None:
            time_ms = statistics.mean(sum(times[o.start : o.start + len(o.events)]) for o in group)
        region = group[0].region(tuple(o.start for o in group), time_ms)
        return Found(region, group[0], frozenset(o.window for o in group), self)

    def library_calls(self) -> tuple[LibraryCall, ...]:
        places = defaultdict(list)
        for index, event in enumerate(self.events):
            if event.site.is_library:
                places[event.site.name].append(index)
        times = self.times_ms
        return tuple(
            LibraryCall(name, len(where), None if times is None else sum(times[i] for i in where))
            for name, where in places.items()
        )
