"""Makes a candidate again from its recipe, for a region that another torch may have written."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kernelopt.engine.backends.inductor.proposers import horizontal_fusion
from kernelopt.engine.backends.inductor.proposers.recipes import configure, describe
from kernelopt.engine.codegen.ir import Unsupported, require
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.codegen.schedules import find_schedules, list_rule_names
from kernelopt.engine.codegen.tidy import tidy_compiled
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Region
from kernelopt.engine.core.types import Recipe

# Returns the region as Inductor writes it under these options, if that is any different.
Regenerate = Callable[[dict[str, Any]], LaunchPlan | None]


def rebuild(recipe: Recipe, region: Region, regenerate: Regenerate) -> Candidate:
    """Apply the recipe's own rule, parameters and configs, or raise `Unsupported`."""
    try:
        plan = _compete(recipe, region) if region.library else _rewrite(recipe, region, regenerate)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        # A recipe comes from the user's repository, where anyone may have edited it.
        raise Unsupported(f"its recipe is incomplete ({error!r})") from error
    return Candidate(plan, recipe, describe(recipe))


def _rewrite(recipe: Recipe, region: Region, regenerate: Regenerate) -> LaunchPlan:
    parameters, plan = recipe.parameters, None
    if recipe.rule == "same-kernel":
        plan = tidy_compiled(region.baseline)
    elif recipe.rule == "inductor-options":
        plan = regenerate(parameters["options"])
        plan = plan and tidy_compiled(plan)
    elif recipe.rule == horizontal_fusion.RULE:
        launches = configure(region.baseline, parameters["launch_configs"])
        plan = horizontal_fusion.fuse_horizontally(replace(region, baseline=launches))
    else:
        require(recipe.rule in list_rule_names(), "no rule made it")
        schedules = find_schedules(region, only=recipe.rule)
        plan = next((s.plans[0] for s in schedules if _names(recipe, s.parameters)), None)
    if plan is None:
        raise Unsupported(f"{recipe.rule} no longer gives this kernel")
    return configure(plan, parameters["configs"])


def _compete(recipe: Recipe, region: Region) -> LaunchPlan:
    [config] = recipe.parameters["configs"]
    for choice in find_choices(region):
        if choice.rule == recipe.rule and _names(recipe, choice.parameters):
            if choice.configure:
                return choice.configure(config).plan
            if choice.config == config:
                return choice.plan
    raise Unsupported(f"{recipe.rule} no longer gives this kernel")


def _names(recipe: Recipe, parameters: Mapping[str, Any]) -> bool:
    """Tell whether the recipe names these parameters, beside those that its proposer adds."""
    own = {k: v for k, v in recipe.parameters.items() if k not in ("configs", "fused")}
    return bool(codec.encode(own) == codec.encode(parameters))
