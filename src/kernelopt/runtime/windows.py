"""A window of launches, and the guard that says which replacement fits it."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from .gpus import capability_of
from .text import digest, operations_of


def callee(node: ast.AST | None) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def names_in(node: ast.AST) -> list[ast.Name]:
    return [name for name in ast.walk(node) if isinstance(name, ast.Name)]


def _entries(node: Any) -> dict[str, ast.expr]:
    return {key.value: value for key, value in zip(node.keys, node.values, strict=True)}


class Kernel:
    """A Triton kernel as Inductor wrote it."""

    def __init__(self, name: str, source: str, bodies: set[str]) -> None:
        self.name, self.bodies = name, bodies
        functions = [
            node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)
        ]
        lines = source.split("\n")
        self.functions = [
            "\n".join(lines[f.lineno - 1 : f.end_lineno]) for f in functions
        ]
        main = next(function for function in functions if function.name == name)
        heuristic: Any = main.decorator_list[0]
        self.kind = callee(heuristic).rpartition(".")[2]
        keywords = {keyword.arg: keyword.value for keyword in heuristic.keywords}
        meta, hints = (
            _entries(keywords["triton_meta"]),
            _entries(keywords["inductor_meta"]),
        )
        device: Any = meta.pop("device")
        card = {
            keyword.arg: ast.literal_eval(keyword.value) for keyword in device.keywords
        }
        self.device = torch.device(card["type"], card["index"])
        self.meta = {key: ast.literal_eval(value) for key, value in meta.items()}
        self.grid_type = ast.literal_eval(hints["grid_type"])
        self.parameters = [arg.arg for arg in main.args.args if arg.annotation is None]
        mutated = ast.literal_eval(hints["mutated_arg_names"])
        self.writes = {
            p for p in self.parameters if p in mutated or not p.startswith("in_ptr")
        }
        stores: list[Any] = [
            node for node in ast.walk(main) if callee(node) == "tl.store"
        ]
        targets = {id(name) for store in stores for name in names_in(store.args[0])}
        self.reads = {name.id for name in names_in(main) if id(name) not in targets}
        self.fingerprint = digest(
            [function.replace(name, "kernel") for function in self.functions],
            [self.kind, self.grid_type, repr(self.meta), sorted(mutated)],
            [card["type"], card["cc"]],
        )
        self.operations = operations_of(name)

    def takes_pointer(self, parameter: str) -> bool:
        return bool(self.meta["signature"][parameter].startswith("*"))


class Library:
    """A cuBLAS, cuDNN or attention call, as a kernel that writes its last argument."""

    def __init__(
        self,
        call: dict[str, Any],
        layouts: list[str],
        device: torch.device,
        allocation: str = "",
    ) -> None:
        self.call, self.layouts, self.device = call, layouts, device
        # This statement makes the result, where the call itself would.
        self.allocation = allocation
        self.operations = call["function"]
        self.parameters = [
            *(f"operand {at}" for at in range(1, len(layouts))),
            "the result",
        ]
        self.reads, self.writes = set(self.parameters[:-1]), {self.parameters[-1]}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.call, self.layouts, capability_of(self.device))


@dataclass(eq=False)
class Value:
    """A value is what a buffer holds, from its allocation until it is recycled."""

    owned: bool  # no code outside the wrapper can see it
    uses: list[int] = field(default_factory=list)  # lines that touch its contents
    escapes: list[int] = field(default_factory=list)  # lines that may keep a view of it
    previous: "Value | None" = None  # whose memory it took over
    takeover: ast.Assign | None = None
    in_place: bool = False  # it took over the contents too

    def resolved(self) -> "Value":
        return self.previous.resolved() if self.in_place and self.previous else self

    def may_succeed(self, others: Sequence["Value"]) -> bool:
        """Tell whether its memory was theirs, or has views that cannot be followed."""
        earlier = self.previous
        while (
            earlier and earlier.owned and not earlier.escapes and earlier not in others
        ):
            earlier = earlier.previous
        return earlier is not None

    def use(self, line: int, *, reads: bool) -> None:
        if reads and self.previous and not self.uses:
            self.in_place = True
        if self.in_place and self.previous:
            self.previous.use(line, reads=reads)
        self.uses.append(line)


@dataclass(eq=False)
class Launch:
    kernel: Kernel | Library
    call: ast.Call
    statement: ast.stmt
    args: list[ast.expr]
    pointers: dict[int, tuple[Value, int]]  # argument position: value and offset


class Window:
    """Consecutive launches, and the contract that a replacement for them must keep."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.first, self.last = launches[0].call.lineno, launches[-1].call.lineno
        self.values: list[Value] = []
        self.written: set[int] = set()
        # These say where each is first passed: (launch, argument position). Pointers
        # go by value and offset. No two sizes are taken to be equal, not even under one
        # name, since Inductor reassigns names between launches.
        self.pointers: dict[tuple[int, int], tuple[int, int]] = {}
        self.sizes: list[tuple[int, int]] = []
        self.arguments = [
            [self._name(step, position) for position in range(len(launch.args))]
            for step, launch in enumerate(launches)
        ]
        self.family = digest([launch.kernel.operations for launch in launches])
        self.libraries = [
            at for at, it in enumerate(launches) if isinstance(it.kernel, Library)
        ]

    def _name(self, step: int, position: int) -> str:
        launch = self.launches[step]
        if position not in launch.pointers:
            text = ast.unparse(launch.args[position])
            if text.isdigit():
                return text
            self.sizes.append((step, position))
            return f"n{len(self.sizes) - 1}"
        value, offset = launch.pointers[position]
        if (value := value.resolved()) not in self.values:
            self.values.append(value)
        pointer = (self.values.index(value), offset)
        if launch.kernel.parameters[position] in launch.kernel.writes:
            self.written.add(pointer[0])
        self.pointers.setdefault(pointer, (step, position))
        return f"p{list(self.pointers).index(pointer)}"

    def is_input(self, index: int) -> bool:
        value = self.values[index]
        return not value.owned or min(value.uses) < self.first

    def is_output(self, index: int) -> bool:
        value = self.values[index]
        needed = not value.owned or bool(value.escapes) or max(value.uses) > self.last
        return index in self.written and needed

    @property
    def has_batch(self) -> bool:
        """Tell whether the first dimension of a library call's result is dynamic.

        That is then one more size, after those that the kernels take.
        """
        calls = (it.kernel for it in self.launches if isinstance(it.kernel, Library))
        return any(re.match(r"\((?!\d+,)", call.layouts[-1]) for call in calls)

    @cached_property
    def guard(self) -> str:
        """Equal guards mean the same code on the same pattern of memory."""
        return digest(
            [launch.kernel.fingerprint for launch in self.launches],
            [self.arguments, list(self.pointers)],
            [(self.is_input(i), self.is_output(i)) for i in range(len(self.values))],
        )

    @property
    def bodies(self) -> tuple[str, ...]:
        kernels = [it.kernel for it in self.launches if isinstance(it.kernel, Kernel)]
        return tuple(sorted({body for kernel in kernels for body in kernel.bodies}))

    @property
    def suspects(self) -> dict[int, int]:
        """Buffers that could share memory with a written one, unseen by the guard.

        Each comes with one of its pointers.
        """
        exposed = [
            not v.owned or any(at < self.last for at in v.escapes) for v in self.values
        ]
        if not any(exposed[index] for index in self.written):
            return {}
        return {
            index: pointer
            for pointer, (index, _) in enumerate(self.pointers)
            if exposed[index] or self.values[index].may_succeed(())
        }
