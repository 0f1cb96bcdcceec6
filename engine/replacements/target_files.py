"""Format 2 of a folder's data: one JSON file for each target, so that follow-ups never collide.

A file states its target, each GPU and torch that something was verified on, and a list of records
for each of `SECTIONS`. The runtime reads the same JSON in `runtime/targets.py`.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements.manifest import Entry, Record, RewriteEntry

TARGETS = "targets"
VERSION = 2
SECTIONS: dict[str, type[Record]] = {"replacements": Entry, "rewrites": RewriteEntry}

_MIGRATED = ".migrated.json"
_HEADER = ("version", "target", "verified_on")
_ENVIRONMENT = ("gpu", "capability", "multiprocessors", "torch", "triton")
_WIDTH = 120


def path_of(target: str) -> str:
    """Return a target's file. The hash tells apart names that differ in case or punctuation."""
    words = "_".join(re.findall("[a-z0-9]+", target.lower().replace(".py:", ":")))
    return f"{TARGETS}/{words[-60:].lstrip('_') or 'target'}_{codec.digest(target)[:8]}.json"


def migrated_path(path: str) -> str:
    """Return where a target's entries of format 1 wait for its own next follow-up.

    Two follow-ups can both migrate a folder. If each wrote the other's file, they would conflict.
    """
    return path.removesuffix(".json") + _MIGRATED


def select_in_force(paths: Collection[str]) -> list[str]:
    """Return the files that count, in the runtime's order. Own files supersede migrated ones."""
    files = {path for path in paths if path.endswith(".json")}
    return sorted(files - {migrated_path(path) for path in files})


def parse(content: bytes, path: str) -> tuple[Record, ...]:
    try:
        data = json.loads(content)
        if (version := data["version"]) != VERSION:
            raise ValueError(f"it has format version {version}: upgrade kernelopt")
        _refuse_unknown(data, dict.fromkeys((*_HEADER, *SECTIONS)))
        return tuple(
            _decode(kind, stored, data)
            for section, kind in SECTIONS.items()
            for stored in data.get(section, ())
        )
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def _decode(kind: type[Record], stored: Any, data: dict[str, Any]) -> Record:
    fields = {"target": data["target"], **data["verified_on"][stored["verified_on"]], **stored}
    del fields["verified_on"]
    record = codec.decode(kind, fields)
    _refuse_unknown(fields, codec.encode(record))
    return record


def _refuse_unknown(stored: Any, known: Any) -> None:
    """A later release's field may be a guard, which this release's runtime would not enforce."""
    if isinstance(stored, dict) and isinstance(known, dict):
        for key, value in stored.items():
            if key not in known:
                raise ValueError(f"its field {key!r:.40} is unknown: upgrade kernelopt")
            _refuse_unknown(value, known[key])
    elif isinstance(stored, list) and isinstance(known, list):
        for pair in zip(stored, known, strict=True):
            _refuse_unknown(*pair)


def render(records: Sequence[Record]) -> bytes:
    """Return the file for one target's records, in an order that does not depend on a search."""
    target = records[-1].target
    environments = sorted({_environment_of(record) for record in records}, key=str)
    data: dict[str, Any] = {
        "version": VERSION,
        "target": _encode_target(target),
        "verified_on": [dict(zip(_ENVIRONMENT, each, strict=True)) for each in environments],
        "replacements": [],
    }
    sections = {kind: section for section, kind in SECTIONS.items()}
    for record in sorted(records, key=lambda it: (str(_environment_of(it)), it.sort_key)):
        shared = (*_ENVIRONMENT, *["target"] * (record.target == target))
        own = {key: value for key, value in _encode(record).items() if key not in shared}
        index = environments.index(_environment_of(record))
        data.setdefault(sections[type(record)], []).append({**own, "verified_on": index})
    return "\n".join([*_lay_out(data), ""]).encode()


def _environment_of(record: Record) -> tuple[Any, ...]:
    return tuple(getattr(record, name) for name in _ENVIRONMENT)


def _encode_target(target: Target) -> dict[str, Any]:
    """Leave out what is at its default, so that a setting in a later release changes no file."""
    defaults = codec.encode(Target("", "")) | {"name": None, "path": None}
    return {key: it for key, it in codec.encode(target).items() if it != defaults[key]}


def _encode(value: Any) -> Any:
    """Encode as the codec does, but leave out the optional fields that are None."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {f.name: _encode(it) for f, it in fields if not (it is None and f.default is None)}
    return [*map(_encode, value)] if isinstance(value, tuple) else codec.encode(value)


def _lay_out(value: Any, indent: str = "", key: str = "", comma: str = "") -> Iterator[str]:
    """Yield indented JSON in which whatever fits on one line takes one line."""
    line = f"{indent}{key}{json.dumps(value)}{comma}"
    if len(line) <= _WIDTH or not value or not isinstance(value, dict | list):
        yield line
        return
    if isinstance(value, dict):
        brackets, items = "{}", [(f"{json.dumps(name)}: ", it) for name, it in value.items()]
    else:
        brackets, items = "[]", [("", it) for it in value]
    yield f"{indent}{key}{brackets[0]}"
    for count, (name, item) in enumerate(items, 1):
        yield from _lay_out(item, f"{indent}  ", name, "," * (count < len(items)))
    yield f"{indent}{brackets[1]}{comma}"
