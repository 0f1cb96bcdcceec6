"""Discovery over whole repositories, against a text search.

    python -m benchmarks.discovery CHECKOUT… > benchmarks/results/discovery.csv

Each repository is taken as one pull request that adds all of it. The text search finds functions
under `@triton.jit` or `@helion.kernel`. Each must be named as a kernel, unless it is a helper: a
function that its file never launches, and that discovery knows as a jit function all the same.
"""

import csv
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.kernels import Kernels
from kernelopt.bot.discovery.symbols import Symbols
from kernelopt.bot.discovery.tree import SourceTree
from kernelopt.bot.git.repository import Repository
from kernelopt.engine.config import Config

DECORATED = re.compile(r"^ *@(?:triton\.jit|helion\.kernel)\b.*?^ *def (\w+)", re.M | re.S)
IDENTITY = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com")


def as_one_change(checkout: Path, folder: Path) -> tuple[Repository, str, str]:
    """A repository with an empty commit, and the checkout's files on top of it."""
    Repository(folder).run("clone", "--quiet", "--bare", "--shared", str(checkout.resolve()), ".")
    repo = Repository(folder)
    base = repo.run_text(*IDENTITY, "commit-tree", "-m", "Nothing", repo.run_text("mktree"))
    head = repo.run_text(*IDENTITY, "commit-tree", "-m", "All", "-p", base, "HEAD^{tree}")
    return repo, base, head


def cpu_s() -> float:
    """Of this process and of git."""
    return sum(os.times()[:4])


def measure(checkout: Path, folder: Path) -> dict[str, object]:
    repo, base, head = as_one_change(checkout, folder)
    started, started_cpu = time.perf_counter(), cpu_s()
    targets = changes.find_targets(repo, base, head, Config())
    wall, cpu = time.perf_counter() - started, cpu_s() - started_cpu
    named = {target.name for target in targets if target.kind != "model"}

    tree = SourceTree(repo, head)
    texts = dict(tree.read_text(tree.paths))
    found = {(path, name) for path, text in texts.items() for name in DECORATED.findall(text)}
    jit = Kernels(Symbols(tree), {path for path, _ in found}).jit_functions()
    known = {(symbol.path, symbol.key.rpartition(".")[2]) for symbol in jit}
    unnamed = {(path, name) for path, name in found if f"{path}:{name}" not in named}
    helpers = {(p, name) for p, name in unnamed & known if not re.search(rf"\b{name}\[", texts[p])}
    for path, name in sorted(unnamed - helpers):
        print(f"missed {path}:{name}", file=sys.stderr)
    return {
        "name": checkout.resolve().name,
        "revision": repo.resolve("HEAD")[:8],
        "files": len(texts),
        "text_search": len(found),
        "helpers": len(helpers),
        "missed": len(unnamed - helpers),
        "named": len(named),
        "wall_s": round(wall, 2),
        "cpu_s": round(cpu, 2),
    }


def main(checkouts: list[str]) -> int:
    if not checkouts:
        sys.exit(__doc__)
    rows = []
    for checkout in checkouts:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(Path(checkout), Path(folder)))
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return int(any(row["missed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
