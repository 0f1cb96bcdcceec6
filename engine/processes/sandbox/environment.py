"""Chooses the environment variables that a worker inherits."""

import os
import re

from kernelopt.engine.core.redaction import has_token, is_secret_name

SANDBOX_HOME = "/home/sandbox"

# Folders and programs on the host. Bubblewrap shows them read-only; in an image they mean nothing.
HOST_PATHS = (
    "CUDA_HOME",
    "CUDA_PATH",
    "HF_HUB_CACHE",
    "LD_LIBRARY_PATH",
    "TORCH_HOME",
    "TRITON_LIBCUDA_PATH",
    "TRITON_PTXAS_PATH",
)
_HOST_ONLY = (*HOST_PATHS, "CC", "CXX", "PATH", "PYTHONPATH", "PYTHONUSERBASE")
_TUNING = ("CUBLAS", "CUDA_", "CUDNN_", "MKL_", "NVIDIA_", "OMP_", "OPENBLAS_", "PYTORCH_")
_COMPILERS = ("HELION_", "TORCH", "TRITON_")

# Ours, the runner's and those of credential agents: some are secrets, and others lead to one.
_PRIVATE_PREFIXES = (
    *("ACTIONS_", "DBOS", "DOCKER_", "GH_", "GIT_", "GITHUB_", "GPG_"),
    *("INPUT_", "KERNELOPT_", "OPENAI_", "RUNNER_", "SSH_"),
)
_URL_WITH_USER = re.compile(r"://[^/\s]+@")


def without_secrets() -> dict[str, str]:
    """Return an unconfined worker's environment. A model may read any ordinary variable."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_PRIVATE_PREFIXES)
        and not is_secret_name(name)
        and not has_token(value)
        and not _URL_WITH_USER.search(value)
    }


def for_sandbox(*, host_paths: bool) -> dict[str, str]:
    """Return only the variables that tune numeric libraries and look like no secret."""
    inherited = {
        name: value
        for name, value in without_secrets().items()
        if (host_paths if name in _HOST_ONLY else name.startswith(_TUNING + _COMPILERS))
    }
    # Inductor asks for the user's name, which an image may not know for our uid.
    fixed = {"HOME": SANDBOX_HOME, "USER": "sandbox", "LANG": "C.UTF-8", "HF_HUB_OFFLINE": "1"}
    # Lightning starts MPI if it is installed, and Open MPI's daemon would need a network.
    return {**inherited, **fixed, "OMPI_MCA_ess_singleton_isolated": "1"}
