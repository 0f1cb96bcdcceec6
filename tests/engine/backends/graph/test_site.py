"""Matches of the same nodes compete, and a folder gets only the winner's files."""

import subprocess
import sys
from dataclasses import replace
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest

from kernelopt.engine.backends.graph.site import MatchSite, propose_forms
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.matches import Form, Match
from kernelopt.engine.core.measurements import Capture, Screening
from kernelopt.engine.core.types import Environment, Settings, Target
from kernelopt.engine.replacements import folders, scaffold
from kernelopt.engine.replacements.manifest import RewriteEntry
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.scheduler import Coverage, Scheduler
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.worker.graph.tap import RULES
from tests.support.stopwatch import Stopwatch

GPU, TARGET = Environment("", "", "", "a GPU"), Target("net", "net.py")


def test_a_match_is_tried_after_a_rival_has_saved_nearly_all_of_its_time():
    times_ms, capture, sites = {"fast": 8.0, "faster": 4.0}, Capture(GPU, "", ""), []
    for rule in times_ms:
        forms = (Form(rule, rule, ""),)
        match = Match(rule, rule, (), forms, ("net.py:1",), ("0:node",), 1, time_ms=100.0)
        sites.append(MatchSite(match, capture))
        sites[-1].region = match  # which the stopwatch notes
    workspace = SimpleNamespace(clock=Clock(600, lambda _: None))
    context = SearchContext(workspace, Settings(), None, TARGET, None, GPU)
    stopwatch = Stopwatch(context, capture, lambda form: times_ms[form.name])
    winners = Scheduler(sites, lambda _: [propose_forms], stopwatch, Coverage()).run(600)
    assert [winner.candidate.name for winner in winners] == ["faster"]


@pytest.mark.parametrize(
    ("estimate_ms", "refused", "tried"),
    [
        (200.0, "", ["kernel"]),
        (200.0, "kernel", ["kernel", "call"]),
        (30.0, "", ["call", "kernel"]),
    ],
)
def test_an_outclassed_match_is_tried_only_if_its_rival_fails(estimate_ms, refused, tried):
    def make_match(rule, best_form_ms):
        where = ("net.py:1",), ("0:node",)
        return Match(rule, rule, (), (Form(rule, rule, ""),), *where, 1, None, 100.0, best_form_ms)

    matches = make_match("call", estimate_ms), make_match("kernel", 10.0)
    capture = Capture(GPU, "", "", matches=matches)
    sites = [MatchSite(match, capture) for match in matches]
    for site in sites:
        site.region = site.match.rule
    workspace = SimpleNamespace(clock=Clock(600, lambda _: None))
    context = SearchContext(workspace, Settings(), None, TARGET, None, GPU)
    stopwatch = Stopwatch(context, capture, lambda _: 10.0, lambda rule, _: rule == refused)
    assert Scheduler(sites, lambda _: [propose_forms], stopwatch, Coverage()).run(600)
    assert [rule for rule, _ in stopwatch.tried] == tried


def test_rivals_for_the_same_nodes_are_measured_against_one_timing(tmp_path):
    first = Match("a", "a", (8,), (), ("net.py:1",), ("0:out",), 1, nodes=("out",))
    matches = first, replace(first, guard="b"), replace(first, guard="c", nodes=("mask", "out"))
    capture, noisy_ms = Capture(GPU, "", "", matches=matches), iter((300.0, 340.0, 380.0))
    runner = SimpleNamespace(ask=lambda _: Screening({}, None, next(noisy_ms)))
    journal, pool = Journal(tmp_path / "journal.jsonl"), SimpleNamespace(runner=runner)
    evaluator = Evaluator(SearchContext(None, Settings(), journal, TARGET, pool, GPU))
    assert [evaluator.baseline_ms(MatchSite(it, capture)) for it in matches] == [300, 300, 340]


def render_folder(rule):
    texts = dict.fromkeys(("name", "description", "form", "guard"), "")
    entry = RewriteEntry(
        **texts, **RewriteEntry.verified_on(GPU), target=TARGET, rule=rule, sizes=(), left_alone=()
    )
    return scaffold.render([entry], with_loader=False)


@pytest.mark.parametrize(
    ("rule", "kernels"),
    [("grouped-attention", set()), ("decoding-attention", {"__init__.py", "decoding.py"})],
)
def test_a_folder_gets_only_the_kernels_of_its_rules(rule, kernels):
    files = [path.partition("graph/kernels/")[2] for path in render_folder(rule)]
    assert set(filter(None, files)) == kernels


@pytest.mark.slow
def test_each_rule_imports_from_a_folder_that_has_no_other(tmp_path):
    names = [rule.replace("-", "_") for rule in RULES]
    for rule, name in zip(RULES, names, strict=True):
        for path, content in render_folder(rule).items():
            (file := tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    imports = (f"import {name}.runtime.graph.rules.{name}" for name in names)
    done = subprocess.run([sys.executable, "-c", ";".join(imports)], cwd=tmp_path, check=False)
    assert done.returncode == 0


@pytest.mark.parametrize("rule", RULES)
def test_removing_a_folder_leaves_none_of_a_rules_files(rule, tmp_path):
    folder = PurePosixPath("kernelopt_replacements")
    files = {str(folder / path): content for path, content in render_folder(rule).items()}
    assert folders.remove_folder(Checkout(tmp_path).patched(files), folder) == dict.fromkeys(files)
