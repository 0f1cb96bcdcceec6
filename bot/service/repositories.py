"""Reads which repositories the service works for, and each one's interpreter and data."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.sandbox import data

_KEYS = ("python", "image", "data")
_EXAMPLE = "OWNER/NAME: {python: /opt/venv/bin/python}"

Repositories = Mapping[str, Host]  # by a pattern in lower case, such as owner/*


def load_repositories(file: Path | None, default: Host) -> Repositories:
    """Read the file. Without one, every repository gets the default host."""
    if file is None:
        return {"*": default}
    try:
        listed = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BadInput(f"cannot read {file}: {error}") from None
    if not isinstance(listed, dict) or not listed:
        raise BadInput(f"{file} must list repositories, such as `{_EXAMPLE}`")
    hosts = {}
    for name, entry in listed.items():
        settings = {} if entry is None else entry
        if str(name).count("/") != 1 or not _is_valid(settings):
            raise BadInput(
                f"{file}: the entry {name} must look like `{_EXAMPLE}`; "
                f"its keys are {', '.join(_KEYS)}, all optional, and data is a list of folders"
            )
        # The default interpreter is a path on this machine, and means nothing in an image.
        base = replace(default, python=None) if "image" in settings else default
        try:
            shown = (*base.data, *map(data.parse, settings.get("data", ())))
        except BadInput as error:
            raise BadInput(f"{file}: in the entry {name}, {error}") from None
        hosts[name.lower()] = replace(base, **(settings | {"data": shown}))
    return hosts


def find_host(repositories: Repositories, name: str) -> Host | None:
    """Return the host of the first entry that matches."""
    name = name.lower()
    return next((host for key, host in repositories.items() if fnmatchcase(name, key)), None)


def _is_valid(settings: object) -> bool:
    return isinstance(settings, dict) and all(
        _is_text_list(value) if key == "data" else key in _KEYS and isinstance(value, str)
        for key, value in settings.items()
    )


def _is_text_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
