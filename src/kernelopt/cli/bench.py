"""`kernelopt bench` runs the ordinary search over a KernelBench checkout."""

import argparse
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import kernelopt
from kernelopt.cli import flags, output
from kernelopt.engine.config import parse_duration
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Settings
from kernelopt.engine.kernelbench import problems, table
from kernelopt.engine.kernelbench.measure import Setup
from kernelopt.engine.kernelbench.precision import AS_WRITTEN, PRECISIONS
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
    add("--precision", choices=PRECISIONS, default=AS_WRITTEN, help="of both arms (default: fp32)")
    flags.add_gate_flags(parser)


def run(args: argparse.Namespace) -> int:
    chosen = problems.find(args.checkout, args.subset)
    jobs = args.jobs
    if jobs is None:
        jobs = max(1, int(len(os.sched_getaffinity(0)) / CORES_PER_JOB))
    if jobs < 1:
        raise BadInput("--jobs must be at least 1")
    seconds = parse_duration(args.stop_after) if args.stop_after else None
    setup, out = _build_setup(args), args.out
    rows = {(row.level, row.problem): row for row in table.read(out)}
    for row in rows.values():
        if (row.commit, row.precision) != (setup.commit, setup.precision):
            theirs, ours = (f"{it.commit} in {it.precision}" for it in (row, setup))
            raise BadInput(f"{out} is from commit {theirs}, not {ours}: give --out a new file")
    table.write(out, rows.values())
    waiting = [p for p in chosen if not _is_done(rows.get((p.level, p.number)), args.tuner)]
    output.progress(f"{len(waiting)} of {len(chosen)} problems to run, in {setup.runs}")
    for row in sweep(waiting, setup, jobs, seconds):
        rows[row.level, row.problem] = row
        table.write(out, rows.values())
        about = f"{row.outcome}, {row.speedup:.3f}x in {row.engine_s:.0f} s"
        output.progress(f"{row.level}/{row.problem} {row.name}: {about}")
    done = [rows[p.level, p.number] for p in chosen if (p.level, p.number) in rows]
    unfinished = len(chosen) - sum(row.outcome != "undecided" for row in done)
    _print(table.compute_means(done), unfinished, as_json=args.json)
    return 3 if unfinished or any(row.outcome == "failed" for row in done) else 0


def _is_done(row: table.Row | None, wants_tuner: bool) -> bool:
    if row is None or row.outcome in ("failed", "undecided"):
        return False
    return not (wants_tuner and row.gpu and row.over_tuner is None)


def _build_setup(args: argparse.Namespace) -> Setup:
    settings, commit = flags.read_settings(args, Settings()), args.commit or _find_commit()
    folder = default_cache().with_name("bench")
    folder.mkdir(parents=True, exist_ok=True)
    runs = args.runs or folder / codec.digest([str(args.out.resolve()), commit, settings])
    host = replace(flags.read_host(args), gpu_lock=str(folder / "gpu.lock"))
    return Setup(settings, host, runs.absolute(), commit, args.tuner, args.precision)


def _find_commit() -> str:
    """Return kernelopt's own commit, never that of a repository around a virtual environment."""
    top = Path(kernelopt.__file__).parents[2]
    if not (top / ".git").exists():
        return kernelopt.__version__
    command = ["git", "-C", str(top), "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return found or kernelopt.__version__


def _print(means: list[table.Means], unfinished: int, *, as_json: bool) -> None:
    if as_json:
        output.print_json(means=means, unfinished=unfinished)
        return
    output.say("level  half  problems  improved  failed  speedup  no algebra  roofline  vs. tuner")
    for each in means:
        counts = f"{each.problems:8}  {each.improved:8}  {each.failed:6}"
        over = f"{each.over_tuner:.3f}" if each.over_tuner else "-"
        ratios = f"{each.speedup:7.3f}  {each.speedup_without_algebra:10.3f}  {each.limit:8.3f}"
        output.say(f"{each.level:5}  {each.half:4}  {counts}  {ratios}  {over}")
    if unfinished:
        output.say(f"{unfinished} unfinished: run the same command again to go on")
