"""Fuses small, independent launches into one, which gives each a range of its programs."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers.recipes import make_candidate
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.ir import Unsupported, require
from kernelopt.engine.codegen.tidy import tidy_compiled
from kernelopt.engine.core import plan
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Argument, Candidate, LaunchPlan, Region, Step
from kernelopt.engine.core.types import Recipe

NAME = "abreast"  # as stored results have it
RULE = "horizontal-fusion"
MAX_BYTES = 32 << 20  # beside more work than this, a launch costs little


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    with ignoring(f"horizontal fusion of {tuner.site.name}", Unsupported):
        # Without a GPU the longest region wins, and this would crowd out every rewritten kernel.
        require(tuner.has_gpu, "there is no GPU")
        # Inductor's autotuner chose these, and may choose others next time.
        configs = [step.config for step in tuner.site.region.baseline.steps]
        recipe = Recipe(NAME, RULE, {"launches": len(configs), "launch_configs": configs})
        yield [make_candidate(fuse_horizontally(tuner.site.region), recipe)]


def fuse_horizontally(region: Region) -> LaunchPlan:
    """Return one launch in which each kernel keeps its code, its blocks and its program ids."""
    steps = region.baseline.steps
    require(len(steps) > 1, "it is one launch already")
    require(not region.sizes and region.bytes_moved <= MAX_BYTES, "its sizes are dynamic or large")
    require(_are_independent(region), "its launches share a buffer that is written")
    arguments: dict[str, Argument] = {}
    lines, start = ["program = tl.program_id(0)"], 0
    parts = tidy_compiled(region.baseline, lifts_sizes=False)
    tree = ast.parse(parts.source)
    functions = {f.name: f for f in tree.body if isinstance(f, ast.FunctionDef)}
    texts = {name: ast.unparse(function) for name, function in functions.items()}
    for number, step in enumerate(parts.steps):
        grid = [plan.evaluate(axis, step.constants) for axis in step.grid]
        texts[step.kernel] = _take_program_ids(texts[step.kernel], step.kernel, grid)
        own = {a.name: replace(a, name=f"{a.name}_{number}") for a in step.arguments}
        arguments |= {argument.name: argument for argument in own.values()}
        given = {to: a.name for to, a in own.items()}
        given |= {name: repr(value) for name, value in step.constants.items()}
        passed = [given[parameter.arg] for parameter in functions[step.kernel].args.args]
        ids = ", ".join(_write_program_ids(start, grid))
        start += math.prod(grid)
        lines.append(f"{'elif' if number else 'if'} program < {start}:")
        lines += [f"    ids = {ids}", f"    {step.kernel}(ids, {', '.join(passed)})"]
    name = f"{plan.KERNEL_PREFIX}side_by_side"
    body = "".join(f"    {line}\n" for line in lines)
    main = f"@triton.jit\ndef {name}({', '.join(arguments)}):\n{body}"
    options = {**steps[-1].options, "num_warps": max(step.options["num_warps"] for step in steps)}
    launch = Step(name, tuple(arguments.values()), {}, (str(start), "1", "1"), options)
    about = f"{ast.get_docstring(tree)}\n\nEach part is independent, and gets a range of programs."
    source = plan.make_module([*(f"{text}\n" for text in texts.values()), main], about)
    return LaunchPlan(source, (launch,))


def _are_independent(region: Region) -> bool:
    users = Counter(
        buffer
        for step in region.baseline.steps
        for buffer in {region.get_pointer(a.value).buffer for a in step.arguments if a.is_pointer}
    )
    return all(count == 1 for buffer, count in users.items() if region.buffers[buffer].is_written)


def _take_program_ids(text: str, name: str, grid: Sequence[int]) -> str:
    text = re.sub(r"tl\.program_id\((\d)\)", r"ids[\1]", text)
    text = re.sub(r"tl\.num_programs\((\d)\)", lambda found: str(grid[int(found[1])]), text)
    return text.replace(f"def {name}(", f"def {name}(ids, ")


def _write_program_ids(start: int, grid: Sequence[int]) -> Iterator[str]:
    rest = f"(program - {start})" if start else "program"
    for size in grid:
        yield f"{rest} % {size}"
        rest += f" // {size}" if size > 1 else ""
