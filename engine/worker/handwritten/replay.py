"""Replays a recorded call through two versions of its function, on one set of fenced inputs."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.errors import TritonError

from kernelopt.engine.core.measurements import Screening, Violation
from kernelopt.engine.core.recording import Call, Launch, Resizing
from kernelopt.engine.core.types import Kind
from kernelopt.engine.worker import errors
from kernelopt.engine.worker.handwritten import adapter, resize
from kernelopt.engine.worker.handwritten.adapter import Entry
from kernelopt.engine.worker.measure import compare, oracle, watch
from kernelopt.engine.worker.measure.examine import Arm, Outputs
from kernelopt.engine.worker.measure.inputs import draw, special_values
from kernelopt.engine.worker.measure.inputs.storage import (
    DRAWN_TYPES,
    Input,
    Role,
    check_canaries,
    infer_role,
)
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.system import device, frames, memory, variants
from kernelopt.engine.worker.system.tensors import dtype_name, named_outputs, named_tensors

log = logging.getLogger(__name__)

NO_FLOAT64_FORM = (RuntimeError, TypeError, ValueError, KeyError, AssertionError, TritonError)
Samples = dict[str, tuple[str, Tensor]]  # of each output, with its dtype


class RecordedCall:
    """A recorded call has its saved arguments, and loads its function in any version."""

    def __init__(self, root: Path, call: Call, kind: Kind, folder: Path) -> None:
        self.root, self.recorded, self.folder = root, call, folder
        self.kind = adapter.load(kind)
        self._functions: dict[Path, Callable[..., Any]] = {}
        with errors.blame_user(root):
            self.module = variants.load(root, call.path, call.home)
        self.saved = self._as_recorded = store.Saved(call.id)
        self.resizing: Resizing | None = None

    def resize(self, resizing: Resizing | None) -> "RecordedCall":
        """Return the call at another size. The two share their functions and compiled kernels."""
        other, saved = copy.copy(self), self._as_recorded
        other.resizing = resizing
        other.saved = resize.resize_tensors(saved, resizing) if resizing else saved
        return other

    def load(self, source: str | None) -> Callable[..., Any]:
        """Return the launching function in a version of its file, or in the checkout's own."""
        file = variants.write_version(self.module, source, self.folder)
        if file not in self._functions:
            with errors.blame_user(self.root):
                self._functions[file] = self.kind.load_function(self.module, file, self.recorded)
        return self._functions[file]

    def unfenced_arguments(self) -> Arguments:
        """Return the arguments on the recorded storages themselves, without canaries."""
        return self.build(self.saved.tensor)

    def build(self, tensor: Callable[[store.View], Tensor]) -> Arguments:
        with errors.blame_user(self.root):
            arguments: Arguments = self.saved.build(tensor, self.root, self.recorded.home)
        if not self.resizing:
            return arguments
        return resize.resize_integers(arguments, self._as_recorded, self.saved, self.resizing)


class CallReplay:
    def __init__(self, source: RecordedCall) -> None:
        self.source, self.root, self.recorded = source, source.root, source.recorded
        self._saved, self._build = source.saved, source.build
        original = source.unfenced_arguments()
        shapes = original if source.resizing else self.recorded.arguments
        self.case = f"{self.recorded.function}({shapes})"
        self.arms: dict[str, Callable[..., Any]] = {}
        self._warm: list[Callable[..., Any]] = []  # the functions that have been called
        self._expected: tuple[object, Samples] = (None, {})  # a baseline, and its outputs
        self._is_recorded_draw = True
        self._knows_special_values = False
        self._no_float64: str | None = None  # the cause, once widening has failed
        named = {t.untyped_storage().data_ptr(): n for n, t in reversed(original.tensors().items())}
        self._fenced: dict[int, Input] = {}
        for view in self._saved.views:
            tensor = self._saved.tensor(view).detach()
            if view.storage not in self._fenced and tensor.device == device.current():
                name = named.get(tensor.untyped_storage().data_ptr(), f"input {view.storage}")
                self._fenced[view.storage] = Input(name, tensor, _infer_role(tensor))
        self.inputs: Sequence[Input] = list(self._fenced.values())
        sizes = (size for view in self._saved.views for size in view.layout[1])
        self.reduction_length = max(sizes, default=1)
        self.arguments = self._build(self._fenced_view)  # timed calls reuse these
        self._changing = list(self.arguments.tensors().values())

    def _fenced_view(self, view: store.View) -> Tensor:
        it = self._fenced.get(view.storage)
        return view.apply(it.fenced.storage if it else self._saved.storages[view.storage].clone())

    def draw(self, distribution: draw.Distribution, seed: int) -> None:
        self._is_recorded_draw = distribution is draw.RECORDED
        if distribution.has_special_values and not self._knows_special_values:
            self._knows_special_values = True
            special_values.learn_from_call(self.inputs, self._call_baseline)
        draw.draw(self.inputs, distribution, seed)
        self.mark_changed()

    def _call_baseline(self) -> None:
        self._build(self._fenced_view).call(self.arms["baseline"])

    def mark_changed(self) -> None:
        torch.autograd.graph.increment_version(self._changing)

    def call(self, arm: str) -> Any:
        return self.arguments.call(self.arms[arm])

    def run(self, arm: Arm) -> Outputs:
        allocator, arguments = memory.Allocator(), self._build(self._fenced_view)
        try:
            with errors.blame_user(self.root), watch.PoisonAllocations(allocator):
                outputs = _collect_outputs(arguments, self.arms[arm])
        except errors.UserCodeError:
            if arm == "baseline" and not self._is_recorded_draw and device.is_usable():
                raise errors.OutOfDomain from None
            raise
        if not allocator.release():
            raise errors.ViolationError(
                "bounds", f"the {arm} writes outside a tensor that it allocated"
            )
        return outputs

    def warm_up(self) -> "CallReplay":
        """Call each new arm once, since an autotuner's first call is not like its others."""
        for arm in ("baseline", "candidate"):
            if (function := self.arms[arm]) not in self._warm:
                self.draw(draw.RECORDED, 0)
                with errors.blame_user(self.root):
                    self.call(arm)
                self._warm.append(function)
        return self

    def screen(self) -> Screening:
        """Compare samples of the two arms' outputs on the recorded inputs, without timing."""
        try:
            if self._expected[0] is not self.arms["baseline"]:
                self._expected = (self.arms["baseline"], self._sample("baseline"))
            found = self._sample("candidate")
        except errors.ViolationError as raised:
            return Screening({}, raised.violation, None)
        differences: dict[str, float] = {}
        for name, (dtype, expected) in self._expected[1].items():
            if name not in found or found[name][1].shape != expected.shape:
                return Screening({}, Violation("layout", f"{name} is not as the baseline's"), None)
            distance = compare.relative_error(found[name][1], expected)
            differences[dtype] = max(differences.get(dtype, 0.0), distance)
        return Screening(differences, None, None)

    def _sample(self, arm: Arm) -> Samples:
        self.warm_up().draw(draw.RECORDED, 0)
        tensors = self.run(arm) | {it.name: it.values for it in self.inputs}
        check_canaries(self.inputs)
        floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype in DRAWN_TYPES}
        return {name: (dtype_name(t.dtype), compare.sample(t)) for name, t in floats.items()}

    @contextlib.contextmanager
    def watch(self) -> Iterator["Watcher"]:
        watcher = Watcher(self.root, self.source.folder, self.recorded.path)
        with self.source.kind.watch(watcher):
            yield watcher

    def reference(self, mutated: Sequence[Input]) -> Outputs:
        if self._no_float64:
            raise errors.NoFloat64Form(self._no_float64)
        floats = [it.values for it in self.inputs if it.is_drawn]
        usual = max(floats, key=len).dtype if floats else torch.float64
        causes = []
        for claimed in dict.fromkeys((usual, torch.float64)):
            try:
                return self._reference(mutated, claimed)
            except NO_FLOAT64_FORM as error:
                if not device.is_usable():
                    raise
                log.debug("no float64 reference when it claims to be %s: %r", claimed, error)
                causes.append(errors.describe(error))
        self._no_float64 = causes[0]
        raise errors.NoFloat64Form(self._no_float64)

    def _reference(self, mutated: Sequence[Input], claimed: torch.dtype) -> Outputs:
        wide = {
            it: it.values.to(torch.float64 if it.is_drawn else it.values.dtype, copy=True)
            for it in self.inputs
        }

        def widen(view: store.View) -> Tensor:
            if (it := self._fenced.get(view.storage)) is None:
                return self._fenced_view(view)
            if view.dtype != it.values.dtype:
                raise TypeError(f"{it.name} is viewed as two types")
            offset, shape, strides = view.layout
            return wide[it].as_strided(shape, strides, offset).requires_grad_(view.requires_grad)

        arguments = self._build(widen)
        kernels = self.source.kind.use_float64(self.source.folder)
        with kernels, oracle.use_float64(), _DisguiseFloat64(claimed):
            outputs = _collect_outputs(arguments, self.arms["baseline"])
        return outputs | {it.name: it.shaped(wide[it]) for it in mutated}


class _DisguiseFloat64(TorchFunctionMode):
    """This mode reports another dtype, since host code's tables often have no float64."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._dtype if result is torch.float64 else result


class Watcher:
    """A watcher notes the launches of a replay, and keeps the memory that they were given."""

    def __init__(self, root: Path, folder: Path, path: str) -> None:
        self._root, self._folder, self._path = root, folder, path
        self.launches: list[Launch] = []
        self.memory: dict[int, Tensor] = {}
        self.elements = 0  # of the largest storage

    def locate(self, file: str) -> str | None:
        return self._path if Path(file).parent == self._folder else frames.locate(self._root, file)

    def note_arguments(self, arguments: object) -> None:
        for _, tensor in named_tensors("", arguments):
            storage = tensor.untyped_storage()
            self.memory[storage.data_ptr()] = memory.flat(storage, torch.uint8)
            self.elements = max(self.elements, storage.nbytes() // tensor.itemsize)

    def launch(self, caller: FrameType | Entry, run: Callable[[], tuple[Launch, Any]]) -> Any:
        launch, result = run()
        self.launches += [] if launch in self.launches else [launch]
        return result


def _collect_outputs(arguments: Arguments, function: Callable[..., Any]) -> Outputs:
    """Return the call's results, and any new tensor that it leaves in an argument such as `ctx`."""
    given = arguments.tensors()
    result = arguments.call(function)
    left = {name: t for name, t in arguments.tensors().items() if t is not given.get(name)}
    return named_outputs(result) | {name: tensor.detach() for name, tensor in left.items()}


def _infer_role(tensor: Tensor) -> Role:
    """Take sorted integers for offsets or lengths, which would be invalid in any other order."""
    if tensor.dtype in (*DRAWN_TYPES, torch.bool):
        return "input"
    if tensor.dtype not in (torch.int32, torch.int64):
        return "input" if tensor.ndim > 1 else "fixed"
    if infer_role(tensor) == "offsets":
        return "bounded offsets"
    values = tensor.reshape(-1)
    is_blank_mask = tensor.ndim > 1 and bool((values == 1).all())
    is_sorted = bool((values.diff() >= 0).all()) and not is_blank_mask
    return "bounded offsets" if is_sorted else "input"
