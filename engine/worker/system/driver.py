"""Tells a machine without a GPU from one whose GPU cannot be used, which must not pass quietly."""

import functools

import torch

from kernelopt.engine.core import gpus


def find_problem() -> str | None:
    """Return why the GPU is unusable, with the next step.

    The GPU's age is known only once CUDA is initialized. That is left to the first request, since
    a model's file may configure the allocator first.
    """
    if torch.cuda.is_initialized() and torch.version.hip is None:
        return _explain_unsupported()
    if not (cause := _find_cause()):
        return None
    return (
        f"this machine has an NVIDIA GPU that torch {torch.__version__} cannot use ({cause}). "
        f"{gpus.advise(cause)}"
    )


@functools.cache
def _explain_unsupported() -> str | None:
    major, minor = torch.cuda.get_device_capability(0)
    return gpus.explain_unsupported(torch.cuda.get_device_name(0), 10 * major + minor)


@functools.cache
def _find_cause() -> str | None:
    if not gpus.is_expected():
        return None
    if torch.version.cuda is None:
        return "it was not compiled with CUDA"
    if not torch.cuda.is_available():
        try:
            torch.cuda.init()  # unlike is_available, this says why
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0].partition(". ")[0]
    return None
