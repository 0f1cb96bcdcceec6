"""Imports a patched checkout as production would, beside the same model without the patch."""

import ast
import importlib.util
import re
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelopt.engine.core import codec
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.protocol import Launches, LoadPatched
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.inductor.tap import LIBRARY_PREFIXES, find_calls
from kernelopt.engine.worker.model import pair, workload
from kernelopt.runtime.hook import active
from kernelopt.runtime.namesakes import activate_hidden

SHARED_CODE = "a part that is compiled on its own would be the same code in both of gate 3's models"
# Each version of the runtime has a namespace of its own for the operators of its forms.
OWN_OPERATORS = re.compile(r"(?<=torch\.ops\.)kernelopt_\w+")


def _load_folder(folder: Path) -> Any:
    """Activate a folder that no module imports, through its own runtime, and return that."""
    folder = folder.resolve()
    if (folder / "manifest.json").exists():  # format 1
        if (folder / "runtime.py").exists():
            runpy.run_path(str(folder / "runtime.py"))["activate"]()
    elif (folder / "__init__.py").exists():
        name = f"kernelopt_{codec.digest(str(folder))}"
        spec: Any = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        with ignoring(f"importing {folder}", ImportError):  # then it is off for its user, too
            spec.loader.exec_module(sys.modules[name])
    return active().get(folder)


class PatchedModel:
    def __init__(self, request: LoadPatched) -> None:
        self._library_calls: list[str] = []
        self._taken_over, self._adds_rewrites = 0, request.adds_rewrites
        self._stock_calls: list[str] = []  # of the latest arm, before any kernel was swapped in
        # A folder imports its parts as they are needed, and must leave the checkout as it was.
        sys.dont_write_bytecode |= sys.pycache_prefix is None
        self.pair = pair.PatchedPair(workload.load(Path(request.root), request.target))
        list(activate_hidden())  # as the first compile would
        compat.watch_wrapper_loads(self._note_library_calls)
        # Only the checkout's own activating line can have put it there. A command runs in a copy.
        folder = self.pair.workload.root / Path(request.folder).relative_to(request.root)
        self._patch = active().get(folder.resolve())
        previous = request.previous_folder
        self._previous = _load_folder(Path(previous)) if previous else None
        self._calls_by_arm: dict[str, tuple[str, ...]] = {}
        self._hits_by_arm: dict[str, Counter[str]] = {}
        for arm in ("baseline", *["second baseline"] * request.with_second_baseline, "candidate"):
            self.add_arm(arm)

    def add_arm(self, arm: str, options: dict[str, Any] | None = None) -> None:
        self._activate(arm)
        self._library_calls, self._stock_calls, self._taken_over = [], [], 0
        earlier = self._count_hits()  # a command has run with the patch until it was stopped
        compiled = self.pair.workload.compile(options)
        self._hits_by_arm[arm] = self._count_hits() - earlier
        self._calls_by_arm[arm] = tuple(self._library_calls)
        if arm == "candidate" and self._adds_rewrites:  # a rewrite is meant to change them
            self._calls_by_arm["baseline"] = tuple(self._stock_calls)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._activate(arm)  # any call may recompile
            return compiled(*args, **kwargs)

        self.pair.arms[arm] = call

    def swap(self, folder: Path) -> None:
        self._activate("baseline")
        self._patch = _load_folder(folder)
        self.add_arm("candidate")

    def _activate(self, arm: str) -> None:
        if self._patch:
            self._patch.enabled = arm == "candidate"
        if self._previous:
            self._previous.enabled = arm != "candidate"

    def _count_hits(self) -> Counter[str]:
        return Counter(self._patch.hits if self._patch else ())

    def _note_library_calls(self, path: str, wrapper: ModuleType) -> None:
        """Read the wrapper as it finally runs, whichever hooks have edited it."""
        scope, source = vars(wrapper), Path(wrapper.__file__ or path).read_text(encoding="utf-8")
        stock, lines = scope.get("_kernelopt_stock", source), source.split("\n")
        taken = [f"_kernelopt_library_{at}" in scope for at in range(1, len(lines) + 1)]
        self._taken_over += sum(taken)
        versions = zip(taken, stock.split("\n"), lines, strict=True)
        lines = [original if is_taken else line for is_taken, original, line in versions]
        self._library_calls += _list_library_calls("\n".join(lines))
        self._stock_calls += _list_library_calls(stock) if self._adds_rewrites else []

    def count_launches(self) -> Launches:
        """Count what the candidate alone launches, since only that is compared with anything."""
        hits, shared = (self._hits_by_arm[arm] for arm in ("candidate", "baseline"))
        misses = tuple(self._patch.misses) if self._patch else ("nothing activates the folder",)
        return Launches(
            hits={name: count for name, count in hits.items() if name not in shared},
            baseline_library_calls=self._calls_by_arm["baseline"],
            candidate_library_calls=self._calls_by_arm["candidate"],
            misses=(SHARED_CODE, *misses) if shared else misses,
            taken_over=self._taken_over,
            is_rewritten=self._adds_rewrites,
        )


def _list_library_calls(wrapper: str) -> list[str]:
    calls = find_calls(ast.parse(wrapper))
    texts = (ast.unparse(call) for call, name in calls if name.startswith(LIBRARY_PREFIXES))
    return [OWN_OPERATORS.sub("kernelopt", text) for text in texts]
