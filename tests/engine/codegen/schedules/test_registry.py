"""How schedule rules are found, applied and logged."""

import textwrap
from pathlib import Path

from kernelopt.engine.codegen import schedules
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.gates import static
from tests.engine.codegen.support import region_of


def test_each_rule_logs_what_it_gave_or_why_it_was_skipped(caplog):
    with caplog.at_level("DEBUG", schedules.__name__):
        found = find_schedules(region_of([]))
    results = {rule: result for rule, kernels, result in (r.args for r in caplog.records)}
    assert list(results) == [module.replace("_", "-") for module in schedules.RULES]
    assert results["pointwise-tiles"] == sum(each.rule == "pointwise-tiles" for each in found) > 0
    assert isinstance(results["row-reduction"], Unsupported)


def test_the_example_in_the_docs_is_a_rule(tmp_path, monkeypatch):
    page = (Path(__file__).parents[4] / "docs" / "architecture.md").read_text()
    example = page.partition("```python\n")[2].partition("```")[0]
    (tmp_path / "pairs.py").write_text(textwrap.dedent(example))
    monkeypatch.setattr(schedules, "__path__", [*schedules.__path__, str(tmp_path)])
    monkeypatch.setattr(schedules, "RULES", ("pairs",))
    region = region_of([])
    [found] = (each for each in find_schedules(region) if each.rule == "pairs")
    assert found.parameters["per_lane"] == 2
    static.check_plan(region, found.plans[0])
