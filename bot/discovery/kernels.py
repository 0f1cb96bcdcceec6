"""Finds the Triton and Helion kernels of some files, and those that a change affects."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from kernelopt.bot.discovery import definitions
from kernelopt.bot.discovery.graphs import build_graph, find_leading_to
from kernelopt.bot.discovery.source import Dotted
from kernelopt.bot.discovery.symbols import Symbol, Symbols
from kernelopt.bot.discovery.tree import SourceTree, find_dependents, is_test
from kernelopt.engine.core.types import Kind, Target

_DECORATORS: dict[Kind, re.Pattern[str]] = {
    "triton": re.compile(r"triton(\.\w+)*\.(jit|JITFunction)"),
    "helion": re.compile(r"helion(\.\w+)*\.(kernel|jit|aot_kernel|Kernel)"),
}
# Only files with one of these, and what they use, are parsed.
_KERNEL_HINTS = ("jit", "JITFunction", "helion", "tl.store", "hl.tile", "triton.language")
_LAUNCH_HINTS = ("](", ".run(", "triton.autotune", "triton.heuristics")
# The kernels of a file that does not parse are still targets, so that a run reports the error.
_DECORATED = re.compile(
    r"^[ \t]*@(triton|helion)\.(?:jit|kernel)\b.*?^[ \t]*def[ \t]+(\w+)", re.MULTILINE | re.DOTALL
)


def find_changed(tree: SourceTree, old_files: Mapping[str, bytes]) -> list[Target]:
    """Return the affected kernels. `old_files` has each edited or removed file as it was before."""
    if not tree.grep("triton", "helion"):
        return []
    edited, removed = set(old_files), old_files.keys() - tree.paths
    defining, helion = set(tree.grep(*_KERNEL_HINTS)), set(tree.grep("helion"))
    launching = {path for path in tree.grep(*_LAUNCH_HINTS) if not is_test(path)}
    # A Helion kernel is called like any other function, so only imports lead to its callers.
    candidates = defining | launching
    graph = tree.trace_imports(candidates | edited if helion else candidates - edited, removed)
    reached = find_dependents(graph, edited) & (candidates | find_dependents(graph, helion))
    symbols = Symbols(tree, old_files)
    new_files = dict(tree.read(path for path in edited if old_files[path]))

    @functools.cache
    def edits(path: str) -> set[str]:
        return definitions.find_changed(old_files[path], new_files.get(path) or b"")

    def is_changed(symbol: Symbol) -> bool:
        return symbol.path in edited and (
            not old_files[symbol.path] or symbol.key in edits(symbol.path)
        )

    kernels = Kernels(symbols, reached)
    unparsed = tree.read_text(path for path in reached & edited if not symbols.list_defined([path]))
    affected, helpers = kernels.find_affected(is_changed)
    affected |= _find_given(tree, symbols, kernels, helpers)
    return kernels.make_targets(affected) + _list_unparsed(unparsed)


def _find_given(
    tree: SourceTree, symbols: Symbols, kernels: "Kernels", helpers: set[Symbol]
) -> set[Symbol]:
    """Return the kernels that may get one of these jit functions as an argument from a caller."""
    if not helpers:
        return set()
    mentions = tree.grep(*sorted({helper.key.rpartition(".")[2] for helper in helpers}))
    # A table or a selector may hand it on, so any file that imports one of those may pass it.
    passing = {s.path for s in symbols.list_defined(mentions) if kernels.passes_on(s, helpers)}
    if not passing:
        return set()
    graph = tree.trace_imports(tree.paths)
    callers = find_dependents(graph, passing)
    imported = build_graph(callers, lambda path: graph[path].used if path in graph else ())
    return Kernels(symbols, imported.keys() & tree.grep(*_KERNEL_HINTS)).find_taking_functions()


def _list_unparsed(unparsed: Iterable[tuple[str, str]]) -> list[Target]:
    return [
        _make_target(path, name, kind)
        for path, text in unparsed
        for kind, name in _DECORATED.findall(text)
    ]


def find_defined(tree: SourceTree, paths: Collection[str]) -> list[Target]:
    """Return the kernels that these files define."""
    kernels = Kernels(Symbols(tree), set(tree.grep(*_KERNEL_HINTS)).intersection(paths))
    return kernels.make_targets(filter(kernels.is_kernel, kernels.jit_functions()))


class Kernels:
    """A kernel is a jit function that is not a helper. A helper is called and never launched."""

    def __init__(self, symbols: Symbols, paths: Collection[str]) -> None:
        self._symbols = symbols
        self._defined = symbols.list_defined(paths)
        self._wrappers = {
            kind: _Search(self._find_wrapped, functools.partial(_is_decorator, kind))
            for kind in _DECORATORS
        }
        self._launchers = _Search(self._follow_aliases, self._names_a_kernel)
        self._decorated = functools.cache(lambda s: self._classify(s.path, symbols[s].decorators))
        self._is_alias = functools.cache(self._only_forwards)
        self._uses = functools.cache(lambda s: symbols.resolve(s.path, symbols[s].uses))
        self._applied: dict[Symbol, Kind] = {}
        self._launched: set[Symbol] = set()
        self._inlined: set[Symbol] = set()
        for symbol in self._defined:
            self._record_applications(symbol)
        for symbol in self._defined:
            definition = symbols[symbol]
            if self.kind(symbol):
                self._inlined |= self._uses(symbol) - {symbol}
            elif definition.has_launch:
                self._launched |= symbols.resolve(symbol.path, definition.indexed)

    def kind(self, symbol: Symbol) -> Kind | None:
        """Return whether a kernel or helper is Triton's or Helion's, and None for other code."""
        return self._applied.get(symbol) or self._decorated(symbol)

    def is_kernel(self, symbol: Symbol) -> bool:
        kind = self.kind(symbol)
        is_helper = symbol in self._inlined or self._symbols[symbol].returns_value
        return kind == "helion" or (
            kind == "triton" and (symbol in self._launched or not is_helper)
        )

    def jit_functions(self) -> list[Symbol]:
        """Return the kernels and their helpers."""
        return [symbol for symbol in {*self._defined, *self._applied} if self.kind(symbol)]

    def make_targets(self, kernels: Iterable[Symbol]) -> list[Target]:
        """Return a target for each kernel, named for its function as a recording names it."""
        named = {(k.path, k.key.rpartition(".")[2], self.kind(k)) for k in kernels}
        return [_make_target(path, name, kind) for path, name, kind in sorted(named) if kind]

    def find_affected(
        self, is_changed: Callable[[Symbol], bool]
    ) -> tuple[set[Symbol], set[Symbol]]:
        """Return the kernels whose code or launcher changed, or anything that those use.

        Return the helpers that changed in the same way, too.
        """
        helpers = {symbol for symbol in self.jit_functions() if not self.is_kernel(symbol)}
        kernels = set(filter(self.is_kernel, self.jit_functions()))
        launchers = set(filter(self._is_launcher, self._defined))

        def find_dependencies(user: Symbol) -> set[Symbol]:
            decorators = self._symbols.resolve(user.path, self._symbols[user].decorators)
            used = self._uses(user) | decorators
            if self.kind(user):
                return used
            # Two kernels that one function launches do not depend on each other.
            return {s for s in used if not self.is_kernel(s) and not self._is_launcher(s)}

        graph = build_graph(kernels | launchers | helpers, find_dependencies)
        dirty = find_leading_to(graph, filter(is_changed, graph))
        by_file = defaultdict(list)  # a test counts only for the kernels that it defines itself
        for launcher in dirty & launchers:
            by_file[launcher.path if is_test(launcher.path) else None].append(launcher)
        launched = {
            kernel
            for test, group in by_file.items()
            for kernel in self._find_launched(group)
            if test in (None, kernel.path)
        }
        return (dirty & kernels) | launched, dirty & helpers

    def passes_on(self, symbol: Symbol, helpers: set[Symbol]) -> bool:
        """Return whether host code names one of the helpers, which it can only pass to a kernel."""
        if self.kind(symbol) or self._symbols[symbol].form == "class":
            return False
        # A launcher's own kernels are affected already.
        return bool(self._uses(symbol) & helpers) and not self._symbols[symbol].has_launch

    def find_taking_functions(self) -> set[Symbol]:
        """Return the kernels that may call an argument, themselves or in a helper."""
        graph = build_graph(self.jit_functions(), lambda s: filter(self.kind, self._uses(s)))
        calling = (symbol for symbol in graph if self._symbols[symbol].calls_variable)
        return set(filter(self.is_kernel, find_leading_to(graph, calling)))

    def _find_launched(self, launchers: Iterable[Symbol]) -> set[Symbol]:
        """Return the kernels that they name, also through a table, an alias or a selector."""
        aliases = build_graph(launchers, self._follow_aliases)
        return {used for each in aliases for used in self._uses(each) if self.is_kernel(used)}

    def _is_launcher(self, symbol: Symbol) -> bool:
        return not self.kind(symbol) and self._launchers.succeeds(symbol)

    def _follow_aliases(self, symbol: Symbol) -> Iterable[Symbol]:
        return filter(self._is_alias, self._uses(symbol))

    def _names_a_kernel(self, symbol: Symbol) -> bool:
        return any(map(self.is_kernel, self._uses(symbol)))

    def _only_forwards(self, symbol: Symbol) -> bool:
        definition = self._symbols[symbol]
        if definition.has_launch or definition.form == "class" or self.kind(symbol):
            return False
        if any(map(self.is_kernel, self._symbols.resolve(symbol.path, definition.called))):
            return False
        return definition.form == "value" or self._names_a_kernel(symbol)

    def _record_applications(self, symbol: Symbol) -> None:
        """Record the kernels that are defined as in `kernel = triton.jit(function)`."""
        for callee, argument in self._symbols[symbol].applications:
            for function in self._symbols.resolve(symbol.path, [argument]):
                is_function = self._symbols[function].form == "function"
                if is_function and (kind := self._classify(symbol.path, [callee])):
                    self._applied[function] = kind

    def _classify(self, path: str, decorators: Iterable[Dotted]) -> Kind | None:
        """Return the kind that `triton.jit`, `helion.kernel` or a wrapper of one gives."""
        # Sorting puts the library's own name first: a vendored `helion.kernel` also wraps Triton.
        found = itertools.product(sorted(self._symbols.resolve(path, decorators)), self._wrappers)
        return next((kind for each, kind in found if self._wrappers[kind].succeeds(each)), None)

    def _find_wrapped(self, symbol: Symbol) -> set[Symbol]:
        """Return only what it applies or aliases: `isinstance(f, JITFunction)` makes no kernel."""
        definition = self._symbols[symbol]
        nested = {name for name in definition.uses if name[0].startswith(f"{symbol.key}.")}
        used = definition.uses if definition.form == "value" else definition.called | nested
        applied = {callee for callee, _ in definition.applications}
        return self._symbols.resolve(symbol.path, used - applied)


def _make_target(path: str, function: str, kind: Kind) -> Target:
    return Target(f"{path}:{function}", path, kind, symbol=function)


def _is_decorator(kind: Kind, symbol: Symbol) -> bool:
    return not symbol.path and bool(_DECORATORS[kind].fullmatch(symbol.key))


class _Search:
    """A search tells whether steps lead from a symbol to a goal, and visits each symbol once."""

    def __init__(
        self, step: Callable[[Symbol], Iterable[Symbol]], is_goal: Callable[[Symbol], bool]
    ) -> None:
        self._step, self._is_goal = step, is_goal
        self._known: dict[Symbol, bool] = {}

    def succeeds(self, start: Symbol) -> bool:
        if start not in self._known:
            seen = build_graph([start], lambda s: () if s in self._known else self._step(s))
            goals = [s for s in seen if (self._known[s] if s in self._known else self._is_goal(s))]
            leading = find_leading_to(seen, goals)
            self._known |= {symbol: symbol in leading for symbol in seen}
        return self._known[start]
