"""Sorts a top-k's indices in the narrowest type, as when tokens are grouped by expert.

A radix sort makes one pass for each byte of its keys.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..conditions import require
from ..match import Form, Match
from ..nodes import get_argument, name_of, value_of
from ..shapes import read_number, shape_of
from ..writes import Writes

CHANGE = "These indices are below {}, yet are sorted as int64: sort them as {}."
KEY_TYPES = (torch.uint8, torch.int16)
MIN_KEYS = 4097  # torch sorts fewer in one launch
RESHAPES = ("contiguous", "flatten", "reshape", "view")


def match(writes: Writes, node: Node) -> Match | None:
    """Match the first result of a sort of what a top-k chose."""
    sort = node if name_of(node) == "argsort" else _read_field(node)[0]
    if name_of(sort) not in ("argsort", "sort"):
        return None
    outputs = (
        [node] if sort is node else sorted(sort.users, key=writes.order.__getitem__)
    )
    keys = source = get_argument(sort, 0, "input")
    while name_of(source) in RESHAPES and shape_of(source):
        require(not writes.find_between(source, source, sort), "its keys are changed")
        source = get_argument(source, 0, "input")
    topk, field = _read_field(source)
    if node is not outputs[0] or name_of(topk) != "topk" or field != 1:
        return None
    require(not writes.find_between(source, topk, sort), "its keys are changed")
    fields = [1 if it is sort else _read_field(it)[1] for it in outputs]
    require(len(set(fields) - {None}) == len(fields), "its results are used otherwise")
    is_plain = len(sort.args) == 1 and {*sort.kwargs} <= {"dim", "stable"}
    require(is_plain and len(shape_of(keys)) == 1, "it has other options")
    require(read_number(value_of(keys).numel()) >= MIN_KEYS, "it is short")
    require(value_of(keys).dtype == torch.int64, "its keys are reinterpreted")
    axis = get_argument(topk, 2, "dim", -1)
    require(isinstance(axis, int), "the top-k's axis may change")
    limit = shape_of(get_argument(topk, 0, "input"))[axis]
    require(isinstance(limit, int), "the range of its keys may change")
    fitting = [it for it in KEY_TYPES if limit - 1 <= torch.iinfo(it).max]
    require(fitting, "its keys are large")
    compute = functools.partial(_compute, fitting[0], fields)
    return Match(
        *(node, [*dict.fromkeys([sort, *outputs])], [keys]),
        [Form("narrow", CHANGE.format(limit, fitting[0]), compute)],
        parameters=[str(fitting[0]), fields],
        later_outputs=outputs[1:],
    )


def _read_field(node: Any) -> tuple[Any, int | None]:
    """Return the call of which a node takes the values (0) or the indices (1)."""
    if isinstance(node, Node) and (
        name_of(node) == "getitem" or node.target is getattr
    ):
        call, field = node.args[:2]
        for at, name in enumerate(("values", "indices")):
            if field in (at, name):
                return call, at
    return None, None


def _compute(dtype: torch.dtype, fields: list[Any], keys: Tensor) -> Any:
    result = keys.to(dtype).sort(stable=True)
    outputs = [result[field].long() for field in fields]
    return outputs if len(outputs) > 1 else outputs[0]
