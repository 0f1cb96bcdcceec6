"""Keeps the arguments of recorded calls on disk. Only workers write or read these pickles."""

import hashlib
import importlib
import io
import json
import operator
import os
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernelopt.engine.core import codec
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.worker.system import device, memory, variants

PIECE_BYTES = 1 << 26
MAX_BYTES = 32 << 30  # of all the tensors that one run records
MIN_FREE_BYTES = 1 << 30
MAX_PICKLE_BYTES = 16 << 20
JIT_TYPES = ("JITFunction", "InterpretedFunction")  # by name: it may be too early to import Triton

T = TypeVar("T")


class Unrecordable(Exception):
    """A call cannot be recorded. The message tells the user why."""


def folder() -> Path:
    return Path(os.environ["KERNELOPT_RECORDINGS"])


def note_kind(kind: str) -> None:
    (folder() / f"{kind}.kind").touch()


def has_kind(kind: str) -> bool:
    """Return whether a command of this run was recorded with that package imported."""
    return "KERNELOPT_RECORDINGS" in os.environ and (folder() / f"{kind}.kind").exists()


def preload_helion() -> None:
    """Import Helion early if a command used it. This interpreter may lack it."""
    if has_kind("helion"):
        with ignoring("importing Helion", ImportError):
            importlib.import_module("helion")


class Context:
    """This stands in for the `ctx` of a `torch.autograd.Function`."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def _ignore(self, *anything: object) -> None:
        pass

    mark_dirty = mark_non_differentiable = set_materialize_grads = save_for_forward = _ignore


@dataclass(frozen=True)
class View:
    storage: int
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape, strides
    requires_grad: bool
    is_parameter: bool

    def apply(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = memory.flat(storage, self.dtype).set_(storage, *self.layout)
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


class Snapshot(pickle.Pickler):
    """A snapshot pickles a value's structure apart from its tensors' contents and its floats."""

    def __init__(self, value: object) -> None:
        self._structure = io.BytesIO()
        super().__init__(self._structure)
        self._storages: dict[int, torch.UntypedStorage] = {}  # by address
        self.views: list[View] = []
        self._floats: list[float] = []
        self._seen: dict[int, tuple[Tensor, int]] = {}
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unrecordable(f"its arguments cannot be saved ({error})") from None
        if self._structure.tell() > MAX_PICKLE_BYTES:
            raise Unrecordable("its arguments hold over 16 MiB of data that is in no tensor")

    def digest(self, *owner: str) -> str:
        """Return a hash that is equal for calls that differ only in values."""
        described = repr((owner, self.views)).encode()
        return hashlib.sha256(described + self._structure.getvalue()).hexdigest()[:16]

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    def persistent_id(self, value: Any) -> Any:
        if type(value) is float:
            self._floats.append(value)
            return "float", len(self._floats) - 1
        if type(value).__name__ in JIT_TYPES and "<locals>" not in value.fn.__qualname__:
            return "function", (value.fn.__module__, value.fn.__qualname__)
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, len(self.views))
            self.views.append(self._view(value))
        return "tensor", self._seen[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.autograd.function.FunctionCtx):
            return NotImplemented
        state = {**vars(value), "needs_input_grad": value.needs_input_grad}  # type: ignore[attr-defined]
        return Context, (), {**state, "saved_tensors": value.saved_tensors}  # type: ignore[attr-defined]

    def _view(self, tensor: Tensor) -> View:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise TypeError(f"one is a {type(tensor).__name__} of layout {tensor.layout}")
        storage = tensor.untyped_storage()
        self._storages.setdefault(storage.data_ptr(), storage)
        index = list(self._storages).index(storage.data_ptr())
        layout = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        return View(index, tensor.dtype, layout, tensor.requires_grad, type(tensor) is not Tensor)

    def save(self, name: str) -> None:
        files = [(_write(storage), storage.device.type) for storage in self._storages.values()]
        content = pickle.dumps((self._structure.getvalue(), self.views, self._floats, files))
        _write_atomically(folder() / f"{name}.arguments", content)


class Saved:
    """This is a snapshot that was read back from disk."""

    def __init__(self, name: str) -> None:
        content = (folder() / f"{name}.arguments").read_bytes()
        self._structure, self.views, self._floats, files = pickle.loads(content)
        self.storages = [_read(folder() / file, kind) for file, kind in files]

    def tensor(self, view: View) -> Tensor:
        return view.apply(self.storages[view.storage])

    def build(self, tensor: Callable[[View], Tensor], root: Path, home: ImportContext) -> Any:
        """Rebuild the value, with `tensor` making each of its tensors."""
        leaves = {"tensor": [*map(tensor, self.views)], "float": self._floats}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: tuple[str, Any]) -> Any:
                kind, which = key
                return self.find_class(*which) if kind == "function" else leaves[kind][which]

            def find_class(self, module: str, name: str) -> Any:
                if module == "__main__":
                    return operator.attrgetter(name)(variants.load(root, home.script or "", home))
                return super().find_class(module, name)

        return Unpickler(io.BytesIO(self._structure)).load()


def read_json(kind: type[T], path: Path) -> T:
    return codec.decode(kind, json.loads(path.read_bytes()))


def write_json(path: Path, value: object) -> None:
    _write_atomically(path, json.dumps(codec.encode(value)).encode())


def _write_atomically(path: Path, content: bytes) -> None:
    """Write through a rename, since a command's processes may all record one call at once."""
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def _write(storage: torch.UntypedStorage) -> str:
    """Save a storage under its hash, since a backward pass shares tensors with its forward pass."""
    data = memory.flat(storage, torch.uint8)
    sums = memory.checksum(data if len(data) % 8 else data.view(torch.int64))
    path = folder() / f"{len(data)}-{hashlib.sha256(sums.cpu().numpy().data).hexdigest()[:24]}.data"
    if path.exists():
        return path.name
    if len(data) + sum(file.stat().st_size for file in folder().glob("*.data")) > MAX_BYTES:
        raise Unrecordable(f"the recordings have reached their limit of {MAX_BYTES >> 30} GiB")
    if len(data) + MIN_FREE_BYTES > shutil.disk_usage(folder()).free:
        raise Unrecordable("the temporary folder has no room for its arguments")
    partial, buffer = path.with_suffix(f".{os.getpid()}"), _make_staging_buffer(data)
    with partial.open("wb") as file:
        for piece in torch.split(data, PIECE_BYTES):
            file.write(buffer[: len(piece)].copy_(piece).numpy().data)
    partial.replace(path)
    return path.name


def _read(path: Path, kind: str) -> torch.UntypedStorage:
    place = "cpu" if kind == "cpu" else device.current()
    data = torch.empty(path.stat().st_size, dtype=torch.uint8, device=place)
    buffer = _make_staging_buffer(data)
    with path.open("rb") as file:
        for piece in torch.split(data, PIECE_BYTES):
            file.readinto(buffer[: len(piece)].numpy().data)
            piece.copy_(buffer[: len(piece)])
    return data.untyped_storage()


def _make_staging_buffer(data: Tensor) -> Tensor:
    size = min(len(data), PIECE_BYTES)
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=data.is_cuda)
