"""Explains a difference in time by the source lines whose work differs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernelopt.engine.comparison.changes import Changes
from kernelopt.engine.core.comparison import BaseComparison, Cause, CauseKind, LineTime
from kernelopt.engine.core.comparison_protocol import CompileEvent, Work, WorkKind

MAX_CAUSES = 5
MAX_LINES = 8
MIN_SHARE = 0.05
WIDTHS = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}  # any other has one byte
BACKENDS = {"flash": "FlashAttention", "cudnn": "cuDNN", "efficient": "the memory-efficient kernel"}
STALLS = ("graph-break", "recompile", "host-sync")
LIBRARY_KINDS: tuple[WorkKind, ...] = ("matmul", "unaligned-matmul", "attention")


@dataclass
class _Group:
    """A group holds the work that only one side does, and that one line accounts for."""

    added: list[Work] = field(default_factory=list)
    removed: list[Work] = field(default_factory=list)

    def sum_ms(self, *kinds: WorkKind) -> float:
        """Return the time that the head adds, in work of these kinds or of all."""
        added, removed = (
            sum(work.ms for work in each if work.kind in kinds or not kinds)
            for each in (self.added, self.removed)
        )
        return added - removed

    def count(self, *kinds: WorkKind) -> int:
        """Return how many more of these kinds the head has."""
        added, removed = (
            sum(it.kind in kinds for it in each) for each in (self.added, self.removed)
        )
        return added - removed


class Difference:
    """This pairs the equal work of two profiles, and groups the rest by source line."""

    def __init__(
        self, base: Sequence[Work], head: Sequence[Work], changes: Changes, fallback: str
    ) -> None:
        """What has no line in the repository is put down to the line `fallback`."""
        self._changes, self._fallback, self._base = changes, fallback, base
        self._groups: dict[str, _Group] = defaultdict(_Group)
        self._lines: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        moved = [replace(work, stack=changes.move(work.stack)) for work in base]
        removed = []
        for old, new in _pair(moved, head):
            for side, work in enumerate((old, new)):
                if work:
                    stack = (new and new.stack) or (old and old.stack) or ("",)
                    self._lines[stack[0]][side] += work.ms
            if old and not new:
                removed.append(old)
            if new and not old:
                self._groups[self._blame(new.stack)].added.append(new)
        for work in removed:
            self._groups[self._find_successor(work)].removed.append(work)

    @property
    def is_empty(self) -> bool:
        return not self._groups

    @property
    def added_ms(self) -> float:
        return sum(group.sum_ms() for group in self._groups.values())

    def list_lines(self) -> tuple[LineTime, ...]:
        """Return the lines that take the most time or that changed the most, and then the rest."""
        lines = {source: ms for source, ms in self._lines.items() if source and any(ms)}
        by_change = sorted(lines, key=lambda source: -abs(lines[source][1] - lines[source][0]))
        by_time = sorted(lines, key=lambda source: -max(lines[source]))
        chosen = [*dict.fromkeys([*by_change[: MAX_LINES // 2], *by_time])][:MAX_LINES]
        name = self._changes.name_function
        shown = [LineTime(it, name(it), *lines[it]) for it in by_time if it in chosen]
        rest = [ms for source, ms in self._lines.items() if source not in chosen and any(ms)]
        return (*shown, LineTime("", "", *map(sum, zip(*rest, strict=True)))) if rest else (*shown,)

    def explain(
        self, measured: BaseComparison, base: Sequence[CompileEvent], head: Sequence[CompileEvent]
    ) -> tuple[Cause, ...]:
        """Return the causes, largest first. Without a verdict, they are only what is suspect."""
        difference_ms = (measured.head_ms or 0.0) - (measured.base_ms or 0.0)
        if measured.verdict == "faster":
            causes = _share_out(self._list_savings(), difference_ms)
        elif measured.verdict == "slower":
            causes = _share_out(self._list_costs(base, head, difference_ms), difference_ms)
        else:
            suspects = (it for it in self._list_costs(base, head, 0.0) if it.kind != "more-work")
            causes = [replace(cause, ms=None) for cause in suspects]
        name = self._changes.name_function
        return tuple(replace(cause, function=name(cause.source)) for cause in causes[:MAX_CAUSES])

    def _blame(self, stack: tuple[str, ...]) -> str:
        return self._changes.blame(stack) or self._fallback

    def _find_successor(self, removed: Work) -> str:
        """Return the line that took this work over, as when a statement was split in two."""
        source = self._blame(removed.stack)
        for line in (source, *self._changes.list_hunk(source)):
            group = self._groups.get(line)
            if group and any(work.kind == removed.kind for work in group.added):
                return line
        return source

    def _list_savings(self) -> Iterator[Cause]:
        for source, group in self._groups.items():
            if group.sum_ms() < 0:
                is_replaced = group.count("replacement") > 0
                detail = "a replacement applies" if is_replaced else _describe_amount(group, "less")
                yield Cause(source, "less-work", detail, ms=group.sum_ms())

    def _list_costs(
        self, base: Sequence[CompileEvent], head: Sequence[CompileEvent], difference_ms: float
    ) -> list[Cause]:
        """List what adds time. Stalls get the time that no launch has, and that of lost fusions."""
        events = [*self._list_new_events(base, head)]
        # After a break, each layer is compiled on its own, which Dynamo counts as recompiles.
        breaks = [cause for cause in events if cause.kind == "graph-break"]
        stalls = {cause.source: cause for cause in breaks or events}
        splits_graph = bool(stalls)
        for source, group in self._groups.items():
            if group.count("sync") > 0:
                detail = "the host waits for the GPU" + ", and the graph breaks" * (
                    source in stalls
                )
                stalls[source] = Cause(source, "host-sync", detail)
        causes = []
        for source, group in self._groups.items():
            kind, detail = self._classify(group)
            is_unfused = kind in ("more-work", "copy", "wider-dtype", "replacement")
            is_unfused &= splits_graph and group.count(*LIBRARY_KINDS) <= 0
            if source not in stalls and not is_unfused and group.sum_ms() >= 0:
                causes.append(Cause(source, kind, detail, ms=group.sum_ms()))
        left_ms = max(0.0, difference_ms - sum(cause.ms or 0.0 for cause in causes))
        return [*(replace(stall, ms=left_ms / len(stalls)) for stall in stalls.values()), *causes]

    def _list_new_events(
        self, base: Sequence[CompileEvent], head: Sequence[CompileEvent]
    ) -> Iterator[Cause]:
        """Yield the events that a function has more of, since its lines may all have moved."""
        changes = self._changes

        def identify(event: CompileEvent) -> tuple[str, str, str]:
            source = next(iter(event.stack), "")
            return event.kind, source.rpartition(":")[0], changes.name_function(source)

        moved = [replace(event, stack=changes.move(event.stack)) for event in base]
        old, new = _drop_repeated_breaks(moved), _drop_repeated_breaks(head)
        surplus = Counter(map(identify, new)) - Counter(map(identify, old))
        known = {event.stack[:1] for event in old}
        for event in sorted(new, key=lambda event: event.stack[:1] in known):
            if surplus[identify(event)] > 0:
                surplus[identify(event)] -= 1
                if event.kind == "recompile":
                    source, what = self._blame(event.stack), "it compiles again"
                else:
                    source = changes.find_changed(event.stack) or (*event.stack, self._fallback)[0]
                    what = "a new graph break"
                yield Cause(source, event.kind, f"{what} ({event.reason})".removesuffix(" ()"))

    def _classify(self, group: _Group) -> tuple[CauseKind, str]:
        old, new = _find_dtype(group.removed or self._base), _find_dtype(group.added)
        before, after = _list_backends(group.removed), _list_backends(group.added)
        is_taken_apart = before and not after  # attention's separate kernels work in fp32
        if old and new and WIDTHS.get(new, 1) > WIDTHS.get(old, 1) and not is_taken_apart:
            return "wider-dtype", f"it works in {new}, and did in {old}"
        if before - after and group.added:
            now = min(after - before, default="separate kernels")
            return "attention", f"attention runs on {now}, and ran on {min(before - after)}"
        if group.count("unaligned-matmul") > 0:
            return "unaligned-matmul", "a matmul's rows are no longer a multiple of 16 bytes long"
        if group.count("replacement") < 0 and group.added:
            return "replacement", "a replacement from kernelopt no longer applies"
        if group.count("copy") > 0 and group.sum_ms("copy") >= group.sum_ms() / 2:
            return "copy", "a new copy or cast"
        return "more-work", _describe_amount(group, "more")


def _pair(base: Sequence[Work], head: Sequence[Work]) -> Iterator[tuple[Work | None, Work | None]]:
    """Pair equal work: that from the same lines first, and then any."""
    for key in (lambda work: (work.digest, work.stack), lambda work: work.digest):
        waiting, unpaired = defaultdict(list), []
        for work in reversed(base):
            waiting[key(work)].append(work)
        for work in head:
            if waiting[key(work)]:
                yield waiting[key(work)].pop(), work
            else:
                unpaired.append(work)
        base, head = [work for each in waiting.values() for work in reversed(each)], unpaired
    yield from ((work, None) for work in base)
    yield from ((None, work) for work in head)


def _drop_repeated_breaks(events: Sequence[CompileEvent]) -> list[CompileEvent]:
    """Keep one break for each line. Dynamo meets it again in each function that leads there."""
    breaks = {it.stack[:1]: it for it in reversed(events) if it.kind == "graph-break"}
    callers = {(source,) for event in breaks.values() for source in event.stack[1:]}
    innermost = (event for place, event in breaks.items() if place not in callers)
    return [*(it for it in events if it.kind == "recompile"), *innermost]


def _share_out(causes: Iterable[Cause], difference_ms: float) -> list[Cause]:
    ranked = sorted(causes, key=lambda cause: -abs(cause.ms or 0.0))
    whole_ms = max(abs(difference_ms), sum(abs(cause.ms or 0.0) for cause in ranked)) or 1.0
    shared = (replace(cause, share=abs(cause.ms or 0.0) / whole_ms) for cause in ranked)
    return [it for it in shared if (it.share or 0.0) >= MIN_SHARE or it.kind in STALLS]


def _describe_amount(group: _Group, word: str) -> str:
    count = len(group.added) - len(group.removed)
    if not count or (count > 0) != (word == "more"):
        return f"its kernels take {word} time"
    launches = "launch" if abs(count) == 1 else "launches"
    return f"{word} work, in {abs(count)} {'more' if count > 0 else 'fewer'} {launches}"


def _find_dtype(works: Iterable[Work]) -> str:
    """Return the float type that most of the work's bytes have."""
    sizes: Counter[str] = Counter()
    for work in works:
        sizes[work.dtype] += work.nbytes
    return max(sizes, key=sizes.__getitem__, default="")


def _list_backends(works: Iterable[Work]) -> set[str]:
    names = [work.name for work in works if work.kind == "attention"]
    return {backend for word, backend in BACKENDS.items() if any(word in name for name in names)}
