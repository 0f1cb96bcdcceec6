"""`kernelopt init` writes the workflows and a first config. It never replaces a file."""

import argparse
import json
import re
from collections.abc import Sequence
from importlib import metadata, resources
from pathlib import Path

from kernelopt.bot.discovery.targets import format_config_entry, suggest_targets
from kernelopt.bot.git.repository import Repository
from kernelopt.cli import output
from kernelopt.engine.config import CONFIG_PATHS
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Target
from kernelopt.engine.store.rundir import write_atomically

_WORKFLOW_PATHS = (".github/workflows/kernelopt.yml", ".github/workflows/kernelopt.yaml")
_WEEKLY_PATHS = tuple(path.replace("kernelopt.", "kernelopt-weekly.") for path in _WORKFLOW_PATHS)
_PLACEHOLDER = "OWNER/kernelopt@COMMIT"
_MAX_SUGGESTIONS = 50
_RENEW = "Move your workflow away, and run this again for new ones: it {}."

_CONFIG = """\
# The models that kernelopt may optimize. Each needs a function that takes no arguments and
# returns (module, inputs), with the shapes and dtypes of production:
#
#   def build():
#       return Net(), (torch.randn(32, 3, 224, 224),)
#
# Files in KernelBench form need no entry.
targets:
{entries}

# budget: 10m
# min-speedup: 1.03
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, default=Path(), help="the repository (default: here)")
    add("--action", metavar="OWNER/NAME@REF", help="kernelopt on GitHub (default: as installed)")
    add("--python", metavar="PATH", help="the runner's interpreter with your model's packages")


def run(args: argparse.Namespace) -> int:
    if args.action and not re.fullmatch(r"[\w.-]+/[\w./-]+@[\w./-]+", args.action):
        raise BadInput(f"--action: {args.action!r} is not OWNER/NAME@REF")
    repo = Repository.discover(args.repo)
    if not (repo.path / ".git").exists():
        raise BadInput(f"{repo.path} has no working tree to write to")
    head = repo.find("HEAD")
    found = suggest_targets(repo, head) if head else ()
    action, python = args.action or _find_origin() or _PLACEHOLDER, args.python
    new_config = _create(repo.path, CONFIG_PATHS, _render_config(found))
    # An existing workflow may have the schedule in it.
    if _create(repo.path, _WORKFLOW_PATHS, _render_workflow("workflow", action, python)):
        _create(repo.path, _WEEKLY_PATHS, _render_workflow("workflow-weekly", action, python))
    steps = []
    if new_config:
        ready = sum(not target.skip_reason for target in found)
        output.say(f"Committed models: {ready} with inputs, {len(found) - ready} without.")
        if ready < len(found) or not found:
            steps.append(f"Give your models a factory, and list them in {CONFIG_PATHS[0]}.")
    if _contains(repo.path, _WORKFLOW_PATHS + _WEEKLY_PATHS, _PLACEHOLDER):
        steps.append(f"In the workflows, replace {_PLACEHOLDER} with kernelopt's repository.")
    if _contains(repo.path, _WORKFLOW_PATHS, "schedule:"):
        steps.append(_RENEW.format("has a schedule, for which GitHub may disable all of it"))
    elif not _contains(repo.path, _WEEKLY_PATHS, "schedule:"):
        steps.append(_RENEW.format("has no weekly check, so nothing notices a torch upgrade"))
    steps += [
        "Add a self-hosted runner with the label `gpu`, and run `kernelopt doctor` on it.",
        'In Settings > Actions, tick "Allow GitHub Actions to create and approve pull requests".',
        "Commit these files to the default branch.",
    ]
    output.say("\n".join(["", "Next:", *(f"{n}. {step}" for n, step in enumerate(steps, 1))]))
    return 0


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


def _render_config(found: Sequence[Target]) -> str:
    entries = [format_config_entry(t.path, t.factory) for t in found if t.factory]
    lacking = [target.path for target in found if target.skip_reason][:_MAX_SUGGESTIONS]
    suggested = lacking or ([] if entries else ["src/net.py"])
    entries += [f"  # {format_config_entry(path).lstrip()}" for path in suggested]
    return _CONFIG.format(entries="\n".join(entries))


def _render_workflow(template: str, action: str, python: str | None) -> str:
    text = resources.files("kernelopt.bot").joinpath(f"{template}.yml").read_text()
    if python:
        text = re.sub(r"# python: .*", lambda _: f"python: {json.dumps(python)}", text)
    return text.replace(_PLACEHOLDER, action)


def _find_origin() -> str | None:
    """Return the OWNER/NAME@COMMIT that pip recorded, if it installed kernelopt from GitHub."""
    try:
        origin = json.loads(metadata.distribution("kernelopt").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:  # it runs from a source tree
        return None
    name = re.search(r"[/@]github\.com/([\w.-]+/[\w.-]+?)(\.git)?/?$", origin.get("url", ""))
    commit = origin.get("vcs_info", {}).get("commit_id")
    return f"{name[1]}@{commit}" if name and commit else None
