"""Provides buffers that reveal misuse: they are poisoned, fenced by canaries, and checksummed."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from kernelopt.engine.worker.system import device

POISON = 0xFF  # a NaN in every float type, and -1 in every signed integer
CANARY_BYTES = 4096
ALIGNMENT = 256
CHECKSUM_COLUMNS = 4096
FINITE_BYTES = range(0xB0, 0xC8)  # each makes an ordinary negative number in every float type

_canary_bytes: ContextVar[Iterator[int]] = ContextVar("canary_bytes")


class Fenced:
    """A fenced buffer is a storage of exactly the size asked for, with canaries on both sides."""

    def __init__(self, nbytes: int) -> None:
        size = (nbytes + 2 * CANARY_BYTES,)
        self._arena = torch.full(size, POISON, dtype=torch.uint8, device=device.current())
        self.storage = self._arena.untyped_storage()[CANARY_BYTES : CANARY_BYTES + nbytes]
        self._canary = POISON

    def flat(self, dtype: torch.dtype) -> Tensor:
        return flat(self.storage, dtype)

    def reset_canaries(self, byte: int = POISON) -> None:
        self._arena[:CANARY_BYTES] = self._arena[-CANARY_BYTES:] = self._canary = byte

    @property
    def is_intact(self) -> bool:
        canaries = torch.cat([self._arena[:CANARY_BYTES], self._arena[-CANARY_BYTES:]])
        return bool((canaries == self._canary).all())


@contextlib.contextmanager
def finite_canaries(buffers: Sequence[Fenced]) -> Iterator[None]:
    """Give these buffers, and new ones of floats, canaries that are finite and differ.

    A lane without its mask loads from one canary and stores on another. NaN on NaN would not show.
    """
    token = _canary_bytes.set(values := itertools.cycle(FINITE_BYTES))
    try:
        for fenced in buffers:
            fenced.reset_canaries(next(values))
        yield
    finally:
        _canary_bytes.reset(token)
        for fenced in buffers:
            fenced.reset_canaries()


class Allocator:
    """An allocator hands out poisoned, fenced tensors, and keeps them until they are checked."""

    def __init__(self) -> None:
        self._given: list[Fenced] = []

    def __call__(self, numel: int, dtype: torch.dtype, device: object = None) -> Tensor:
        self._given.append(Fenced(numel * dtype.itemsize))
        if dtype.is_floating_point and (values := _canary_bytes.get(None)):
            self._given[-1].reset_canaries(next(values))
        return self._given[-1].flat(dtype)

    def release(self) -> bool:
        """Forget the tensors handed out so far, and return whether their canaries are intact."""
        given, self._given = self._given, []
        return all(fenced.is_intact for fenced in given)


def flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    numel = storage.nbytes() // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (numel,), (1,))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def clone_views(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Copy tensors with their strides, alignment and overlap, but not the rest of their storage.

    A batch may be a small view of a whole data set.
    """
    by_storage, copies = defaultdict(list), {}
    for tensor in tensors:
        by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    for views in by_storage.values():
        starts, ends = zip(*map(_find_span, views), strict=True)
        start = min(starts) // ALIGNMENT * ALIGNMENT
        storage = flat(views[0].untyped_storage(), torch.uint8)[start : max(ends)].clone()
        for view, at in zip(views, starts, strict=True):
            layout = (at - start) // view.itemsize, view.shape, view.stride()
            copies[view] = flat(storage.untyped_storage(), view.dtype)
            copies[view].set_(storage.untyped_storage(), *layout).requires_grad_(view.requires_grad)
            vars(copies[view]).update(vars(view))  # such as the marks of `mark_dynamic`
    return copies


def _find_span(tensor: Tensor) -> tuple[int, int]:
    """Return where a tensor's bytes start and end in its storage."""
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + span_of(tensor)) * tensor.itemsize


def span_of(tensor: Tensor) -> int:
    """Return the length of the stretch of storage from a tensor's first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(memory_order(tensor))


def bits(tensor: Tensor) -> Tensor:
    """Return the elements as integers, so that NaN equals NaN and -0 differs from 0."""
    elements = in_memory_order(tensor.detach()).reshape(-1)
    width = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return elements.contiguous().view(width)


def checksum(tensor: Tensor) -> Tensor:
    """Return row and column sums of the bits, which any edit or swap of elements changes."""
    words = bits(tensor)
    whole = len(words) // CHECKSUM_COLUMNS * CHECKSUM_COLUMNS
    table = words[:whole].view(-1, CHECKSUM_COLUMNS)
    sums = [table.sum(axis, dtype=words.dtype) for axis in (0, 1)]
    return torch.cat([*sums, words[whole:]])
