"""The config's YAML as plain data, with the line of each value for error messages."""

import math
import re
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from kernelopt.engine.core.errors import BadInput

Location = tuple[str | int, ...]  # the keys and indices that lead to a value, as in pydantic

# A few lines of aliases can stand for billions of values.
MAX_MERGES = 32  # into one mapping
MAX_VALUES = 100_000
MAX_DEPTH = 4  # of targets[i].compile.options: the models refuse whatever else nests so deeply

IGNORED_PREFIX = "x-"  # of top-level keys that only hold anchors, as in a Compose file
MAPPING, LIST, SCALAR = "`key: value` pairs", "a list, each item after a dash", "a single value"
_SHAPES: dict[type, str] = {yaml.SequenceNode: "a list", yaml.MappingNode: MAPPING}
_FIXES = {"\t": "indent with spaces, not tabs", "`": "remove the Markdown backticks"}
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Value:
    """A YAML node with its place in the file."""

    node: yaml.Node
    filename: str
    label: str  # how messages name it
    line: int

    def error(self, problem: str) -> BadInput:
        return BadInput(f"{self.filename}:{self.line}: {problem}")

    def type_error(self, expected: str) -> BadInput:
        found = _SHAPES.get(type(self.node)) or f"{self.node.value!r:.80}"
        hint = " (it has a no-break space)" if "\xa0" in self.node.value else ""
        return self.error(f"{self.label} must be {expected}, not {found}{hint}")

    def to_data(self, index: dict[Location, "Value"], at: Location = ()) -> Any:
        """Return dicts, lists and strings, and enter each value in `index` by its location.

        Scalars stay text, since YAML would read `10:00` as 600 and the label `1.10` as 1.1.
        """
        index[at] = self
        if len(index) > MAX_VALUES:
            raise self.error(f"the file stands for more than {MAX_VALUES:,} values")
        if self._is_null:
            return None
        if at[-3:-1] == ("compile", "options") and isinstance(at[-1], str):
            return self._typed_scalar()  # Inductor's options go to torch as they are
        if len(at) > MAX_DEPTH:
            return None
        if isinstance(self.node, yaml.ScalarNode):
            return self._text()
        if isinstance(self.node, yaml.SequenceNode):
            return [item.to_data(index, (*at, i)) for i, item in enumerate(self._items())]
        return {
            key: value.to_data(index, (*at, key))
            for key, value in self._merged_pairs().items()
            if at or not key.startswith(IGNORED_PREFIX)
        }

    @property
    def _is_null(self) -> bool:
        return self.node.tag == f"{_TAG}null"

    def _merged_pairs(self) -> dict[str, "Value"]:
        """Return the pairs, with those that `<<` merges in. Its own win, then the earlier ones."""
        values: dict[str, Value] = {}
        pending, merges = [self], 0
        while pending:
            own = pending.pop()._own_pairs()
            if merged := own.pop("<<", None):
                is_list = isinstance(merged.node, yaml.SequenceNode)
                sources = merged._items() if is_list else [merged]
                pending += reversed(sources)
                merges += len(sources)
                if merges > MAX_MERGES:
                    raise merged.error(f"`<<` merges itself, or more than {MAX_MERGES} mappings")
            values |= {key: value for key, value in own.items() if key not in values}
        return values

    def _own_pairs(self) -> dict[str, "Value"]:
        if self._is_null:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.type_error(MAPPING)
        values: dict[str, Value] = {}
        for key_node, node in self.node.value:
            line = key_node.start_mark.line + 1
            key = Value(key_node, self.filename, "a key", line)._text()
            value = Value(node, self.filename, f"`{key:.80}`", line)
            if key in values:
                raise value.error(f"{value.label} is already set on line {values[key].line}")
            values[key] = value
        return values

    def _items(self) -> list["Value"]:
        label = f"an item of {self.label}"
        return [Value(n, self.filename, label, n.start_mark.line + 1) for n in self.node.value]

    def _text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.type_error(SCALAR)
        if re.search("[\ud800-\udfff]", self.node.value):
            raise self.type_error("text without surrogate escapes")
        return str(self.node.value).strip()

    def _typed_scalar(self) -> str | bool | int | float:
        """Return the scalar with the type that YAML gives it, among those that JSON can store."""
        if self.node.tag not in (f"{_TAG}bool", f"{_TAG}int", f"{_TAG}float"):
            return self._text()
        refusal = self.type_error("text, a finite number, true or false")
        try:
            scalar: bool | int | float = SafeConstructor().construct_object(self.node)
            if math.isfinite(scalar):
                return scalar
        except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
            raise refusal from error  # an explicit tag, such as !!int, on something else
        raise refusal


def read_document(content: bytes, filename: str) -> Value:
    try:
        # Nodes, not objects: they keep lines and repeated keys, and aliases are not expanded.
        node = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = "".join(f" ({fix})" for char, fix in _FIXES.items() if repr(char) in problem)
        if "\xa0" in mark.buffer:
            line = mark.buffer.partition("\xa0")[0].count("\n") + 1
            hint += f" (line {line} has a no-break space)"
        raise BadInput(f"{filename}:{mark.line + 1}: not valid YAML: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        offset, problem = error.position, "cannot be decoded: save the file as UTF-8"
        if error.encoding == "unicode" and error.character:  # a NUL comes of another encoding
            offset = content.find(chr(error.character).encode())
            problem = "remove the control character on this line"
        line = content.count(b"\n", 0, offset) + 1
        raise BadInput(f"{filename}:{line}: {problem}") from None
    except RecursionError:
        raise BadInput(f"{filename}: values are nested too deeply") from None
    return Value(node or yaml.ScalarNode(f"{_TAG}null", ""), filename, "the file", 1)
