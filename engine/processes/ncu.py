"""Reads hardware counters with Nsight Compute, on machines where `ncu` works."""

import contextlib
import csv
import re
import shutil
from collections.abc import Collection, Sequence
from typing import Literal

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.protocol import Request
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import Workspace

Group = Literal["memory", "compute", "stalls"]

TIMEOUT_S = 60.0
EXIT_TIMEOUT_S = 15.0
MAX_OUTPUT = 200_000
UNAVAILABLE = "The counters could not be read on this machine."

_OF_PEAK = "avg.pct_of_peak_sustained"
_STALLS = ("long_scoreboard", "short_scoreboard", "lg_throttle", "math_pipe_throttle", "barrier")
METRICS: dict[Group, tuple[str, ...]] = {
    "memory": (
        *("dram__bytes_read.sum", "dram__bytes_write.sum"),
        *(f"{unit}__throughput.{_OF_PEAK}_elapsed" for unit in ("dram", "lts", "l1tex")),
        *("lts__t_sector_hit_rate.pct", "l1tex__t_sector_hit_rate.pct"),
    ),
    "compute": (
        *("gpu__time_duration.sum", "smsp__inst_executed.sum"),
        f"sm__throughput.{_OF_PEAK}_elapsed",
        f"sm__warps_active.{_OF_PEAK}_active",
    ),
    "stalls": tuple(f"smsp__warp_issue_stalled_{why}_per_warp_active.pct" for why in _STALLS),
}


def find_tool(workspace: Workspace) -> str | None:
    return None if workspace.host.image else shutil.which("ncu")


def read_counters(
    workspace: Workspace, request: Request[None], kernels: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Return the named kernels' counters by launch, from a fresh worker that runs `request`."""
    if not (tool := find_tool(workspace)):
        return {}
    metrics = ",".join(metric for group in METRICS.values() for metric in group)
    names = "|".join(map(re.escape, dict.fromkeys(kernels)))
    wrapper = (
        *(tool, "--csv", "--metrics", metrics, "--kernel-name", f"regex:^({names})$"),
        *("--clock-control", "none", "--target-processes", "application-only"),
    )
    worker = Worker(workspace, wrapper=wrapper)
    with contextlib.closing(worker), ignoring("reading ncu's counters", WorkerFailed):
        worker.ask(request, TIMEOUT_S)
        worker.finish(EXIT_TIMEOUT_S)  # ncu prints its table when the program ends
        return parse(worker.output(MAX_OUTPUT))
    return {}


def parse(output: str) -> dict[str, dict[str, str]]:
    launches: dict[str, dict[str, str]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        if row.get("Metric Name") and row.get("Metric Value") not in (None, "", "n/a"):
            launch = launches.setdefault(f"{row.get('Kernel Name')} ({row.get('ID')})", {})
            launch[row["Metric Name"]] = f"{row['Metric Value']} {row.get('Metric Unit')}".strip()
    return launches


def describe(launches: dict[str, dict[str, str]], groups: Collection[Group]) -> str:
    wanted = [metric for group in METRICS if group in groups for metric in METRICS[group]]
    lines = []
    for launch, values in launches.items():
        lines.append(f"Counters of {launch} (its inputs may have been zeros):")
        lines += [f"  {metric}: {values[metric]}" for metric in wanted if metric in values]
    return "\n".join(lines)
