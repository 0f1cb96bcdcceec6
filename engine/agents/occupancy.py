"""Computes a kernel's theoretical occupancy, as CUDA's occupancy calculator does."""

from kernelopt.engine.core.measurements import Resources
from kernelopt.engine.core.types import Environment
from kernelopt.engine.processes.pool import target_capability

# By compute capability: an SM's warps, blocks and KiB of shared memory.
LIMITS = {80: (64, 32, 164), 86: (48, 16, 100), 89: (48, 24, 100), 90: (64, 32, 228)}
PARTITIONS = 4
REGISTERS_PER_PARTITION = 16384
REGISTER_UNIT = 256  # a warp's registers come in these
RESERVED_SHARED_BYTES = 1024  # for each block


def occupancy(used: Resources, environment: Environment) -> float | None:
    """Return the share of an SM's warps that can be resident, or None for an unknown GPU."""
    limits = LIMITS.get(target_capability(environment))
    if limits is None or min(used.registers, used.warps) < 1:
        return None
    warps, blocks, shared_kib = limits
    per_warp = -(-used.registers * 32 // REGISTER_UNIT) * REGISTER_UNIT
    by_registers = REGISTERS_PER_PARTITION // per_warp * PARTITIONS // used.warps
    by_shared = shared_kib * 1024 // (max(0, used.shared_bytes) + RESERVED_SHARED_BYTES)
    return min(blocks, warps // used.warps, by_registers, by_shared) * used.warps / warps
