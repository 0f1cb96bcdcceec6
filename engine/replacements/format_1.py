"""Format 1 of a folder's data: one `manifest.json` for all targets.

Such a folder keeps its own runtime, and so its format, until a follow-up adds something to it.
"""

import json
from collections.abc import Sequence

from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.replacements.manifest import Entry, Record

MANIFEST = "manifest.json"
VERSION = 1

_FIELDS = (
    *("file", "description", "replaces", "target", "gpu", "capability", "torch", "triton", "guard"),
    *("launches", "sizes", "family", "left_alone", "plan", "library", "multiples", "in_proportion"),
    *("bodies", "multiprocessors"),
)


def parse(content: bytes, path: str) -> tuple[Record, ...]:
    """Return the entries. Each is named after its file, as its runtime's counters name it."""
    try:
        data = json.loads(content)
        if (version := data["version"]) != VERSION:
            raise ValueError(f"it has format version {version}: upgrade kernelopt")
        named = [{**stored, "name": stored["file"]} for stored in data["replacements"]]
        return codec.decode(tuple[Entry, ...], named)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def render(entries: Sequence[Record]) -> bytes:
    stored = [{name: entry[name] for name in _FIELDS} for entry in codec.encode(entries)]
    return json.dumps({"version": VERSION, "replacements": stored}, indent=1).encode() + b"\n"
