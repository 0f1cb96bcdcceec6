"""Proves what an attention mask hides, at every size, from the code that builds it.

The mask is evaluated at two symbolic places: one on or below the diagonal, and one
above it. Integers are linear in the indices, so each comparison is decided by bounds.
Any other operation ends the proof, as does any value that comes from an input.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ..conditions import NoMatch, require
from ..nodes import get_argument, is_tensor, value_of
from ..shapes import find_swapped_axes, shape_of, to_expression
from ..writes import Writes, is_in_place, operation_of

# Added to this in fp32, a score is lost in the rounding. So a row of them is uniform.
ABSORBING = -(2.0**29)

ARITHMETIC = ("add", "mul", "neg", "sub")
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
LOGIC: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("and", "bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("or", "bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("invert", "bitwise_not", "logical_not"), operator.not_),
}
COPIES = (
    *("bfloat16", "bool", "broadcast_to", "clone", "contiguous", "detach", "expand"),
    *("expand_as", "float", "half", "int", "long", "to", "type", "type_as"),
)
RESHAPES = ("reshape", "squeeze", "unsqueeze", "view")
FILLED = {"ones": 1, "zeros": 0}

Index = tuple[Any, ...]
Pattern = Literal["causal", "unmasked"]


@dataclass(frozen=True)
class Mask:
    """A mask is added to the scores, or says which of them to keep or to hide."""

    tensor: Node
    reader: Node
    kind: Literal["add", "keep", "hide"]
    fill: float = -math.inf  # what a hidden score becomes
    is_windowed: bool = False  # its windows recur along the batch, once for each image

    def arrange(self, tensor: Any, rank: int = 4) -> Any:
        """Return the tensor with the scores' axes. Windows take the batch's place."""
        missing = rank - len(shape_of(self.tensor))
        if missing < 0:
            return tensor.squeeze(0)
        return tensor[(None,) * missing] if missing else tensor


def is_hiding(value: float, dtype: torch.dtype) -> bool:
    """Tell whether a score of this value and type has no weight beside another."""
    return value <= max(ABSORBING, torch.finfo(dtype).min)


def prove_pattern(
    writes: Writes, masks: Sequence[Mask], shape: Index, dtype: torch.dtype
) -> Pattern | None:
    """Return what the masks do to scores of that shape, if it can be proven."""
    if any(mask.is_windowed for mask in masks):
        return None
    prover = _Prover(writes)
    *leading, query = map(prover.make_index, shape[:-1])
    key, ahead = prover.make_index(shape[-1]), prover.make_index(shape[-1] - 1)
    behind = prover.make_index(shape[-2])
    try:
        below = prover.apply(masks, (*leading, key + behind, key))
        above = prover.apply(masks, (*leading, query, query + 1 + ahead))
    except NoMatch:
        return None
    if below == 0 and above == 0:
        return "unmasked"
    return "causal" if below == 0 and is_hiding(above, dtype) else None


class _Prover:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._highest: dict[Any, float] = {}  # of each index
        self._evaluate = functools.cache(self._compute)

    def make_index(self, size: Any) -> Any:
        index = sympy.Dummy(integer=True)
        self._highest[index] = max(0, size - 1) if isinstance(size, int) else math.inf
        return index

    def apply(self, masks: Sequence[Mask], index: Index) -> float:
        """Return what becomes of a score of 0."""
        score = 0.0
        for mask in masks:
            value = self._read(mask.tensor, index, mask.reader)
            require(isinstance(value, (int, float)), "it varies")
            if mask.kind == "add":
                score += value
            elif bool(value) == (mask.kind == "hide"):
                score = mask.fill
        return score

    def _read(self, argument: Any, index: Index, reader: Node) -> Any:
        """Return an operand's element, with broadcasting."""
        if not is_tensor(argument):
            number = to_expression(value_of(argument))
            require(isinstance(number, (int, float, sympy.Expr)), "it is no constant")
            return number
        shape = shape_of(argument)
        require(len(shape) <= len(index), "it has more axes than the scores")
        pairs = zip(shape, index[len(index) - len(shape) :], strict=True)
        place = tuple(0 if size == 1 else at for size, at in pairs)
        value = self._evaluate(self._writes.resolve(argument, reader), place)
        return self._convert(value, value_of(argument).dtype)

    def _convert(self, value: Any, dtype: torch.dtype) -> Any:
        if dtype == torch.bool:
            return self._compare("ne", value, 0)
        if isinstance(value, sympy.Expr) and not value.is_number:
            require(dtype in (torch.int32, torch.int64), "an index is rounded")
            require(not value.atoms(sympy.Float), "an index is rounded")
            return value
        with unset_fake_temporarily():
            exact = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            return exact.to(dtype).item()

    def _compute(self, node: Node, index: Index) -> Any:
        name = operation_of(node)

        def read(position: int, keyword: str = "", default: Any = None) -> Any:
            operand = get_argument(node, position, keyword, default)
            return self._read(operand, index, node)

        if name in (*ARITHMETIC, *COMPARISONS, *LOGIC):
            require(not node.kwargs, "it has options")
            operands = [read(at) for at in range(len(node.args))]
            if name in COMPARISONS:
                self._require_exact(node, operands)
            return self._combine(name, operands)
        if name == "masked_fill":
            return read(2, "value") if read(1, "mask") else read(0)
        if name in ("tril", "triu"):
            offset, test = index[-1] - index[-2], "le" if name == "tril" else "ge"
            is_kept = self._compare(test, offset, read(1, "diagonal", 0))
            return read(0, "input") if is_kept else 0
        require(not is_in_place(node) and "out" not in node.kwargs, "it is overwritten")
        if name in COPIES:
            return read(0)
        if name == "where":
            condition, chosen = (1, 0) if node.op == "call_method" else (0, 1)
            return read(chosen) if read(condition) else read(2, "other")
        if (filled := name.removeprefix("new_").removesuffix("_like")) in FILLED:
            return FILLED[filled]
        if filled == "full":
            return read(2 if name == "new_full" else 1, "fill_value")
        if name in ("tensor", "scalar_tensor"):
            return read(0)
        if name == "arange":
            require(not node.kwargs.keys() & {"start", "end", "step"}, "it has options")
            start = read(0) if len(node.args) > 1 else 0
            return start + index[0] * read(2, default=1)
        if name in ("cumsum", "diff"):
            return self._scan(node, index)
        return self._read(node.args and node.args[0], self._locate(node, index), node)

    def _require_exact(self, node: Node, operands: Sequence[Any]) -> None:
        """Torch compares in a tensor's type, to which it may round the other side."""
        dtypes = {value_of(it).dtype for it in node.args if is_tensor(it)}
        for dtype in dtypes - {torch.bool}:
            is_exact = all(self._convert(it, dtype) == it for it in operands)
            require(is_exact, "it compares a rounded number")

    def _combine(self, name: str, operands: Sequence[Any]) -> Any:
        if name in COMPARISONS:
            return self._compare(name, *operands)
        if name in LOGIC:
            require(all(type(each) is bool for each in operands), "it works on bits")
            return LOGIC[name](*operands)
        numbers = (int(each) if type(each) is bool else each for each in operands)
        return getattr(operator, name)(*numbers)

    def _compare(self, name: str, left: Any, right: Any) -> bool:
        test = getattr(operator, name)
        if not isinstance(left, sympy.Expr) and not isinstance(right, sympy.Expr):
            return bool(test(left, right))
        require(bool not in (type(left), type(right)), "an index meets a truth value")
        low, high = self._bound(left - right)
        outcomes = {test(low, 0), test(high, 0), test(min(max(low, 0), high), 0)}
        require(len(outcomes) == 1, "a comparison may go either way")
        return bool(outcomes.pop())

    def _bound(self, value: Any) -> tuple[float, float]:
        low = high = 0.0
        for term, factor in sympy.expand(value).as_coefficients_dict().items():
            require(term == 1 or term.is_Symbol, "it is not linear")
            require(
                term == 1 or term in self._highest or term.is_positive, "it is free"
            )
            span = (1, 1) if term == 1 else (0, self._highest.get(term, math.inf))
            ends = [float(factor) * end for end in span]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _scan(self, node: Node, index: Index) -> Any:
        """Evaluate the two operations that find packed sequences among positions."""
        source, is_sum = get_argument(node, 0, "input"), operation_of(node) == "cumsum"
        axis = get_argument(node, 1 if is_sum else 2, "dim", -1) % len(index)

        def read(tensor: Any, at: Any) -> Any:
            return self._read(tensor, (*index[:axis], at, *index[axis + 1 :]), node)

        anywhere = self.make_index(shape_of(source)[axis])
        if is_sum:
            require(read(source, anywhere) == 0, "it sums something")
            return 0
        before = node.kwargs.get("prepend")
        is_plain = len(node.args) == 1 and node.kwargs.keys() <= {"prepend", "dim"}
        require(is_plain and shape_of(before)[axis] == 1, "it has options")
        require(value_of(node).dtype != torch.bool, "it works on bits")
        step = read(source, anywhere + 1) - read(source, anywhere)
        require(step == read(source, 0) - read(before, 0), "the steps differ")
        return step

    def _locate(self, node: Node, index: Index) -> Index:
        """Return where an element of a view lies in the view's base."""
        if axes := find_swapped_axes(node):
            swap = dict(zip(sorted(axes), sorted(axes, reverse=True), strict=True))
            return tuple(index[swap.get(axis, axis)] for axis in range(len(index)))
        name = operation_of(node)
        require(name in (*RESHAPES, "getitem") and node.args, f"{node} is not known")
        base, shape = shape_of(node.args[0]), shape_of(node)
        if name == "getitem":
            return self._subscript(node, index, len(base))
        sizes = [[size for size in each if size != 1] for each in (base, shape)]
        is_same = value_of(node).dtype == value_of(node.args[0]).dtype
        require(sizes[0] == sizes[1] and is_same, "it regroups the elements")
        places = iter(at for size, at in zip(shape, index, strict=True) if size != 1)
        return tuple(0 if size == 1 else next(places) for size in base)

    def _subscript(self, node: Node, index: Index, rank: int) -> Index:
        items: Any = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if any(map(is_tensor, items)):
            kinds = {value_of(it).dtype if is_tensor(it) else None for it in items}
            require(kinds == {torch.int64} and len(items) == rank, "it selects a part")
            place = [self._read(item, index, node) for item in items]
            require(all(self._compare("ge", at, 0) for at in place), "it wraps around")
            return tuple(place)
        items = [*items] if ... in items else [*items, ...]
        spare = rank + 1 - sum(item is not None for item in items)
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * spare
        places, place = iter(index), []
        for item in items:
            if item is None:
                next(places)
                continue
            is_slice = isinstance(item, slice)
            start = self._read(item.start or 0 if is_slice else item, (), node)
            require(type(start) is not bool, "it selects a part")
            require(self._compare("ge", start, 0), "it counts from the end")
            require(not is_slice or item.step in (None, 1), "it skips elements")
            place.append(start + next(places) if is_slice else start)
        return tuple(place)
