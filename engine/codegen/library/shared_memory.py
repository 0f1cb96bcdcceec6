"""Keeps tiles within the GPU's shared memory. The default configs were chosen for an H100's."""

from kernelopt.engine.codegen.library.choice import Choice

# KiB that one block may use, by compute capability. None: as much as an H100, so all are tried.
LIMITS_KIB = {80: 163, 87: 163, 90: None, 100: None, 103: None, 110: None}
MIN_LIMIT_KIB = 99  # of sm_86, sm_89 and sm_120, and the safe guess for a newer GPU


def fits(choice: Choice, capability: int) -> bool:
    limit_kib = LIMITS_KIB.get(capability, MIN_LIMIT_KIB)
    return limit_kib is None or choice.shared_bytes <= limit_kib * 1024


def shrink_to_fit(choice: Choice, capability: int) -> Choice:
    while choice.shrink and not fits(choice, capability):
        choice = choice.shrink()
    return choice
