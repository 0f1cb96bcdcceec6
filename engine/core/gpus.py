"""Detects an NVIDIA GPU without torch, and says what to do if it is unusable."""

import os
from pathlib import Path

from kernelopt.engine.core.logs import ignoring

MIN_CAPABILITY = 80
_NVIDIA = "0x10de"
_DISPLAY_CONTROLLER = "0x03"
_NO_GPU_ON_PURPOSE = "To run without the GPU, set CUDA_VISIBLE_DEVICES to an empty value"


def is_expected() -> bool:
    """Tell whether there is a GPU that has not been hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    under_wsl = Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
    return _has_devices() or under_wsl or any(map(_is_gpu, Path("/sys/bus/pci/devices").glob("*")))


def driver_version() -> str | None:
    with ignoring("reading the driver's version", OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return None


def advise(error: str) -> str:
    """Return the next step for a GPU that torch refused with `error`."""
    if "not compiled with CUDA" in error:
        fix = "Install a CUDA build of torch"
    elif "too old" in error or "insufficient" in error:
        fix = (
            "Update the NVIDIA driver (torch from PyPI needs 580 or newer), or install a torch "
            "that is built for this driver's CUDA version"
        )
    elif not _has_devices():
        fix = "Load the NVIDIA driver or, in a container, pass the GPU in with `--gpus`"
    elif not Path("/dev/nvidia-uvm").exists():
        fix = "Run `nvidia-modprobe -u -c=0` at boot: a sandbox cannot create /dev/nvidia-uvm"
    else:
        fix = "Check that `nvidia-smi` works, and that CUDA_VISIBLE_DEVICES names a GPU in its list"
    return f"{fix}. {_NO_GPU_ON_PURPOSE}"


def explain_unsupported(name: str, capability: int) -> str | None:
    """Return an error message if Triton does not support this GPU."""
    if capability >= MIN_CAPABILITY:
        return None
    return (
        f"{name} is sm_{capability}, and Triton needs sm_{MIN_CAPABILITY} (Ampere) or newer: "
        f"use another GPU. {_NO_GPU_ON_PURPOSE}"
    )


def _has_devices() -> bool:
    return Path("/dev/nvidiactl").exists() or any(Path("/dev").glob("nvidia[0-9]*"))


def _is_gpu(device: Path) -> bool:
    with ignoring(f"identifying {device}", OSError):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        return vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER)
    return False
