import codecs
import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kernelopt.engine import config
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Settings, Target
from tests.support.cli import SOURCE
from tests.support.properties import examples

FULL = """\
# modèles
targets:
  - model: src/net.py:build
    train: true
    compile: {mode: reduce-overhead, dynamic: false}
  - model: .\\bench\\pool.py
    compile:
      options: {max_autotune: true, triton.max_tiles: 3, layout: auto}
  - command: python benchmarks/bench_norm.py --fast
library-calls: compete
min-speedup: 1.1
budget: 90s
llm: {model: small}
skip-label: no-gpu
blocking: yes
"""


def parse(text):
    return config.parse(text.encode(), "kernelopt.yml")


def test_every_key_is_read():
    parsed = parse(FULL)
    net, pool, command = parsed.targets
    assert net == Target(
        "src/net.py:build",
        "src/net.py",
        factory="build",
        train=True,
        compile={"mode": "reduce-overhead", "dynamic": False},
    )
    options = {"max_autotune": True, "triton.max_tiles": 3, "layout": "auto"}
    assert pool == Target("bench/pool.py", "bench/pool.py", compile={"options": options})
    assert command.path == "benchmarks/bench_norm.py"
    assert command.is_command and command.commands == ("python benchmarks/bench_norm.py --fast",)
    assert parsed.settings == Settings(90, 1.1, "compete", "small")
    assert (parsed.skip_label, parsed.blocking) == ("no-gpu", True)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "targets:\nbudget:\n", "{}"])
def test_every_key_is_optional(text):
    assert parse(text) == config.Config()


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + FULL.encode(),
        FULL.replace("\n", "\r\n").encode(),
        FULL.encode("utf-16"),
        codecs.BOM_UTF16_BE + FULL.encode("utf-16-be"),
        FULL.rstrip().encode(),
        FULL.replace("compete", "Compete").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16 big-endian", "no last newline", "capitals"],
)
def test_how_it_was_saved_does_not_matter(content):
    assert config.parse(content, "kernelopt.yml") == parse(FULL)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("budget: 1m\nmin_speedup: 1.1", 2, "'min_speedup'; the nearest is 'min-speedup'"),
        ("targets:\n  - model: a.py\n    trian: true", 3, "the nearest is 'train'"),
        ("budget: 1m\n\nbudget: 2m", 3, "already set on line 1"),
        ("budget: 10:00", 1, "not a duration"),
        ("min-speedup: 3", 1, "write 3% for 3 percent faster, or 3x for"),
        ("min-speedup: 2.5", 1, "write 2.5% for 2.5 percent faster, or 2.5x for"),
        ("min-speedup: 0.5x", 1, "not a ratio"),
        ("min-speedup: -3%", 1, "not a ratio"),
        ("min-speedup: 0.03", 1, "not a ratio"),
        ("min-speedup: nan", 1, "not a ratio"),
        ("library-calls: kep", 1, "the nearest is 'keep'"),
        ("blocking: perhaps", 1, "true or false"),
        ("llm: {model: m, tokens: lots}", 1, "`tokens` must be a whole number from 1,000"),
        ("llm: {model: m, models: {executer: x}}", 1, "the nearest is 'executor'"),
        ("llm: {models: {executor: x}}", 1, "needs a `model`"),
        ("llm:\n  rounds: 51", 2, "`rounds` must be a whole number from 1 to 50, not '51'"),
        ("llm: {plans: 2.0}", 1, "`plans` must be a whole number"),
        ("algebra: 1", 1, "true or false, not '1'"),
        ("budget: [1m]", 1, "`budget` must be a single value, not a list"),
        ("budget_s: 60", 1, "the nearest is 'budget'"),
        ("max-memory-growth: 0.25", 1, "not a percentage"),
        ('skip-label: "\\ud800"', 1, "surrogate"),
        ("blocking: perhaps\ntargets: [{trian: true}]", 1, "true or false"),
        ("all:\n  targets: [{compile: {options: {a: 1}}}]", 1, "unknown key 'all'"),
        ("targets:\n  - x-note: a", 2, "unknown key 'x-note'"),
        ("```yaml\nbudget: 1m\n```", 1, "Markdown"),
        ("targets:\n  - command:\xa0python a.py", 2, "no-break space"),
        ("targets:\n  - command: python\xa0a.py", 2, "no-break space"),
        ("llm: small", 1, "`llm` must be `key: value` pairs"),
        ("targets:\n  model: a.py", 1, "must be a list"),
        ("targets:\n  - a.py", 2, "must be `key: value` pairs"),
        ("targets:\n  - train: true", 2, "exactly one of"),
        ("targets:\n  - model: pkg.net:build", 2, "not FILE.py or FILE.py:FACTORY"),
        ("targets:\n  - model: a/../../b.py", 2, "outside the repository"),
        ("targets:\n  - {model: a.py, paths: a.yaml}", 2, "`paths` must be a list"),
        ("targets:\n  - model: a.py\n    paths:\n      - ../a", 4, "outside the repository"),
        ("targets:\n  - model: a.py\n    paths:\n      - a\\b", 4, "one pattern"),
        ("targets:\n  - model: a.py\n    paths:\n      - a.{yml,json}", 4, "one pattern"),
        ("targets:\n  - model: a.py\n    paths:\n      -", 4, "single value"),
        ("targets:\n  - {model: a.py, activate-in: 'b.py:f'}", 2, "not FILE.py"),
        ("targets:\n  - {model: a.py, activate-in: ../b.py}", 2, "outside the repository"),
        ("targets:\n  - {command: ls, activate-in: b.py}", 2, "is for a `model`"),
        ("targets:\n  - model: a.py\n  - model: ./a.py", 3, "listed twice"),
        ("targets:\n  - model: a.py\n    compile: {mode: default, options: {}}", 3, "not both"),
        ("targets:\n  - model: a.py\n    compile: {options: {a: !!int x}}", 3, "finite number"),
        ("targets:\n\t- model: a.py", 2, "not tabs"),
        ("budget:\xa01m\nblocking: true", 2, "line 1 has a no-break space"),
        ("budget: 1m\n---\nbudget: 2m", 2, "single document"),
        ("budget: 1m\nllm: \x07", 2, "control character"),
        ("llm:\n  <<: small", 2, "`<<` must be `key: value` pairs"),
        ("llm: &loop\n  <<: *loop", 2, "merges itself"),
        ("x-llm: &llm {modle: m}\nllm: {<<: *llm}", 1, "the nearest is 'model'"),
        ("targets: &loop [*loop]", 1, "not a list"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, line, words):
    with pytest.raises(BadInput) as error:
        parse(text)
    assert str(error.value).startswith(f"kernelopt.yml:{line}: ")
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"#" * (config.MAX_BYTES + 1), "256 KiB"),
        (b"[" * 600, "nested"),
        (b"\n# \xe8", ":2: .*UTF-8"),
        (b"\0b\0:", ":1: .*UTF-8"),
        ("# modèle\n\nllm: \x07\n".encode("utf-16"), ":3: .*control character"),
        (b"x-a: &a [%b]\ntargets: [%b]" % (b"1," * 400, b"*a," * 400), "100,000 values"),
    ],
    ids=["large", "deep", "latin-1", "utf-16 without a bom", "control character", "aliases"],
)
def test_an_unreadable_file_is_refused(content, words):
    with pytest.raises(BadInput, match=words):
        config.parse(content, "kernelopt.yml")


@examples(100)
@given(st.integers(0, len(FULL)), st.integers(0, 12), st.text(":-[]{}&*!|>'\" \n1a.", max_size=6))
def test_a_damaged_file_gives_a_config_or_a_message(start, length, text):
    with contextlib.suppress(BadInput):
        assert parse(FULL[:start] + text + FULL[start + length :]).settings.budget_s > 0


def test_load_takes_either_name_but_not_both(tmp_path):
    assert config.load(tmp_path) == config.Config()
    (tmp_path / ".github").mkdir()
    (tmp_path / ".github/kernelopt.yaml").write_text("budget: 1h")
    assert config.load(tmp_path).settings.budget_s == 3600
    (tmp_path / ".github/kernelopt.yml").write_text("budget: 2h")
    with pytest.raises(BadInput, match="keep one"):
        config.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90s", 90), ("10m", 600), ("2 min", 120), ("1h", 3600), ("45", 45), ("1h 1.5M", 3690)],
        *[("10 minutes", 600), ("1 Hour", 3600), ("2hrs", 7200), ("30 secs", 30), (".5h", 1800)],
        *[("1 hour, 30 mins", 5400), ("1 minute and 5 seconds", 65), ("1 day", 86400)],
    ],
)
def test_durations(text, seconds):
    assert config.parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "0", "-1m", "inf", "10ms", "1.2.3", "soon", "1h30", "1 month"]
)
def test_what_is_no_duration(text):
    with pytest.raises(BadInput, match="such as 90s"):
        config.parse_duration(text)


@pytest.mark.parametrize(
    ("text", "ratio"),
    [("1", 1), ("1.03", 1.03), ("1.5", 1.5), ("3%", 1.03), ("2.5 %", 1.025), ("3x", 3), ("0%", 1)],
)
def test_speedups(text, ratio):
    assert parse(f"min-speedup: {text}").settings.min_speedup == ratio


def test_merge_keys_mean_what_they_do_to_any_yaml_reader():
    text = """\
x-trained: &trained {train: true, autocast: float16}
x-graphed: &graphed {compile: {mode: reduce-overhead}, autocast: bfloat16}
targets:
  - &first
    <<: [*trained, *graphed]
    model: a.py
  - model: b.py
    train: false
    <<: *first
"""
    first, second = parse(text).targets
    assert (first.train, first.autocast) == (True, "float16")
    assert second == replace(first, name="b.py", path="b.py", train=False)
    assert parse(text) == parse(json.dumps(yaml.safe_load(text)))


def test_merges_that_multiply_are_refused():
    doublings = (f"x-{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    with pytest.raises(BadInput, match="more than 32 mappings"):
        parse(f"x-0: &a0 {{model: m}}\n{''.join(doublings)}llm: *a60")


def test_text_is_not_read_as_a_number_or_a_boolean():
    parsed = parse("skip-label: 1.10\nllm: {model: no}")
    assert (parsed.skip_label, parsed.settings.llm) == ("1.10", "no")


def test_an_option_without_a_value_goes_to_torch():
    [target] = parse("targets: [{model: a.py, compile: {dynamic: ~, options: {a: ~}}}]").targets
    assert target.compile == {"options": {"a": None}}


def test_pydantic_is_imported_only_to_read_a_config(tmp_path):
    script = (
        "import pathlib, sys, kernelopt.cli.optimize; from kernelopt.engine import config\n"
        "config.load(pathlib.Path()); sys.exit('pydantic' in sys.modules)"
    )
    environment = {**os.environ, "PYTHONPATH": str(SOURCE)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_the_agents_keys():
    text = b"llm: {model: m, models: {executor: x}, tokens: 90_000, reply-tokens: 500, timeout: 1m}"
    agents = config.parse(text, "kernelopt.yml").settings.agents
    assert (agents.models, agents.tokens) == ({"executor": "x"}, 90_000)
    assert (agents.reply_tokens, agents.timeout_s) == (500, 60)
    assert agents.reasoning_effort is None
    assert parse("llm: {reasoning-effort: low}").settings.agents.reasoning_effort == "low"
