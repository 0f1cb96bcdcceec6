"""The JSON Schema that is generated from the models agrees with them."""

import json
from pathlib import Path
from typing import get_args

import pytest
import yaml
from jsonschema import Draft7Validator
from markdown_it import MarkdownIt

from kernelopt.cli import main
from kernelopt.engine import config
from kernelopt.engine.config.models import AgentModels
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Agent

ROOT = Path(__file__).parents[3]
SCHEMA = json.loads((ROOT / "docs/kernelopt.schema.json").read_text())
VALIDATOR = Draft7Validator(SCHEMA)
KEYS = [
    (key, described)
    for section in (SCHEMA, *SCHEMA["$defs"].values())
    for key, described in section["properties"].items()
]


def find_examples():
    """Yield the examples' config files, and each YAML block of the docs that has a config key."""
    for file in ROOT.glob("examples/*/.github/kernelopt.yml"):
        yield pytest.param(file.read_text(), id=file.parents[1].name)
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]):
        for block in MarkdownIt().parse(page.read_text()):
            if block.info == "yaml" and any(
                line.partition(":")[0] in SCHEMA["properties"]
                for line in block.content.splitlines()
            ):
                yield pytest.param(block.content, id=page.name)


def test_the_committed_schema_is_current(capsys):
    assert main(["schema"]) == 0
    assert json.loads(capsys.readouterr().out) == SCHEMA, "run `make schema`"
    Draft7Validator.check_schema(SCHEMA)


def test_each_key_has_a_description_and_is_in_the_manual():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key, described in KEYS if not described.get("description")] == []
    assert [key for key, _ in KEYS if f"`{key}`" not in manual] == []


def test_each_agent_can_be_given_a_model():
    assert tuple(AgentModels.model_fields) == get_args(Agent)


@pytest.mark.parametrize(
    "text",
    [
        *find_examples(),
        "# only a comment",
        "targets:\n  # - model: src/net.py:build",
        "x-a: &a {train: true}\ntargets: [{<<: *a, model: a.py}]",
        "{budget: 1 hour 30 mins, min-speedup: 2x, max-memory-growth: 0%}",
        "llm: {model: m, tokens: '90,000', timeout: 30}",
    ],
)
def test_both_accept_a_good_config(text):
    config.parse(text.encode(), "kernelopt.yml")
    VALIDATOR.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "min_speedup: 1.1",
        "min-speedup: 3",
        "min-speedup: 0.03",
        "budget: soon",
        "budget: 0",
        "max-memory-growth: 0.25",
        "library-calls: kep",
        "blocking: perhaps",
        "llm: small",
        "llm: {rounds: 51}",
        "llm: {tokens: lots}",
        "llm: {model: m, models: {executer: x}}",
        "targets: [a.py]",
        "targets: [{train: true}]",
        "targets: [{model: a.py, command: ls}]",
        "targets: [{model: 'pkg.net:build'}]",
        "targets: [{model: a.py, compile: {mode: default, options: {}}}]",
        "targets: [{model: a.py, compile: {options: {a: [1]}}}]",
    ],
)
def test_both_refuse_a_bad_config(text):
    with pytest.raises(BadInput):
        config.parse(text.encode(), "kernelopt.yml")
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
