"""Fills in and keeps up the fingerprints of a file's guards.

A fingerprint has three parts, as in `1f0c…-9a2e…-77b0…`. The guard itself compares the first, which
hashes live functions and values, so only a worker can compute it. It may differ between machines,
as where a constant depends on the GPU. The others hash text alone, so any machine can check them.
The second is for the same code as the first. The third is for the code that the launch's arguments
come from: after a change there, the guard may never again see the arguments that it admits.
"""

import ast
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

from kernelopt.engine.backends.handwritten.edits import dependencies, guards, imports
from kernelopt.engine.backends.handwritten.edits.guards import Guard
from kernelopt.engine.backends.handwritten.edits.splices import File, parse
from kernelopt.engine.core import syntax
from kernelopt.engine.core.edit_protocol import Fingerprint
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.store.checkout import Checkout

UNSTAMPED = "unverified"
IMPORT_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Stamp:
    live: int
    text: int
    arguments: int

    @staticmethod
    def of(guard: Guard) -> "Stamp | None":
        """Return the guard's fingerprint, or None unless kernelopt could have written it."""
        text = str(guard.keyword("fingerprint"))
        is_whole = re.fullmatch(r"[0-9a-f]{16}(-[0-9a-f]{8}){2}", text)
        return Stamp(*(int(part, 16) for part in text.split("-"))) if is_whole else None

    def __xor__(self, other: "Stamp") -> "Stamp":
        return Stamp(*(a ^ b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        return f"{self.live:016x}-{self.text:08x}-{self.arguments:08x}"


@dataclass(frozen=True)
class Stamper:
    """A stamper computes fingerprints for versions of one file. It may raise `WorkerFailed`."""

    worker: Worker
    checkout: Checkout
    path: str
    home: ImportContext

    def stamp(self, before: str, after: str) -> str:
        """Return `after`, which kernelopt made of `before`, with its fingerprints set.

        An earlier guard's fingerprint is XORed with the difference between the two versions. So
        a current edit stays current, also on another GPU, and a stale one stays stale.
        """
        found = [guard for guard in guards.find(self.path, after) if guard.has_fingerprint]
        earlier = [guard for guard in found if Stamp.of(guard)]
        new, old = self._stamps(after, found), self._stamps(before, earlier)
        file, splices = File(after), []
        for guard, stamp in new.items():
            if (own := Stamp.of(guard)) and guard in old:
                stamp ^= own ^ old[guard]
            elif guard.keyword("fingerprint") != UNSTAMPED:
                continue
            [node] = (k.value for k in guard.call.keywords if k.arg == "fingerprint")
            splices += [file.replace(node, f'"{stamp}"')] if stamp != own else []
        return file.apply(splices)

    def live(self, source: str, found: Sequence[Guard]) -> dict[str, int]:
        """Return the first part for each guard's function, where it can be computed."""
        tree = parse(source)
        kinds = {
            guard.function: guard.kind
            for guard in found
            if guard.kind == "helion" or syntax.find_function(tree, guard.function)
        }
        request = Fingerprint(str(self.checkout.root), self.path, self.home, source, kinds)
        answers = self.worker.ask(request, IMPORT_TIMEOUT_S) if kinds else {}
        return {name: int(it, 16) for name, it in answers.items() if re.fullmatch("[0-9a-f]+", it)}

    def _stamps(self, source: str, found: Sequence[Guard]) -> Mapping[Guard, Stamp]:
        def read(path: str) -> bytes | None:
            return source.encode() if path == self.path else self.checkout.read(path)

        live = self.live(source, found)
        return {
            guard: Stamp(live[name], text_hash(read, self.path, name), arguments_hash(read, guard))
            for guard in found
            if (name := guard.function) in live
        }


def text_hash(read: imports.Read, path: str, function: str) -> int:
    """Hash a launching function or a Helion kernel, and each statement that its kernels may use.

    Every branch counts, so it may also change when a guard's own fingerprint does not.
    """
    launcher = _function(read, path, function)
    if not launcher or not syntax.find_launches(launcher):
        return _hash(dependencies.find_closure(read, [(path, (function,))]).values())
    names = dependencies.find_launch_globals(launcher)
    start = dependencies.resolve_names(read, path, launcher, names)
    return _hash([[launcher], *dependencies.find_closure(read, start).values()])


def arguments_hash(read: imports.Read, guard: Guard) -> int:
    """Hash the constants and helpers behind a launch's arguments, and the jit functions in them."""
    start = guard.jit_functions
    launcher = _function(read, guard.path, guard.function)
    owner = guard.function.partition(".")[0]
    for index, launch in enumerate(syntax.find_launches(launcher) if launcher else ()):
        if launcher and index == guard.index:
            names = dependencies.find_argument_globals(launcher, launch, owner)
            start += dependencies.resolve_names(read, guard.path, launcher, names)
    return _hash(dependencies.find_closure(read, start, into_launchers=False).values())


def is_outdated_by(read: imports.Read, guard: Guard, changed: Collection[str]) -> bool:
    """Tell whether an edit depends on a changed file, and no longer matches its fingerprint."""
    if (stamp := Stamp.of(guard)) is None:
        return guard.path in changed
    start = [(guard.path, tuple(guard.function.split("."))), *guard.jit_functions]
    if dependencies.find_closure(read, start).keys().isdisjoint(changed):
        return False
    now = text_hash(read, guard.path, guard.function), arguments_hash(read, guard)
    return (stamp.text, stamp.arguments) != now


def _function(read: imports.Read, path: str, name: str) -> ast.FunctionDef | None:
    return syntax.find_function(ast.Module(list(imports.read_statements(read, path)), []), name)


def _hash(groups: Iterable[Iterable[ast.AST]]) -> int:
    parts = {repr(form) for group in groups for node in group if (form := _serialize(node))}
    return int(hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()[:8], 16)


def _serialize(node: object) -> object:
    """Serialize a tree, without docstrings and guards. `ast.dump` differs between Pythons."""
    match node:
        case list():
            return [*filter(None, map(_serialize, node))]
        case ast.Expr(value=ast.Constant()):
            return None
        case ast.Call(func=ast.Name(id=syntax.GUARD | syntax.PIN)):
            return None
        case ast.Call(func=ast.Call(func=ast.Name(id=syntax.PIN)), args=[kernel]):
            return _serialize(kernel)
        case ast.AST():
            fields = ast.iter_fields(node)
            return type(node).__name__, [
                (k, _serialize(v)) for k, v in fields if v not in (None, [])
            ]
    return repr(node)
