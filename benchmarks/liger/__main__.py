"""Runs `kernelopt optimize` on an unmodified Liger-Kernel, and then Liger's tests on the patch.

python -m benchmarks.liger LIGER_CHECKOUT RUN_DIR benchmarks/results/kernels.csv
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.rows import add_commit_flag, save_rows

WORKLOAD = Path(__file__).with_name("workload.py")
PREFIX = "liger/"


def optimize(checkout, run, ops, flags):
    command = ["optimize", "--out", run, *flags, "--", "python", WORKLOAD, *ops]
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "XDG_CACHE_HOME": cache, "KERNELOPT_MEMORY": "off"}
        subprocess.run([sys.executable, "-m", "kernelopt", *command], cwd=checkout, env=env)
        env["TRITON_CACHE_DIR"] = f"{cache}/kernelopt/cache/triton"
        env["PYTHONPATH"] = os.pathsep.join([str(checkout / "src"), env.get("PYTHONPATH", "")])
        retime = [sys.executable, "-m", "benchmarks.liger.retime", run, *ops]
        subprocess.run(retime, env=env, check=True)
    return (json.loads((run / name).read_text()) for name in ("result.json", "retimed.json"))


def row(target, result, retimed, commit):
    places = [region["id"].rpartition(":")[0] for region in target["regions"]]
    timing = retimed[places[0]] if places else {}
    is_improved = target["outcome"] == "improved"
    times = ("baseline_ms", "optimized_ms" if is_improved else "baseline_ms")
    before, after = (f"{timing[key]:.4f}" if timing else "" for key in times)
    timed = [each for each in timing.get("other_rows", ()) if "speedup" in each]
    return {
        "name": PREFIX + target["name"].rpartition(":")[2],
        "outcome": target["outcome"],
        "speedup": f"{timing['speedup'] if is_improved else 1:.3f}",
        "baseline_ms": before,
        "optimized_ms": after,
        "engine_s": f"{target['engine_s']:.1f}",
        **{key: result["environment"][key] for key in ("gpu", "torch")},
        "commit": commit,
        "change": "; ".join(each["description"] for each in target["replacements"]),
        "other_rows": "; ".join("{speedup:.3f} at {rows}".format_map(each) for each in timed),
    }


def run_tests(checkout, run):
    patched = sorted((run / "patch").rglob("*.py"))
    tests = [f"test/transformers/test_{file.name}" for file in patched]
    with tempfile.TemporaryDirectory() as copy:
        for source in (checkout, run / "patch") if patched else ():
            shutil.copytree(source, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "-rf", "--tb=line", *tests]
        return subprocess.run(command, cwd=copy).returncode if patched else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkout", "run", "out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--ops", nargs="+", default=[], help="only these of the workload's")
    add_commit_flag(parser)
    arguments, flags = parser.parse_known_args()
    result, retimed = optimize(arguments.checkout, arguments.run, arguments.ops, flags)
    rows = [row(target, result, retimed, arguments.commit) for target in result["targets"]]
    save_rows(arguments.out, rows, PREFIX)
    return run_tests(arguments.checkout, arguments.run)


if __name__ == "__main__":
    sys.exit(main())
