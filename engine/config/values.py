"""The parsed config, and parsers for the values that its keys and the flags have in common."""

import posixpath
import re
from dataclasses import dataclass, field

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Settings, Target

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_UNIT = r"d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_DURATION_PART = rf"({_NUMBER})\s*({_UNIT})(?:,?\s+(?:and\s+)?)?"
# The JSON Schema holds these too, so they must mean the same in JavaScript.
DURATION_PATTERN = f"(?:{_DURATION_PART})+"
SPEEDUP_PATTERN = rf"\+?({_NUMBER})\s*([x\u00d7%]?)"
PERCENTAGE_PATTERN = rf"({_NUMBER})\s*%"
# From here on, a bare number is as likely to be meant as a percentage.
MIN_AMBIGUOUS_SPEEDUP = 2


@dataclass(frozen=True)
class Config:
    """A repository's config: what to optimize, how to search, and how the bot behaves."""

    targets: tuple[Target, ...] = ()
    settings: Settings = field(default_factory=Settings)
    skip_label: str = "kernelopt-skip"
    blocking: bool = False
    compare: bool = True
    search: bool = True
    max_slowdown: float | None = None  # as a share of the base's time

    KEY_FIELDS = "targets settings skip_label blocking"


def parse_duration(text: str) -> float:
    """Return the seconds that `90s`, `1h30m`, `10 minutes` or a bare number stands for."""
    spelled = text.strip().lower()
    if re.fullmatch(r"[\d.]+", spelled):
        spelled += "s"
    if re.fullmatch(DURATION_PATTERN, spelled):
        parts = re.findall(_DURATION_PART, spelled)
        if seconds := sum(float(amount) * _SECONDS[unit[0]] for amount, unit in parts):
            return seconds
    raise BadInput(f"{text!r:.80} is not a duration above zero, such as 90s, 10m or 1h")


def parse_speedup(text: str) -> float:
    """Return the ratio that `1.03`, `1.03x` or `3%` stands for."""
    if found := re.fullmatch(SPEEDUP_PATTERN, text.strip().lower()):
        amount, unit = float(found[1]), found[2]
        if unit == "%":
            return (100 + amount) / 100
        if not unit and amount >= MIN_AMBIGUOUS_SPEEDUP:
            raise BadInput(
                f"{text!r:.80} is ambiguous: write {amount:g}% for {amount:g} percent faster, "
                f"or {amount:g}x for {amount:g} times as fast"
            )
        if amount >= 1:
            return amount
    raise BadInput(f"{text!r:.80} is not a ratio of 1 or more or a percentage, such as 1.03 or 3%")


def parse_percentage(text: str) -> float:
    if not (found := re.fullmatch(PERCENTAGE_PATTERN, text)):
        raise BadInput(f"{text!r:.80} is not a percentage, such as 25%")
    return float(found[1]) / 100


def parse_model(text: str) -> Target:
    """Return the target that `FILE.py` or `FILE.py:FACTORY` names, from a repository's root."""
    file, colon, factory = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    path = posixpath.normpath(file.replace("\\", "/"))
    if not path.endswith(".py") or (colon and not factory.isidentifier()):
        raise BadInput(f"{text!r:.200} is not FILE.py or FILE.py:FACTORY, such as src/net.py:build")
    if path.startswith(("/", "../")):
        raise BadInput(f"{text!r:.200} is outside the repository: give the path from its root")
    return Target(name=path + colon + factory, path=path, factory=factory or None)


def parse_python_file(text: str) -> str:
    if not text.endswith(".py"):
        raise BadInput(f"{text!r:.200} is not FILE.py, such as src/serve.py")
    return parse_model(text).path


def parse_pattern(text: str) -> str:
    """Return a pattern of `paths`, in the syntax of .gitignore."""
    from pathspec import PathSpec  # only a config with `paths` waits for this import

    pattern = re.sub(r"^(!?)\./", r"\1/", text)
    if ".." in pattern.split("/"):
        raise BadInput(f"{text!r:.200} is outside the repository: give the path from its root")
    if re.search(r"\\[^*?\[\]!# ]|[{,\n]", pattern):
        raise BadInput(f"{text!r:.200} is not one pattern with / between folders, such as a/*.yaml")
    try:
        PathSpec.from_lines("gitignore", [pattern])
    except (ValueError, re.error) as error:
        raise BadInput(f"{text!r:.200} is not a pattern such as configs/**") from error
    return pattern


def command_target(command: str, default_path: str = ".") -> Target:
    """Return a command's target. Its path is its script, so only changes reaching that run it."""
    words = (word.partition("::")[0].strip("'\"") for word in command.split())
    script = next((word for word in words if word.endswith(".py")), default_path)
    return Target(name=command, path=posixpath.normpath(script), commands=(command,))
