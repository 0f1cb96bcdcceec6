"""YAML values that remember their line, so that a wrong one can be pointed at."""

import difflib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from yaml.constructor import SafeConstructor

from kernelopt.engine.core.errors import BadInput

T = TypeVar("T")

MAX_MERGES = 32  # into one mapping: a few lines of aliases can stand for billions

_MERGE_KEY = "<<"
_TAG = "tag:yaml.org,2002:"
_SHAPES: dict[type, str] = {yaml.SequenceNode: "a list", yaml.MappingNode: "`key: value` pairs"}


@dataclass(frozen=True)
class Value:
    node: yaml.Node
    filename: str
    label: str  # how messages name it
    line: int

    def error(self, problem: str) -> BadInput:
        return BadInput(f"{self.filename}:{self.line}: {problem}")

    def fields(
        self, readers: Mapping[str, Callable[["Value"], Any]], ignored_prefix: str | None = None
    ) -> dict[str, Any]:
        """Each key's value through its reader. A key with no value counts as absent."""
        fields = {}
        for key, value in self.mapping().items():
            if ignored_prefix and key.startswith(ignored_prefix):
                continue
            if key not in readers:
                raise value.error(f"unknown key {key!r:.80}; {_suggest(key, readers)}")
            if not value._is_empty:
                fields[key] = readers[key](value)
        return fields

    def mapping(self) -> dict[str, "Value"]:
        """Return the pairs, with those that `<<` merges in. Its own win, then the earlier ones."""
        values: dict[str, Value] = {}
        pending, merges = [self], 0
        while pending:
            own = pending.pop()._own_pairs()
            if merged := own.pop(_MERGE_KEY, None):
                sources = merged.items() if isinstance(merged.node, yaml.SequenceNode) else [merged]
                pending += reversed(sources)
                merges += len(sources)
                if merges > MAX_MERGES:
                    raise merged.error(f"`<<` merges itself, or more than {MAX_MERGES} mappings")
            values |= {key: value for key, value in own.items() if key not in values}
        return values

    def _own_pairs(self) -> dict[str, "Value"]:
        if self._is_empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self._expected("`key: value` pairs")
        values: dict[str, Value] = {}
        for key_node, node in self.node.value:
            line = key_node.start_mark.line + 1
            key = Value(key_node, self.filename, "a key", line).text()
            value = Value(node, self.filename, f"`{key:.80}`", line)
            if key in values:
                raise value.error(f"{value.label} is already set on line {values[key].line}")
            values[key] = value
        return values

    def items(self) -> list["Value"]:
        if not isinstance(self.node, yaml.SequenceNode):
            raise self._expected("a list, each item after a dash")
        label = f"an item of {self.label}"
        return [
            Value(node, self.filename, label, node.start_mark.line + 1) for node in self.node.value
        ]

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self._expected("a single value")
        return str(self.node.value).strip()

    def scalar(self) -> str | bool | int | float | None:
        """With the type that YAML gives it, among those that JSON can store."""
        if self._is_empty:
            return None
        if self.node.tag not in (f"{_TAG}bool", f"{_TAG}int", f"{_TAG}float"):
            return self.text()
        try:
            scalar: bool | int | float = SafeConstructor().construct_object(self.node)
            if math.isfinite(scalar):
                return scalar
        except (yaml.YAMLError, ValueError, LookupError, OverflowError):
            pass  # an explicit tag, such as !!int, on something else
        raise self._expected("text, a finite number, true or false")

    def boolean(self) -> bool:
        spelled = self.text().lower()
        if spelled not in SafeConstructor.bool_values:
            raise self._expected("true or false")
        return SafeConstructor.bool_values[spelled]

    def whole_number(self, least: int, most: int) -> int:
        digits = self.text().replace("_", "").replace(",", "")
        if not (digits.isdecimal() and len(digits) < 20 and least <= int(digits) <= most):
            raise self._expected(f"a whole number from {least:,} to {most:,}")
        return int(digits)

    def choice(self, *choices: str) -> str:
        text = self.text()
        if text.lower() not in choices:
            raise self.error(f"{self.label} cannot be {text!r:.80}; {_suggest(text, choices)}")
        return text.lower()

    def parsed(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parse(text)
        except BadInput as error:
            raise self.error(f"{self.label}: {error}") from None

    @property
    def _is_empty(self) -> bool:
        return self.node.tag == f"{_TAG}null"

    def _expected(self, expected: str) -> BadInput:
        found = _SHAPES.get(type(self.node)) or f"{self.node.value!r:.80}"
        return self.error(f"{self.label} must be {expected}, not {found}")


def read_document(content: bytes, filename: str) -> Value:
    text = _decode(content, filename)
    try:
        # Nodes, not objects: they keep lines and repeated keys, and aliases are not expanded.
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " (indent with spaces, not tabs)" if "'\\t'" in problem else ""
        if (position := text.find("\xa0")) >= 0:
            hint += f" (line {_line_at(text, position)} has a no-break space)"
        raise BadInput(f"{filename}:{line}: not valid YAML: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = _line_at(text, error.position)
        raise BadInput(f"{filename}:{line}: remove the control character on this line") from None
    except RecursionError:
        raise BadInput(f"{filename}: values are nested too deeply") from None
    return Value(node or yaml.ScalarNode(f"{_TAG}null", ""), filename, "the file", 1)


def _decode(content: bytes, filename: str) -> str:
    try:
        # JSON and YAML tell UTF-8, -16 and -32 apart by the same rule.
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{filename}:{line}: cannot be decoded: save the file as UTF-8") from None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _suggest(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:80].lower(), list(known), n=1, cutoff=0)[0]
    return f"the nearest is {nearest!r} (known: {', '.join(known)})"
