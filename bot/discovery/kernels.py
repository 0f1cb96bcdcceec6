"""Which Triton and Helion kernels some files hold, and which of them a change reaches."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from kernelopt.bot.discovery import definitions
from kernelopt.bot.discovery.symbols import Symbol, Symbols
from kernelopt.bot.discovery.tree import SourceTree, is_test
from kernelopt.engine.core.types import Kind, Target

_MARKERS: dict[Kind, re.Pattern[str]] = {
    "triton": re.compile(r"triton(\.\w+)*\.(jit|JITFunction)"),
    "helion": re.compile(r"helion(\.\w+)*\.(kernel|jit|aot_kernel|Kernel)"),
}
# Only files with one of these, and what they use, are parsed.
_SIGNS_OF_KERNELS = ("jit", "JITFunction", "helion", "tl.store", "hl.tile", "triton.language")
_SIGNS_OF_LAUNCHES = ("](", ".run(", "triton.autotune", "triton.heuristics")
# For a file that does not parse. Its kernels are still targets: running them gives the cause.
_DECORATED = re.compile(
    r"^[ \t]*@(triton|helion)\.(?:jit|kernel)\b.*?^[ \t]*def[ \t]+(\w+)", re.MULTILINE | re.DOTALL
)


def changed(tree: SourceTree, old_texts: Mapping[str, str]) -> list[Target]:
    """The kernels that a change reaches. `old_texts` has the files that it edits or removes."""
    if not tree.mentioning("triton", "helion"):
        return []
    edited, removed = set(old_texts), old_texts.keys() - tree.paths
    homes, helion = set(tree.mentioning(*_SIGNS_OF_KERNELS)), set(tree.mentioning("helion"))
    launchers = {path for path in tree.mentioning(*_SIGNS_OF_LAUNCHES) if not is_test(path)}
    # A Helion kernel is called like any other function, so only imports lead to its callers.
    candidates = homes | launchers
    graph = tree.import_graph(candidates | edited if helion else candidates - edited, removed)
    reached = graph.reached_by(edited) & (candidates | graph.reached_by(helion))
    symbols = Symbols(tree, old_texts)
    new_texts = dict(tree.read(path for path in edited if old_texts[path]))

    @functools.cache
    def edits(path: str) -> set[str]:
        return definitions.changed(old_texts[path], new_texts.get(path) or "")

    def is_changed(symbol: Symbol) -> bool:
        return symbol.path in edited and (
            not old_texts[symbol.path] or symbol.key in edits(symbol.path)
        )

    kernels = Kernels(symbols, reached)
    unread = tree.read(path for path in reached & edited if not symbols.defined_in([path]))
    return kernels.targets(kernels.reached_by(is_changed)) + [
        _target(path, name, kind)
        for path, text in unread
        for kind, name in _DECORATED.findall(text or "")
    ]


def held_by(tree: SourceTree, paths: Collection[str]) -> list[Target]:
    """The kernels that these files define."""
    kernels = Kernels(Symbols(tree), set(tree.mentioning(*_SIGNS_OF_KERNELS)).intersection(paths))
    return kernels.targets(filter(kernels.is_kernel, kernels.jit_functions()))


class Kernels:
    """A jit function is a kernel, unless it is a helper: one that is called and never launched."""

    def __init__(self, symbols: Symbols, paths: Collection[str]) -> None:
        self._symbols = symbols
        self._defined = symbols.defined_in(paths)
        self._marked = {kind: _Search(self._wraps, _matcher(m)) for kind, m in _MARKERS.items()}
        self._holding = _Search(self._passes_through, self._names_a_kernel)
        self._decorated = functools.cache(self._find_decorator)
        self._hands_on = functools.cache(self._only_hands_on)
        self._uses = functools.cache(lambda s: symbols.resolve(s.path, symbols[s].uses))
        self._applied: dict[Symbol, Kind] = {}
        self._launched: set[Symbol] = set()
        self._inlined: set[Symbol] = set()
        for symbol in self._defined:
            self._note_applications(symbol)
        for symbol in self._defined:
            definition = symbols[symbol]
            if self.kind(symbol):
                self._inlined |= self._uses(symbol) - {symbol}
            elif definition.has_launch:
                self._launched |= symbols.resolve(symbol.path, definition.indexed)

    def kind(self, symbol: Symbol) -> Kind | None:
        """Whose decorator it has, if any. Helpers have one too."""
        return self._applied.get(symbol) or self._decorated(symbol)

    def is_kernel(self, symbol: Symbol) -> bool:
        kind = self.kind(symbol)
        is_helper = symbol in self._inlined or self._symbols[symbol].returns_value
        return kind == "helion" or (
            kind == "triton" and (symbol in self._launched or not is_helper)
        )

    def jit_functions(self) -> list[Symbol]:
        """Kernels and helpers."""
        return [symbol for symbol in {*self._defined, *self._applied} if self.kind(symbol)]

    def targets(self, kernels: Iterable[Symbol]) -> list[Target]:
        """Each is named for its function, as a recording will know it."""
        named = {(k.path, k.key.rpartition(".")[2], self.kind(k)) for k in kernels}
        return [_target(path, name, kind) for path, name, kind in sorted(named) if kind]

    def reached_by(self, is_changed: Callable[[Symbol], bool]) -> set[Symbol]:
        """Kernels of which the code or a launching function changed, or something those use."""
        kernels = set(filter(self.is_kernel, self.jit_functions()))
        holders = set(filter(self._holds, self._defined))

        @functools.cache
        def needs(user: Symbol) -> set[Symbol]:
            decorators = self._symbols.resolve(user.path, self._symbols[user].decorators)
            used = self._uses(user) | decorators
            if self.kind(user):
                return used
            # That two kernels are launched side by side does not make one depend on the other.
            return {each for each in used if not self.is_kernel(each) and not self._holds(each)}

        users = defaultdict(list)
        for user in _closure({*kernels, *holders}, needs):
            for used in needs(user):
                users[used].append(user)
        changed = filter(is_changed, {*kernels, *holders, *users})
        dirty = _closure(changed, lambda symbol: users.get(symbol, ()))
        by_file = defaultdict(list)  # a test counts only for the kernels that it defines itself
        for holder in dirty & holders:
            by_file[holder.path if is_test(holder.path) else None].append(holder)
        return (dirty & kernels) | {
            kernel
            for test, group in by_file.items()
            for kernel in self._held(group)
            if test in (None, kernel.path)
        }

    def _held(self, holders: Iterable[Symbol]) -> set[Symbol]:
        """The kernels that they name, also through a table, an alias or a function's choice."""
        passing = _closure(holders, self._passes_through)
        return {used for each in passing for used in self._uses(each) if self.is_kernel(used)}

    def _holds(self, symbol: Symbol) -> bool:
        return not self.kind(symbol) and self._holding.succeeds(symbol)

    def _passes_through(self, symbol: Symbol) -> Iterable[Symbol]:
        return filter(self._hands_on, self._uses(symbol))

    def _names_a_kernel(self, symbol: Symbol) -> bool:
        return any(map(self.is_kernel, self._uses(symbol)))

    def _only_hands_on(self, symbol: Symbol) -> bool:
        definition = self._symbols[symbol]
        if definition.has_launch or definition.form == "class" or self.kind(symbol):
            return False
        if any(map(self.is_kernel, self._symbols.resolve(symbol.path, definition.called))):
            return False
        return definition.form == "value" or self._names_a_kernel(symbol)

    def _note_applications(self, symbol: Symbol) -> None:
        """`kernel = triton.jit(function)`."""
        for callee, argument in self._symbols[symbol].applications:
            for function in self._symbols.resolve(symbol.path, [argument]):
                if self._symbols[function].form == "function":
                    decorators = self._symbols.resolve(symbol.path, [callee])
                    if kind := next(filter(None, map(self._mark, decorators)), None):
                        self._applied[function] = kind

    def _find_decorator(self, symbol: Symbol) -> Kind | None:
        decorators = self._symbols.resolve(symbol.path, self._symbols[symbol].decorators)
        return next(filter(None, map(self._mark, decorators)), None)

    def _mark(self, decorator: Symbol) -> Kind | None:
        """Whether it is `triton.jit` or `helion.kernel`, or the repository's own wrapper of one."""
        return next((kind for kind, it in self._marked.items() if it.succeeds(decorator)), None)

    def _wraps(self, symbol: Symbol) -> set[Symbol]:
        """Only what it applies or stands for: `isinstance(f, JITFunction)` makes no kernel."""
        definition = self._symbols[symbol]
        nested = {name for name in definition.uses if name[0].startswith(f"{symbol.key}.")}
        used = definition.uses if definition.form == "value" else definition.called | nested
        spent = {callee for callee, _ in definition.applications}
        return self._symbols.resolve(symbol.path, used - spent)


def _target(path: str, function: str, kind: Kind) -> Target:
    return Target(f"{path}:{function}", path, kind, symbol=function)


def _matcher(marker: re.Pattern[str]) -> Callable[[Symbol], bool]:
    return lambda symbol: not symbol.path and bool(marker.fullmatch(symbol.key))


class _Search:
    """Whether steps lead from a symbol to a goal. All questions together visit each symbol once."""

    def __init__(
        self, step: Callable[[Symbol], Iterable[Symbol]], is_goal: Callable[[Symbol], bool]
    ) -> None:
        self._step, self._is_goal = step, is_goal
        self._known: dict[Symbol, bool] = {}

    def succeeds(self, start: Symbol) -> bool:
        if start not in self._known:
            sources = defaultdict(list)

            def explore(symbol: Symbol) -> list[Symbol]:
                steps = [] if symbol in self._known else list(self._step(symbol))
                for each in steps:
                    sources[each].append(symbol)
                return steps

            seen = _closure([start], explore)
            goals = [s for s in seen if (self._known[s] if s in self._known else self._is_goal(s))]
            leading = _closure(goals, lambda symbol: sources.get(symbol, ()))
            self._known |= {symbol: symbol in leading for symbol in seen}
        return self._known[start]


def _closure(start: Iterable[Symbol], step: Callable[[Symbol], Iterable[Symbol]]) -> set[Symbol]:
    reached = set(start)
    pending = list(reached)
    while pending:
        new = set(step(pending.pop())) - reached
        reached |= new
        pending += new
    return reached
