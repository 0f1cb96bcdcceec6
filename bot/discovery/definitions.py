"""One file, as the things that it defines and the names that each of them uses."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kernelopt.bot.discovery import source

# A use such as `a.b.c`. Its first part is a key of the file's definitions, such as `Class.method`.
Dotted = tuple[str, ...]

SCRIPT = "<script>"  # the statements that define nothing
STAR = "*"  # the file's `from … import *`


@dataclass(frozen=True)
class Import:
    level: int
    module: Dotted
    member: Dotted = ()


@dataclass
class Definition:
    """All that binds one name, under whichever `if`. Nested definitions stand on their own."""

    form: Literal["value", "function", "class"] = "value"
    imports: list[Import] = field(default_factory=list)
    decorators: set[Dotted] = field(default_factory=set)
    uses: set[Dotted] = field(default_factory=set)  # without the decorators themselves
    called: set[Dotted] = field(default_factory=set)
    indexed: set[Dotted] = field(default_factory=set)
    applications: set[tuple[Dotted, Dotted]] = field(default_factory=set)  # f and x of f(…)(x)
    has_launch: bool = False  # anything of the form a[b](c)
    returns_value: bool = False


def read(text: str) -> dict[str, Definition]:
    return dict(_Reader(text).definitions)


def changed(old: str, new: str) -> set[str]:
    """The definitions that were added, removed or edited."""
    before, after = _Reader(old).code, _Reader(new).code
    return {
        key
        for key in before.keys() | after.keys()
        if source.meaning(before[key]) != source.meaning(after[key])
    }


@dataclass(frozen=True)
class _Scope:
    """What the names of a class or function stand for. The others are the module's."""

    key: str = ""
    names: dict[str, str] = field(default_factory=dict)
    outer: "_Scope | None" = None
    is_class: bool = False

    def key_of(self, name: str) -> str:
        return f"{self.key}.{name}" if self.key else name

    def find(self, name: str) -> str:
        return self.names.get(name) or (self.outer.find(name) if self.outer else name)


class _Reader:
    def __init__(self, text: str) -> None:
        self.definitions: dict[str, Definition] = defaultdict(Definition)
        self.code: dict[str, list[object]] = defaultdict(list)
        if tree := source.parse(text):
            self._block(tree.body, _Scope())

    def _block(self, body: Sequence[ast.stmt], scope: _Scope) -> None:
        """A module's or a class's."""
        for statement, conditions in _flattened(body):
            for key in self._define(statement, scope):
                self._add(key, conditions, scope)

    def _define(self, statement: ast.stmt, scope: _Scope) -> list[str]:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports = [(scope.key_of(name), what) for name, what in _imports(statement)]
            for key, what in imports:
                self.definitions[key].imports.append(what)
                self.code[key].append(what)
            return [key for key, _ in imports]
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            return [self._function(statement, scope)]
        if isinstance(statement, ast.ClassDef):
            return [self._class(statement, scope)]
        if source.does_nothing(statement):
            return []
        keys = [scope.key_of(name) for name in _assigned(statement)]
        altered = [scope.find(name) for name in _altered(statement)]
        keys += [k for k in altered if k in self.definitions and not self.definitions[k].imports]
        keys = keys or [scope.key_of(SCRIPT)]
        for key in keys:
            self._add(key, [statement], scope, shared=_assigned(statement))
        if scope.is_class:
            scope.names.update({key.rpartition(".")[2]: key for key in keys})
        return keys

    def _class(self, node: ast.ClassDef, scope: _Scope) -> str:
        key = scope.key_of(node.name)
        self.definitions[key].form = "class"
        self._add(key, [*node.decorator_list, *node.bases, *node.keywords], scope)
        earlier = len(self.definitions)
        self._block(node.body, _Scope(key, {}, scope, is_class=True))
        added = itertools.islice(reversed(self.definitions), len(self.definitions) - earlier)
        members = [name for name in added if name.rpartition(".")[0] == key]
        self.definitions[key].uses.update((name,) for name in members)
        return key

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: _Scope) -> str:
        key = scope.key_of(node.name)
        definition = self.definitions[key]
        definition.form = "function"
        # Decorators and defaults do not see the parameters, which often have a constant's name.
        self._add(key, [*node.decorator_list, node.args], scope)
        heads = filter(None, map(_callee, node.decorator_list))
        definition.decorators.update((scope.find(head[0]), *head[1:]) for head in heads)
        definition.uses -= definition.decorators
        definition.called -= definition.decorators

        nested = list(_take_definitions(node))
        inner = _Scope(key, {}, scope.outer if scope.is_class else scope)
        if scope.is_class:
            inner.names.update(self=scope.key, cls=scope.key)
        inner.names.update({name: inner.key_of(name) for each in nested for name in _named(each)})
        parameters = {each.arg for each in ast.iter_child_nodes(node.args) if type(each) is ast.arg}
        own = self._add(key, node.body, inner, parameters)
        # To a closure, this function's variables are part of this function.
        inner.names.update(dict.fromkeys(own - inner.names.keys(), key))
        for statement in nested:
            self._define(statement, inner)
        return key

    def _add(
        self,
        key: str,
        nodes: Sequence[ast.AST],
        scope: _Scope,
        parameters: Iterable[str] = (),
        shared: Iterable[str] = (),
    ) -> set[str]:
        """Makes the nodes part of a definition. Returns the variables that are their own."""
        self.code[key] += nodes
        found, own = _scan(nodes)
        own = own.union(parameters).difference(shared)

        def outside(names: set[Dotted]) -> set[Dotted]:
            free = (name for name in names if name[0] not in own or name[0] in scope.names)
            return {(scope.find(name[0]), *name[1:]) for name in free}

        definition = self.definitions[key]
        definition.uses |= outside(found.uses)
        definition.called |= outside(found.called)
        definition.indexed |= outside(found.indexed)
        for callee, argument in found.applications:
            # A closure's variable stands for the enclosing function, and is not that function.
            named = {name for name in outside({argument}) if not key.startswith(f"{name[0]}.")}
            definition.applications.update(itertools.product(outside({callee}), named))
        definition.has_launch |= found.has_launch
        definition.returns_value |= found.returns_value
        return own


def _scan(nodes: Sequence[ast.AST]) -> tuple[Definition, set[str]]:
    """What the nodes use, as it is spelled, and the variables that they bind."""
    found, bound, declared = Definition(), set(), set()
    pending: list[object] = list(nodes)
    while pending:  # this loop is most of discovery's time
        node = pending.pop()
        if type(node) is ast.Name:
            if type(node.ctx) is ast.Load:
                found.uses.add((node.id,))
            else:
                bound.add(node.id)
        elif type(node) is ast.BinOp:
            pending += (node.left, node.right)
        elif type(node) is list:
            pending += node
        elif type(node) is ast.Attribute and (name := _dotted(node)):
            found.uses.add(name)
        elif isinstance(node, ast.AST) and type(node) is not ast.Constant:
            pending += [getattr(node, part) for part in node._fields]
            if type(node) is ast.Call:
                _note_call(node, found)
            elif type(node) is ast.Subscript:
                found.indexed.add(_dotted(node.value))
            elif type(node) is ast.Return and node.value:
                found.returns_value |= getattr(node.value, "value", True) is not None
            elif type(node) is ast.Lambda:
                bound.update(each.arg for each in node.args.args)
            elif type(node) is ast.Global:
                declared.update(node.names)
    found.indexed.discard(())
    return found, bound - declared


def _note_call(call: ast.Call, found: Definition) -> None:
    found.has_launch |= isinstance(call.func, ast.Subscript)
    if callee := _callee(call):
        found.called.add(callee)
        named = (keyword.value for keyword in call.keywords if keyword.arg == "fn")
        argument = _dotted(call.args[0] if call.args else next(named, call))
        if argument and argument != callee:
            found.applications.add((callee, argument))


def _dotted(node: ast.expr) -> Dotted:
    parts: Dotted = ()
    while isinstance(node, ast.Attribute):
        parts, node = (node.attr, *parts), node.value
    return (node.id, *parts) if isinstance(node, ast.Name) else ()


def _callee(node: ast.expr) -> Dotted:
    """`f`, of `f`, `f(a)`, `f(a)(b)` and `partial(f, a)`."""
    while isinstance(node, ast.Call):
        node = node.args[0] if node.args and _dotted(node.func)[-1:] == ("partial",) else node.func
    return _dotted(node)


def _blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if block := getattr(statement, name, None):
            yield block
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body


def _flattened(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, list[ast.AST]]]:
    """Each simple statement or definition, with the headers of the blocks that it stands in."""
    pending: list[tuple[ast.stmt, list[ast.AST]]] = [(each, []) for each in reversed(body)]
    while pending:
        statement, conditions = pending.pop()
        inner = [] if _named(statement) else [s for block in _blocks(statement) for s in block]
        if inner:
            parts = ast.iter_child_nodes(statement)
            header = [part for part in parts if isinstance(part, ast.expr | ast.withitem)]
            pending += [(each, [*conditions, *header]) for each in reversed(inner)]
        else:
            yield statement, conditions


def _take_definitions(function: ast.AST) -> Iterator[ast.stmt]:
    """Removes the functions, classes and imports inside a function from it."""
    pending = list(_blocks(function))
    while pending:
        block = pending.pop()
        yield from filter(_named, block)
        block[:] = [statement for statement in block if not _named(statement)]
        pending += [inner for statement in block for inner in _blocks(statement)]


def _named(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [name for name, _ in _imports(statement)]
    return [statement.name] if isinstance(statement, source.DEFINITIONS) else []


def _imports(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    for alias in statement.names:
        parts = tuple(alias.name.split("."))
        if isinstance(statement, ast.Import):
            yield alias.asname or parts[0], Import(0, parts if alias.asname else parts[:1])
        else:
            module = tuple(statement.module.split(".")) if statement.module else ()
            member = () if alias.name == STAR else parts
            yield alias.asname or alias.name, Import(statement.level, module, member)


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign | ast.AugAssign):
        return [statement.target]
    return getattr(statement, "targets", [])


def _assigned(statement: ast.stmt) -> list[str]:
    names = (node for target in _targets(statement) for node in ast.walk(target))
    return [n.id for n in names if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)]


def _altered(statement: ast.stmt) -> list[str]:
    """`a`, of `a[b] = c`, `a.b = c` and `a.append(b)`."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return list(_dotted(owner)[:1])
    parts = (
        each for each in _targets(statement) if isinstance(each, ast.Subscript | ast.Attribute)
    )
    return [name for part in parts for name in _dotted(part.value)[:1]]
