import csv
import itertools
import re
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks import kernelbench
from benchmarks.agents.trial import Trial, suite_of
from benchmarks.gates import rig
from benchmarks.liger import __main__ as liger
from benchmarks.models import __main__ as models
from benchmarks.models import losses, runs, train
from kernelopt.engine.agents.llm.exchange import Paused
from kernelopt.engine.core.types import Job, Target, Verdict
from kernelopt.engine.kernelbench import table
from kernelopt.engine.store import journal
from tests.engine.agents import toy

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/benchmarks.md").read_text()
README = (ROOT / "README.md").read_text()


def read_rows(name):
    with (ROOT / f"benchmarks/results/{name}.csv").open() as file:
        return [*csv.DictReader(file)]


def read_sweep(name):
    return table.read(ROOT / f"benchmarks/results/kernelbench-{name}.csv")


def level_means(rows):
    return [each for each in table.compute_means(rows) if each.half == "all"]


ROWS, COMPETING_ROWS = read_sweep("keep"), read_sweep("compete")


@pytest.mark.parametrize("rows", [ROWS, COMPETING_ROWS], ids=["keep", "compete"])
def test_the_manuals_means_are_those_of_the_results(rows):
    means = "\n".join(kernelbench.means_table(rows))
    assert rows and means in MANUAL


@pytest.mark.parametrize("rows", [ROWS, COMPETING_ROWS], ids=["keep", "compete"])
def test_a_sweep_is_whole_and_has_no_failure_or_loss(rows):
    assert len({(row.level, row.problem) for row in rows}) == 250
    assert {row.outcome for row in rows} == {"improved", "kept"}
    assert all(row.speedup >= 1 for row in rows)


def test_no_competing_problem_is_slower_without_algebra():
    assert all(row.speedup_without_algebra >= 1 for row in COMPETING_ROWS)


def test_the_sweeps_and_the_twenty_real_models_are_from_one_commit():
    rows = models.read(ROOT / models.RESULTS)
    commits = {rows[name, "compete"]["commit"] for name in runs.NAMES}
    assert len(commits | {row.commit for row in (*ROWS, *COMPETING_ROWS)}) == 1


def test_the_readmes_means_with_library_calls_kept_are_those_of_the_sweep():
    levels = level_means(ROWS)
    improved, most = sum(it.improved for it in levels), max(row.speedup for row in ROWS)
    assert f"{improved} improve, by up to {most:.1f}x" in README
    means = "operators gain {:.3f}x, operator chains {:.3f}x and whole networks {:.3f}x"
    assert means.format(*(it.speedup for it in levels)) in README


def test_the_readmes_competing_means_and_the_manuals_gpus_are_those_of_the_sweep():
    levels = level_means(COMPETING_ROWS)
    means = "{:.3f}x, {:.3f}x and {:.3f}x".format(*(it.speedup_without_algebra for it in levels))
    assert f"{sum(it.improved for it in levels)} improve. The three means are {means}" in README
    gpus = Counter(row.gpu.split()[1] for row in COMPETING_ROWS)
    assert f"{gpus['H100']} ran on an H100 and {gpus['H200']} on an H200" in MANUAL


@pytest.mark.parametrize("name", ["compete", "tf32", "bf16"])
def test_the_figures_for_each_precision_are_those_of_one_sample_at_the_sweeps_commit(name):
    sample = {(row.level, row.problem) for row in read_sweep("max-autotune")}
    rows = [row for row in read_sweep(name) if (row.level, row.problem) in sample]
    assert len(rows) == 20 and {row.commit for row in rows} == {COMPETING_ROWS[0].commit}
    assert {row.outcome for row in rows} <= {"improved", "kept"}
    speedups = [row.speedup_without_algebra for row in rows]
    levels = level_means(rows)
    figures = [statistics.geometric_mean(speedups), statistics.median(speedups)]
    figures += [each.speedup_without_algebra for each in levels]
    cells = " | ".join(f"{figure:.2f}" for figure in figures)
    [precision] = {row.precision for row in rows}
    link = f"[{precision}](../benchmarks/results/kernelbench-{name}.csv)"
    assert f"| {link} | {sum(each.improved for each in levels)} | {cells} |" in MANUAL
    assert f"{figures[0]:.2f}x" in README


def read_gaps(title):
    section = MANUAL.partition(f"### {title}")[2].partition("\n#")[0]
    return re.findall(r"^\| (\d/\d+), [^|]+\| (\S+) \| (\S+) \|", section, re.MULTILINE)


def rank_gaps(rows):
    rows = sorted((row for row in rows if row.limit), key=lambda row: row.speedup / row.limit)
    return [(f"{it.level}/{it.problem}", f"{it.speedup:.2f}", f"{it.limit:.2f}") for it in rows]


def test_the_manuals_gaps_are_the_largest_of_the_sweeps():
    assert read_gaps("The ten largest gaps") == rank_gaps(ROWS)[:10]
    levels = ([row for row in COMPETING_ROWS if row.level == level] for level in (1, 2, 3))
    assert read_gaps("What is left") == [gap for rows in levels for gap in rank_gaps(rows)[:3]]


def test_the_manuals_lead_over_max_autotune_is_that_of_the_results():
    rows = read_sweep("max-autotune")
    leads = [row.over_tuner for row in rows]
    assert f"**{statistics.geometric_mean(leads):.2f}x** faster than" in MANUAL
    assert len({row.commit for row in rows}) == 1


def test_a_competing_sweep_is_tabulated_with_and_without_algebra():
    rows = [
        table.Row(2, 1, "odd", "improved", 16.0, speedup_without_algebra=4.0),
        table.Row(2, 2, "even", "kept", speedup_without_algebra=1.0),
    ]
    titles, _, means = kernelbench.means_table(rows)
    assert "Without algebra" in titles
    assert means == "| 2 | 2 | 1 | 4.000 | 2.000 | 16.000 | 4.000 | 1.000 | 1.000 |"


@pytest.mark.parametrize("mode, rows", [("keep", ROWS), ("compete", COMPETING_ROWS)])
def test_the_manuals_search_times_are_those_of_the_sweeps(mode, rows):
    improved = [row for row in rows if row.outcome == "improved"]
    times = [statistics.median(r.engine_s for r in improved if r.level == n) for n in (1, 2, 3)]
    cells = [f"{seconds:.0f}" for seconds in (*times, max(row.engine_s for row in rows))]
    assert f"| {mode} | {' | '.join(cells)} |" in MANUAL


def test_the_manuals_times_for_deep_models_and_for_the_gates_are_those_of_the_results():
    shallow, deep = read_rows("layers")
    assert f"take {shallow['search_s']} s of search and 80 take {deep['search_s']} s" in MANUAL
    [latency] = read_rows("gates-latency")
    assert f"1 GiB of inputs? | {float(latency['total_s']):.1f} s |" in MANUAL


def test_the_manuals_counts_for_the_gates_are_those_of_the_results():
    variants = [row["passed"] for row in read_rows("gates-variants")]
    assert f"| {variants.count('True')} of {len(variants)} |" in MANUAL
    mutants = Counter(row["outcome"] for row in read_rows("gates-mutants"))
    assert f"| {mutants['refused']} are refused, {mutants['does not compile']} do not" in MANUAL
    for experiment in ("identical", "planted", "loaded"):
        timed = [it["status"] for it in read_rows("gates-timing") if it["experiment"] == experiment]
        assert f"| {timed.count('passed')} of {len(timed)}" in MANUAL


def test_the_manuals_offset_between_compiles_is_the_largest_in_the_results():
    rows = read_rows("gates-offsets")
    arms = [(1, float(row["second_speedup"]), float(row["third_speedup"])) for row in rows]
    assert f"By up to {max(max(each) / min(each) for each in arms) - 1:.1%}." in MANUAL
    assert "passed" not in {row["status"] for row in rows}


@pytest.mark.usefixtures("no_gpu")
def test_the_benchmarks_of_gate_4_can_load_a_model_with_no_replacement():
    with rig.workers() as (_, pool):
        assert not pool.runner.ask(rig.load_unchanged("launch_bound")).hits


def read_speedups(name):
    return [float(row["speedup"]) for row in read_rows(name)]


@pytest.mark.parametrize("name", ["real-models", "untuned-models", "pretrained-resnet18"])
def test_the_manuals_model_speedups_are_those_of_the_results(name):
    assert all(f"| {speedup:.3f} |" in MANUAL for speedup in read_speedups(name) if speedup > 1)


@pytest.mark.parametrize("names", [runs.LANGUAGE, runs.VISION], ids=["language", "vision"])
def test_the_headline_means_are_those_of_all_competing_rows(names):
    rows = models.read(ROOT / models.RESULTS)
    mean = statistics.geometric_mean(float(rows[name, "compete"]["speedup"]) for name in names)
    assert f"**{mean:.3f}x**" in MANUAL
    assert f"| {mean:.3f}x" in README


@pytest.mark.parametrize("name", ["llama_train", "resnet26_train"])
def test_the_manuals_loss_distances_are_those_of_the_curves(name):
    rows = read_rows(f"losses-{name}")
    curves = {build: [float(row[build]) for row in rows] for build in rows[0]}
    patched = losses.distance(curves.pop("patched"), curves["baseline"])
    correct = [losses.distance(*pair) for pair in itertools.combinations(curves.values(), 2)]
    manual = " ".join(MANUAL.split())
    assert f"stays {patched:.5f} from" in manual and patched <= max(correct)
    assert f"are {min(correct):.5f} to {max(correct):.5f} from each other" in manual


def test_the_manuals_figures_for_the_service_are_those_of_the_results():
    rows = {row["name"]: row for row in read_rows("deliveries")}
    for column in ("p50_ms", "p99_ms", "max_ms"):
        assert f"| {rows['sqlite'][column]} ms | {rows['postgres'][column]} ms |" in MANUAL
    assert {row["lost_jobs"] for row in rows.values()} == {"0"}


def test_a_loss_curve_does_not_depend_on_the_layout_of_gradients(monkeypatch):
    class Net(torch.nn.Conv2d):
        def forward(self, images):
            return super().forward(images).square().mean()

    def run(layout):
        torch.manual_seed(0)
        model, images = Net(4, 4, 3), torch.randn(2, 4, 8, 8)
        model.weight.register_hook(lambda gradient: gradient.contiguous(memory_format=layout))
        return torch.stack([*train.losses(model, (images,), 3, {}, None, None)])

    monkeypatch.setattr(torch, "compile", lambda model, options: model)
    assert torch.equal(run(torch.channels_last), run(torch.contiguous_format))


def test_the_figures_for_liger_are_those_of_the_results():
    rows = [row for row in read_rows("kernels") if row["name"].startswith("liger/")]
    columns = ("baseline_ms", "optimized_ms", "speedup")
    wins = [[float(row[it]) for it in columns] for row in rows if row["outcome"] == "improved"]
    assert all("| {:.3f} ms | {:.3f} ms | {:.2f}x |".format(*win) in MANUAL for win in wins)
    speedups = [speedup for *_, speedup in wins]
    assert f"improve, by {min(speedups):.2f}x to {max(speedups):.2f}x." in README


def test_a_row_of_liger_has_the_speedups_at_the_other_counts_that_were_timed():
    others = [{"rows": 1}, {"rows": 6209, "speedup": 1.25}, {"rows": 8781, "speedup": 1.5}]
    timing = {"speedup": 2.0, "baseline_ms": 2.0, "optimized_ms": 1.0, "other_rows": others}
    target = {"name": "ops.py:kernel", "outcome": "improved", "engine_s": 9.0, "replacements": []}
    target["regions"] = [{"id": "ops.py:forward:0"}]
    result = {"environment": {"gpu": "a GPU", "torch": "2.11"}}
    row = liger.row(target, result, {"ops.py:forward": timing}, "abc1234")
    assert (row["speedup"], row["other_rows"]) == ("2.000", "1.250 at 6209; 1.500 at 8781")


def test_the_plot_has_a_panel_for_each_level(tmp_path):
    kernelbench.plot(ROWS, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(f">Level {level}<" in drawn for level in (1, 2, 3))


@pytest.mark.parametrize("suite, digits", [("models", 3), ("fla", 3), ("kernels", 2)])
def test_the_manuals_figures_for_the_agents_are_those_of_the_results(suite, digits):
    rows = [row for row in read_rows("agents") if suite_of(row["name"]) == suite]
    gains, tokens = ([float(row[column]) for row in rows] for column in ("speedup", "tokens"))
    mean = f"**{statistics.geometric_mean(gains):.{digits}f}x** | {statistics.mean(tokens):,.0f} |"
    assert mean in MANUAL
    for gain, spent in zip(gains, tokens, strict=True):
        assert f"| {f'{gain:.{digits}f}x' if gain > 1 else 'kept'} | {spent:,.0f} |" in MANUAL


def test_the_agents_suites_name_six_workloads_and_six_kernels_with_their_commands():
    lines = (ROOT / "benchmarks/agents/targets.txt").read_text().splitlines()
    models = [Trial(ROOT, line).target()[1] for line in lines if suite_of(line) == "models"]
    assert len(models) == 6 and {target.factory for target in models} <= {*runs.NAMES}
    assert [target.train for target in models] == [it.factory in runs.TRAINING for it in models]
    commands = [line.split()[-1] for line in lines if suite_of(line) == "fla"]
    workload = (ROOT / "benchmarks/agents/fla_workload.py").read_text()
    assert len({*commands}) == 6 and all(f"def {name}():" in workload for name in commands)


@pytest.mark.parametrize("has_won, is_for_graph", [(False, False), (True, False), (False, True)])
def test_a_target_needs_the_gpu_again_if_a_draft_has_won_or_its_regions_are_to_come(
    tmp_path, has_won, is_for_graph
):
    trial = Trial(tmp_path, "models/net workload net")
    trial.run.path.mkdir()
    trial.run.write_job(Job("", (Target("net", "net.py"),), toy.settings(exchange=True)))
    with pytest.raises(Paused) as paused:
        toy.search(trial.run.path, toy.Toy(), is_for_graph=is_for_graph, exchange=True)
    trial.write("start", {"distance": 1.0})
    verdict = Verdict("correctness", "passed" if has_won else "failed", "")
    examined = journal.Trial("net", "", "", "gates", "agents", "", verdict)
    journal.Journal(trial.run.journal).append(examined)
    assert not trial.is_done
    [request] = paused.value.waiting
    request.with_name(request.name.replace("request", "reply")).write_text('{"error": "no"}')
    assert trial.is_done != (has_won or is_for_graph)
