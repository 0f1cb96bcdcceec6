"""Finds what depends on what in a kernel's body. It errs towards finding a dependence."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from kernelopt.engine.core import syntax

MEMORY = ("load", "store")


class Body:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.nodes = [node for statement in function.body for node in ast.walk(statement)]
        self.parent = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.assigned: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self.nodes:
            for target, value in _bindings(node):
                for name in syntax.find_names(target):
                    self.assigned[name].append(value)
        self._parameters = {argument.arg for argument in function.args.args}

    def calls(self, *names: str) -> list[ast.Call]:
        calls = (node for node in self.nodes if isinstance(node, ast.Call))
        return [call for call in calls if not names or syntax.callee_name(call) in names]

    def reads(self, name: str) -> list[ast.Name]:
        names = (node for node in self.nodes if isinstance(node, ast.Name))
        return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]

    def definition(self, node: ast.expr) -> ast.expr:
        """Return the defining expression, through casts and names that are assigned only once."""
        match node:
            case ast.Name(name) if len(self.assigned[name]) == 1 and name not in self._parameters:
                return self.definition(self.assigned[name][0])
            case ast.Call(func=ast.Attribute(value=inner, attr="to" | "cast"), args=[_]):
                return self.definition(inner)
            case ast.Call(func=ast.Attribute(attr="cast"), args=[inner, _]):
                return self.definition(inner)
        return node

    def uses(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yield each use of the node's value, with the node that stands for it there."""
        match parent := self.parent[node]:
            case ast.Assign(targets=[ast.Name(id=name)]) if len(self.assigned[name]) == 1:
                for read in self.reads(name):
                    yield from self.uses(read)
            case ast.Attribute(attr="to" | "cast"):
                yield from self.uses(self.parent[parent])
            case ast.Call(func=ast.Attribute(attr="cast"), args=[first, _]) if first is node:
                yield from self.uses(parent)
            case ast.Subscript(value=value) if value is node:
                yield from self.uses(parent)
            case _:
                yield parent, node

    def terms(self, node: ast.expr) -> list[ast.expr]:
        """Return the terms of a sum."""
        match found := self.definition(node):
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return [*self.terms(left), *self.terms(right)]
        return [found]

    def bases(self, node: ast.expr) -> set[str]:
        """Return the names that an address may be an offset from, however it was computed."""
        found: set[str] = set()
        pending = [node]
        while pending:
            match pending.pop():
                case ast.Name(id=name) if name not in found:
                    found.add(name)
                    pending += self.assigned[name]
                case ast.BinOp(left=left, op=ast.Add() | ast.Sub(), right=right):
                    pending += [left, right]
                case ast.IfExp(body=left, orelse=right):
                    pending += [left, right]
                case ast.Subscript(value=value) | ast.Call(func=ast.Attribute(value, "to")):
                    pending.append(value)
                case ast.Tuple(elts=values):
                    pending += values
        return found

    def depends_on_data(self, node: ast.AST) -> bool:
        """Tell whether the value comes from a load. No guard sees a tensor's values."""
        return not self.sources(node).isdisjoint(self.calls("load"))

    def sources(self, node: ast.AST) -> set[ast.AST]:
        """Return every node that the value may come from."""
        found: set[ast.AST] = set()
        pending = [node]
        while pending:
            for each in set(ast.walk(pending.pop())) - found:
                found.add(each)
                pending += self.assigned[each.id] if isinstance(each, ast.Name) else []
        return found

    def aranges(self, block: str) -> list[ast.Call]:
        return [call for call in self.calls("arange") if block in syntax.find_names(call)]


def find_argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    keywords = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[position] if position < len(call.args) else next(keywords, None)


def find_mask(access: ast.Call) -> ast.expr | None:
    return find_argument(access, 1 if syntax.callee_name(access) == "load" else 2, "mask")


def spans(arange: ast.Call, block: str) -> bool:
    return [ast.unparse(each) for each in arange.args] == ["0", block]


def _bindings(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Assign(targets=targets, value=value):
            return [(target, value) for target in targets]
        case ast.AugAssign(target=target, value=value) | ast.AnnAssign(target=target, value=value):
            return [(target, value)] if value else []
        case ast.For(target=target, iter=value):
            return [(target, value)]
    return []
