"""Describes tensors of four axes to the attention kernels."""

from torch import Tensor


def allocate_output(query: Tensor, *_: object) -> Tensor:
    """Return an attention's output, with its heads side by side for the next matmul."""
    batch, heads, queries, size = query.shape
    return query.new_empty(batch, queries, heads, size).transpose(1, 2)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if its last axis is strided."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def list_strides(*tensors: Tensor) -> list[int]:
    """Return the strides of each tensor's first three axes, with 0 to broadcast one."""
    return [
        step if size > 1 else 0
        for tensor in tensors
        for size, step in zip(tensor.shape[:3], tensor.stride(), strict=False)
    ]
