"""Writes pins into the user's file. A pin is a decorator that fixes a Helion kernel's config."""

import ast
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.backends.handwritten.edits import guards, helpers
from kernelopt.engine.backends.handwritten.edits.fingerprints import UNSTAMPED
from kernelopt.engine.core.helion_protocol import Config
from kernelopt.engine.core.recording import Overlap, RowRange
from kernelopt.engine.core.syntax import PIN

Binding = cst.FunctionDef | cst.Assign | cst.AnnAssign


@dataclass(frozen=True)
class Pin:
    name: str  # the global that holds the kernel
    arguments: str
    gpu: str | None
    version: str  # Helion's
    triton_version: str
    config: Config
    overlap: Overlap = ()
    rows: RowRange | None = None


def can_pin(source: str, name: str) -> bool:
    """Tell whether exactly one statement makes the kernel. Of two, one would be unverified."""
    return len(_bindings(cst.parse_module(source), name)) == 1


def apply(source: str, pins: Sequence[Pin]) -> str:
    """Add pins, or replace outdated ones. They admit nothing until `Stamper.stamp` has run."""
    # Unused helpers go first: they may be another release's, which take other arguments.
    module = cst.parse_module(helpers.install(source).encode())
    for pin in pins:
        [binding] = _bindings(module, pin.name)
        changed = module.deep_replace(binding, _add_pin(binding, pin, module))
        module = cst.ensure_type(changed, cst.Module)
    return helpers.install(module.bytes.decode()) if pins else source


def _statements(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield the statements that run on import, also under `if` and `try`."""
    for child in node.children:
        yield child
        if not isinstance(child, cst.FunctionDef | cst.ClassDef | cst.BaseExpression):
            yield from _statements(child)


def _bindings(module: cst.Module, name: str) -> Sequence[Binding]:
    """Return what makes the kernel. After `def k`, that is `k = helion.kernel(k)`."""
    target = m.Name(name)
    assigns = m.Assign([m.AssignTarget(target)], m.Call()) | m.AnnAssign(target, value=m.Call())
    nodes = [node for node in _statements(module) if isinstance(node, Binding)]
    assigned = [node for node in nodes if m.matches(node, assigns)]
    return assigned or [node for node in nodes if m.matches(node, m.FunctionDef(name=target))]


def _add_pin(binding: Binding, pin: Pin, module: cst.Module) -> Binding:
    call = _call(pin, module)
    if isinstance(binding, cst.FunctionDef):
        decorators = list(binding.decorators)
        for index, old in enumerate(decorators):
            if _is_outdated(old.decorator, pin):
                decorators[index] = old.with_changes(decorator=call)
                return binding.with_changes(decorators=decorators)
        return binding.with_changes(decorators=[cst.Decorator(call), *decorators])
    assert binding.value
    for outdated in m.findall(binding.value, m.Call(m.Name(PIN))):
        if _is_outdated(outdated, pin):
            return binding.with_changes(value=binding.value.deep_replace(outdated, call))
    return binding.with_changes(value=cst.Call(call, [cst.Arg(binding.value)]))


def _is_outdated(node: cst.CSTNode, pin: Pin) -> bool:
    """Tell whether `node` is an earlier pin for the same calls, or for a part of their range."""
    if not isinstance(node, cst.Call) or not m.matches(node.func, m.Name(PIN)):
        return False
    call = ast.parse(cst.Module([]).code_for_node(node), mode="eval").body
    given = {k.arg: guards.read_literal(k.value) for k in getattr(call, "keywords", ())}
    is_alike = all(given.get(key, ()) == getattr(pin, key) for key in ("gpu", "overlap"))
    bounds = (k.value for k in getattr(call, "keywords", ()) if k.arg == "rows")
    match [guards.read_literal(it) for node in bounds for it in getattr(node, "args", ())]:
        case [int(start), int(stop)] if rows := pin.rows:
            is_within = rows.low <= start and stop - 1 <= rows.high
            return is_alike and is_within and given.get("arguments") == rows.facts["arguments"]
    return is_alike and given.get("arguments") == pin.arguments


def _call(pin: Pin, module: cst.Module) -> cst.BaseExpression:
    step = module.default_indent
    plain_import = m.SimpleStatementLine([m.Import([m.ImportAlias(m.Name("helion"), None)])])
    first_definitions = (s for s in module.body if m.matches(s, plain_import | m.FunctionDef()))
    has_helion = m.matches(next(first_definitions, module), plain_import)
    keys = (*["overlap"] * bool(pin.overlap), "gpu", "version", "triton_version")
    lines = [
        f"{PIN}(",
        f"{step}arguments={_literal(pin.rows.facts['arguments'] if pin.rows else pin.arguments)},",
        *([f"{step}rows={pin.rows},"] if pin.rows else []),
        *(f"{step}{key}={_literal(getattr(pin, key))}," for key in keys),
        f'{step}fingerprint="{UNSTAMPED}",',
        f"{step}config={'helion.Config' if has_helion else 'dict'}(",
        *(f"{step * 2}{key}={_literal(value)}," for key, value in sorted(pin.config.items())),
        f"{step}),",
        ")",
    ]
    return cst.parse_expression(module.default_newline.join(lines), module.config_for_parsing)


def _literal(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
