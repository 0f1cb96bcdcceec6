"""A model that its user compiles block by block, so that no kernel spans two blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from kernelopt.engine.worker.errors import UserCodeError

Function = Callable[..., Any]


def uncompile_blocks(module: nn.Module, options: Mapping[str, Any]) -> list[nn.Module]:
    """The outermost submodules that were compiled, each uncompiled and in its place."""
    from torch._inductor.compile_fx import get_patched_config_dict

    blocks = []
    for name, block, compiled in list(_compiled_inside(module)):
        if compiled.get_compiler_config() != get_patched_config_dict(dict(options)):
            raise UserCodeError(
                f"{name} is compiled with other settings than the target's: put what you pass to "
                "its compile under `compile:` in .github/kernelopt.yml"
            )
        block._compiled_call_impl = None
        module.set_submodule(name, block)
        blocks.append(block)
    return blocks


def _compiled_inside(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    for name, child in module.named_children():
        if isinstance(inner := child._modules.get("_orig_mod"), nn.Module):
            yield prefix + name, inner, child
        elif child._compiled_call_impl:
            yield prefix + name, child, child._compiled_call_impl
        else:
            yield from _compiled_inside(child, f"{prefix}{name}.")


def compile_blocks(
    compile_one: Callable[[Function], Function], module: nn.Module, blocks: Sequence[nn.Module]
) -> Function:
    """One of several compiled copies that share the module."""
    calls = [(vars(block), compile_one(block._call_impl)) for block in blocks]

    def call(*args: Any, **kwargs: Any) -> Any:
        # They stay in place afterwards, since a checkpointed block runs again in the backward pass.
        for attributes, compiled in calls:
            attributes["_compiled_call_impl"] = compiled
        return module(*args, **kwargs)

    return call
