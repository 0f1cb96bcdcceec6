"""Compiles a recorded launch as Triton itself would, so that the launch finds it in the cache."""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from kernelopt.engine.core.plan import Argument, Step
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.worker.compile import composites
from kernelopt.engine.worker.errors import UserCodeError, blame_user
from kernelopt.engine.worker.system import variants


def prepare(job: KernelJob) -> None:
    """Imports once, before forking. An error shows again in the fork, which reports it."""
    root = Path(job.root or "")
    with contextlib.suppress(UserCodeError), blame_user(root):
        variants.load(root, job.path or "", job.home)


def definitions(job: KernelJob, file: Path) -> object:
    module = variants.load(Path(job.root or ""), job.path or "", job.home)
    return SimpleNamespace(**variants.namespace(module, file)) if job.source else module


def compile_as_launched(kernel: Any, step: Step, constants: dict[str, Any], capability: int) -> Any:
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    values = {argument.name: _like(argument) for argument in step.arguments}
    settings = constants | step.options  # a kernel may have `num_warps` as a parameter
    return kernel.run(grid=None, warmup=True, **values, **settings)


def _like(argument: Argument) -> object:
    if argument.is_pointer:
        return composites.pointer(argument.value, is_aligned=argument.divisible)
    if argument.value in ("True", "False"):
        return argument.value == "True"
    return int(argument.value) if argument.value else 0.5
