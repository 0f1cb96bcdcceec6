"""Records what a compiled model launches, and cuts that into regions."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelopt import runtime
from kernelopt.engine.plan import Buffer, Pointer, Region
from kernelopt.engine.types import LibraryCall
from kernelopt.engine.worker import device
from kernelopt.engine.worker.inductor import Call, Site, Taps
from kernelopt.engine.worker.plans import is_plannable, plan_of
from kernelopt.engine.worker.workload import dtype_name

PROFILE_PASSES = 3


@dataclass(frozen=True)
class Layout:
    """A tensor without its memory, so that a trace keeps nothing alive."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage: int
    storage_numel: int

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
        )

    @property
    def nbytes(self) -> int:
        sizes = [size for size, step in zip(self.shape, self.stride, strict=True) if step]
        return min(math.prod(sizes), self.storage_numel) * self.dtype.itemsize


@dataclass(frozen=True)
class Event:
    site: Site
    function: Any
    args: tuple[Any, ...]  # with layouts for tensors


@dataclass(frozen=True)
class Occurrence:
    start: int
    window: runtime.Window
    events: Sequence[Event]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(int(self.events[step].args[at]) for step, at in self.window.sizes)

    @property
    def layouts(self) -> list[Layout]:
        return [self.events[step].args[at] for step, at in self.window.pointers.values()]

    def region(self, starts: tuple[int, ...] = (), time_ms: float | None = None) -> Region:
        window, layouts = self.window, self.layouts
        owners = [owner for owner, _ in window.pointers]
        buffers = tuple(
            Buffer(
                dtype=dtype_name(layouts[owners.index(index)].dtype),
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
            baseline=plan_of(window, [event.function.__self__ for event in self.events]),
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
        )

    def reads(self, pointer: int) -> bool:
        """Whether what the pointer holds is read before the window writes to it."""
        (owner, _), (step, position) = list(self.window.pointers.items())[pointer]
        kernel = self.window.launches[step].kernel
        return self.window.is_input(owner) and kernel.parameters[position] in kernel.reads

    @property
    def is_as_guarded(self) -> bool:
        """False if buffers share memory, or change type, in a way that the source hides."""
        window = self.window
        seen = defaultdict(set)
        for (owner, _), layout in zip(window.pointers, self.layouts, strict=True):
            seen[owner].add((layout.storage, layout.dtype))
        inputs = [min(seen[owner])[0] for owner in seen if window.is_input(owner)]
        return all(len(kinds) == 1 for kinds in seen.values()) and not any(
            window.is_input(owner) and inputs.count(min(seen[owner])[0]) > 1
            for owner in window.written
        )


class Trace:
    """The calls of one run of every case, in order."""

    def __init__(self, taps: Taps, run: Callable[[], None]) -> None:
        self._taps, self.run = taps, run
        self.events: list[Event] = []
        self.times_ms: list[float] | None = None
        with taps.listening(self._record):
            run()

    def _record(self, call: Call) -> Any:
        args = tuple(Layout.of(a) if isinstance(a, torch.Tensor) else a for a in call.args)
        self.events.append(Event(call.site, call.function, () if call.site.is_library else args))
        return call.run()

    def replay(self, listener: Callable[[int, Call], Any]) -> None:
        """Runs the model again, telling the listener each call's place in this trace."""
        places = iter(range(len(self.events)))

        def numbered(call: Call) -> Any:
            index = next(places, None)
            if index is None or self.events[index].site is not call.site:
                raise RuntimeError("the model launches different kernels from call to call")
            return listener(index, call)

        with self._taps.listening(numbered):
            self.run()

    def profile(self) -> None:
        stopwatches = defaultdict(list)

        def timed(index: int, call: Call) -> Any:
            with device.Stopwatch() as stopwatch:
                stopwatches[index].append(stopwatch)
                return call.run()

        for _ in range(PROFILE_PASSES):
            self.replay(timed)
        self.times_ms = [statistics.median(s.ms for s in each) for each in stopwatches.values()]

    def occurrences(self) -> Iterator[Occurrence]:
        for start, event in enumerate(self.events):
            for window in event.site.windows:
                events = self.events[start : start + len(window.launches)]
                occurrence = Occurrence(start, window, events)
                if is_plannable(window) and occurrence.is_as_guarded:
                    yield occurrence

    def regions(self) -> list[tuple[Region, Occurrence]]:
        """Each with its first occurrence. A kernel that twelve layers share is one region."""
        alike = defaultdict(list)
        for occurrence in self.occurrences():
            alike[occurrence.window.guard, occurrence.sizes].append(occurrence)
        return [
            (group[0].region(tuple(o.start for o in group), self._mean_ms(group)), group[0])
            for group in alike.values()
        ]

    def _mean_ms(self, group: list[Occurrence]) -> float | None:
        if (times := self.times_ms) is None:
            return None
        return statistics.mean(sum(times[o.start : o.start + len(o.events)]) for o in group)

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
