"""Reads `.github/kernelopt.yml`. Every mistake is reported with its file and line."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from kernelopt.engine.config.yamlvalue import Value, read_document
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Agent, AgentSettings, Settings, Target

CONFIG_PATHS = (".github/kernelopt.yml", ".github/kernelopt.yaml")
MAX_BYTES = 256 * 1024

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_UNIT = r"d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_DURATION_PART = rf"({_NUMBER})\s*({_UNIT})(?:,?\s+(?:and\s+)?)?"
# From here on, a bare number is as likely to be meant as a percentage.
_MIN_AMBIGUOUS_SPEEDUP = 2


@dataclass(frozen=True)
class Config:
    targets: tuple[Target, ...] = ()
    settings: Settings = field(default_factory=Settings)
    skip_label: str = "kernelopt-skip"  # the bot leaves pull requests with this label alone
    blocking: bool = False  # whether the bot's check may fail

    KEY_FIELDS = "targets settings skip_label blocking"


def exists(root: Path) -> bool:
    return any((root / path).is_file() for path in CONFIG_PATHS)


def load(root: Path) -> Config:
    """The config in a working tree, or the defaults if it has none."""

    def read(path: str) -> bytes | None:
        if not (root / path).is_file():
            return None
        with (root / path).open("rb") as file:
            return file.read(MAX_BYTES + 1)

    return find(read) or Config()


def find(read: Callable[[str], bytes | None]) -> Config | None:
    """The config among the files that `read` gives, under either of its names."""
    found = {path: content for path in CONFIG_PATHS if (content := read(path)) is not None}
    if len(found) > 1:
        raise BadInput(f"both {' and '.join(found)} exist: keep one")
    return next((parse(content, path) for path, content in found.items()), None)


def parse(content: bytes, filename: str) -> Config:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{filename} is larger than the limit of {MAX_BYTES // 1024} KiB")
    fields = read_document(content, filename).fields(
        {
            "targets": _targets,
            "library-calls": lambda value: value.choice("keep", "compete"),
            "min-speedup": lambda value: value.parsed(parse_speedup),
            "max-memory-growth": lambda value: value.parsed(parse_share),
            "algebra": Value.boolean,
            "budget": lambda value: value.parsed(parse_duration),
            "llm": _llm,
            "skip-label": Value.text,
            "blocking": Value.boolean,
        },
        ignored_prefix="x-",  # a place for anchors, as in a Compose file
    )
    llm, agents = fields.get("llm", (None, AgentSettings()))
    settings = Settings(
        budget_s=fields.get("budget", Settings.budget_s),
        min_speedup=fields.get("min-speedup", Settings.min_speedup),
        library_calls=fields.get("library-calls", Settings.library_calls),
        llm=llm,
        agents=agents,
        max_memory_growth=fields.get("max-memory-growth", Settings.max_memory_growth),
        algebra=fields.get("algebra", Settings.algebra),
    )
    return Config(
        targets=fields.get("targets", ()),
        settings=settings,
        skip_label=fields.get("skip-label", Config.skip_label),
        blocking=fields.get("blocking", Config.blocking),
    )


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `10m`, `1h30m`, `10 minutes` or a bare number of seconds."""
    spelled = text.strip().lower()
    if re.fullmatch(r"[\d.]+", spelled):
        spelled += "s"
    if re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
        parts = re.findall(_DURATION_PART, spelled)
        if seconds := sum(float(amount) * _SECONDS[unit[0]] for amount, unit in parts):
            return seconds
    raise BadInput(f"{text!r:.80} is not a duration above zero, such as 90s, 10m or 1h")


def parse_speedup(text: str) -> float:
    """Return the ratio that `1.03`, `1.03x` or `3%` stands for."""
    if found := re.fullmatch(rf"\+?({_NUMBER})\s*([x\u00d7%]?)", text.strip().lower()):
        amount, unit = float(found[1]), found[2]
        if unit == "%":
            return (100 + amount) / 100
        if not unit and amount >= _MIN_AMBIGUOUS_SPEEDUP:
            raise BadInput(
                f"{text!r:.80} is ambiguous: write {amount:g}% for {amount:g} percent faster, "
                f"or {amount:g}x for {amount:g} times as fast"
            )
        if amount >= 1:
            return amount
    raise BadInput(f"{text!r:.80} is not a ratio of 1 or more or a percentage, such as 1.03 or 3%")


def parse_share(text: str) -> float:
    if not (found := re.fullmatch(rf"({_NUMBER})\s*%", text)):
        raise BadInput(f"{text!r:.80} is not a percentage, such as 25%")
    return float(found[1]) / 100


def parse_model(text: str) -> Target:
    """The target that `FILE.py` or `FILE.py:FACTORY` names, from the root of a repository."""
    file, colon, factory = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    path = posixpath.normpath(file.replace("\\", "/"))
    if not path.endswith(".py") or (colon and not factory.isidentifier()):
        raise BadInput(f"{text!r:.200} is not FILE.py or FILE.py:FACTORY, such as src/net.py:build")
    if path.startswith(("/", "../")):
        raise BadInput(f"{text!r:.200} is outside the repository: give the path from its root")
    return Target(name=path + colon + factory, path=path, factory=factory or None)


def command_target(command: str, otherwise: str = ".") -> Target:
    """Its path is the script that it runs, so that only changes which reach that one name it."""
    words = (word.partition("::")[0].strip("'\"") for word in command.split())
    script = next((word for word in words if word.endswith(".py")), otherwise)
    return Target(name=command, path=posixpath.normpath(script), commands=(command,))


def _llm(value: Value) -> tuple[str | None, AgentSettings]:
    fields = value.fields(
        {
            "model": Value.text,
            "models": lambda value: value.fields(dict.fromkeys(get_args(Agent), Value.text)),
            "tokens": lambda value: value.whole_number(1_000, 10_000_000),
            "reply-tokens": lambda value: value.whole_number(16, 1_000_000),
            "rounds": lambda value: value.whole_number(1, 50),
            "plans": lambda value: value.whole_number(1, 8),
            "reasoning-effort": lambda value: value.choice(*_REASONING_EFFORTS),
            "timeout": lambda value: value.parsed(parse_duration),
        }
    )
    model = fields.pop("model", None)
    if fields.get("models") and not model:
        raise value.error("`llm` needs a `model`, for the agents that `models` leaves out")
    if "timeout" in fields:
        fields["timeout_s"] = fields.pop("timeout")
    return model, AgentSettings(**{key.replace("-", "_"): item for key, item in fields.items()})


def _targets(value: Value) -> tuple[Target, ...]:
    targets: dict[str, Target] = {}
    for item in value.items():
        target = _target(item)
        if target.name in targets:
            raise item.error(
                f"{target.name} is listed twice: for other settings, give it a second factory"
            )
        targets[target.name] = target
    return tuple(targets.values())


def _target(value: Value) -> Target:
    fields = value.fields(
        {
            "model": lambda value: value.parsed(parse_model),
            "command": _command,
            "train": Value.boolean,
            "autocast": lambda value: value.choice("bfloat16", "float16"),
            "compile": _compile_keywords,
        }
    )
    if ("model" in fields) == ("command" in fields):
        raise value.error("a target needs exactly one of `model` and `command`")
    target: Target = fields.get("model") or fields["command"]
    return replace(target, **{k: v for k, v in fields.items() if k not in ("model", "command")})


def _command(value: Value) -> Target:
    return command_target(value.text(), value.filename)


def _compile_keywords(value: Value) -> dict[str, Any]:
    keywords = value.fields(
        {
            "mode": lambda value: value.choice(*_COMPILE_MODES),
            "dynamic": Value.boolean,
            "fullgraph": Value.boolean,
            "options": lambda value: {key: item.scalar() for key, item in value.mapping().items()},
        }
    )
    if "mode" in keywords and "options" in keywords:
        raise value.error("torch.compile takes `mode` or `options`, not both")
    return keywords
