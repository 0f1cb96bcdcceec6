"""Validation of a config file with pydantic, whose errors become `FILE:LINE` messages."""

import difflib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kernelopt.engine.config.document import LIST, MAPPING, SCALAR, Location, Value, read_document
from kernelopt.engine.config.models import ConfigFile, Llm, build_json_schema
from kernelopt.engine.config.values import Config, command_target, parse_model
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import AgentSettings, Settings, Target

_EXPECTED = {  # by the type of pydantic's error
    "model_type": MAPPING,
    "dict_type": MAPPING,
    "list_type": LIST,
    "string_type": SCALAR,
    "bool_type": "true or false",
}


def validate(content: bytes, filename: str) -> Config:
    """Return the config in `content`, or raise `BadInput` for its first mistake."""
    index: dict[Location, Value] = {}
    data = read_document(content, filename).to_data(index)
    try:
        file = ConfigFile.model_validate({} if data is None else data)
    except ValidationError as errors:
        first = min(errors.errors(), key=lambda error: index[error["loc"]].line)
        raise _explain(first, index[first["loc"]]) from None
    targets: dict[str, Target] = {}
    for i, entry in enumerate(file.targets or ()):
        target = (
            parse_model(entry.model)
            if entry.model
            else command_target(entry.command or "", filename)
        )
        if target.name in targets:
            raise index["targets", i].error(
                f"{target.name} is listed twice: for other settings, give it a second factory"
            )
        targets[target.name] = replace(
            target, paths=tuple(entry.paths or ()), **entry.given("model", "command", "paths")
        )
    llm = file.llm or Llm()
    if file.compare is False and (file.search is False or file.max_slowdown is not None):
        other = "`search: false`" if file.search is False else "`max-slowdown`"
        raise index["compare",].error(f"{other} needs the comparison: take `compare` out")
    bots_own = ("skip_label", "blocking", "compare", "search", "max_slowdown")
    search = file.given("targets", "llm", *bots_own)
    settings = Settings(llm=llm.model, agents=AgentSettings(**llm.given("model")), **search)
    return Config(tuple(targets.values()), settings, **file.given("targets", "llm", *search))


def _explain(error: ErrorDetails, value: Value) -> BadInput:
    location = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            key, known = str(location[-1]), _find_schema(location[:-1])["properties"]
            return value.error(f"unknown key {key!r:.80}; {_suggest(key, known)}")
        case "literal_error":
            text, known = value.node.value.strip(), _find_schema(location)["enum"]
            return value.error(f"{value.label} cannot be {text!r:.80}; {_suggest(text, known)}")
        case "int_type" | "greater_than_equal" | "less_than_equal":
            expected = "a whole number from {minimum:,} to {maximum:,}"
            return value.type_error(expected.format_map(_find_schema(location)))
        case "value_error":
            subject = f"{value.label}: " if isinstance(error["input"], str) else ""
            return value.error(f"{subject}{error['ctx']['error']}")
    return value.type_error(_EXPECTED[error["type"]])


def _find_schema(location: Location) -> dict[str, Any]:
    """Return the part of the JSON Schema that describes the value at `location`."""
    root = schema = build_json_schema()
    for step in location:
        # A key's schema is a choice between its type and null.
        schema = (
            schema["items"] if isinstance(step, int) else schema["properties"][step]["anyOf"][0]
        )
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    return schema


def _suggest(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word[:80].lower(), known, n=1, cutoff=0)[0]
    return f"the nearest is {nearest!r} (known: {', '.join(known)})"
