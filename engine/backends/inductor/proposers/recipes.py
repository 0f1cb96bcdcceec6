"""Makes a candidate from a plan and its recipe, and writes its description from that recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.codegen.ir import require
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.types import Recipe

# A rule that is not listed goes by its name.
PHRASES = {
    "gemm": "{call} as a Triton GEMM",
    "tma-gemm": "{call} as a Triton GEMM with TMA",
    "fp16x3": "{call} on tensor cores as fp16x3",
    "fp16x3-on-load": "{call} on tensor cores as fp16x3, split as it is loaded",
    "implicit-gemm": "convolution as an implicit GEMM",
    "fp16x3-patch-gemm": "convolution on tensor cores as fp16x3",
    "tf32-patch-gemm": "convolution in TF32, as a GEMM over patches of outputs",
    "native-layout": "the library's convolution, without the channels-last copies",
    "algebra": "exact algebra: the sum over a product's columns is taken on its right factor first",
    "inductor-options": "regenerated with {change}",
    "same-kernel": "the same kernel",
    "retuned": "an earlier winner ({origin}), tuned again",
}
UNLISTED = ("call", "change", "options", "origin", "configs", "launch_configs")


def make_candidate(plan: LaunchPlan, recipe: Recipe) -> Candidate:
    """Return the candidate, with each step's block sizes and warps as its recipe's `configs`."""
    configs = [step.config for step in plan.steps]
    recipe = replace(recipe, parameters=codec.encode({**recipe.parameters, "configs": configs}))
    return Candidate(plan, recipe, describe(recipe))


def retune(start: Candidate, plan: LaunchPlan) -> Candidate:
    """Return a candidate for `start`'s kernels with other configs."""
    if start.recipe.rule:
        return make_candidate(plan, start.recipe)
    # An agent wrote it, or an older release cached it, so only its description is known.
    origin = {"origin": start.description}
    return make_candidate(plan, Recipe(start.recipe.proposer, "retuned", origin))


def configure(plan: LaunchPlan, configs: Sequence[Mapping[str, int]]) -> LaunchPlan:
    """Return the plan with a recipe's block sizes and warps, or raise `Unsupported`."""
    require([{*c} for c in configs] == [{*s.config} for s in plan.steps], "it has other blocks now")
    steps = (
        step.configure({block: config[block] for block in step.tunable}, config["num_warps"])
        for step, config in zip(plan.steps, configs, strict=True)
    )
    return replace(plan, steps=tuple(steps))


def describe(recipe: Recipe) -> str:
    """Return text such as "row reduction (fused, persistent), launched with num_warps=4"."""
    text = PHRASES.get(recipe.rule, recipe.rule.replace("-", " ")).format(**recipe.parameters)
    shown = {k: v for k, v in recipe.parameters.items() if k not in UNLISTED}
    details, configs = _list(shown), "; ".join(map(_list, recipe.parameters.get("configs", ())))
    return text + (details and f" ({details})") + (configs and f", launched with {configs}")


def _list(settings: Mapping[str, Any]) -> str:
    return ", ".join(k if v is True else f"{k}={v}" for k, v in settings.items() if v)
