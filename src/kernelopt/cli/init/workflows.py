"""Writes the two workflows, unless the repository has its own."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

import yaml

from kernelopt.cli import output
from kernelopt.engine.core.types import DataFolder
from kernelopt.engine.processes.sandbox import data
from kernelopt.engine.store.rundir import write_atomically

_WORKFLOW_PATHS = (".github/workflows/kernelopt.yml", ".github/workflows/kernelopt.yaml")
_WEEKLY_PATHS = tuple(path.replace("kernelopt.", "kernelopt-weekly.") for path in _WORKFLOW_PATHS)
_PLACEHOLDER = "OWNER/kernelopt@COMMIT"
_RENEW = "Move your workflow away, and run this again for new ones: it {}."


@dataclass(frozen=True)
class Runner:
    """This is what the Action's inputs should say about the machine that runs it."""

    python: str | None
    data: tuple[DataFolder, ...]
    likely_data: tuple[DataFolder, ...] = ()  # only the machine's owner may show these


def write(root: Path, action: str | None, runner: Runner) -> list[str]:
    """Write the workflows, and return the steps that are left to make them run."""
    action = action or _find_origin() or _PLACEHOLDER
    is_new = _create(root, _WORKFLOW_PATHS, _render("workflow", action, runner))
    if is_new:  # an existing workflow may have the schedule in it
        _create(root, _WEEKLY_PATHS, _render("workflow-weekly", action, runner))
    steps = []
    if _contains(root, _WORKFLOW_PATHS + _WEEKLY_PATHS, _PLACEHOLDER):
        steps.append(f"In the workflows, replace {_PLACEHOLDER} with kernelopt's repository.")
    if not runner.python and _contains(root, _WORKFLOW_PATHS, "# python:"):
        steps.append("In the workflows, set `python`, if your code needs more packages than torch.")
    if unlisted := (*(() if is_new else runner.data), *runner.likely_data):
        lead = "In the workflows, set `data`, with the paths that these have on the runner:"
        steps.append("\n       ".join([f"{lead}\n     data: |", *map(data.spell, unlisted)]))
    if _contains(root, _WORKFLOW_PATHS, "schedule:"):
        steps.append(_RENEW.format("has a schedule, for which GitHub may disable all of it"))
    elif not _contains(root, _WEEKLY_PATHS, "schedule:"):
        steps.append(_RENEW.format("has no weekly check, so nothing notices a torch upgrade"))
    return [
        *steps,
        "Add a self-hosted runner with the label `gpu`, and run `kernelopt doctor` on it.",
        'In Settings > Actions, tick "Allow GitHub Actions to create and approve pull requests".',
    ]


def _create(root: Path, names: Sequence[str], text: str) -> bool:
    for name in names:
        if (root / name).exists() or (root / name).is_symlink():
            output.say(f"Kept {name}, which already exists.")
            return False
    write_atomically(root / names[0], text.encode())
    output.say(f"Wrote {names[0]}.")
    return True


def _contains(root: Path, names: Sequence[str], text: str) -> bool:
    files = (root / name for name in names)
    return any(text.encode() in file.read_bytes() for file in files if file.is_file())


def _render(template: str, action: str, runner: Runner) -> str:
    text = resources.files("kernelopt.bot").joinpath(f"{template}.yml").read_text()
    inputs = {"python": runner.python, "data": "\n".join(map(data.spell, runner.data))}

    def fill(example: re.Match[str]) -> str:
        value = inputs[example[1]]
        return f"{example[1]}: {_quote(value)}" if value else example[0]

    return re.sub("# (python|data): .*", fill, text.replace(_PLACEHOLDER, action))


def _quote(value: str) -> str:
    """Return a YAML string in which GitHub evaluates nothing."""
    literal = value.replace("${{", "${{ '${{' }}")
    return yaml.safe_dump(literal, default_style='"', allow_unicode=True, width=math.inf).strip()


def _find_origin() -> str | None:
    """Return the OWNER/NAME@COMMIT that pip recorded, if it installed kernelopt from GitHub."""
    try:
        origin = json.loads(metadata.distribution("kernelopt").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:  # it runs from a source tree
        return None
    name = re.search(r"[/@]github\.com/([\w.-]+/[\w.-]+?)(\.git)?/?$", origin.get("url", ""))
    commit = origin.get("vcs_info", {}).get("commit_id")
    return f"{name[1]}@{commit}" if name and commit else None
