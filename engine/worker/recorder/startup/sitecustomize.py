"""Python runs this at the start of every process of a recorded command: it is on their path.

It imports nothing heavy. Recording begins once the user's own code has imported torch or Triton,
so that settings which the script makes before that still count.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PACKAGE = HERE.parents[3]


def _record_after_imports(root: str, folder: str) -> None:
    stock = builtins.__import__
    recorders: list[Any] = []

    def importing(
        name: str, globals: Any = None, locals: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        # A library's own imports call no launcher, and take twice as long under a profile hook.
        profile = sys.getprofile() if globals and locals is globals else None
        if pauses := profile and _is_library(globals):
            sys.setprofile(None)
        try:
            module = stock(name, globals, locals, *args, **kwargs)
        finally:
            if pauses:
                sys.setprofile(profile)
        if ("torch" in sys.modules or "triton" in sys.modules) and _is_users(globals or {}, root):
            builtins.__import__ = stock
            try:
                recorders[:] = recorders or [_start(root, folder)]
                recorders[0](str(globals.get("__file__", "/")))
            finally:
                builtins.__import__ = importing
        return module

    builtins.__import__ = importing


def _is_users(scope: dict[str, Any], root: str) -> bool:
    """Return whether the user's code is importing. Inside a library, torch may be half loaded."""
    roots = (root, os.environ.get("KERNELOPT_CHECKOUT", root))
    is_ours = str(scope.get("__file__")).startswith(roots) or scope.get("__name__") == "__main__"
    return is_ours and not _is_library(scope)


def _is_library(scope: dict[str, Any]) -> bool:
    file = str(scope.get("__file__"))
    return "site-packages" in file or file.startswith(str(PACKAGE))


def _start(root: str, folder: str) -> Any:
    if "kernelopt" not in sys.modules:
        runpy.run_path(str(HERE.parents[1] / "boot.py"))["import_kernelopt"](PACKAGE)
    from kernelopt.engine.worker.recorder.start import start

    return start(Path(root), Path(folder))


def _watch_files(root: Path) -> None:
    system = HERE.parents[1] / "system"
    runpy.run_path(str(system / "copy_on_write.py"))["install"](root)
    if listing := os.environ.get("KERNELOPT_READS"):
        roots = [root, Path(os.environ["KERNELOPT_CHECKOUT"])]
        runpy.run_path(str(system / "reads.py"))["install"](listing, roots)


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_shadowed_sitecustomize()
    _watch_files(Path(os.environ["KERNELOPT_RECORD_ROOT"]))
    _record_after_imports(os.environ["KERNELOPT_RECORD_ROOT"], os.environ["KERNELOPT_RECORD_INTO"])
