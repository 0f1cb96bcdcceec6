"""This package reads `.github/kernelopt.yml`, and reports each mistake with its file and line."""

from collections.abc import Callable
from pathlib import Path

from kernelopt.engine.config.values import Config, command_target, parse_duration, parse_model
from kernelopt.engine.core.errors import BadInput

__all__ = ["Config", "command_target", "parse_duration", "parse_model"]

CONFIG_PATHS = (".github/kernelopt.yml", ".github/kernelopt.yaml")
MAX_BYTES = 256 * 1024


def exists(root: Path) -> bool:
    return any((root / path).is_file() for path in CONFIG_PATHS)


def load(root: Path) -> Config:
    """Return the config of a working tree, or the defaults if it has none."""

    def read(path: str) -> bytes | None:
        if not (root / path).is_file():
            return None
        with (root / path).open("rb") as file:
            return file.read(MAX_BYTES + 1)

    return find(read) or Config()


def find(read: Callable[[str], bytes | None]) -> Config | None:
    """Return the config among the files that `read` gives, under either of its names."""
    found = {path: content for path in CONFIG_PATHS if (content := read(path)) is not None}
    if len(found) > 1:
        raise BadInput(f"both {' and '.join(found)} exist: keep one")
    return next((parse(content, path) for path, content in found.items()), None)


def parse(content: bytes, filename: str) -> Config:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{filename} is larger than the limit of {MAX_BYTES // 1024} KiB")
    # Imported here, so that a command that reads no config does not wait for pydantic.
    from kernelopt.engine.config.validation import validate

    return validate(content, filename)
