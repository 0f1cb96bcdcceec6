"""The Profiler: chooses what to measure, and reads it."""

from collections.abc import Callable
from dataclasses import dataclass

from kernelopt.engine.agents.lab import Counters
from kernelopt.engine.agents.llm import replies
from kernelopt.engine.agents.llm.conversation import Conversation
from kernelopt.engine.agents.occupancy import occupancy
from kernelopt.engine.agents.prompt import Question, Section
from kernelopt.engine.agents.record import Record
from kernelopt.engine.agents.subject import Launch
from kernelopt.engine.core.types import Environment
from kernelopt.engine.processes import ncu as counters
from kernelopt.engine.processes.ncu import Group


@dataclass(frozen=True)
class Reading:
    findings: str
    counters: tuple[Group, ...]


def profile(
    talk: Conversation, record: Record, environment: Environment, count: Callable[[], Counters]
) -> str:
    """The evidence on the best candidate. The figures stand even if the reading is of no use."""
    figures = _figures(record, environment)
    can_count = record.brief.has_counters
    reading = talk.ask(_question(figures, can_count=can_count))
    if reading and reading.counters and can_count:
        figures += "\n" + (counters.describe(count(), reading.counters) or counters.UNAVAILABLE)
        reading = talk.ask(_question(figures, can_count=False)) or reading
    return (
        f"{figures}\nThe Profiler: {replies.shorten(reading.findings, 900)}" if reading else figures
    )


def _question(figures: str, *, can_count: bool) -> Question[Reading]:
    offer = "You may ask for counters." if can_count else "No more can be measured."
    return Question("profiler", Reading, (Section("Measurements", figures), Section("Next", offer)))


def _figures(record: Record, environment: Environment) -> str:
    task, best = record.brief.task, record.best.attempt
    card = environment.gpu or "none, so nothing is timed; assume an H100"
    lines = [f"GPU: {card}. Triton {environment.triton}."]
    if best.time_ms:
        limit = f" The limit is {task.limit_ms * 1e3:.1f} us." if task.limit_ms else ""
        lines.append(f"Time: {best.time_ms * 1e3:.1f} us, from a cold L2.{limit}")
    if task.bytes_moved:
        lines.append(f"One pass over its tensors moves {task.bytes_moved:,} bytes.")
    if best.time_ms and task.bytes_moved and (peak := environment.bandwidth_gbs):
        reached = task.bytes_moved / best.time_ms / 1e6
        lines.append(
            f"That is {reached:,.0f} GB/s, {reached / peak:.0%} of the card's {peak:,.0f}."
        )
    return "\n".join([*lines, *(_launch(launch, environment) for launch in best.launches)])


def _launch(launch: Launch, environment: Environment) -> str:
    used = launch.resources
    facts = [
        *([f"{launch.programs:,} programs"] if launch.programs is not None else []),
        f"{used.warps} warps a program",
        f"{used.registers} registers a thread",
        f"{used.stack_bytes} bytes of stack and spills",
        f"{used.shared_bytes:,} bytes of shared memory",
    ]
    if (share := occupancy(used, environment)) is not None:
        facts.append(f"occupancy at most {share:.0%}")
    return f"{launch.kernel}: {', '.join(facts)}."
