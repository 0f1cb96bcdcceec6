"""Proposes the edits that won for the same kernel in earlier runs."""

import ast
import contextlib
from collections.abc import Iterator, Sequence

from kernelopt.engine.backends.handwritten.study import KernelStudy
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.core import codec
from kernelopt.engine.core.recording import Edit
from kernelopt.engine.store.tuning_cache import CacheKey


def family(kernel: Kernel) -> str:
    """Of its code, so that no body is offered for a kernel that has changed since."""
    return codec.digest(ast.dump(kernel.tree) if kernel.tree else kernel.name)


def topic(study: KernelStudy) -> CacheKey:
    return CacheKey("triton", family(Kernel.of(study.source, study.case)), study.environment.gpu)


def propose(study: KernelStudy) -> Iterator[Sequence[Edit]]:
    edits = []
    for known in study.memory.get(topic(study)).winners:
        with contextlib.suppress(codec.DecodeError):
            edit = codec.decode(Edit, known.payload)
            fits = known.case == study.case.id or not (edit.body or edit.grid)
            if fits and edit.rewrite in (None, *REWRITES):
                edits.append(edit)
    yield edits
