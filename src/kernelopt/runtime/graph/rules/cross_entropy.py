"""Computes cross-entropy in one read of the logits, and its gradient in one more.

Inductor's own kernels spend more time on arithmetic than on memory.
"""

import functools
import inspect
import math
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .. import operators
from ..conditions import require
from ..kernels.cross_entropy import differentiate_block, reduce_row
from ..match import Form, Match
from ..nodes import get_argument, name_of, value_of
from ..shapes import shape_of
from ..writes import Writes, require_reverse_mode

CHANGE = (
    "This cross-entropy is over many classes: compute it in one pass over the logits "
    "as the matmul wrote them, and its gradient in one more."
)
MIN_CLASSES = 2048  # a shorter row would leave most of a program idle
REDUCING = {"LANES": 256, "num_warps": 4}
DIFFERENTIATING = {"BLOCK": 2048, "num_warps": 4}
LOG2_E = math.log2(math.e)  # exp2 is one instruction, and exp about ten
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CASTS = ("contiguous", "float", "to", "type")
RESHAPES = ("flatten", "reshape", "view")
# Other logits, such as capped ones, are never stored: Inductor fuses them in.
STORED = ("addmm", "einsum", "linear", "matmul", "mm")
DEFAULTS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


def match(writes: Writes, node: Node) -> Match | None:
    """Match the cross-entropy of a matmul's rows with class labels."""
    if node.target is not functional.cross_entropy:
        return None
    call = inspect.signature(functional.cross_entropy).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    given = call.arguments
    require(all(given[it] == DEFAULTS[it] for it in DEFAULTS), "it has other options")
    labels, ignored, reduction = (
        given[name] for name in ("target", "ignore_index", "reduction")
    )
    require(isinstance(ignored, int), "its ignore_index may change")
    require(len(shape_of(given["input"])) == 2, "its classes are not the last axis")
    require(len(shape_of(labels)) == 1, "its targets are probabilities")
    require(value_of(labels).dtype == torch.int64, "its labels are not int64")
    logits, between, index = _trace_logits(given["input"])
    classes = shape_of(logits)[-1]
    require(isinstance(classes, int) and classes >= MIN_CLASSES, "it has few classes")
    require(operators.can_launch(logits), "Triton does not run on its device")
    require_reverse_mode(writes, node)
    is_lasting = not writes.find_between(logits, node, writes.nodes[-1])
    require(is_lasting, "its logits change before the backward pass")
    is_input = logits.op == "placeholder"
    options = (index, classes, is_input, ignored, reduction, value_of(node).dtype)
    nodes = [*between, node]
    readers = (user for it in (logits, *between) for user in it.users)
    is_private = all(it in nodes or name_of(it) == "size" for it in readers)
    return Match(
        *(node, nodes, [logits, labels]),
        [Form("one-pass", CHANGE, functools.partial(_compute, *options))],
        parameters=[repr(index), is_input, ignored, reduction],
        may_be_padded=[logits] * is_private,
        changes_library_calls=False,
    )


def _trace_logits(node: Any) -> tuple[Node, list[Node], Any]:
    """Walk back to the stored logits. Return them, the nodes after, and their slice."""
    between: list[Node] = []
    index: Any = ...
    while node.op != "placeholder" and name_of(node) not in STORED:
        name, source = name_of(node), get_argument(node, 0, "input")
        is_reshape = name in RESHAPES and index is ...
        is_slice = name == "getitem" and index is ... and _is_slicing(node.args[1])
        require(name in CASTS or is_reshape or is_slice, "its logits are not stored")
        require(shape_of(source)[-1:] == shape_of(node)[-1:], "its classes change")
        before, after = value_of(source), value_of(node)
        is_exact = after.dtype in (before.dtype, torch.float32)
        is_cast = name in CASTS or after.dtype == before.dtype
        require(is_exact and is_cast, "its logits are rounded")
        require(before.device == after.device, "its logits are moved")
        index = node.args[1] if is_slice else index
        between.insert(0, node)
        node = source
    require(value_of(node).dtype in DTYPES, "its logits have another type")
    return node, between, index


def _is_slicing(index: Any) -> bool:
    """Tell whether it is like `[:, :-1]`, and would not count back from any padding."""
    for part in index if isinstance(index, tuple) else [index]:
        if isinstance(part, slice):
            ends = (part.start or 0, part.stop or 0)
            if part.step or not all(isinstance(it, int) for it in ends) or ends[0] < 0:
                return False
        elif part is not ...:
            return False
    return True


def _compute(
    index: Any,
    classes: int,
    is_input: bool,
    ignored: int,
    reduction: str,
    dtype: torch.dtype,
    logits: Tensor,
    labels: Tensor,
) -> Tensor:
    counts = labels != ignored
    losses: Tensor = row_losses(
        logits[index], labels.where(counts, 0), classes, is_input
    )
    losses = losses.where(counts, 0)
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
    return losses.to(dtype)


@operators.traced_operator
def row_losses(logits: Tensor, labels: Tensor, classes: int, is_input: bool) -> Tensor:
    """Return each row's loss, in one vector. Columns past the classes are padding."""
    return operators.apply(_RowLosses, logits, labels, classes, is_input)


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, classes: int, is_input: bool
    ) -> Any:
        maxima, log_totals = reduce_logits(logits, classes)
        labels = labels.reshape_as(maxima)
        ctx.save_for_backward(logits, labels, maxima, log_totals)
        ctx.classes, ctx.is_input = classes, is_input
        picked = logits[..., :classes].gather(-1, labels)  # this checks their range
        return (log_totals - (picked.float() - maxima)).flatten()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        logits, labels, maxima, log_totals = saved = ctx.saved_tensors
        upstream = upstream.reshape_as(maxima)
        if ctx.is_input:
            return differentiate_logits(*saved, upstream), None, None, None
        # Inductor writes this over the graph's own logits, if nothing else needs them.
        columns = torch.arange(logits.shape[-1], device=logits.device).int()
        softmax = ((logits.float() - maxima - log_totals) * LOG2_E).exp2()
        gradient = (softmax - (columns == labels.int()).float()) * upstream
        if logits.shape[-1] > ctx.classes:  # neither is ever dynamic
            gradient = gradient.where(columns < ctx.classes, 0)
        return gradient.to(logits.dtype), None, None, None


def _allocate_rows(logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    maxima = logits.new_empty((*logits.shape[:-1], 1), dtype=torch.float32)
    return maxima, maxima.new_empty(maxima.shape)


def _allocate_gradient(logits: Tensor, *rows: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def _as_batch(logits: Tensor) -> Tensor:
    """Return them with three axes, of which the last is contiguous."""
    batch = logits.reshape(-1, *torch.atleast_2d(logits).shape[-2:])
    return batch if batch.stride(2) == 1 else batch.contiguous()


# Where Inductor pads the matmul, exact strides would cost a copy of the logits.
@operators.operator(_allocate_rows, layout=torch.Tag.flexible_layout)
def reduce_logits(logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return each row's largest logit, and the log of its softmax's divisor."""
    maxima, log_totals = _allocate_rows(logits, classes)
    if maxima.numel():
        batch = _as_batch(logits)
        sizes = (batch.shape[1], classes, *batch.stride()[:2])
        reduce_row[(maxima.numel(),)](batch, maxima, log_totals, *sizes, **REDUCING)
    return maxima, log_totals


@operators.operator(_allocate_gradient, layout=torch.Tag.flexible_layout)
def differentiate_logits(
    logits: Tensor, labels: Tensor, maxima: Tensor, log_totals: Tensor, upstream: Tensor
) -> Tensor:
    """Return the gradient of logits that have no padding."""
    gradient = _allocate_gradient(logits)
    if gradient.numel():
        batch = _as_batch(logits)
        rows = (it.contiguous() for it in (labels, maxima, log_totals, upstream))
        blocks = triton.cdiv(batch.shape[2], DIFFERENTIATING["BLOCK"])
        differentiate_block[(labels.numel() * blocks,)](
            *(batch, *rows, gradient, *batch.shape[1:], *batch.stride()[:2]),
            **DIFFERENTIATING,
        )
    return gradient
