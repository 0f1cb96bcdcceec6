"""A rewrite changes a kernel's body in place, behind a constant from `edits/switches.py`.

Switched off, the kernel must compile to the same instructions as before, which gate 1 checks.
There is then no second copy to go stale when the kernel's author changes it.
"""

from collections.abc import Iterator
from typing import Protocol

import libcst as cst

from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites.pipeline import Pipeline
from kernelopt.engine.backends.handwritten.triton.rewrites.tile import Tile
from kernelopt.engine.core.recording import Edit


class Rewrite(Protocol):
    name: str
    switch: str  # the `tl.constexpr` parameter that it adds
    off: int | None

    def applies(self, kernel: Kernel) -> bool: ...

    def edits(self, kernel: Kernel) -> Iterator[Edit]: ...

    def transformer(self) -> cst.CSTTransformer: ...


_ALL: tuple[Rewrite, ...] = (Tile(), Pipeline())
REWRITES = {rewrite.name: rewrite for rewrite in _ALL}
