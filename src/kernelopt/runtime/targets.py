"""Reads the files under `targets/`, which say what was verified, and where."""

import json
from pathlib import Path
from typing import Any

VERSION = 2
HEADER = ("version", "target", "verified_on")
MIGRATED = ".migrated.json"

# A replacement as its file states it, together with its target, GPU and versions.
Entry = dict[str, Any]


def find(folder: Path) -> list[Path]:
    """List the files in force. A target's own file supersedes its migrated one."""
    files = sorted(folder.glob("targets/*.json"))
    superseded = {file.with_suffix(MIGRATED) for file in files}
    return [file for file in files if file not in superseded]


def read(file: Path) -> list[Entry]:
    """Return the entries of all the file's lists. `section` names each one's list."""
    data = json.loads(file.read_bytes())
    if data["version"] != VERSION:
        raise ValueError(f"it has format version {data['version']}")
    return [
        {"section": section, "target": data["target"]}
        | data["verified_on"][entry["verified_on"]]
        | entry
        for section, entries in data.items()
        if section not in HEADER
        for entry in entries
    ]
