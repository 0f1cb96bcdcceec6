"""Lets a form launch Triton kernels, from an operator that Inductor does not look into.

The function of such an operator runs at every call, on real tensors. So it may branch
on sizes and strides without a guard, and no cache of torch's ever holds its kernels.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from torch.fx import Node

from .nodes import value_of

Function = Callable[..., Any]


def _hash_sources() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()[:12]


# Copies of the runtime share their operators only if they are the same code. An edit
# also renames them in the graph, on which torch keys the layouts and backward graphs.
NAMESPACE = f"kernelopt_{_hash_sources()}"


def _find_namespace(function: Function) -> str:
    """A module that `stand_ins.py` has copied names a namespace of its own."""
    return str(function.__globals__.get("OPERATOR_NAMESPACE", NAMESPACE))


def can_launch(tensor: Node) -> bool:
    """Tell whether Triton runs on the tensor's device. On a CPU, it must interpret."""
    return bool(value_of(tensor).is_cuda or triton.knobs.runtime.interpret)


def operator(
    fake: Function,
    backward: Function | None = None,
    setup_context: Function | None = None,
    *,
    layout: torch.Tag = torch.Tag.needs_exact_strides,
) -> Callable[[Function], Function]:
    """Make an operator of an annotated function that changes none of its arguments.

    `fake` takes the same arguments, and only allocates the outputs. The other two are
    as in `torch.library.register_autograd`.
    """

    def define(function: Function) -> Function:
        name, library = function.__name__, torch.library
        namespace = _find_namespace(function)
        if not hasattr(getattr(torch.ops, namespace), name):
            # These cost less at each call than `custom_op`, which wraps it in Python.
            path = f"{namespace}::{name}"
            schema = library.infer_schema(function, mutates_args=())
            library.define(path, schema, tags=[layout])
            library.impl(path, "default", functools.partial(_dispatch, function))
            library.register_fake(path, fake)
            if backward:
                library.register_autograd(path, backward, setup_context=setup_context)
        overload: Function = getattr(getattr(torch.ops, namespace), name).default
        return overload

    return define


def traced_operator(function: Function) -> Function:
    """Make an operator that Inductor does look into, to apply an `autograd.Function`.

    A form can so change its backward pass alone. No size in there may decide a branch.
    """
    name, library = function.__name__, torch.library
    namespace = _find_namespace(function)
    if not hasattr(getattr(torch.ops, namespace), name):
        path = f"{namespace}::{name}"
        library.define(path, library.infer_schema(function, mutates_args=()))
        library.impl(path, "CompositeImplicitAutograd", function)
    overload: Function = getattr(getattr(torch.ops, namespace), name).default
    return overload


def apply(function: Any, *args: Any) -> torch.Tensor:
    """Apply an `autograd.Function`, for which torch declares no types."""
    output: torch.Tensor = function.apply(*args)
    return output


def _dispatch(function: Function, *args: Any, **kwargs: Any) -> Any:
    return run(function, *args, **kwargs)


def run(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call an operator's function. The gates wrap this, to watch what it allocates."""
    return function(*args, **kwargs)
