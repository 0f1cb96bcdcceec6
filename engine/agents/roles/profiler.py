"""The Profiler chooses what to measure, and interprets it."""

from collections.abc import Callable
from dataclasses import dataclass

from kernelopt.engine.agents.llm import replies
from kernelopt.engine.agents.llm.conversation import Conversation
from kernelopt.engine.agents.occupancy import occupancy
from kernelopt.engine.agents.prompt import Question, Section
from kernelopt.engine.agents.record import Record
from kernelopt.engine.agents.subject import Counters, Launch
from kernelopt.engine.core.types import Environment
from kernelopt.engine.processes import ncu


@dataclass(frozen=True)
class Reading:
    findings: str
    counters: tuple[ncu.Group, ...]


def profile(
    conversation: Conversation,
    record: Record,
    environment: Environment,
    count: Callable[[], Counters],
) -> str:
    """Return the best candidate's measurements, with the Profiler's reading if it gave one."""
    figures = _describe_measurements(record, environment)
    can_count = record.brief.has_counters
    reading = conversation.ask(_question(figures, can_count=can_count))
    if reading and reading.counters and can_count:
        figures += "\n" + (ncu.describe(count(), reading.counters) or ncu.UNAVAILABLE)
        reading = conversation.ask(_question(figures, can_count=False)) or reading
    findings = f"\nThe Profiler: {replies.shorten(reading.findings, 900)}" if reading else ""
    return figures + findings


def _question(figures: str, *, can_count: bool) -> Question[Reading]:
    offer = "You may ask for counters." if can_count else "No more can be measured."
    return Question("profiler", Reading, (Section("Measurements", figures), Section("Next", offer)))


def _describe_measurements(record: Record, environment: Environment) -> str:
    task, best = record.brief.task, record.best.attempt
    gpu = environment.gpu or "none, so nothing is timed; assume an H100"
    lines = [f"GPU: {gpu}. Triton {environment.triton}."]
    if best.time_ms:
        limit = f" The limit is {task.limit_ms * 1e3:.1f} us." if task.limit_ms else ""
        lines.append(f"Time: {best.time_ms * 1e3:.1f} us, from a cold L2.{limit}")
    if task.counts_host:
        lines.append("Both include the CPU's time for each launch.")
    gpu_ms = None if task.counts_host else best.time_ms
    if task.bytes_moved:
        lines.append(f"One pass over its tensors moves {task.bytes_moved:,} bytes.")
    if gpu_ms and task.bytes_moved and (peak := environment.bandwidth_gbs):
        reached = task.bytes_moved / gpu_ms / 1e6
        share = reached / peak
        lines.append(f"That is {reached:,.0f} GB/s, {share:.0%} of the card's {peak:,.0f}.")
    if gpu_ms and task.flops:
        lines.append(f"Its products reach {task.flops / gpu_ms / 1e9:,.0f} TFLOP/s.")
        if peak := (environment.bandwidth_gbs or 0.0) * (environment.operations_per_byte or 0.0):
            lines.append(f"cuBLAS reaches {peak / 1e3:,.0f} in a large fp16 GEMM.")
    return "\n".join([*lines, *(_describe_launch(launch, environment) for launch in best.launches)])


def _describe_launch(launch: Launch, environment: Environment) -> str:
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
