"""Which Triton and Helion kernels some files hold, and which of them a change reaches."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from kernelopt.bot.discovery import definitions
from kernelopt.bot.discovery.symbols import Symbol, Symbols
from kernelopt.bot.discovery.tree import SourceTree, is_test
from kernelopt.engine.types import Kind, Target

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
    symbols = Symbols(tree, removed)

    @functools.cache
    def edits(path: str) -> set[str]:
        return definitions.changed(old_texts[path], dict(tree.read([path])).get(path) or "")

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
        self._mark = functools.cache(self._find_mark)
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
        decorators = self._symbols.resolve(symbol.path, self._symbols[symbol].decorators)
        return self._applied.get(symbol) or next(filter(None, map(self._mark, decorators)), None)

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
        held = functools.cache(self._held)
        holders = set(filter(held, self._defined))

        @functools.cache
        def needs(user: Symbol) -> set[Symbol]:
            decorators = self._symbols.resolve(user.path, self._symbols[user].decorators)
            used = self._uses(user) | decorators
            if self.kind(user):
                return used
            # That two kernels are launched side by side does not make one depend on the other.
            return {each for each in used if not self.is_kernel(each) and not held(each)}

        users = defaultdict(list)
        for user in _closure({*kernels, *holders}, needs):
            for used in needs(user):
                users[used].append(user)
        changed = filter(is_changed, {*kernels, *holders, *users})
        dirty = _closure(changed, lambda symbol: users.get(symbol, ()))
        return (dirty & kernels) | {
            kernel
            for holder in dirty & holders
            for kernel in held(holder)
            if kernel.path == holder.path or not is_test(holder.path)
        }

    def _held(self, symbol: Symbol) -> set[Symbol]:
        """The kernels that it names, also through a table, an alias or a function's choice."""
        if self.kind(symbol):
            return set()
        passing = _closure([symbol], lambda each: filter(self._hands_on, self._uses(each)))
        return {used for each in passing for used in self._uses(each) if self.is_kernel(used)}

    def _only_hands_on(self, symbol: Symbol) -> bool:
        definition = self._symbols[symbol]
        if definition.has_launch or definition.form == "class" or self.kind(symbol):
            return False
        if any(map(self.is_kernel, self._symbols.resolve(symbol.path, definition.called))):
            return False
        return definition.form == "value" or any(map(self.is_kernel, self._uses(symbol)))

    def _note_applications(self, symbol: Symbol) -> None:
        """`kernel = triton.jit(function)`."""
        for callee, argument in self._symbols[symbol].applications:
            for function in self._symbols.resolve(symbol.path, [argument]):
                if self._symbols[function].form == "function":
                    decorators = self._symbols.resolve(symbol.path, [callee])
                    if kind := next(filter(None, map(self._mark, decorators)), None):
                        self._applied[function] = kind

    def _find_mark(self, decorator: Symbol) -> Kind | None:
        """Whether it is `triton.jit` or `helion.kernel`, or the repository's own wrapper of one."""
        outside = [each.key for each in _closure([decorator], self._wraps) if not each.path]
        kinds = (kind for kind, marker in _MARKERS.items() if any(map(marker.fullmatch, outside)))
        return next(kinds, None)

    def _wraps(self, symbol: Symbol) -> set[Symbol]:
        """Only what it applies or stands for: `isinstance(f, JITFunction)` makes no kernel."""
        definition = self._symbols[symbol]
        nested = {name for name in definition.uses if name[0].startswith(f"{symbol.key}.")}
        used = definition.uses if definition.form == "value" else definition.called | nested
        spent = {callee for callee, _ in definition.applications}
        return self._symbols.resolve(symbol.path, used - spent)


def _target(path: str, function: str, kind: Kind) -> Target:
    return Target(f"{path}:{function}", path, kind, symbol=function)


def _closure(start: Iterable[Symbol], step: Callable[[Symbol], Iterable[Symbol]]) -> set[Symbol]:
    reached = set(start)
    pending = list(reached)
    while pending:
        new = set(step(pending.pop())) - reached
        reached |= new
        pending += new
    return reached
