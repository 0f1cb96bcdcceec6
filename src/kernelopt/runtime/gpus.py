"""Tells whether a GPU is like the one that an entry was verified on."""

import torch

from .targets import Entry


def capability_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def count_multiprocessors(device: torch.device) -> int:
    """Count the SMs. On a CPU, a few make each program of a persistent kernel loop."""
    if device.type != "cuda":
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def other_gpu(entry: Entry) -> str:
    return f"verified on another GPU, {entry['gpu']}"


def is_for_gpu(entry: Entry, device: torch.device) -> bool:
    """Tell whether the GPU is alike. What is faster on an L40S may not be on an L4."""
    if device.type != "cuda":
        return True
    if entry["capability"] != capability_of(device):
        return False
    gpu = torch.cuda.get_device_properties(device)
    if entry["multiprocessors"] is None:
        return bool(gpu.name == entry["gpu"])
    return bool(gpu.multi_processor_count == entry["multiprocessors"])
