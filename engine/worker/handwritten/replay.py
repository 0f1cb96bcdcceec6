"""A recorded call, replayed through two versions of its function on one set of fenced inputs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.errors import TritonError

from kernelopt.engine.core.recording import Call, Launch
from kernelopt.engine.core.types import Kind
from kernelopt.engine.worker.errors import (
    NoFloat64Form,
    OutOfDomain,
    UserCodeError,
    ViolationError,
    blame_user,
    describe,
)
from kernelopt.engine.worker.handwritten import adapter
from kernelopt.engine.worker.handwritten.adapter import Entry
from kernelopt.engine.worker.measure import oracle
from kernelopt.engine.worker.measure.examine import Arm, Outputs
from kernelopt.engine.worker.measure.inputs import draw, special_values
from kernelopt.engine.worker.measure.inputs.draw import Distribution
from kernelopt.engine.worker.measure.inputs.storage import DRAWN_TYPES, Input, Role, infer_role
from kernelopt.engine.worker.measure.watch import PoisonAllocations
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.system import device, frames, variants
from kernelopt.engine.worker.system.memory import Allocator, flat
from kernelopt.engine.worker.system.sources import write_kernel_file
from kernelopt.engine.worker.system.tensors import named_leaves, named_tensors

NO_FLOAT64_FORM = (RuntimeError, TypeError, ValueError, KeyError, AssertionError, TritonError)


class RecordedCall:
    """Its saved arguments, and its function in any version."""

    def __init__(self, root: Path, call: Call, kind: Kind, folder: Path) -> None:
        self.root, self.recorded, self._folder = root, call, folder
        self._kind = adapter.load(kind)
        self._functions: dict[Path, Callable[..., Any]] = {}
        with blame_user(root):
            self.module = variants.load(root, call.path, call.home)
        self._saved = store.Saved(call.id)

    def load(self, source: str | None) -> Callable[..., Any]:
        """The launching function in a version of its file, or in the checkout's own."""
        file = Path(self.module.__file__ or "")
        if source is not None and source.encode() != file.read_bytes():
            file = write_kernel_file(self._folder, source)
        if file not in self._functions:
            with blame_user(self.root):
                self._functions[file] = self._kind.function(self.module, file, self.recorded)
        return self._functions[file]

    def unfenced_arguments(self) -> Arguments:
        """On the recorded storages themselves."""
        return self._build(self._saved.tensor)

    def _build(self, tensor: Callable[[store.View], Tensor]) -> Arguments:
        def script() -> object:
            home = self.recorded.home
            return variants.load(self.root, home.script or "", home)

        with blame_user(self.root):
            built: Arguments = self._saved.build(tensor, script)
        return built


class CallReplay(RecordedCall):
    def __init__(self, root: Path, call: Call, kind: Kind, folder: Path) -> None:
        super().__init__(root, call, kind, folder)
        self.case = f"{call.function}({call.arguments})"
        self.arms: dict[str, Callable[..., Any]] = {}
        self.warm: list[Callable[..., Any]] = []  # the functions that have been called
        # A baseline, and samples of its outputs with their dtypes.
        self.expected: tuple[object, dict[str, tuple[str, Tensor]]] = (None, {})
        self._is_recorded_draw = True
        self._knows_special_values = False
        self._no_float64: str | None = None  # the cause, once widening has failed
        original = self.unfenced_arguments()
        named = {t.untyped_storage().data_ptr(): n for n, t in reversed(original.tensors().items())}
        self._fenced: dict[int, Input] = {}
        for view in self._saved.views:
            tensor = self._saved.tensor(view).detach()
            if view.storage not in self._fenced and tensor.device == device.current():
                name = named.get(tensor.untyped_storage().data_ptr(), f"input {view.storage}")
                self._fenced[view.storage] = Input(name, tensor, _role(tensor))
        self.inputs: Sequence[Input] = list(self._fenced.values())
        self.reduction_length = max(
            (n for view in self._saved.views for n in view.layout[1]), default=1
        )
        self._timed = self._build(self._fenced_view)
        self._changing = list(self._timed.tensors().values())

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._timed.args, self._timed.kwargs

    def _fenced_view(self, view: store.View) -> Tensor:
        it = self._fenced.get(view.storage)
        return view.of(it.fenced.storage if it else self._saved.storages[view.storage].clone())

    def draw(self, distribution: Distribution, seed: int) -> None:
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
        return self._timed.call(self.arms[arm])

    def run(self, arm: Arm) -> Outputs:
        allocator, arguments = Allocator(), self._build(self._fenced_view)
        try:
            with blame_user(self.root), PoisonAllocations(allocator):
                outputs = _outputs(arguments, self.arms[arm])
        except UserCodeError:
            if arm == "baseline" and not self._is_recorded_draw and device.is_usable():
                raise OutOfDomain from None
            raise
        if not allocator.release():
            raise ViolationError("bounds", f"the {arm} writes outside a tensor that it allocated")
        return outputs

    @contextlib.contextmanager
    def watching(self) -> Iterator["Watcher"]:
        watcher = Watcher(self.root, self._folder, self.recorded.path)
        with self._kind.watch(watcher):
            yield watcher

    def reference(self, mutated: Sequence[Input]) -> Outputs:
        if self._no_float64:
            raise NoFloat64Form(self._no_float64)
        floats = [it.values for it in self.inputs if it.is_drawn]
        usual = max(floats, key=len).dtype if floats else torch.float64
        causes = []
        for claimed in dict.fromkeys((usual, torch.float64)):
            try:
                return self._reference(mutated, claimed)
            except NO_FLOAT64_FORM as error:
                if not device.is_usable():
                    raise
                causes.append(describe(error))
        self._no_float64 = causes[0]
        raise NoFloat64Form(self._no_float64)

    def _reference(self, mutated: Sequence[Input], claimed: torch.dtype) -> Outputs:
        wide = {
            it: it.values.to(torch.float64 if it.is_drawn else it.values.dtype, copy=True)
            for it in self.inputs
        }

        def widened(view: store.View) -> Tensor:
            if (it := self._fenced.get(view.storage)) is None:
                return self._fenced_view(view)
            if view.dtype != it.values.dtype:
                raise TypeError(f"{it.name} is viewed as two types")
            offset, shape, strides = view.layout
            return wide[it].as_strided(shape, strides, offset).requires_grad_(view.requires_grad)

        arguments = self._build(widened)
        kernels = self._kind.in_float64(self._folder, self.recorded)
        with kernels, oracle.in_float64(), _Claiming(claimed):
            outputs = _outputs(arguments, self.arms["baseline"])
        return outputs | {it.name: it.shaped(wide[it]) for it in mutated}


class _Claiming(TorchFunctionMode):
    """Host code often looks a dtype up in a table that has no float64, so it is told another."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._dtype if result is torch.float64 else result


class Watcher:
    """Notes the launches of a replay, and keeps the memory that they were given."""

    def __init__(self, root: Path, folder: Path, path: str) -> None:
        self._root, self._folder, self._path = root, folder, path
        self.launches: list[Launch] = []
        self.memory: dict[int, Tensor] = {}

    def place(self, file: str) -> str | None:
        return self._path if Path(file).parent == self._folder else frames.place(self._root, file)

    def given(self, arguments: object) -> None:
        for _, tensor in named_tensors("", arguments):
            storage = tensor.untyped_storage()
            self.memory[storage.data_ptr()] = flat(storage, torch.uint8)

    def launch(self, caller: FrameType | Entry, run: Callable[[], tuple[Launch, Any]]) -> Any:
        launch, result = run()
        self.launches += [] if launch in self.launches else [launch]
        return result


def _outputs(arguments: Arguments, function: Callable[..., Any]) -> Outputs:
    """What it returns, and any new tensor that it leaves in an argument, such as `ctx`."""
    given = arguments.tensors()
    result = arguments.call(function)
    left = {name: t for name, t in arguments.tensors().items() if t is not given.get(name)}
    leaves = dict(named_leaves("output", result, (Tensor, int, float))) | left
    return {name: torch.as_tensor(value).detach() for name, value in leaves.items()}


def _role(tensor: Tensor) -> Role:
    """Sorted integers are offsets or lengths, which would be invalid in any other order."""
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
