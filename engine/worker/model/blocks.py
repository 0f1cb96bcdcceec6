"""Handles a model that its user compiles block by block, so that no kernel spans two blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from kernelopt.engine.worker import compat, errors

Function = Callable[..., Any]


def uncompile_blocks(module: nn.Module, options: Mapping[str, Any]) -> list[nn.Module]:
    """Undo the compile of the outermost compiled submodules, and return them."""
    blocks = []
    for name, block, compiled in list(_find_compiled(module)):
        if compiled.get_compiler_config() != compat.expand_options(dict(options)):
            raise errors.UserCodeError(
                f"{name} is compiled with other settings than the target's: put what you pass to "
                "its compile under `compile:` in .github/kernelopt.yml"
            )
        setattr(block, compat.COMPILED_CALL, None)
        module.set_submodule(name, block)
        blocks.append(block)
    return blocks


def _find_compiled(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    for name, child in module.named_children():
        inner = compat.get_own_modules(child).get(compat.ORIGINAL_MODULE)
        if isinstance(inner, nn.Module):
            yield prefix + name, inner, child
        elif call := getattr(child, compat.COMPILED_CALL):
            yield prefix + name, child, call
        else:
            yield from _find_compiled(child, f"{prefix}{name}.")


def compile_blocks(
    compile_one: Callable[[Function], Function], module: nn.Module, blocks: Sequence[nn.Module]
) -> Function:
    """Return one of several compiled copies that share the module."""
    calls = [(vars(block), compile_one(compat.get_uncompiled_call(block))) for block in blocks]

    def call(*args: Any, **kwargs: Any) -> Any:
        # They stay in place afterwards, since a checkpointed block runs again in the backward pass.
        for attributes, compiled in calls:
            attributes[compat.COMPILED_CALL] = compiled
        return module(*args, **kwargs)

    return call
