"""Runs `kernelopt optimize` on KernelBench problems, one at a time, each with empty caches.

python -m benchmarks.problems KERNELBENCH_CHECKOUT OUT.csv 1/39 1/43
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gates.rig import write_csv


def optimize(checkout, name, commit, flags):
    level, problem = name.split("/")
    [file] = (checkout / "KernelBench" / f"level{level}").glob(f"{problem}_*.py")
    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "kernelopt", "optimize", file, "--json", *flags],
            env={**os.environ, "XDG_CACHE_HOME": cache},
            stdout=subprocess.PIPE,
        )
        wall_s = time.monotonic() - started
    result = json.loads(done.stdout)
    [target] = result["targets"]
    case = target["cases"][0] if target["outcome"] == "improved" else {}
    print(name, target["outcome"], target["reason"], target["cases"], f"{wall_s:.0f} s", flush=True)
    return {
        "level": level,
        "problem": problem,
        "outcome": target["outcome"],
        "speedup": f"{case.get('speedup', 1):.3f}",
        **{key: f"{case[key]:.4f}" if case else "" for key in ("baseline_ms", "optimized_ms")},
        "engine_s": f"{result['engine_s']:.1f}",
        "wall_s": f"{wall_s:.1f}",
        **{key: (result["environment"] or {}).get(key) for key in ("gpu", "torch")},
        "commit": commit,
        "change": "; ".join(each["description"] for each in target["replacements"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out")
    parser.add_argument("problems", nargs="+", metavar="LEVEL/NUMBER")
    parser.add_argument("--commit", help="kernelopt's, where git cannot tell")
    arguments, flags = parser.parse_known_args()
    commit = arguments.commit or subprocess.getoutput("git rev-parse --short HEAD")
    rows = []
    for name in arguments.problems:
        rows.append(optimize(arguments.checkout, name, commit, flags))
        write_csv(arguments.out, rows)


if __name__ == "__main__":
    main()
