"""Small launches that do not depend on each other become one, with a range of programs for each."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers.configs import described
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.core.plan import (
    Argument,
    Candidate,
    LaunchPlan,
    Region,
    Step,
    evaluate,
    make_module,
)

NAME = "abreast"
MOST_BYTES = 32 << 20  # beside more work than this, a launch costs little
PLACE = ("program_x", "program_y", "program_z")


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    # Without a GPU the longest region wins, and this would crowd out every rewritten kernel.
    if tuner.has_gpu and (plan := as_one_launch(tuner.site.region)):
        about = f"{len(tuner.site.region.kernels)} independent launches as one"
        yield [Candidate(plan, NAME, described(about, plan))]


def as_one_launch(region: Region) -> LaunchPlan | None:
    """Each kernel keeps its code and its blocks, and is told its place in its own grid."""
    steps = region.baseline.steps
    is_small = not region.sizes and region.bytes_moved <= MOST_BYTES
    if len(steps) < 2 or not is_small or not _are_independent(region):
        return None
    arguments: dict[str, Argument] = {}
    lines, start = ["program = tl.program_id(0)"], 0
    tree = ast.parse(region.baseline.source)
    texts = {f.name: ast.unparse(f) for f in tree.body if isinstance(f, ast.FunctionDef)}
    for number, step in enumerate(steps):
        grid = [evaluate(axis, step.constants) for axis in step.grid]
        texts[step.kernel] = _told_its_place(texts[step.kernel], step.kernel, grid)
        passed = [*_place(start, grid), *_passed(step, number, arguments)]
        start += math.prod(grid)
        lines.append(f"{'elif' if number else 'if'} program < {start}:")
        lines.append(f"    {step.kernel}({', '.join(passed)})")
    name = f"{steps[-1].kernel.rpartition('_')[0]}_abreast"
    body = "".join(f"    {line}\n" for line in lines)
    main = f"@triton.jit\ndef {name}({', '.join(arguments)}):\n{body}"
    options = {**steps[-1].options, "num_warps": max(step.options["num_warps"] for step in steps)}
    launch = Step(name, tuple(arguments.values()), {}, (str(start), "1", "1"), options)
    return LaunchPlan(make_module([*(f"{text}\n" for text in texts.values()), main]), (launch,))


def _are_independent(region: Region) -> bool:
    """No buffer that is written is passed to two of them."""
    users = Counter(
        buffer
        for step in region.baseline.steps
        for buffer in {region.pointers[int(a.value[1:])].buffer for a in _pointers(step)}
    )
    return all(count == 1 for buffer, count in users.items() if region.buffers[buffer].is_written)


def _pointers(step: Step) -> list[Argument]:
    return [argument for argument in step.arguments if argument.is_pointer]


def _told_its_place(text: str, name: str, grid: Sequence[int]) -> str:
    text = re.sub(r"tl\.program_id\((\d)\)", lambda found: PLACE[int(found[1])], text)
    text = re.sub(r"tl\.num_programs\((\d)\)", lambda found: str(grid[int(found[1])]), text)
    return text.replace(f"def {name}(", f"def {name}({', '.join(PLACE)}, ")


def _place(start: int, grid: Sequence[int]) -> Iterator[str]:
    rest = f"(program - {start})" if start else "program"
    for size in grid:
        yield f"{rest} % {size}"
        rest += f" // {size}" if size > 1 else ""


def _passed(step: Step, number: int, arguments: dict[str, Argument]) -> Iterator[str]:
    """Its arguments by keyword. Those that are no constants join the launch's own."""
    for argument in step.arguments:
        name = f"{argument.name}_{number}"
        arguments[name] = replace(argument, name=name)
        yield f"{argument.name}={name}"
    yield from (f"{name}={value!r}" for name, value in step.constants.items())
