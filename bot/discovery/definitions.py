"""Splits one file into its definitions, and finds the names that each of them uses.

A definition is filed under a key such as `Class.method`. The first part of a use is such a key.
"""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kernelopt.bot.discovery import source
from kernelopt.bot.discovery.source import Dotted, Import, read_dotted

SCRIPT = "<script>"  # the statements that define nothing
_COMBINING = ("reduce", "associative_scan")  # Triton's functions that call an argument


@dataclass
class Definition:
    """A definition is all the code that binds one name. Nested ones are kept separately."""

    form: Literal["value", "function", "class"] = "value"
    imports: list[Import] = field(default_factory=list)
    decorators: set[Dotted] = field(default_factory=set)
    uses: set[Dotted] = field(default_factory=set)  # but for the decorators
    called: set[Dotted] = field(default_factory=set)
    indexed: set[Dotted] = field(default_factory=set)
    applications: set[tuple[Dotted, Dotted]] = field(default_factory=set)  # (f, x) for f(…)(x)
    has_launch: bool = False  # anything of the form a[b](c)
    returns_value: bool = False
    calls_variable: bool = False  # it may call a function that it was given


def read(content: bytes) -> dict[str, Definition]:
    return dict(_Reader(content).definitions)


def find_changed(old: bytes, new: bytes) -> set[str]:
    """Return the keys of the definitions that were added, removed or edited."""
    before, after = _Reader(old).code, _Reader(new).code
    return {
        key
        for key in before.keys() | after.keys()
        if source.normalize(before[key]) != source.normalize(after[key])
    }


@dataclass(frozen=True)
class _Scope:
    """A scope maps the local names of a class or function to keys. Other names are global."""

    key: str = ""
    names: dict[str, str] = field(default_factory=dict)
    outer: "_Scope | None" = None
    is_class: bool = False

    def qualify(self, name: str) -> str:
        return f"{self.key}.{name}" if self.key else name

    def find(self, name: str) -> str:
        return self.names.get(name) or (self.outer.find(name) if self.outer else name)


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.definitions: dict[str, Definition] = defaultdict(Definition)
        self.code: dict[str, list[object]] = defaultdict(list)
        if tree := source.parse(content):
            self._read_block(tree.body, _Scope())

    def _read_block(self, body: Sequence[ast.stmt], scope: _Scope) -> None:
        """Read the body of a module or a class."""
        for statement, conditions in _flatten(body):
            for key in self._define(statement, scope):
                self._add(key, conditions, scope)

    def _define(self, statement: ast.stmt, scope: _Scope) -> list[str]:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports = [(scope.qualify(name), what) for name, what in source.read_imports(statement)]
            for key, what in imports:
                self.definitions[key].imports.append(what)
                self.code[key].append(what)
            return [key for key, _ in imports]
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            return [self._define_function(statement, scope)]
        if isinstance(statement, ast.ClassDef):
            return [self._define_class(statement, scope)]
        if source.is_no_op(statement):
            return []
        keys = [scope.qualify(name) for name in _assigned_names(statement)]
        mutated = [scope.find(name) for name in _mutated_names(statement)]
        keys += [k for k in mutated if k in self.definitions and not self.definitions[k].imports]
        keys = keys or [scope.qualify(SCRIPT)]
        for key in keys:
            self._add(key, [statement], scope, shared=_assigned_names(statement))
        if scope.is_class:
            scope.names.update({key.rpartition(".")[2]: key for key in keys})
        return keys

    def _define_class(self, node: ast.ClassDef, scope: _Scope) -> str:
        key = scope.qualify(node.name)
        self.definitions[key].form = "class"
        self._add(key, [*node.decorator_list, *node.bases, *node.keywords], scope)
        earlier = len(self.definitions)
        self._read_block(node.body, _Scope(key, {}, scope, is_class=True))
        added = itertools.islice(reversed(self.definitions), len(self.definitions) - earlier)
        members = [name for name in added if name.rpartition(".")[0] == key]
        self.definitions[key].uses.update((name,) for name in members)
        return key

    def _define_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: _Scope) -> str:
        key = scope.qualify(node.name)
        definition = self.definitions[key]
        definition.form = "function"
        # Decorators and defaults do not see the parameters, which often have a constant's name.
        self._add(key, [*node.decorator_list, node.args], scope)
        heads = filter(None, map(_callee, node.decorator_list))
        definition.decorators.update((scope.find(head[0]), *head[1:]) for head in heads)
        definition.uses -= definition.decorators
        definition.called -= definition.decorators

        nested = list(_pop_definitions(node))
        inner = _Scope(key, {}, scope.outer if scope.is_class else scope)
        if scope.is_class:
            inner.names.update(self=scope.key, cls=scope.key)
        inner.names.update({n: inner.qualify(n) for each in nested for n in _declared_names(each)})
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
        """Add the nodes to a definition, and return their local variables."""
        self.code[key] += nodes
        found, own = _scan(nodes)
        own = own.union(parameters).difference(shared)

        def resolve_free(names: set[Dotted]) -> set[Dotted]:
            free = (name for name in names if name[0] not in own or name[0] in scope.names)
            return {(scope.find(name[0]), *name[1:]) for name in free}

        definition = self.definitions[key]
        definition.uses |= resolve_free(found.uses)
        definition.called |= resolve_free(found.called)
        definition.indexed |= resolve_free(found.indexed)
        for callee, argument in found.applications:
            # A closure's variable stands for the enclosing function, and is not that function.
            named = {name for name in resolve_free({argument}) if not key.startswith(f"{name[0]}.")}
            definition.applications.update(itertools.product(resolve_free({callee}), named))
        definition.has_launch |= found.has_launch
        definition.returns_value |= found.returns_value
        definition.calls_variable |= any(
            (len(name) == 1 and name[0] in own) or name[-1] in _COMBINING for name in found.called
        )
        return own


def _scan(nodes: Sequence[ast.AST]) -> tuple[Definition, set[str]]:
    """Return the names that the nodes use, still unresolved, and the variables that they bind."""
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
        elif type(node) is ast.Attribute and (name := read_dotted(node)):
            found.uses.add(name)
        elif isinstance(node, ast.AST) and type(node) is not ast.Constant:
            pending += [getattr(node, part) for part in node._fields]
            if type(node) is ast.Call:
                _record_call(node, found)
            elif type(node) is ast.Subscript:
                found.indexed.add(read_dotted(node.value))
            elif type(node) is ast.Return and node.value:
                found.returns_value |= getattr(node.value, "value", True) is not None
            elif type(node) is ast.Lambda:
                bound.update(each.arg for each in node.args.args)
            elif type(node) is ast.Global:
                declared.update(node.names)
    found.indexed.discard(())
    return found, bound - declared


def _record_call(call: ast.Call, found: Definition) -> None:
    found.has_launch |= isinstance(call.func, ast.Subscript)
    if callee := _callee(call):
        found.called.add(callee)
        named = (keyword.value for keyword in call.keywords if keyword.arg == "fn")
        argument = read_dotted(call.args[0] if call.args else next(named, call))
        if argument and argument != callee:
            found.applications.add((callee, argument))


def _callee(node: ast.expr) -> Dotted:
    """Return `f` for each of `f`, `f(a)`, `f(a)(b)` and `partial(f, a)`."""
    while isinstance(node, ast.Call):
        node = (
            node.args[0] if node.args and read_dotted(node.func)[-1:] == ("partial",) else node.func
        )
    return read_dotted(node)


def _blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if block := getattr(statement, name, None):
            yield block
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body


def _flatten(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, list[ast.AST]]]:
    """Yield each simple statement or definition, with the headers of the blocks around it."""
    pending: list[tuple[ast.stmt, list[ast.AST]]] = [(each, []) for each in reversed(body)]
    while pending:
        statement, conditions = pending.pop()
        inner = [each for block in _blocks(statement) for each in block]
        if inner and not _declared_names(statement):
            parts = ast.iter_child_nodes(statement)
            header = [part for part in parts if isinstance(part, ast.expr | ast.withitem)]
            pending += [(each, [*conditions, *header]) for each in reversed(inner)]
        else:
            yield statement, conditions


def _pop_definitions(function: ast.AST) -> Iterator[ast.stmt]:
    """Remove the nested functions, classes and imports from a function, and yield them."""
    pending = list(_blocks(function))
    while pending:
        block = pending.pop()
        yield from filter(_declared_names, block)
        block[:] = [statement for statement in block if not _declared_names(statement)]
        pending += [inner for statement in block for inner in _blocks(statement)]


def _declared_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [name for name, _ in source.read_imports(statement)]
    return [statement.name] if isinstance(statement, source.DEFINITIONS) else []


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign | ast.AugAssign):
        return [statement.target]
    return getattr(statement, "targets", [])


def _assigned_names(statement: ast.stmt) -> list[str]:
    names = (node for target in _targets(statement) for node in ast.walk(target))
    return [n.id for n in names if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)]


def _mutated_names(statement: ast.stmt) -> list[str]:
    """Return `a` for each of `a[b] = c`, `a.b = c` and `a.append(b)`."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return list(read_dotted(owner)[:1])
    parts = (
        each for each in _targets(statement) if isinstance(each, ast.Subscript | ast.Attribute)
    )
    return [name for part in parts for name in read_dotted(part.value)[:1]]
