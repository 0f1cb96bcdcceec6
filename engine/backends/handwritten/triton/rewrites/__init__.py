"""A rewrite changes a kernel's body in place, behind a constant from `edits/switches.py`.

Switched off, the kernel must compile to the same instructions as before, which gate 1 checks.
There is then no second copy to go stale when the kernel's author changes it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import libcst as cst

from kernelopt.engine.backends.handwritten.edits.switches import LOOP_STAGES, TILES, Switch
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites import pipeline, tile
from kernelopt.engine.core.recording import Edit


class Rewrite(NamedTuple):
    switch: Switch
    applies: Callable[[Kernel], bool]
    propose: Callable[[Kernel], Iterator[Edit]]
    transformer: cst.CSTTransformer


REWRITES = {
    tile.NAME: Rewrite(TILES, tile.applies, tile.propose, tile.Transformer()),
    pipeline.NAME: Rewrite(LOOP_STAGES, pipeline.applies, pipeline.propose, pipeline.Transformer()),
}
