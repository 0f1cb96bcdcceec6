"""A candidate's description is written from its recipe, which survives the tuning cache."""

from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor.proposers.rebuild import rebuild
from kernelopt.engine.backends.inductor.proposers.recipes import make_candidate, retune
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.types import Recipe
from tests.engine.codegen.support import region_of

[SCHEDULE] = find_schedules(region_of([]))
FIRST = SCHEDULE.plans[0]
SECOND = replace(FIRST, steps=(FIRST.steps[0].configure({"XBLOCK": 64}, num_warps=2),))
RECIPE = Recipe("reschedule", SCHEDULE.rule, {"fused": True, **SCHEDULE.parameters})


def test_retuning_changes_the_configs_and_keeps_the_method():
    first = make_candidate(FIRST, RECIPE)
    second = retune(first, SECOND)
    assert second.recipe.parameters["configs"] == [{"XBLOCK": 64, "num_warps": 2}]
    assert second.method == first.method != make_candidate(FIRST, replace(RECIPE, rule="a")).method
    assert second.description == (
        "pointwise tiles (fused, extents=[4096]), launched with XBLOCK=64, num_warps=2"
    )


def test_a_recipe_is_plain_json():
    recipe = make_candidate(FIRST, RECIPE).recipe
    assert codec.decode(Recipe, codec.encode(recipe)) == recipe


def test_a_stored_description_with_no_recipe_is_shown_once_however_often_it_is_retuned():
    stored = Candidate(FIRST, Recipe("reschedule"), "rewritten in {tiles}")
    again = retune(retune(stored, SECOND), FIRST)
    assert again.recipe.proposer == "reschedule"
    assert again.description.count(stored.description) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"rule": "os.path"},
        {"rule": ""},
        {"parameters": {}},
        {"parameters": {**RECIPE.parameters, "configs": [{"YBLOCK": 8, "num_warps": 4}]}},
        {"parameters": {**RECIPE.parameters, "configs": 3}},
        {"rule": "horizontal-fusion"},
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(changes):
    recipe = replace(make_candidate(FIRST, RECIPE).recipe, **changes)
    with pytest.raises(Unsupported):
        rebuild(recipe, region_of([]), lambda options: None)
