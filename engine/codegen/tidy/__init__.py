"""Makes a plan's kernels fit to be read, before any gate sees them.

The kernels are the functions whose names start with `kernelopt_`. Templates and other helpers keep
their text. A tidy plan compiles to the same instructions as before.
"""

import ast
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.codegen.ir import Stage, Unsupported
from kernelopt.engine.codegen.ir.operators import FP32
from kernelopt.engine.codegen.ir.values import TRUE, Load, is_cast
from kernelopt.engine.codegen.parse_triton import parse_kernel
from kernelopt.engine.codegen.tidy import simplify
from kernelopt.engine.codegen.tidy.formula import write_formulas
from kernelopt.engine.codegen.tidy.sizes import lift_sizes
from kernelopt.engine.core import syntax
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import KERNEL_PREFIX, Constant, LaunchPlan, Step, make_module

MAX_TITLE = 32
# Inductor's names have these words, which say nothing of what a kernel computes.
NOISE = re.compile(
    r"(?<![^_])(kernelopt|fused|native|legit|no_training|functional|unsafe|to_copy|low_memory"
    r"|with(_[a-z]+)?|prepare|online|view|\d+)(?![^_])"
)
LIBRARY_CALLS = re.compile(r"(?<![^_])(convolution|addmm|bmm|mm)(?![^_])")


def make_title(kernel: str) -> str:
    """Return `batch_norm_relu` for `kernelopt_fused__native_batch_norm_legit_relu_0`."""
    words = NOISE.sub("", kernel)
    # Inductor also names a kernel after the library call that it serves.
    own = re.findall(r"[^_]+", LIBRARY_CALLS.sub("", words))
    title = "_".join(own or [*re.findall(r"[^_]+", words), "pointwise"])
    return title if len(title) <= MAX_TITLE else title[: MAX_TITLE + 1].rpartition("_")[0]


@dataclass(frozen=True)
class Caption:
    """A caption is what a reader is told about one step's kernel."""

    title: str  # for its name
    summary: str = ""  # a sentence
    formulas: Sequence[str] = ()


def summarize(plan: LaunchPlan) -> str:
    """Say in words what Inductor's kernels compute."""
    titles = dict.fromkeys(make_title(step.kernel) for step in plan.steps)
    return f"Computes {', then '.join(titles)}."


def tidy_compiled(plan: LaunchPlan, *, lifts_sizes: bool = True) -> LaunchPlan:
    """Return a plan of Inductor's own kernels in tidy form."""
    return tidy(plan, caption_compiled(plan), lifts_sizes=lifts_sizes)


def caption_stage(stage: Stage, pointers: Mapping[str, str], title: str, summary: str) -> Caption:
    """Return a stage's caption. Inductor would name a mere copy after the work around it."""
    formulas = write_formulas(stage, pointers)
    if all(isinstance(it, Load) or is_cast(it, FP32) or it is TRUE for it in stage.nodes):
        return Caption("copy", "Copies values to another layout or type.", formulas)
    return Caption(title, summary, formulas)


def caption_compiled(plan: LaunchPlan) -> list[Caption]:
    captions = []
    for step in plan.steps:
        title = make_title(step.kernel)
        caption = Caption(title, summarize(plan))
        with ignoring(f"the formula of {step.kernel}", Unsupported):
            pointers = {argument.value: argument.name for argument in step.arguments}
            stage = parse_kernel(plan.source, step, "")
            caption = caption_stage(stage, pointers, title, caption.summary)
        captions.append(caption)
    return captions


def tidy(plan: LaunchPlan, captions: Sequence[Caption], *, lifts_sizes: bool = True) -> LaunchPlan:
    """Return the plan with captions, short names and bodies, and sizes among its constants."""
    lines, texts, helpers = plan.source.split("\n"), {}, []
    for node in ast.parse(plan.source).body:
        if isinstance(node, ast.FunctionDef):
            texts[node.name] = "\n".join(
                [*lines[syntax.first_line(node) - 1 : node.end_lineno], ""]
            )
            helpers.append((node.name, tuple(parameter.arg for parameter in node.args.args)))
    kernels, steps = dict[str, str](), []
    for step, caption in zip(plan.steps, captions, strict=True):
        if step.kernel.startswith(KERNEL_PREFIX):
            name = KERNEL_PREFIX + caption.title
            name += f"_{len(kernels) + 1}" if name in kernels else ""
            in_fp32 = tuple(it.name for it in step.arguments if it.type == "*fp32")
            known = tuple(helpers) if lifts_sizes else None
            kernels[name], sizes = _tidy_kernel(texts[step.kernel], name, in_fp32, known)
            step = replace(step, kernel=name, constants={**step.constants, **sizes})
        steps.append(step)
    kept = [text for name, text in texts.items() if not name.startswith(KERNEL_PREFIX)]
    source = make_module([*kept, *kernels.values()], _write_about(steps, captions))
    return replace(plan, source=source, steps=tuple(steps))


@functools.lru_cache(maxsize=256)  # a rule's configs mostly share their text
def _tidy_kernel(
    text: str,
    name: str,
    fp32_pointers: tuple[str, ...],
    helpers: tuple[tuple[str, tuple[str, ...]], ...] | None,
) -> tuple[str, dict[str, Constant]]:
    [function] = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    function.name = name
    simplify.simplify(function, fp32_pointers)
    simplify.drop_lone_numbers(function)
    sizes = {} if helpers is None else lift_sizes(function, dict(helpers))
    simplify.join_lines(function)
    return f"{ast.unparse(function)}\n", sizes


def _write_about(steps: Sequence[Step], captions: Sequence[Caption]) -> str:
    summaries = dict.fromkeys(caption.summary for caption in captions if caption.summary)
    groups: dict[str, str] = {}
    for step, caption in zip(steps, captions, strict=True):
        if caption.formulas:
            groups.setdefault("\n".join(caption.formulas), step.kernel)
    formulas = [
        text if len(groups) == 1 else f"In {name}:\n{text}" for text, name in groups.items()
    ]
    return "\n\n".join([" ".join(summaries), *formulas])
