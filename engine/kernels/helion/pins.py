"""Writes pins into the user's file. Nothing that was there is changed, but an outdated pin."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.kernels.helion.questions import Config

PIN = "_kernelopt_pin"
HELPERS = Path(__file__).parents[2] / "worker" / "kernels" / "helion" / "pin.py"

Binding = cst.FunctionDef | cst.Assign | cst.AnnAssign


@dataclass(frozen=True)
class Pin:
    name: str  # the global that holds the kernel
    arguments: str
    gpu: str | None
    version: str
    config: Config


def has_place(source: str, name: str) -> bool:
    """Whether just one statement makes the kernel. Of two, a pin could meet the unverified one."""
    return len(_bindings(cst.parse_module(source), name)) == 1


def apply(source: str, pins: Sequence[Pin]) -> str:
    module = cst.parse_module(source)
    for pin in pins:
        [binding] = _bindings(module, pin.name)
        changed = module.deep_replace(binding, _pinned(binding, pin, module))
        module = cst.ensure_type(changed, cst.Module)
    return _with_helpers(module).code if pins else source


def _statements(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Those that run on import, also under `if` and `try`."""
    for child in node.children:
        yield child
        if not isinstance(child, cst.FunctionDef | cst.ClassDef | cst.BaseExpression):
            yield from _statements(child)


def _bindings(module: cst.Module, name: str) -> Sequence[Binding]:
    """After `def k`, it is `k = helion.kernel(k)` that makes the kernel."""
    target = m.Name(name)
    assigns = m.Assign([m.AssignTarget(target)], m.Call()) | m.AnnAssign(target, value=m.Call())
    nodes = [node for node in _statements(module) if isinstance(node, Binding)]
    assigned = [node for node in nodes if m.matches(node, assigns)]
    return assigned or [node for node in nodes if m.matches(node, m.FunctionDef(name=target))]


def _pinned(binding: Binding, pin: Pin, module: cst.Module) -> Binding:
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
    """Whether it is a pin for the same calls."""
    if not isinstance(node, cst.Call) or not m.matches(node.func, m.Name(PIN)):
        return False
    texts = {
        a.keyword.value: getattr(a.value, "evaluated_value", None) for a in node.args if a.keyword
    }
    return (texts.get("arguments"), texts.get("gpu")) == (pin.arguments, pin.gpu)


def _call(pin: Pin, module: cst.Module) -> cst.BaseExpression:
    step = module.default_indent
    plain_import = m.SimpleStatementLine([m.Import([m.ImportAlias(m.Name("helion"), None)])])
    first_definitions = (s for s in module.body if m.matches(s, plain_import | m.FunctionDef()))
    has_helion = m.matches(next(first_definitions, module), plain_import)
    lines = [
        f"{PIN}(",
        *(f"{step}{key}={_literal(getattr(pin, key))}," for key in ("arguments", "gpu", "version")),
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


def _with_helpers(module: cst.Module) -> cst.Module:
    """Above the first pin. A file that has them keeps its own, which may have to move up."""
    ours = [s for s in cst.parse_module(HELPERS.read_text()).body if isinstance(s, cst.FunctionDef)]
    is_helper = m.FunctionDef(name=m.OneOf(*(m.Name(each.name.value) for each in ours)))
    body = list(module.body)
    first = next(index for index, each in enumerate(body) if m.findall(each, m.Call(m.Name(PIN))))
    own = [each for each in body if m.matches(each, is_helper)]
    below = [each for each in body[first:] if each in own] if own else ours
    rest = [each for each in body[first:] if each not in own]
    return module.with_changes(body=[*body[:first], *below, *rest])
