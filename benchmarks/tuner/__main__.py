"""kernelopt and Helion's `quick` tuner on examples/helion-kernels, one after the other.

python -m benchmarks.tuner RUN_DIR benchmarks/results/kernels.csv

Both start from Helion's default config, with empty caches and the machine to themselves.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rows import add_commit_flag, save_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "helion-kernels"


def optimize(run, folder, names):
    """The result, and the seconds that belong to no one kernel: start-up and recording."""
    checkout = shutil.copytree(EXAMPLE, folder / "example")
    # The tuner keeps any gain, however small.
    flags = ["--out", run, "--min-speedup", "1.01", "--", "python", "bench.py", *names]
    env = {**os.environ, "XDG_CACHE_HOME": str(folder / "ours"), "KERNELOPT_MEMORY": "off"}
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "kernelopt", "optimize", *flags], cwd=checkout, env=env)
    seconds = time.monotonic() - started
    result = json.loads((run / "result.json").read_text())
    return result, seconds - sum(target["engine_s"] for target in result["targets"])


def start_tuner(run, folder):
    """It does its imports, which its time leaves out, and then waits to be given names."""
    caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HELION_CACHE_DIR")
    env = {**os.environ, **{name: str(folder / name) for name in caches}}
    env["PYTHONPATH"] = os.pathsep.join([str(EXAMPLE), env.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "benchmarks.tuner.quick", run]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes)


def tune(tuner, names):
    """Yields each kernel's figures as soon as they are known."""
    with tuner.stdin:
        tuner.stdin.write(" ".join(names))
    yield from (json.loads(line) for line in tuner.stdout if line.startswith("{"))


def row(target, result, shared_s, found, commit):
    is_improved = target["outcome"] == "improved"
    call, gpu_ms = found["call"], found["gpu_ms"]
    return {
        "name": f"helion/{found['name']}",
        "outcome": target["outcome"],
        "speedup": f"{call['speedup'] if is_improved else 1:.3f}",
        "baseline_ms": f"{call['baseline_ms']:.4f}",
        "optimized_ms": f"{call['optimized_ms' if is_improved else 'baseline_ms']:.4f}",
        "engine_s": f"{target['engine_s'] + shared_s:.1f}",  # each is charged all that they share
        **{key: result["environment"][key] for key in ("gpu", "torch")},
        "commit": commit,
        "change": "; ".join(each["description"] for each in target["replacements"]),
        **{f"{arm}_gpu_ms": f"{ms:.4f}" for arm, ms in gpu_ms.items()},
        "tuner_s": f"{found['tuner_s']:.1f}",
        "tuner_verifying_s": f"{found['verifying_s']:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--kernels", nargs="+", default=[], help="only these of the example's")
    add_commit_flag(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, start_tuner(arguments.run, Path(folder)) as tuner:
        result, shared_s = optimize(arguments.run, Path(folder), arguments.kernels)
        targets = {target["name"].rpartition(":")[2]: target for target in result["targets"]}
        if any(target["outcome"] not in ("improved", "kept") for target in targets.values()):
            return "kernelopt did not measure every kernel"
        rows = []
        for found in tune(tuner, targets):
            rows.append(row(targets[found["name"]], result, shared_s, found, arguments.commit))
            print(rows[-1], flush=True)
            save_rows(arguments.out, rows, "helion/")
    return int(len(rows) < len(targets))


if __name__ == "__main__":
    sys.exit(main())
