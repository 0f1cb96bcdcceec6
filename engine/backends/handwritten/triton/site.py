"""A launch of a `@triton.jit` kernel as a site."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from kernelopt.engine.backends.handwritten.edits.domains import Domain, parse_fact
from kernelopt.engine.backends.handwritten.edits.splices import File
from kernelopt.engine.backends.handwritten.rows import formulas
from kernelopt.engine.backends.handwritten.site import CaseSite
from kernelopt.engine.backends.handwritten.triton import blocks
from kernelopt.engine.backends.handwritten.triton.dataflow import Body
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.render import name_sibling, render
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.core import codec, syntax
from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.plan import FREE_OPTIONS
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Edit, Launch, RowRange
from kernelopt.engine.gates import allowlist, static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.search.tuner import Tuner
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey

HINTS = ("multiple_of", "max_contiguous", "max_constancy", "assume")


class TritonSite(CaseSite):
    render = staticmethod(render)

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel.of(self.source, self.case)

    @property
    def body(self) -> str | None:
        """Return the kernel's `def` without decorators, if an edit may give it another body."""
        tree = self.kernel.tree
        return File(self.source).read(tree) if tree and self.kernel.is_rewritable else None

    @property
    def cache_key(self) -> CacheKey:
        # The family is the kernel's code, so no body is offered for one that has changed since.
        tree, gpu = self.kernel.tree, self.context.environment.gpu
        return CacheKey("triton", codec.digest(ast.dump(tree) if tree else self.kernel.name), gpu)

    def check(self, candidate: Edit) -> None:
        kernel, edit = self.kernel, candidate
        switches = {REWRITES[edit.rewrite].switch.name} if edit.rewrite else set()
        for name, value in edit.settings.items():
            is_known = name in FREE_OPTIONS or name in switches or name in kernel.step.constants
            if not is_known or name in kernel.site.derived or type(value) not in (int, bool, str):
                raise Refusal("contract", f"it may not set {name} to {value!r}")
        if edit.grid is not None:
            if kernel.site.grid_reads is not None or not 1 <= len(edit.grid) <= 3:
                raise Refusal("grid", "only a grid that is a plain tuple can be replaced by one")
            static.check_grid(kernel.name, (*edit.grid, 1, 1)[:3])
        if edit.body is not None:
            _check_body(kernel, edit)
        elif not edit.rewrite:
            blocks.check(kernel, edit)
        elif not REWRITES[edit.rewrite].applies(kernel):
            raise Refusal("contract", f"{edit.rewrite} is not safe for {kernel.name}")

    def compile_jobs(self, candidate: Edit) -> Sequence[KernelJob]:
        call, launch, step, edit = self.case.call, self.case.launch, self.kernel.step, candidate
        root = str(self.context.workspace.root)
        source = self.rendered(edit) if launch.path == call.path else None
        original = KernelJob(
            step, source, launch.path, root=root, home=call.home, composites=launch.composites
        )
        if edit is self.baseline:
            return [original]
        options = {name: value for name, value in edit.settings.items() if name in FREE_OPTIONS}
        only_options = options.keys() - step.constants.keys()
        constants = {name: v for name, v in edit.settings.items() if name not in only_options}
        x, y, z, *_ = map(str, (*(edit.grid or step.grid), 1, 1))
        step = replace(
            step,
            kernel=name_sibling(step.kernel, edit) if edit.body else step.kernel,
            constants=step.constants | constants,
            options=step.options | options,
            grid=(x, y, z),
        )
        return [replace(original, step=step), *([original] if edit.rewrite else [])]

    def check_binaries(
        self, candidate: Edit, built: Sequence[Binary], baseline: Sequence[Binary]
    ) -> None:
        static.check_edited(built[0], baseline[0])
        if candidate.body and baseline[0].wide_offsets and not built[0].wide_offsets:
            raise Refusal("overflow", "it has 32-bit offsets, and the original has 64-bit ones")
        if candidate.rewrite and built[1].digest != baseline[0].digest:
            detail = built[1].error or "other instructions than before"
            raise Refusal("neutral", f"with the rewrite switched off, it compiles to {detail}")

    def encode(self, candidate: Edit) -> Any:
        return codec.encode(candidate)

    def decode(self, cached: CachedWinner) -> Edit:
        edit = codec.decode(Edit, cached.payload)
        if edit.rewrite not in (None, *REWRITES):
            raise codec.DecodeError(f"there is no rewrite called {edit.rewrite}")
        return edit

    def took_effect(self, edit: Edit, launches: Sequence[Launch]) -> bool:
        name = self.case.launch.kernel
        kernel = name_sibling(name, edit) if edit.body else name
        steps = [launch.step for launch in launches if launch.step and launch.kernel == kernel]
        return any(edit.settings.items() <= (s.constants | s.options).items() for s in steps)

    @staticmethod
    def read_domain(launch: Launch) -> Domain:
        assert launch.site
        return Domain(dict(launch.site.facts), launch.site.overlap)

    def widen(self, edit: Edit, rows: RowRange) -> Edit | None:
        # No guard sees what a heuristic sets, and at some count that may be code that no gate ran.
        if self.kernel.site.derived and (edit.body or edit.settings.keys() - FREE_OPTIONS):
            return None
        count = formulas.find_count(rows.facts)
        grid = self._scale_grid(edit.grid, rows, is_exact=not edit.body) if edit.grid else None
        if not count or (edit.grid and not grid):
            return None
        return replace(edit, rows=replace(rows, count=count, grid=grid))

    def _scale_grid(self, grid: Sequence[int], rows: RowRange, *, is_exact: bool) -> str | None:
        """Keep each axis in the ratio to the author's that it has for the recorded call."""
        kernel = self.kernel
        flags = syntax.find_guard_flags(kernel.launcher)
        written = ast.unparse(syntax.strip_edits(syntax.split_launch(kernel.launch)[1], flags))
        axes = [*map(ast.unparse, getattr(parse_fact(rows.facts[written]), "elts", ())), "1", "1"]
        ratios = [*map(Fraction, grid, map(int, kernel.step.grid))]
        # Blocks differ by powers of two. Another ratio is one of ragged ends, and may fall short.
        rounded = (ratio for axis, ratio in zip(axes, ratios, strict=False) if "//" in axis)
        if not is_exact and any((it.numerator * it.denominator).bit_count() != 1 for it in rounded):
            return None
        scaled = [*map(formulas.scale, axes, ratios)]
        return f"({', '.join(scaled)}{',' * (len(scaled) == 1)})"

    def describe_code(self, launches: Sequence[Launch]) -> object:
        """An autotuner's choice does not count, since an edit fixes it."""
        chosen, name = self.kernel.site.chosen, self.kernel.name
        steps = [it.step for it in launches if it.step and it.kernel.startswith(name)]
        return [
            (
                {k: v for k, v in (step.constants | step.options).items() if k not in chosen},
                [argument.type for argument in step.arguments],
            )
            for step in steps
        ]


TritonTuner = Tuner[TritonSite, Edit]


def _check_body(kernel: Kernel, edit: Edit) -> None:
    if not kernel.is_rewritable or kernel.tree is None or edit.rewrite:
        raise Refusal("contract", f"the body of {kernel.name} cannot be replaced")
    match allowlist.parse(edit.body or "").body:
        case [ast.FunctionDef() as function]:
            allowlist.check_body(function, kernel.tree)
        case _:
            raise Refusal("allowlist", "the source must be one function, and nothing else")
    if _find_hints(function) - _find_hints(kernel.tree):
        raise Refusal("contract", "it adds a hint about alignment or values, which no guard checks")


def _find_hints(function: ast.FunctionDef) -> set[str]:
    return set(map(ast.unparse, Body(function).calls(*HINTS)))
