"""`kernelopt bench`: the ordinary search over a KernelBench checkout."""

import argparse
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import kernelopt
from kernelopt.cli import shared
from kernelopt.engine.config import parse_duration
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Settings
from kernelopt.engine.kernelbench import problems, table
from kernelopt.engine.kernelbench.measure import Setup
from kernelopt.engine.kernelbench.sweep import sweep
from kernelopt.engine.processes.workspace import default_cache

CORES_PER_JOB = 1.5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkout", type=Path, metavar="KERNELBENCH", help="a checkout of KernelBench")
    add("subset", nargs="*", metavar="LEVEL[/NUMBER,…]", help="default: levels 1 to 3")
    add("--out", metavar="CSV", type=Path, required=True, help="results; a sweep resumes from it")
    add("--runs", metavar="DIR", type=Path, help="for run directories (default: in your cache)")
    add("--jobs", metavar="N", type=int, help="problems at once (default: by the number of cores)")
    add("--tuner", action="store_true", help="also time Inductor's own tuner, side by side")
    add("--stop-after", metavar="TIME", help="leave what is unfinished then for the next call")
    add("--commit", help="kernelopt's own, where git cannot tell")
    add("--library-calls", choices=("keep", "compete"), help="whether cuBLAS and cuDNN calls stay")
    shared.add_gate_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    chosen = problems.find(arguments.checkout, arguments.subset)
    jobs = arguments.jobs
    if jobs is None:
        jobs = max(1, int(len(os.sched_getaffinity(0)) / CORES_PER_JOB))
    if jobs < 1:
        raise BadInput("--jobs must be at least 1")
    seconds = parse_duration(arguments.stop_after) if arguments.stop_after else None
    setup, out = _setup(arguments), arguments.out
    rows = {(row.level, row.problem): row for row in table.read(out)}
    if other := next((row.commit for row in rows.values() if row.commit != setup.commit), None):
        raise BadInput(f"{out} is from commit {other}, not {setup.commit}: give --out a new file")
    table.write(out, rows.values())
    waiting = [p for p in chosen if not _is_done(rows.get((p.level, p.number)), arguments.tuner)]
    shared.progress(f"{len(waiting)} of {len(chosen)} problems to run, in {setup.runs}")
    for row in sweep(waiting, setup, jobs, seconds):
        rows[row.level, row.problem] = row
        table.write(out, rows.values())
        about = f"{row.outcome}, {row.speedup:.3f}x in {row.engine_s:.0f} s"
        shared.progress(f"{row.level}/{row.problem} {row.name}: {about}")
    done = [rows[p.level, p.number] for p in chosen if (p.level, p.number) in rows]
    unfinished = len(chosen) - sum(row.outcome != "undecided" for row in done)
    _print(table.compute_means(done), unfinished, as_json=arguments.json)
    return 3 if unfinished or any(row.outcome == "failed" for row in done) else 0


def _is_done(row: table.Row | None, wants_tuner: bool) -> bool:
    if row is None or row.outcome in ("failed", "undecided"):
        return False
    return not (wants_tuner and row.gpu and row.over_tuner is None)


def _setup(arguments: argparse.Namespace) -> Setup:
    settings, commit = shared.settings_from(arguments, Settings()), arguments.commit or _commit()
    folder = default_cache().with_name("bench")
    folder.mkdir(parents=True, exist_ok=True)
    runs = arguments.runs or folder / codec.digest([str(arguments.out.resolve()), commit, settings])
    host = replace(shared.host_from(arguments), gpu_lock=str(folder / "gpu.lock"))
    return Setup(settings, host, runs.absolute(), commit, arguments.tuner)


def _commit() -> str:
    """Only this package's own repository can tell, not one that a virtual environment lies in."""
    top = Path(kernelopt.__file__).parents[2]
    if not (top / ".git").exists():
        return kernelopt.__version__
    command = ["git", "-C", str(top), "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return found or kernelopt.__version__


def _print(means: list[table.Means], unfinished: int, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"schema": 1, "means": codec.encode(means), "unfinished": unfinished}))
        return
    shared.say(
        "level  half  problems  improved  failed  speedup  no algebra  limit  over the tuner"
    )
    for each in means:
        counts = f"{each.problems:8}  {each.improved:8}  {each.failed:6}"
        over = f"{each.over_tuner:.3f}" if each.over_tuner else "-"
        ratios = f"{each.speedup:7.3f}  {each.speedup_without_algebra:10.3f}  {each.limit:5.3f}"
        shared.say(f"{each.level:5}  {each.half:4}  {counts}  {ratios}  {over}")
    if unfinished:
        shared.say(f"{unfinished} unfinished: run the same command again to go on")
